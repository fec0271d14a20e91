"""Any tabular POMDP as a vector environment, and as a model to filter with."""

import math

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Categorical

from particlerl.envs.finite import FiniteEnv
from particlerl.envs.laws import Row, look_up
from particlerl.envs.pomdp import POMDP


class TableModel(nn.Module):
    """The tables of a `POMDP` as a `Model`, whose state is an index. Rewards are no evidence."""

    start: Tensor  # [S]
    successors: Tensor  # [A S, M]: the states that each row can lead to, and M a power of two
    cumulative: Tensor  # of their probabilities
    log_observation: Tensor  # [A S', O]
    log_first: Tensor  # [S, O]
    mean_reward: Tensor  # [A, S]

    def __init__(self, pomdp: POMDP) -> None:
        super().__init__()
        self.classes = len(pomdp.states)
        moves, shown = torch.from_numpy(pomdp.transition).flatten(0, 1), torch.from_numpy(pomdp.observation)
        width = 1 << (int(moves.count_nonzero(-1).max()) - 1).bit_length()
        chances, successors = nn.functional.pad(moves, (0, max(0, width - self.classes))).topk(width)
        cumulative = chances.cumsum(-1)
        tables = {
            "start": torch.from_numpy(pomdp.start),
            "successors": successors,
            "cumulative": (cumulative / cumulative[:, -1:]).float(),
            "log_observation": shown.flatten(0, 1).log().float(),
            "log_first": torch.tensor(pomdp.first_observation()).log().float(),
            "mean_reward": torch.from_numpy(pomdp.mean_reward()).float(),
        }
        for name, table in tables.items():
            self.register_buffer(name, table.contiguous(), persistent=False)
        if pomdp.start_observation is not None:
            self.first_observation = lambda x: Row(self.log_first, x)

    def initial(self) -> Categorical:
        return Categorical(self.start, validate_args=False)

    def transition(self, x: Tensor, action: Tensor) -> Tensor:
        """Draws by a binary search among the successors alone, of which most rows have one or two."""
        width = self.successors.shape[1]
        index, uniforms = (
            torch.add(action * (self.classes * width), x, alpha=width),
            torch.rand_like(x.float()),
        )
        while width := width // 2:
            index.add_(uniforms >= look_up(self.cumulative.view(-1)[width - 1 :], index), alpha=width)
        return look_up(self.successors, index)

    def observation(self, x: Tensor, action: Tensor) -> Row:
        return Row(self.log_observation, action * self.classes + x)

    def reward(self, x: Tensor, action: Tensor) -> Tensor:
        return self.mean_reward[action[:, 0]].gather(1, x)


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

    def own_model(self) -> TableModel:
        return TableModel(self.model)

    def model_state(self) -> Tensor:
        """The true states as that model has them, `[B, 1]`."""
        return torch.tensor(self.state)[:, None]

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
