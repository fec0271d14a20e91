"""RockSample (Smith and Simmons, 2004), kept factored: the tables of its usual size would take 16 GB."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor

from particlerl.envs.classics import COMPASS, EAST
from particlerl.envs.finite import FiniteEnv, one
from particlerl.envs.laws import Law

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


State = dict[str, Tensor]


class Reading(Law):
    """The observation (x, y, reading) of rovers at `position` [B, 2], given whether a rock is `good` [B, K].

    A check is right with probability `accuracy` [B]. Where that is NaN there was none.
    """

    def __init__(self, position: np.ndarray, good: np.ndarray, accuracy: np.ndarray) -> None:
        super().__init__(good.shape, (3,))
        self.position, self.good, self.accuracy = position, good, accuracy

    def given(self, uniforms: np.ndarray) -> np.ndarray:
        """The observations [B, 3] of the first particles, from uniforms [B]."""
        reading = np.where(self.good[:, 0] == (uniforms < self.accuracy), GOOD, BAD)
        return np.column_stack([self.position, np.where(np.isnan(self.accuracy), NOTHING, reading)])

    def log_prob(self, value: Tensor) -> Tensor:
        seen, checked = value.numpy(force=True)[:, 0], ~np.isnan(self.accuracy)
        possible = (seen[:, :2] == self.position).all(-1) & (checked == (seen[:, 2] != NOTHING))
        if_good = np.where(seen[:, 2] == GOOD, self.accuracy, 1 - self.accuracy)
        chances = np.where(checked, [1 - if_good, if_good], 1) * possible
        if_bad, if_good = torch.from_numpy(chances[..., None]).log().float()
        return if_good.where(torch.from_numpy(self.good), if_bad).to(value.device)


class Rover:
    """The rules of `RockSample`, as a `Model`. The state has the rover's `cell`, x + size · y, which is the
    same in all particles, and for each rock whether it is `good` and whether it is `bad`.

    A rock is neither until it is first checked, and is drawn only then. That changes no probability. But
    particles that drew all rocks at the start would soon descend from a few, and agree on the unseen ones.
    """

    def __init__(self, size: int = 7, rocks: int | Sequence[Sequence[int]] = 8) -> None:
        if not isinstance(size, int | np.integer) or not 1 <= size <= MAX_SIZE:
            raise ValueError(f"size must be a whole number from 1 to {MAX_SIZE}, not {size!r}")
        self.size, self.rocks, self.classes = size, _layout(size, rocks), size**2
        self.start = np.array([0, size // 2])
        self._places = np.column_stack(np.divmod(np.arange(size**2), size)[::-1])
        self._rock_at = np.full((size, size), -1)
        self._rock_at[tuple(self.rocks.T)] = np.arange(len(self.rocks))

    def initial(self) -> dict[str, Any]:
        undrawn = torch.zeros(len(self.rocks), dtype=torch.bool)
        return {"cell": int(self.cell(self.start)), "good": undrawn, "bad": undrawn}

    def transition(self, x: State, action: Tensor) -> State:
        position, actions = self._rovers(x, action)
        good, bad = (x[name].numpy(force=True).copy() for name in ("good", "bad"))
        rows = np.flatnonzero(actions >= FIRST_CHECK)
        checked = rows, slice(None), actions[rows] - FIRST_CHECK
        # What resampling copies stays drawn or undrawn, so the first particle speaks for all.
        if (fresh := ~(good[rows, 0, checked[2]] | bad[rows, 0, checked[2]])).any():
            drawn = rows[fresh], slice(None), checked[2][fresh]
            coins = torch.rand(len(drawn[0]), good.shape[1]).numpy() < 0.5
            good[drawn], bad[drawn] = coins, ~coins
        rows = np.flatnonzero((rock := self.sampled(position, actions)) >= 0)
        good[rows, :, rock[rows]], bad[rows, :, rock[rows]] = False, True
        state = {"cell": self.cell(self.drive(position, actions)[0])[:, None], "good": good, "bad": bad}
        return {name: torch.as_tensor(values, device=action.device) for name, values in state.items()}

    def observation(self, x: State, action: Tensor) -> Reading:
        position, actions = self._rovers(x, action)
        rock = np.maximum(actions - FIRST_CHECK, 0)
        accuracy = np.where(actions >= FIRST_CHECK, self.accuracy(position, rock), np.nan)
        return Reading(position, x["good"].numpy(force=True)[np.arange(len(rock)), :, rock], accuracy)

    def reward(self, x: State, action: Tensor) -> Tensor:
        position, actions = self._rovers(x, action)
        prizes = self.leaves(position, actions)[:, None].astype(np.float32)
        if len(rows := np.flatnonzero(actions == SAMPLE)):
            rock = self.sampled(position[rows], actions[rows])
            rows, rock = rows[rock >= 0], rock[rock >= 0]
            good, bad = (x[name].numpy(force=True)[rows, :, rock] for name in ("good", "bad"))
            prizes = prizes.repeat(good.shape[1], 1)
            prizes[rows] = good.astype(np.float32) - bad
        return torch.from_numpy(PRIZE * prizes)

    def terminal(self, x: State, action: Tensor) -> Tensor:
        return torch.from_numpy(self.leaves(*self._rovers(x, action))[:, None])

    def cell(self, position: np.ndarray) -> np.ndarray:
        return position[..., 0] + self.size * position[..., 1]

    def drive(self, position: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where `actions` [B] lead from `position` [B, 2], and which rovers leave to the east."""
        target = position + _MOVES.take(actions, 0, mode="clip")
        return np.minimum(np.maximum(target, 0), self.size - 1), self.leaves(position, actions)

    def leaves(self, position: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (actions == EAST) & (position[:, 0] == self.size - 1)

    def accuracy(self, position: np.ndarray, rock: np.ndarray) -> np.ndarray:
        """The probability that a check of `rock` [B] from `position` [B, 2] is right."""
        return (1 + np.exp2(-np.hypot(*(position - self.rocks[rock]).T) / HALF_DISTANCE)) / 2

    def sampled(self, position: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The rock that each of these actions samples, or -1."""
        return np.where(actions == SAMPLE, self._rock_at[position[:, 0], position[:, 1]], -1)

    def _rovers(self, x: State, action: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return self._places.take(x["cell"].numpy(force=True)[:, 0], 0), action.numpy(force=True)[:, 0]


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
        self._model = Rover(size, rocks)
        self.size, self.rocks, self.render_mode = size, self._model.rocks, render_mode
        count = len(self.rocks)
        super().__init__(
            num_envs, MultiDiscrete([size, size, 3]), FIRST_CHECK + count, 0.95, max_episode_steps
        )
        self.state = np.zeros((num_envs, 2 + count), np.int64)

    def own_model(self) -> Rover:
        return self._model

    def model_state(self) -> State:
        """The true states as that model has them, `[B, 1, ...]`, with every rock drawn."""
        good = self.state[:, None, 2:] > 0
        state = {"cell": self._model.cell(self.state[:, None]), "good": good, "bad": ~good}
        return {name: torch.from_numpy(values) for name, values in state.items()}

    def _begin(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        observation = np.tile((*self._model.start, NOTHING), (count, 1))
        good = self.np_random.integers(2, size=(count, len(self.rocks)))
        return np.column_stack([observation[:, :2], good]), observation

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        model, before, action = self._model, self.model_state(), torch.from_numpy(actions[:, None])
        after = model.transition(before, action)
        observation = model.observation(after, action).given(self.np_random.random(self.num_envs))
        self.state[:, :2], self.state[:, 2:] = observation[:, :2], after["good"].numpy()[:, 0]
        reward, left = (rule(before, action).numpy()[:, 0] for rule in (model.reward, model.terminal))
        return observation, reward.astype(np.float64), left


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
