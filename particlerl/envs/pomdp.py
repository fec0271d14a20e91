"""A POMDP with finitely many states, actions and observations, as tables."""

import math
from dataclasses import dataclass, field

import numpy as np

MAX_ENTRIES = 2**28  # of one table: 2 GiB
ROW_TOLERANCE = 1e-3  # people write a third as 0.333


@dataclass(eq=False)
class POMDP:
    """The tuple (S, A, T, R, Ω, O, γ), and the law of the first state. Tables are float64 arrays.

    Action a in state s leads to s' ~ T(·|s, a), shows o ~ O(·|s', a) and pays R(a, s, s', o). A row of
    probabilities may miss 1 by 0.001, and is normalised. Any other flaw raises `ValueError`.
    """

    discount: float
    start: np.ndarray = field(repr=False)
    """[S]."""
    transition: np.ndarray = field(repr=False)
    """[A, S, S']."""
    observation: np.ndarray = field(repr=False)
    """[A, S', O]."""
    reward: np.ndarray = field(repr=False)
    """[A, S, S', O], with size 1 allowed on the axes that it does not depend on."""
    states: tuple[str, ...] = ()
    """Names. Like those of the actions and the observations, they default to "0", "1", ..."""
    actions: tuple[str, ...] = ()
    observations: tuple[str, ...] = ()
    terminal: tuple[int, ...] = ()
    """Arriving in one of these states ends the episode."""
    start_observation: np.ndarray | None = field(default=None, repr=False)
    """[S, O], if the first state shows an observation."""

    def __post_init__(self) -> None:
        if not 0 <= self.discount <= 1:
            raise ValueError(f"discount must be between 0 and 1, not {self.discount}")
        if np.ndim(self.observation) != 3 or not np.size(self.observation):
            raise ValueError(f"observation must have shape [A, S', O], not {np.shape(self.observation)}")
        actions, states, observations = np.shape(self.observation)
        self.states = _names("states", self.states, states)
        self.actions = _names("actions", self.actions, actions)
        self.observations = _names("observations", self.observations, observations)
        self.start = _laws("start", self.start, states)
        self.transition = _laws("transition", self.transition, actions, states, states)
        self.observation = _laws("observation", self.observation, actions, states, observations)
        if self.start_observation is not None:
            self.start_observation = _laws("start_observation", self.start_observation, states, observations)
        self.reward = np.asarray(self.reward, np.float64)
        sizes = zip(self.reward.shape, self.shape, strict=False)
        if self.reward.ndim != 4 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"reward must have 4 axes, of sizes {self.shape} or 1, not {self.reward.shape}")
        if not np.isfinite(self.reward).all():
            raise ValueError("reward must be finite")
        if not set(self.terminal) <= set(range(states)):
            raise ValueError(f"terminal must list states from 0 to {states - 1}, not {self.terminal}")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(A, S, S', O)."""
        return len(self.actions), len(self.states), len(self.states), len(self.observations)

    def mean_reward(self) -> np.ndarray:
        """Σ T(s'|s, a) O(o|s', a) R(a, s, s', o), as [A, S]."""
        seen = np.einsum("ato,asto->ast", self.observation, self.reward)  # axes of size 1 broadcast
        return np.einsum("ast,ast->as", self.transition, seen)

    def first_observation(self) -> np.ndarray:
        """The law of what a reset shows: `start_observation`, or else [S, O + 1] with all its mass on O."""
        if self.start_observation is not None:
            return self.start_observation
        return np.broadcast_to(
            np.eye(1, self.shape[3] + 1, self.shape[3]), (self.shape[1], self.shape[3] + 1)
        )


def require_size(name: str, shape: tuple[int, ...]) -> None:
    """Refuse a table of this shape if it would be too large."""
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"the {name} table would have {' × '.join(f'{size:,}' for size in shape)} entries, "
            f"and the limit is {MAX_ENTRIES:,} (2 GiB)"
        )


def improper_row(table: np.ndarray) -> tuple[int, ...] | None:
    """The index of the first row that does not sum to 1, if there is one."""
    wrong = np.argwhere(~(np.abs(table.sum(-1) - 1).round(9) <= ROW_TOLERANCE))
    return tuple(wrong[0].tolist()) if len(wrong) else None


def _laws(name: str, values: np.ndarray, *shape: int) -> np.ndarray:
    table = np.asarray(values, np.float64)
    if table.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {table.shape}")
    if table.min() < 0:
        raise ValueError(f"{name} holds a negative probability")
    if (row := improper_row(table)) is not None:
        raise ValueError(f"{name}{list(row) or ''} sums to {table[row].sum():g}, not 1")
    return table / table.sum(-1, keepdims=True)


def _names(kind: str, names: tuple[str, ...], count: int) -> tuple[str, ...]:
    if names and len(names) != count:
        raise ValueError(f"{kind} has {len(names)} names, but the tables have {count}")
    return tuple(names or map(str, range(count)))
