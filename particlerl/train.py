"""Train an agent: `python -m particlerl.train`, or `train(...)` from Python."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from particlerl import flags, starts
from particlerl.agents.agent import Agent
from particlerl.cli import plain_errors
from particlerl.config import UsageError
from particlerl.envs.copies import Factory
from particlerl.envs.fingerprint import is_from_python
from particlerl.envs.inputs import seed_environments
from particlerl.envs.make import EnvSource, env_name, envs_for, is_pomdp_file, spaces_of
from particlerl.envs.model import model_name
from particlerl.envs.stream import derive_seed
from particlerl.envs.wrappers import wrapper_names
from particlerl.evaluate import periodic_figures
from particlerl.run import distributed, host
from particlerl.run.folder import RunFolder, new_folder
from particlerl.run.loop import Trainer
from particlerl.run.monitor import Callback, Monitor
from particlerl.seeds import train_seeds
from particlerl.spaces import Spaces


def train(
    env: EnvSource | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    trust: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    seeds: Sequence[int] | None = None,
    jobs: int | None = None,
    **settings: Any,
) -> Path:
    """Train an agent and return its run folder. Under torchrun, all processes make the same call.

    Args:
        env: A Gymnasium id, a `.pomdp` file, or a function or class that makes an environment. If that
            is a vector, with any mode of autoreset, its members are made anew; if vector wrappers hide them,
            the function must take `num_envs`. `config.json` names a class by its name, and a function by a
            digest of its code and of the values that it reads, so a run resumes only on the same one.
        out: The run folder. By default a new one under `runs/`.
        resume: Start the run in `out`, continue it, or leave it alone if it is finished.
        trust: Import the modules that a resumed run, or the one in `init_from`, names. See `load`.
        progress: Show a progress bar.
        callback: `callback(metrics, agent)` is called after each logged line, in torchrun's first process.
            If it returns False, the run is saved and `train` returns; if it raises, the run is saved too.
            It may act with the agent or evaluate it: the random draws of training stay as they were.
        seeds: Train one run for each, in `out/seed-N` and in a process of its own, and return `out`.
            `resume` continues them, by default all, and gives a new seed the settings of the others.
        jobs: How many of the `seeds` train at once. By default enough to keep every core busy.
        settings: The agent's flags. `wrapper` may also be a class or a function, or a list of them,
            and `model` a class or a function.
    """
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function of (metrics, agent), not {callback!r}")
    if resume and out is None:
        raise UsageError("--resume needs --out")
    with distributed.process_group(), host.own_random_states():
        if env is not None:
            settings["env"] = _shared_name(env)
        if "model" in settings:
            settings["model"] = model_name(settings["model"])
        if "wrapper" in settings:
            settings["wrapper"] = wrapper_names(settings["wrapper"])
        if isinstance(settings.get("init_from"), str | Path):
            settings["init_from"] = distributed.from_first(os.path.abspath(settings["init_from"]))
        common: Any = {"factory": env if callable(env) else None, "callback": callback, "progress": progress}
        if seeds is None and resume and out:
            seeds = distributed.from_first(RunFolder(out).seeds()) or None
        if seeds is not None:
            return train_seeds(seeds, jobs, out, resume, trust, settings, **common)
        if jobs is not None:
            raise UsageError("--jobs would change nothing here: it needs --seeds")
        return train_one(out, resume, trust, settings, **common)


def train_one(
    out: str | Path | None,
    resume: bool,
    trust: bool,
    settings: dict[str, Any],
    factory: Factory | None,
    callback: Callback | None,
    progress: bool,
) -> Path:
    """`train` for one seed, once its environment and wrappers have their names in `settings`."""
    writer = distributed.rank() == 0
    found = starts.saved_run(RunFolder(out)) if out and resume and writer else starts.Saved()
    saved, step, spaces = distributed.from_first(found)
    if saved:
        config = starts.continued(saved, settings, factory, trust)
    else:
        config = starts.begun(settings, factory, trust)
    starts.require_one_run(config)
    if out and step >= config.steps:
        if writer:
            print(f"{out} is finished, at step {step}", file=sys.stderr)
        return Path(out)
    source = RunFolder(out).with_own_model(config).env if out and saved and writer else config.env
    model = distributed.from_first(Path(source).read_bytes() if writer and is_pomdp_file(source) else None)
    parent = None
    if config.init_from and not spaces:
        parent = distributed.from_first(starts.parent_checkpoint(config) if writer else {})
        spaces = Spaces.from_dict(parent["agent"]["spaces"])

    with ExitStack() as stack:
        local = config if model is None else config.replace(env=stack.enter_context(_as_file(model)))
        stack.enter_context(host.using_threads(config.threads))
        seed_environments(seed := derive_seed(config.seed, 4, distributed.rank()))
        torch.manual_seed(seed)  # for environments that draw when they are made
        envs = stack.enter_context(closing(envs_for(local, config.num_envs, factory)))
        torch.manual_seed(config.seed)
        agent = Agent(spaces or spaces_of(envs), local, config.device)
        agent.require_spaces(spaces_of(envs))
        trainer = Trainer(agent, envs, parent)
        run = RunFolder(distributed.from_first(out or (new_folder(config) if writer else "")))
        if writer:
            stack.enter_context(run.locked())
            if saved is None or run.read_config() != saved:  # another process may have been quicker
                run.require_room(model)
        trainer.restore(run)
        monitor = Monitor(agent, run, partial(periodic_figures, agent, factory), callback) if writer else None
        if writer:
            run.write_config(config, model)
        trainer.train(run, progress, monitor)
    return run.path


def _shared_name(env: EnvSource) -> str:
    """The first process names a file or a function, whose path or captured values may differ in others."""
    name = env_name(env)
    first = distributed.from_first(name)
    return first if any(kind(name) and kind(first) for kind in (is_pomdp_file, is_from_python)) else name


@contextmanager
def _as_file(model: bytes) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=".pomdp") as file:
        file.write(model)
        file.flush()
        yield file.name


def main(args: list[str]) -> None:
    with plain_errors(), distributed.process_group():
        folder = train(**flags.parse(args))
        if distributed.rank() == 0:
            print(folder)


if __name__ == "__main__":
    host.retain_memory()
    main(sys.argv[1:])
