"""Train an agent: `python -m particlerl.train`, or `train(...)` from Python."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from particlerl import flags
from particlerl.agents.agent import Agent, trusted
from particlerl.agents.settings import Flags, belief_name, configure, reopen
from particlerl.cli import plain_errors
from particlerl.config import Config, Task, UsageError, flag, to_json
from particlerl.envs.make import (
    EnvSource,
    env_name,
    envs_for,
    is_from_python,
    is_pomdp_file,
    probe,
    spaces_of,
)
from particlerl.envs.stream import derive_seed
from particlerl.run import distributed, host
from particlerl.run.folder import RunFolder
from particlerl.run.loop import Trainer
from particlerl.run.settings import MACHINE_SETTINGS
from particlerl.spaces import Spaces

_NO_RUN = None, 0, None


def train(
    env: EnvSource | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    trust: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Train an agent and return its run folder.

    `env` is a Gymnasium id, a `.pomdp` file, or a function or class that makes an environment. `settings`
    are the agent's flags. Without `out` the run gets a new folder under `runs/`. With `resume` the run in
    `out` is started, continued, or left alone if it is finished; `trust` is then as for `load`. Under
    torchrun, all processes make the same call and train one agent together.
    """
    factory = env if callable(env) else None
    with distributed.process_group(), host.own_random_states(), ExitStack() as stack:
        writer = distributed.rank() == 0
        if env is not None:
            settings["env"] = _shared_name(env)
        saved, step, spaces = distributed.from_first(_saved_run(out) if resume and writer else _NO_RUN)
        config = _continued(saved, settings, trust) if saved else _begun(settings, factory)
        _require_one_run(distributed.gather(config))
        if out and step >= config.steps:
            if writer:
                print(f"{out} is finished, at step {step}", file=sys.stderr)
            return Path(out)
        source = RunFolder(out).with_own_model(config).env if out and saved and writer else config.env
        model = distributed.from_first(
            Path(source).read_bytes() if writer and is_pomdp_file(source) else None
        )
        local = config if model is None else config.replace(env=stack.enter_context(_as_file(model)))

        stack.enter_context(host.using_threads(config.threads))
        host.seed_environments(seed := derive_seed(config.seed, 4, distributed.rank()))
        torch.manual_seed(seed)  # for environments that draw when they are made
        envs = stack.enter_context(closing(envs_for(local, config.num_envs, factory)))
        torch.manual_seed(config.seed)
        agent = Agent(spaces or spaces_of(envs), local, config.device)
        agent.require_spaces(spaces_of(envs))
        trainer = Trainer(agent, envs)
        run = RunFolder(distributed.from_first(out or (_new_folder(config) if writer else "")))
        if writer:
            stack.enter_context(run.locked())
            if saved is None or run.read_config() != saved:  # another process may have been quicker
                run.require_room(model)
        trainer.restore(run)
        if writer:
            run.write_config(config, model)
        trainer.train(run, progress)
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


def _saved_run(out: str | Path | None) -> tuple[Config | None, int, Spaces | None]:
    """The settings of the run to resume, if it has begun, and the step and spaces of its checkpoint."""
    if out is None:
        raise UsageError("--resume needs --out")
    run = RunFolder(out)
    config = run.read_config() if run.holds_run() else None
    if not run.checkpoint_file.exists():
        return config, 0, None
    checkpoint = run.read_checkpoint()
    return config, checkpoint["step"], Spaces.from_dict(checkpoint["agent"]["spaces"])


def _begun(settings: dict[str, Any], factory: EnvSource | None) -> Config:
    draft = Config(**Flags(settings).checked(settings))
    task = distributed.from_first(Task() if distributed.rank() else probe(draft, factory))
    return configure(task, **settings)


def _continued(saved: Config, settings: dict[str, Any], trust: bool) -> Config:
    """The saved run's settings, with the only changes that leave it the same run."""
    if saved.env == "<python>" and is_from_python(
        settings.get("env", "")
    ):  # formats 1 and 2 did not say which
        saved = saved.replace(env=settings["env"])
    for name in {"agent", "belief"} & settings.keys():
        _require_same(saved, name, belief_name(settings[name]))
    saved = trusted(saved, settings.get("belief"), trust)
    settings = Flags(vars(saved)).checked(settings)
    for name, value in settings.items():
        if name not in MACHINE_SETTINGS and not (name == "steps" and value > saved.steps):
            _require_same(saved, name, value)
    return reopen(saved.replace(**settings))


def _require_same(saved: Config, name: str, value: Any) -> None:
    if to_json(value) != (before := saved.get(name)):
        edited = name == "env" and is_from_python(value) and is_from_python(before)
        advice = f'. If the task is the same, write {value} as "env" in config.json' if edited else ""
        raise UsageError(f"{flag(name)} {value} conflicts with the saved run, which has {before}{advice}")


def _require_one_run(configs: list[Config]) -> None:
    for rank, config in enumerate(configs):
        for name, value in to_json(vars(config)).items():
            if name not in MACHINE_SETTINGS and value != (first := to_json(configs[0].get(name))):
                raise UsageError(f"process {rank} has {flag(name)} {value}, but process 0 has {first}")


def _new_folder(config: Config) -> Path:
    """Creating it claims it, so runs that start together get different folders."""
    task = config.env.split()[1] if is_from_python(config.env) else re.split("[/:]", config.env)[-1]
    Path("runs").mkdir(exist_ok=True)
    number = 1
    while True:
        folder = Path("runs", "-".join([config.agent, re.sub(r"[^\w-]", "", task), str(number)]))
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1


def main(args: list[str]) -> None:
    with plain_errors(), distributed.process_group():
        folder = train(**flags.parse(args))
        if distributed.rank() == 0:
            print(folder)


if __name__ == "__main__":
    host.retain_memory()
    main(sys.argv[1:])
