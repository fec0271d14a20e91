"""The training loop, in one process or in each of torchrun's."""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from gymnasium.vector import VectorEnv
from tqdm import tqdm

from particlerl.agents import Agent
from particlerl.config import UsageError
from particlerl.envs.inputs import EnvFailure, seed_environments
from particlerl.envs.stream import Stream, derive_seed, mean_figures
from particlerl.learners import Runtime
from particlerl.run import distributed, graphs, host
from particlerl.run.folder import RunFolder
from particlerl.run.monitor import Figures, Monitor
from particlerl.run.settings import RunSettings

RECENT_EPISODES = 100


class Report(NamedTuple):
    """What a process tells the others after each iteration, so that all come to the same decisions."""

    figures: dict[str, float]
    episodes: list[Figures]
    normalizers: dict[str, Any]
    signals: list[int]


def runtime_for(agent: Agent) -> Runtime:
    graphed = partial(graphs.graphed, network=agent.network)
    return Runtime(
        distributed.rank(), distributed.world_size(), distributed.average, distributed.join, graphed
    )


class Trainer:
    """The loop, and the state of a run that belongs to neither the agent nor its learner.

    Only the first process, the writer, touches the run folder. So the machines need no shared disk.
    `parent` is the checkpoint of another run, whose weights this one starts from.
    """

    def __init__(self, agent: Agent, envs: VectorEnv, parent: dict[str, Any] | None = None) -> None:
        if parent:  # before the learner copies them into its targets
            agent.inherit(parent["agent"])
        distributed.require_own_device(agent.network.device)
        # One seed gives different weights on different kinds of processor.
        distributed.copy_from_first([*agent.network.parameters(), *agent.network.buffers()])
        self.agent, self.envs, self.settings = agent, envs, agent.config.of(RunSettings)
        self.learner = agent.recipe.learner(agent.network.train(), agent.config, runtime_for(agent))
        if parent:
            self.learner.inherit(parent["learner"])
        self.writer = distributed.rank() == 0
        self.step, self.seconds, self.cpu_seconds = 0, 0.0, 0.0
        self.episodes: deque[Figures] = deque(maxlen=RECENT_EPISODES)

    def train(self, run: RunFolder, progress: bool, monitor: Monitor | None) -> None:
        """Only the writer has a `monitor`."""
        settings = self.settings
        self._save(run)
        stream = self._start()

        bar = tqdm(
            desc=run.path.name,
            total=settings.steps,
            initial=self.step,
            unit="step",
            unit_scale=True,
            disable=not (progress and self.writer),
        )
        start, cpu_start = time.monotonic() - self.seconds, time.process_time() - self.cpu_seconds
        first_step = logged_step = self.step
        saved_at = self.seconds
        stop: list[int] = []
        halted = False  # by the callback
        metrics = run.metrics_writer(self.step) if self.writer else nullcontext(lambda _: None)
        with metrics as log, bar, host.deferred_signals() as signals:
            while self.step < settings.steps and not (stop or halted):
                with self._explained(run):
                    figures = self.learner.iterate(stream, self.step / settings.steps)
                figures, stop = self._confer(figures, stream, signals)
                step = first_step + stream.steps * self.envs.num_envs * distributed.world_size()
                if stop or step >= settings.steps:
                    with self._explained(run):
                        figures |= self.learner.finish()
                every, last = settings.eval_every, step >= settings.steps
                scored = bool(every and (last or (step // every > self.step // every and not stop)))
                self.step = step
                self.seconds, self.cpu_seconds = time.monotonic() - start, time.process_time() - cpu_start
                if self.episodes and not bar.disable:
                    recent = statistics.fmean(episode["return"] for episode in self.episodes)
                    bar.set_postfix({"return": f"{recent:.4g}"}, refresh=False)
                bar.update(min(self.step, settings.steps) - bar.n)

                if self.step - logged_step >= settings.log_steps or last or scored:
                    halted = monitor is not None and self._report(figures, scored, monitor, log)
                    halted = distributed.from_first(halted)
                    logged_step = self.step
                if halted:
                    with self._explained(run):
                        self.learner.finish()
                elif self.seconds - saved_at >= settings.checkpoint_seconds:
                    self._save(run)
                    saved_at = self.seconds
            self._save(run)
            distributed.gather(None)  # no process returns before the run is on the disk
        if self.writer and not (stop or halted):
            self._warn()
        if stop:
            if self.writer:
                tqdm.write(f"saved at step {self.step}; continue with --resume --out {run.path}", sys.stderr)
            raise host.interruption(stop[0])

    def _report(self, figures: Figures, scored: bool, monitor: Monitor, log: Callable[..., None]) -> bool:
        """Log a line, with an evaluation if it is `scored`. Returns whether the callback wants to stop."""
        line, best = self._clock() | figures | mean_figures(self.episodes), monitor.best
        try:
            try:
                line |= monitor.evaluate(self.state_dict) if scored else {}
            finally:
                log(line)
            halted = monitor.wants_to_stop(line)
        except Exception:
            self._save(monitor.run)
            raise
        if monitor.best > best:  # or a crash would drop the line that the best checkpoint belongs to
            self._save(monitor.run)
        return halted

    def _warn(self) -> None:
        if not self.learner.trained:
            tqdm.write("the agent is untrained: the run ended before its --warmup did", sys.stderr)
        elif not self.episodes:
            tqdm.write("no episode has ended, so no return is logged: see --episode-limit", sys.stderr)

    def restore(self, run: RunFolder) -> None:
        """Load the writer's checkpoint, if it has one. A replay buffer follows it piece by piece."""
        state, pieces = None, None
        if self.writer and run.checkpoint_file.exists():
            state = run.read_checkpoint()
            pieces = state["learner"].pop("replay", None)
        elif self.writer and run.metrics_file.exists() and run.read_metrics():
            raise UsageError(
                f"{run.checkpoint_file} is missing, and starting again would erase the run's metrics: "
                "put it back, or choose another --out"
            )
        state, has_pieces = distributed.from_first((state, pieces is not None))
        if state is not None:
            if has_pieces:
                state["learner"]["replay"] = distributed.each_from_first(pieces or ())
            self.load_state_dict(state)

    def _start(self) -> Stream:
        """Give each process draws and episodes of its own.

        An environment's state cannot be saved in general, so a resumed run starts new episodes.
        """
        seed, rank = self.settings.seed, distributed.rank()
        if rank:
            torch.manual_seed(derive_seed(seed, 2, self.step, rank))
        seed_environments(derive_seed(seed, 3, self.step, rank))
        return Stream(self.envs, self.agent.preprocess, derive_seed(seed, 0, self.step, rank), learn=True)

    def _confer(
        self, figures: dict[str, float], stream: Stream, signals: list[int]
    ) -> tuple[dict[str, float], list[int]]:
        """Pool the processes' episodes and statistics. Returns their mean figures and all their signals."""
        episodes = [episode.figures() for episode in stream.episodes[-RECENT_EPISODES:]]
        stream.episodes.clear()
        if distributed.world_size() == 1:
            self.episodes.extend(episodes)
            return figures, signals
        preprocess, buffers = self.agent.preprocess, self.agent.network.named_buffers()
        distributed.average([x for name, x in buffers if name.endswith(("running_mean", "running_var"))])
        reports = distributed.gather(Report(figures, episodes, preprocess.state_dict(), signals.copy()))
        preprocess.pool([report.normalizers for report in reports])
        self.episodes.extend(episode for report in reports for episode in report.episodes)
        means = {n: statistics.fmean(r.figures[n] for r in reports if n in r.figures) for n in figures}
        return means, [number for report in reports for number in report.signals]

    @contextmanager
    def _explained(self, run: RunFolder) -> Iterator[None]:
        """Add to an error what has become of the run. A failure of the environment leaves it fit to save."""
        try:
            yield
        except (EnvFailure, FloatingPointError) as error:
            # The updates of this iteration have not been checked yet.
            sound = isinstance(error, EnvFailure) and all(
                parameter.isfinite().all() for parameter in self.agent.network.parameters()
            )
            if sound and self.writer:
                self._save(run)
                fate = f"The run is saved in {run.path}"
            else:
                fate = f"{run.checkpoint_file} is the last good checkpoint"
            raise type(error)(f"after step {self.step}, {error}. {fate}") from error

    def _save(self, run: RunFolder) -> None:
        if self.writer:
            run.write_checkpoint(self.state_dict())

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
            "episodes": list(self.episodes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.learner.load_state_dict(state["learner"])
        torch.set_rng_state(state["random"]["cpu"])
        device = self.agent.network.device
        if device.type == "cuda" and "cuda" in state["random"]:
            torch.cuda.set_rng_state(state["random"]["cuda"], device)
        self.step, self.seconds, self.cpu_seconds = state["step"], state["seconds"], state["cpu_seconds"]
        self.episodes.extend(state["episodes"])
