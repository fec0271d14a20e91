"""What the vector environments of finite POMDPs share: checked actions, a step limit and same-step resets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from particlerl.envs.single import Single

NEGLIGIBLE = 1e-3
UNDISCOUNTED_STEPS = 2000


def horizon(discount: float) -> float:
    """The steps after which 0.1% of a discounted return is left. It is infinite without a discount."""
    if discount == 1:
        return math.inf
    return math.ceil(math.log(NEGLIGIBLE) / math.log(max(discount, NEGLIGIBLE)))


def default_limit(discount: float | None) -> float:
    """The length of an episode that may have no end: its `horizon`, or 2,000 steps without a discount."""
    return UNDISCOUNTED_STEPS if discount in (None, 1) else horizon(discount or 0)


class FiniteEnv(VectorEnv, ABC):
    """B copies of a task, stepped as arrays. `info["state"]` is the true state after the move."""

    state: np.ndarray  # leads with B

    def __init__(
        self,
        num_envs: int,
        observations: Discrete | MultiDiscrete,
        actions: int,
        discount: float,
        max_episode_steps: float,
    ) -> None:
        self.num_envs, self.discount, self.max_episode_steps = num_envs, discount, max_episode_steps
        self.metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = observations, Discrete(actions)
        self.observation_space = batch_space(observations, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._actions = actions
        self._age = np.zeros(num_envs, np.int64)
        self._observation: Any = create_empty_array(observations, num_envs)

    @abstractmethod
    def _begin(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first states and observations of `count` episodes."""

    @abstractmethod
    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Advance `state`, and return the observations, the rewards and which rows have terminated."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self._observation.copy(), {"state": self.state.copy()}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        actions = np.asarray(actions).reshape(self.num_envs)
        if actions.dtype.kind not in "iu" or actions.min() < 0 or actions.max() >= self._actions:
            raise ValueError(f"actions must be integers from 0 to {self._actions - 1}, not {actions}")
        self._observation, reward, terminated = self._move(actions.astype(np.int64))
        self._age += 1
        truncated = (self._age >= self.max_episode_steps) & ~terminated
        info: dict[str, Any] = {"state": self.state.copy()}
        if (ended := terminated | truncated).any():
            info |= {"final_obs": self._observation.copy(), "_final_obs": ended}
            self._restart(ended)
        return self._observation.copy(), reward, terminated, truncated, info

    def render(self) -> None:
        """There is no picture."""

    def _restart(self, rows: np.ndarray) -> None:
        self.state[rows], self._observation[rows] = self._begin(rows.sum())
        self._age[rows] = 0


def one(make: Callable[..., VectorEnv], /, **kwargs: Any) -> Single:
    """The `gymnasium.Env` of a vector entry point. `gymnasium.make` adds a registered limit."""
    env = Single(make(num_envs=1, **kwargs))
    env.metadata = {"render_modes": []}
    return env
