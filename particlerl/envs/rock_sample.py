"""RockSample (Smith and Simmons, 2004), kept factored: the tables of its usual size would take 16 GB."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from gymnasium.spaces import MultiDiscrete

from particlerl.envs.classics import COMPASS
from particlerl.envs.finite import FiniteEnv, one

SAMPLE, FIRST_CHECK = 4, 5
NOTHING, GOOD, BAD = range(3)
PRIZE = 10.0
HALF_DISTANCE = 20
MAX_SIZE = 100  # so that the exit is within the step limit

_MOVES = np.array([*COMPASS.values(), (0, 0)])
# The benchmark instances, by (size, rocks), as DESPOT (Somani et al., 2013) has them.
_LAYOUTS = {
    (4, 4): [(3, 1), (2, 1), (1, 3), (1, 0)],
    (5, 5): [(2, 4), (0, 4), (3, 3), (2, 2), (4, 1)],
    (5, 7): [(1, 0), (2, 1), (1, 2), (2, 2), (4, 2), (0, 3), (3, 4)],
    (7, 8): [(2, 0), (0, 1), (3, 1), (6, 3), (2, 4), (3, 4), (5, 5), (1, 6)],
    (11, 11): [(0, 3), (0, 7), (1, 8), (2, 4), (3, 3), (3, 8), (4, 3), (5, 8), (6, 1), (9, 3), (9, 9)],
}


class RockSample(FiniteEnv):
    """A rover on a `size` × `size` grid with k rocks, each good with probability ½. γ = 0.95.

    Actions: north, south, east, west, sample, then a check of each rock. Sampling on a rock pays 10 if it
    is good and -10 if not, and spoils it. Leaving to the east pays 10 and ends the episode. All else pays 0.
    A check is right with probability (1 + 2^(-d/20)) / 2 at Euclidean distance d.

    The state is (x, y, whether each rock is good) and the observation (x, y, reading), with reading 0 for
    none, 1 for good and 2 for bad. The rover starts at (0, size // 2), so its position gives away nothing
    that its actions do not. `rocks` is a list of cells (x, y), or a count, which has one fixed layout.
    """

    def __init__(
        self,
        num_envs: int = 1,
        size: int = 7,
        rocks: int | Sequence[Sequence[int]] = 8,
        max_episode_steps: float = math.inf,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(size, int | np.integer) or not 1 <= size <= MAX_SIZE:
            raise ValueError(f"size must be a whole number from 1 to {MAX_SIZE}, not {size!r}")
        self.size, self.rocks, self.render_mode = size, _layout(size, rocks), render_mode
        count = len(self.rocks)
        super().__init__(
            num_envs, MultiDiscrete([size, size, 3]), FIRST_CHECK + count, 0.95, max_episode_steps
        )
        self.state = np.zeros((num_envs, 2 + count), np.int64)

    def drive(self, position: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where `actions` [B] lead from `position` [B, 2], and which rovers leave to the east."""
        target = position + _MOVES[np.minimum(actions, SAMPLE)]
        return target.clip(0, self.size - 1), target[:, 0] == self.size

    def accuracy(self, position: np.ndarray, rock: np.ndarray) -> np.ndarray:
        """The probability that a check of `rock` [B] from `position` [B, 2] is right."""
        return (1 + np.exp2(-np.hypot(*(position - self.rocks[rock]).T) / HALF_DISTANCE)) / 2

    def sampled(self, position: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Which rocks these actions sample, bool [B, k]."""
        return (position[:, None] == self.rocks).all(-1) & (actions == SAMPLE)[:, None]

    def _begin(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        observation = np.tile((0, self.size // 2, NOTHING), (count, 1))
        good = self.np_random.integers(2, size=(count, len(self.rocks)))
        return np.column_stack([observation[:, :2], good]), observation

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        position, left = self.drive(self.state[:, :2], actions)
        self.state[:, :2], good = position, self.state[:, 2:]
        sampled = self.sampled(position, actions)
        reward = PRIZE * (left + (sampled * (2 * good - 1)).sum(-1))
        good[sampled] = 0
        rock = np.maximum(actions - FIRST_CHECK, 0)
        right = self.np_random.random(self.num_envs) < self.accuracy(position, rock)
        reading = np.where(good[np.arange(self.num_envs), rock] == right, GOOD, BAD)
        return np.column_stack([position, np.where(actions >= FIRST_CHECK, reading, NOTHING)]), reward, left


rock_sample_env = partial(one, RockSample)


def _layout(size: int, rocks: int | Sequence[Sequence[int]]) -> np.ndarray:
    if isinstance(rocks, int | np.integer):
        if not 1 <= rocks <= size**2:
            raise ValueError(f"rocks must be from 1 to {size**2}, not {rocks}")
        # RandomState's stream never changes, so a saved run finds its rocks again.
        drawn = np.column_stack(np.divmod(np.random.RandomState(0).permutation(size**2)[:rocks], size))
        return np.array(_LAYOUTS.get((size, rocks), drawn))
    cells = np.array(rocks)
    pairs = cells.dtype.kind == "i" and cells.shape[1:] == (2,) and len(cells)
    if not pairs or cells.min() < 0 or cells.max() >= size or len(np.unique(cells, axis=0)) < len(cells):
        raise ValueError(f"rocks must be a count, or distinct cells (x, y) from 0 to {size - 1}, not {rocks}")
    return cells
