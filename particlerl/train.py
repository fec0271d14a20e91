"""Train an agent: `python -m particlerl.train`, or `train(...)` from Python."""

import inspect
import json
import re
import signal
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from gymnasium.vector import VectorEnv
from tqdm import tqdm

from particlerl.agents import Agent, configure
from particlerl.cli import plain_errors
from particlerl.config import Config, UsageError, flag
from particlerl.envs.make import EnvSource, env_name, envs_for, is_atari, own_discount, spaces_of
from particlerl.runs import RunFolder
from particlerl.stream import Stream, derive_seed

RECENT_EPISODES = 100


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
    `resume` the run in `out` is started, continued, or left alone if it is finished.
    """
    if env is not None:
        settings["env"] = env_name(env)
    saved = _saved_config(out, resume)
    config = _continued(saved, settings) if saved else _configure_for_env(env, settings)
    with closing(envs_for(config, config.num_envs, env)) as envs, _threads(config.threads):
        torch.manual_seed(config.seed)
        agent = Agent(spaces_of(envs), config, config.device)
        run = RunFolder(out or _new_folder(config))
        with run.locked():
            if run.holds_run() and (saved is None or run.read_config() != saved):
                raise UsageError(f"{run.path} already holds a run: add --resume, or choose another --out")
            Trainer(agent, envs, run).train(progress)
    return run.path


class Trainer:
    """The loop, and the state of a run that belongs to neither the agent nor its learner."""

    def __init__(self, agent: Agent, envs: VectorEnv, run: RunFolder) -> None:
        self.agent, self.envs, self.run, self.config = agent, envs, run, agent.config
        self.learner = agent.recipe.learner(agent.network.train(), agent.config)
        self.step, self.seconds, self.cpu_seconds = 0, 0.0, 0.0
        self.returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        if run.checkpoint_file.exists():
            self.load_state_dict(run.read_checkpoint())

    def train(self, progress: bool) -> None:
        config, run = self.config, self.run
        if self.step >= config.steps:
            tqdm.write(f"{run.path} is finished, at step {self.step}", sys.stderr)
            return
        run.write_config(config)
        run.write_checkpoint(self.state_dict())
        # An environment's state cannot be saved in general, so a resumed run starts new episodes.
        stream = Stream(self.envs, self.agent.preprocess, derive_seed(config.seed, 0, self.step), learn=True)
        bar = tqdm(
            desc=run.path.name,
            total=config.steps,
            initial=self.step,
            unit="step",
            unit_scale=True,
            disable=not progress,
        )
        start, cpu_start = time.monotonic() - self.seconds, time.process_time() - self.cpu_seconds
        first_step = logged_step = self.step
        saved_at = self.seconds
        with run.metrics_writer(self.step) as log, bar, _deferred_signals() as signals:
            while self.step < config.steps and not signals:
                try:
                    metrics = self.learner.iterate(stream, self.step / config.steps)
                except FloatingPointError as error:
                    raise FloatingPointError(
                        f"after step {self.step}, {error}. {run.checkpoint_file} is the last good checkpoint"
                    ) from error
                self.step = first_step + stream.steps * config.num_envs
                self.seconds, self.cpu_seconds = time.monotonic() - start, time.process_time() - cpu_start
                self.returns.extend(episode.total for episode in stream.episodes)
                stream.episodes.clear()
                if self.returns:
                    metrics["return"] = statistics.fmean(self.returns)
                    bar.set_postfix({"return": f"{metrics['return']:.4g}"}, refresh=False)
                bar.update(min(self.step, config.steps) - bar.n)

                if self.step - logged_step >= config.log_steps or self.step >= config.steps:
                    log(self._clock() | metrics)
                    logged_step = self.step
                if self.seconds - saved_at >= config.checkpoint_seconds:
                    run.write_checkpoint(self.state_dict())
                    saved_at = self.seconds
            run.write_checkpoint(self.state_dict())
        if signals:
            tqdm.write(f"saved at step {self.step}; continue with --resume --out {run.path}", sys.stderr)
            raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])

    def _clock(self) -> dict[str, float]:
        return {"step": self.step, "seconds": self.seconds, "cpu_seconds": self.cpu_seconds}

    def state_dict(self) -> dict[str, Any]:
        device = self.agent.network.device
        random = {"cpu": torch.get_rng_state()}
        if device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(device)
        return {
            "agent": self.agent.state_dict(),
            "learner": self.learner.state_dict(),
            "random": random,
            **self._clock(),
            "returns": list(self.returns),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.learner.load_state_dict(state["learner"])
        torch.set_rng_state(state["random"]["cpu"])
        device = self.agent.network.device
        if device.type == "cuda" and "cuda" in state["random"]:
            torch.cuda.set_rng_state(state["random"]["cuda"], device)
        self.step, self.seconds, self.cpu_seconds = state["step"], state["seconds"], state["cpu_seconds"]
        self.returns.extend(state["returns"])


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the loop can stop between updates. A second Ctrl-C acts at once."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _saved_config(out: str | Path | None, resume: bool) -> Config | None:
    if not resume:
        return None
    if out is None:
        raise UsageError("--resume needs --out")
    run = RunFolder(out)
    return run.read_config() if run.holds_run() else None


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
        if value != before and name not in ("device", "threads") and not (name == "steps" and value > before):
            raise UsageError(f"{flag(name)} {value} conflicts with the saved run, which has {before}")
    return config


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
    with plain_errors():
        print(train(**{name: value for name, value in asdict(command).items() if flag(name) in typed}))


if __name__ == "__main__":
    main(sys.argv[1:])
