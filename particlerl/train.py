"""Train an agent: `python -m particlerl.train`, or `train(...)` from Python."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from particlerl import distributed, heap
from particlerl.agents import Agent, configure
from particlerl.cli import plain_errors
from particlerl.config import MACHINE_SETTINGS, Config, UsageError, flag
from particlerl.envs.make import EnvSource, env_name, envs_for, is_atari, own_discount, spaces_of
from particlerl.learners import OffPolicyLearner
from particlerl.runs import RunFolder
from particlerl.trainer import Trainer


def train(
    env: EnvSource | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Path:
    """Train an agent and return its run folder.

    `env` is a Gymnasium id, a `.pomdp` file, or a function or class that makes one environment.
    `settings` are the fields of `Config`. Without `out` the run gets a new folder under `runs/`. With
    `resume` the run in `out` is started, continued, or left alone if it is finished. Under torchrun,
    all processes make the same call and train one agent together.
    """
    if env is not None:
        settings["env"] = env_name(env)
    with distributed.process_group(), ExitStack() as stack:
        writer = distributed.rank() == 0
        saved, step = distributed.from_first(_saved_run(out) if resume and writer else (None, 0))
        config = _continued(saved, settings) if saved else _configure_for_env(env, settings)
        _require_one_run(distributed.gather(config))
        if out and step >= config.steps:
            if writer:
                print(f"{out} is finished, at step {step}", file=sys.stderr)
            return Path(out)
        local = RunFolder(out).with_own_model(config) if out and saved else config
        envs = stack.enter_context(closing(envs_for(local, config.num_envs, env if callable(env) else None)))
        stack.enter_context(using_threads(config.threads))
        torch.manual_seed(config.seed)
        trainer = Trainer(Agent(spaces_of(envs), local, config.device), envs)
        run = RunFolder(distributed.from_first(out or (_new_folder(config) if writer else "")))
        if writer:
            stack.enter_context(run.locked())
            if run.holds_run() and (saved is None or run.read_config() != saved):
                raise UsageError(f"{run.path} already holds a run: add --resume, or choose another --out")
        trainer.restore(run)
        if writer:
            run.write_config(config)
        with heap.retained():
            trainer.train(run, progress)
        if writer and isinstance(trainer.learner, OffPolicyLearner) and trainer.step < config.warmup:
            print(f"the agent is untrained: the run ended within --warmup {config.warmup}", file=sys.stderr)
    return run.path


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give torch `count` threads within the block; 0 leaves its own choice."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _saved_run(out: str | Path | None) -> tuple[Config | None, int]:
    """The settings of the run to resume, if it has begun, and the step of its checkpoint."""
    if out is None:
        raise UsageError("--resume needs --out")
    run = RunFolder(out)
    config = run.read_config() if run.holds_run() else None
    return config, run.read_checkpoint()["step"] if run.checkpoint_file.exists() else 0


def _configure_for_env(env: EnvSource | None, settings: dict[str, Any]) -> Config:
    draft = configure(**settings)
    with closing(envs_for(draft, 1, env)) as probe:
        if (discount := own_discount(probe)) is not None:
            settings = {"discount": discount} | settings
        return configure(pixels=bool(spaces_of(probe).images), atari=is_atari(env or draft.env), **settings)


def _continued(saved: Config, settings: dict[str, Any]) -> Config:
    """The saved run's settings, with the only changes that leave it the same run."""
    config = configure(**asdict(saved) | settings)
    for name, value in settings.items():
        before = getattr(saved, name)
        value = json.loads(json.dumps(value, default=repr))  # as it was saved: a tuple is a list
        if value != before and name not in MACHINE_SETTINGS and not (name == "steps" and value > before):
            raise UsageError(f"{flag(name)} {value} conflicts with the saved run, which has {before}")
    return config


def _require_one_run(configs: list[Config]) -> None:
    for rank, config in enumerate(configs):
        for name, value in asdict(config).items():
            if name not in MACHINE_SETTINGS and value != (first := getattr(configs[0], name)):
                raise UsageError(f"process {rank} has {flag(name)} {value}, but process 0 has {first}")


def _new_folder(config: Config) -> Path:
    """Creating it claims it, so runs that start together get different folders."""
    task = re.sub(r"[^\w-]", "", re.split("[/:]", config.env)[-1])
    Path("runs").mkdir(exist_ok=True)
    number = 1
    while True:
        folder = Path("runs", f"{config.agent}-{task}-{number}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1


@dataclass(frozen=True)
class _Command(Config):
    out: Path | None = None
    """The run folder. By default a new one under runs/."""
    resume: bool = False
    """Start the run in --out, continue it, or exit at once if it is finished."""
    progress: bool = True
    """Show a progress bar."""


def main(args: list[str]) -> None:
    command = tyro.cli(
        _Command, args=args, prog="python -m particlerl.train", description=inspect.getdoc(Config)
    )
    # A flag that was left out must not override a preset or a saved run with the default shown in --help.
    typed = {word.partition("=")[0].replace("_", "-").replace("--no-", "--") for word in args}
    with plain_errors(), distributed.process_group():
        folder = train(**{name: value for name, value in asdict(command).items() if flag(name) in typed})
        if distributed.rank() == 0:
            print(folder)


if __name__ == "__main__":
    main(sys.argv[1:])
