"""A replay buffer of sequences, which holds each observation once."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from particlerl.envs.inputs import Inputs
from particlerl.learners.ring import Ring, Rows, Span

NONE = -1  # in place of a row's number


class Windows(NamedTuple):
    """N stretches of single episodes: a burn-in, then T actions and what each led to.

    A burn-in that would begin before its episode repeats the first observation, with `first` set. A window
    that outlasts its episode is padded, and `valid` is False there.
    """

    inputs: Inputs  # [burn-in + T + 1, N], not standardised
    action: Tensor  # [T, N, A]
    reward: Tensor  # [T, N]
    terminated: Tensor  # [T, N] bool: the input that follows belongs to another episode
    valid: Tensor  # [T, N] bool, True at step 0


class Replay:
    """A row is a step of `Inputs` with its true reward, and the number of the row that was acted on before.

    So the first row of an episode also tells how the last one terminated. After a truncation it has no
    `previous`, and the final observation takes a row of its own. The order of rows carries no meaning:
    episodes may interleave, or break off when a run is resumed.
    """

    def __init__(self, capacity: int, layout: dict[str, tuple[tuple[int, ...], str]]) -> None:
        """`layout` describes the parts of the observation, and `action`."""
        self.parts = [name for name in layout if name != "action"]
        scalars = {"reward": "float32", "reward_seen": "bool", "first": "bool", "previous": "int64"}
        self.ring = Ring(capacity, layout | {name: ((), dtype) for name, dtype in scalars.items()})
        self._following = np.zeros(capacity, np.int64)  # the inverse of `previous`
        self._latest: np.ndarray | None = None  # each environment's last row
        self.ready = False  # the last rows to arrive hold an action's outcome, so `sample` will find a window

    def add(self, steps: Rows, truncated: np.ndarray, finals: Rows | None) -> None:
        """T more steps [T, B, ...] of B environments. Where `truncated` [T, B] is set, the episode before
        that step was cut off at the same place in `finals`."""
        numbers = self.ring.stop + np.arange(truncated.size).reshape(truncated.shape)
        latest = np.full_like(numbers[0], NONE) if self._latest is None else self._latest
        previous, self._latest = np.concatenate([latest[None], numbers[:-1]]), numbers[-1]
        steps = steps | {"previous": np.where(truncated, NONE, previous)}
        self._append({name: column.reshape(-1, *column.shape[2:]) for name, column in steps.items()})
        if finals is not None:
            self._append(
                {name: column[truncated] for name, column in (finals | {"previous": previous}).items()}
            )

    def restore(self, pieces: Iterable[tuple[Span, Rows]]) -> None:
        self.ring.restore(pieces)
        self._link(self.ring.start)

    def sample(
        self, count: int, length: int, burn_in: int, random: np.random.Generator, device: torch.device
    ) -> Windows:
        """Windows that each hold a uniformly drawn step, at a uniformly drawn place if its episode allows."""
        slots = np.empty((burn_in + length + 1, 0), np.int64)
        while slots.shape[1] < count:
            slots = np.hstack([slots, self._walk(count + count // 4 + 4, length, burn_in, random)])
        slots = slots[:, :count]
        rows = {name: column.take(slots, 0) for name, column in self.ring.columns.items()}
        after = slice(burn_in + 1, None)
        outcome = rows["action"][after], rows["reward"][after], rows["first"][after].copy()
        rows["first"][after] = False  # no value is read past a termination, so a belief need not reset there
        valid = slots[after] != slots[burn_in:-1]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        seen = rows["action"], rows["reward"] * rows["reward_seen"], rows["reward_seen"], rows["first"]
        inputs = Inputs({name: tensor(rows[name]) for name in self.parts}, *map(tensor, seen))
        return Windows(inputs, *map(tensor, (*outcome, valid)))

    def _append(self, rows: Rows) -> None:
        start = self.ring.stop
        self.ring.append(rows)
        self._link(start)

    def _link(self, start: int) -> None:
        ring = self.ring
        numbers = np.arange(start, ring.stop)
        previous = ring.columns["previous"][numbers % ring.capacity]
        held = previous >= ring.start
        self._following[numbers % ring.capacity] = numbers  # its own, until another row follows
        self._following[previous[held] % ring.capacity] = numbers[held]
        self.ready = bool(held.any())

    def _walk(self, tries: int, length: int, burn_in: int, random: np.random.Generator) -> np.ndarray:
        """The places in the ring [burn_in + length + 1, N] of those tries that give a window."""
        ring, start = self.ring, self.ring.start
        previous, first = ring.columns["previous"], ring.columns["first"]

        def back(rows: np.ndarray, move: np.ndarray | bool = True) -> np.ndarray:
            slots = rows % ring.capacity
            earlier = previous[slots]
            return np.where(move & (earlier >= start) & ~first[slots], earlier, rows)

        rows = random.integers(start, ring.stop, tries)
        rows = rows[self._following[rows % ring.capacity] != rows]
        for move in np.arange(length - 1)[:, None] < random.integers(length, size=len(rows)):
            rows = back(rows, move)
        chain = [rows, self._following[rows % ring.capacity]]
        for _ in range(burn_in):
            chain.insert(0, back(chain[0]))
        for _ in range(length - 1):
            slots = chain[-1] % ring.capacity
            chain.append(np.where(first[slots], chain[-1], self._following[slots]))
        slots = np.stack(chain) % ring.capacity
        # A burn-in stands still at its episode's start, or else where the ring has overwritten it.
        return slots[:, (slots[0] != slots[1]) | first[slots[0]]]
