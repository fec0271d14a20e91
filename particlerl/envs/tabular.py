"""Any tabular POMDP as a vector environment."""

import math

import numpy as np
from gymnasium.spaces import Discrete

from particlerl.envs.finite import FiniteEnv
from particlerl.envs.pomdp import POMDP


class Tabular(FiniteEnv):
    """Samples `model`, and pays R(a, s, s', o) of what it sampled. An expected reward would leak the state.

    Observations are indices. Unless the model has a `start_observation`, an episode opens with one more
    index, O, which says that nothing has been seen yet.
    """

    def __init__(
        self,
        model: POMDP,
        num_envs: int = 1,
        max_episode_steps: float = math.inf,
        render_mode: str | None = None,
    ) -> None:
        self.model, self.render_mode = model, render_mode
        self._first_observation = model.first_observation()
        observations = Discrete(self._first_observation.shape[1])
        super().__init__(num_envs, observations, len(model.actions), model.discount, max_episode_steps)
        self.state = np.zeros(num_envs, np.int64)
        self._reward = np.broadcast_to(model.reward, model.shape)
        self._terminal = np.isin(np.arange(len(model.states)), model.terminal)

    def _begin(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        state = self.np_random.choice(len(self.model.start), count, p=self.model.start)
        return state, self._draw(self._first_observation[state])

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        before = self.state
        self.state = self._draw(self.model.transition[actions, before])
        observation = self._draw(self.model.observation[actions, self.state])
        return observation, self._reward[actions, before, self.state, observation], self._terminal[self.state]

    def _draw(self, laws: np.ndarray) -> np.ndarray:
        """An index from each row of [B, N], never one of probability 0."""
        cumulative = laws.cumsum(-1)
        return (cumulative > self.np_random.random((len(laws), 1)) * cumulative[:, -1:]).argmax(-1)
