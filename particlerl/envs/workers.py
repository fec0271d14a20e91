"""A vector environment whose copies are shared out among subprocesses."""

import atexit
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from particlerl.envs.inputs import EnvFailure, guarded, seed_environments

PATIENCE = 5  # seconds that a worker has to close its environments


class Workers(VectorEnv):
    """`count` forked processes. Each steps the vector that `make` gives it for its range of rows.

    One message a step serves all the copies of a process, where Gymnasium's `AsyncVectorEnv` would send one
    to each copy. `send` starts a step early, and `step` then only waits for it.
    """

    def __init__(self, make: Callable[[range], VectorEnv], num_envs: int, count: int) -> None:
        self.num_envs, self._sent = num_envs, False
        self._rows = [range(i * num_envs // count, (i + 1) * num_envs // count) for i in range(count)]
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self._observations: list[Any] = [None] * count
        context = multiprocessing.get_context("fork")  # so that nothing is pickled, or imported again
        atexit.register(self.close)
        try:
            for rows, seed in zip(self._rows, np.random.randint(2**30, size=count).tolist(), strict=True):
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                process = context.Process(target=_serve, args=(make, rows, seed, theirs, self._pipes))
                with theirs:
                    process.start()
                self._processes.append(process)
            described = self._answers(range(count))[0]
        except BaseException:
            self.close()
            raise
        self.single_observation_space, self.single_action_space, self.metadata, self.render_mode = described
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        asked = [i for i, rows in enumerate(self._rows) if mask[rows].any()]
        for i in asked:
            rows = self._rows[i]
            own = (options or {}) | {"reset_mask": mask[rows]}
            self._ask(i, "reset", seed=None if seed is None else seed + rows.start, options=own)
        infos: list[dict] = [{} for _ in self._rows]
        for i, answer in zip(asked, self._answers(asked), strict=True):
            self._observations[i], infos[i] = answer
        return self._joined(self._observations), self._merged(infos)

    def send(self, actions: Any) -> None:
        for i, rows in enumerate(self._rows):
            self._ask(i, "step", actions=actions[rows.start : rows.stop])
        self._sent = True

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if not self._sent:
            self.send(actions)
        self._sent = False
        observations, *columns, infos = zip(*self._answers(range(len(self._rows))), strict=True)
        self._observations = list(observations)
        rewards, terminated, truncated = map(np.concatenate, columns)
        return self._joined(observations), rewards, terminated, truncated, self._merged(infos)

    def render(self) -> tuple[Any, ...]:
        for i in (everyone := range(len(self._rows))):
            self._ask(i, "render")
        return tuple(frame for frames in self._answers(everyone) for frame in frames)

    def close_extras(self, **kwargs: Any) -> None:
        atexit.unregister(self.close)
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(PATIENCE)
            process.kill()
            process.join()

    def _ask(self, worker: int, method: str, **arguments: Any) -> None:
        with suppress(OSError):  # a dead worker is reported when its answer is missed
            self._pipes[worker].send((method, arguments))

    def _answers(self, workers: Sequence[int]) -> list[Any]:
        answers = []
        for i in workers:
            try:
                answers.append(self._pipes[i].recv())
            except (EOFError, OSError):
                self._processes[i].join(PATIENCE)
                code = self._processes[i].exitcode
                raise EnvFailure(f"a process of the environment ended with exit code {code}") from None
            if isinstance(answers[-1], EnvFailure):
                raise answers[-1]
        return answers

    def _joined(self, parts: Sequence[Any], space: Any = None) -> Any:
        """Batches of observations as one. Gymnasium batches text as a tuple."""
        space = self.single_observation_space if space is None else space
        if isinstance(first := parts[0], dict):
            return {key: self._joined([part[key] for part in parts], space[key]) for key in first}
        if isinstance(space, Sequence):
            return tuple(map(self._joined, zip(*parts, strict=True), space))
        return np.concatenate(parts) if isinstance(first, np.ndarray) else sum(parts, ())

    def _merged(self, infos: Sequence[dict]) -> dict:
        """Rows that lack a key get zeros, or None among objects, as in Gymnasium's own vectors."""
        merged: dict[str, Any] = {}
        for key, value in {key: value for info in infos for key, value in info.items()}.items():
            if isinstance(value, dict):
                merged[key] = self._merged([info.get(key, {}) for info in infos])
                continue
            blank = None if value.dtype == object else 0
            merged[key] = np.empty((self.num_envs, *value.shape[1:]), value.dtype)
            for rows, info in zip(self._rows, infos, strict=True):
                merged[key][rows.start : rows.stop] = info.get(key, blank)
        return merged


def _serve(
    make: Callable[[range], VectorEnv], rows: range, seed: int, pipe: Connection, parents: list[Connection]
) -> None:
    """It ends when the parent hangs up or dies, and not on the signals after which the parent saves."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)  # what an environment starts would inherit SIG_IGN
    for end in parents:
        end.close()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _seed(seed)
    with suppress(EOFError, OSError):
        try:
            with closing(guarded(make, rows)) as envs:
                spaces = envs.single_observation_space, envs.single_action_space
                pipe.send((*spaces, envs.metadata, envs.render_mode))
                while True:
                    method, arguments = pipe.recv()
                    if arguments.get("seed") is not None:
                        _seed(arguments["seed"])
                    pipe.send(guarded(getattr(envs, method), **arguments))
        except EnvFailure as error:
            pipe.send(error)


def _seed(seed: int) -> None:
    seed_environments(seed)
    torch.default_generator.manual_seed(seed)
