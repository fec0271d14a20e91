"""Filters that know the model of a finite POMDP: exact ones, and the particle filter that approaches them.

Each has `initial(observation)`, for what a reset shows in B environments, and `update(belief, action,
observation, reward=None)`, which returns the next belief and the log-probability of the evidence, [B].
A reward is evidence if it is passed, and is matched in float32. Evidence that cannot happen gives its row
a belief of zeros and a log-probability of -inf.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from particlerl.envs import rock_sample
from particlerl.envs.pomdp import POMDP
from particlerl.envs.tabular import TableModel
from particlerl.ops.resample import resample
from particlerl.ops.step import step

Values = Tensor | ArrayLike


class _Tables(nn.Module):
    """A model as buffers, which follow `.to(device)` and stay out of checkpoints."""

    start: Tensor  # [S]
    first_observation: Tensor  # [O or O + 1, S]
    transition: Tensor  # [A, S, S']
    observation: Tensor  # [A, O, S']
    reward: Tensor

    def __init__(self, model: POMDP) -> None:
        super().__init__()
        self.shape, self.size = model.shape, len(model.states)
        tables = {
            "start": model.start,
            "first_observation": model.first_observation().T.copy(),
            "transition": model.transition,
            "observation": model.observation.swapaxes(1, 2).copy(),
            "reward": model.reward.astype(np.float32),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def _first_belief(self, observation: Values) -> Tensor:
        observation = torch.as_tensor(observation, device=self.start.device)
        shown = _indices("observation", observation, len(self.first_observation), observation.reshape(-1))
        return _condition(self.start * self.first_observation[shown])[0]

    def _evidence(
        self, rows: Tensor, action: Values, observation: Values, reward: Values | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return (
            _indices("action", action, self.shape[0], rows),
            _indices("observation", observation, self.shape[3], rows),
            None if reward is None else _column("reward", reward, rows).float(),
        )


class BayesFilter(_Tables):
    """b'(s') ∝ O(o|s', a) Σ_s T(s'|s, a) b(s), for float64 beliefs [B, S].

    With a reward r, the sum keeps the transitions with R(a, s, s', o) = r.
    """

    def initial(self, observation: Values) -> Tensor:
        return self._first_belief(observation)

    def update(
        self, belief: Tensor, action: Values, observation: Values, reward: Values | None = None
    ) -> tuple[Tensor, Tensor]:
        belief = _beliefs(belief, self.size)
        action, observation, paid = self._evidence(belief, action, observation, reward)
        likelihood, rewards = self.observation[action, observation], self.reward.expand(self.shape)
        # A reward that depends on only one end of the transition masks that end, and leaves T as it is.
        if paid is not None and self.reward.shape[2] == 1:
            belief, paid = belief * (rewards[action, :, 0, observation] == paid[:, None]), None
        elif paid is not None and self.reward.shape[1] == 1:
            likelihood, paid = likelihood * (rewards[action, 0, :, observation] == paid[:, None]), None
        return _condition(self._predict(belief, action, observation, paid) * likelihood)

    def _predict(self, belief: Tensor, action: Tensor, observation: Tensor, paid: Tensor | None) -> Tensor:
        """Rows that need the same matrix share one product: a matrix for each would take B S² of memory."""
        groups = action
        if paid is not None:
            columns = self.reward.shape[3]
            groups = (paid.unique(return_inverse=True)[1] * columns + observation % columns) * self.shape[0]
            groups += action
        predicted = torch.empty_like(belief)
        for rows in groups.argsort().split(groups.unique(return_counts=True)[1].tolist()):
            row = int(rows[0])
            moves = self.transition[int(action[row])]
            if paid is not None:
                rewards = self.reward.expand(self.shape)[int(action[row]), :, :, int(observation[row])]
                moves = moves * (rewards == paid[row])
            predicted[rows] = belief[rows] @ moves
        return predicted


class Cloud(NamedTuple):
    """K weighted states in each of B environments."""

    states: Tensor  # [B, K] int64
    log_weights: Tensor  # [B, K], normalised


class BootstrapFilter(_Tables):
    """Moves K states by T, weighs them by O, and resamples. Its belief is a `Cloud`.

    `histogram` differs from the belief of `BayesFilter` by O(1/√K).
    """

    def __init__(self, model: POMDP, particles: int, method: str = "systematic") -> None:
        super().__init__(model)
        self.particles, self.method, self.model = particles, method, TableModel(model)

    def initial(self, observation: Values) -> Cloud:
        belief = self._first_belief(observation)
        states = resample(belief.log(), self.particles, method=self.method, check=False)
        return Cloud(states, (belief.sum(-1, keepdim=True) / self.particles).log().expand(states.shape))

    def update(
        self, belief: Cloud, action: Values, observation: Values, reward: Values | None = None
    ) -> tuple[Cloud, Tensor]:
        action, observation, paid = self._evidence(belief.states, action, observation, reward)
        action, observation = action[:, None], observation[:, None]
        states = self.model.transition(belief.states, action)
        likelihood = self.observation[action, observation, states]
        if paid is not None:
            likelihood *= (
                self.reward.expand(self.shape)[action, belief.states, states, observation] == paid[:, None]
            )
        out = step(states, belief.log_weights, likelihood.log(), method=self.method)
        return Cloud(out.particles, out.log_weights), out.log_evidence

    def histogram(self, belief: Cloud) -> Tensor:
        """The weight on each state, [B, S]."""
        weights = belief.log_weights.exp()
        return weights.new_zeros(len(weights), self.size).scatter_add_(1, belief.states, weights)


class RockSampleFilter:
    """The exact belief of RockSample as its marginals, float64 [B, 2 size + k], on the CPU.

    These are x and y, one-hot, and the probability that each rock is good. Every reading and reward is
    about one rock, so the rocks stay independent. A reward adds only to the evidence: it spoils its rock.
    """

    def __init__(self, task: rock_sample.RockSample) -> None:
        self.task, self.size = task.own_model(), 2 * task.size + len(task.rocks)

    def initial(self, observation: Values) -> Tensor:
        position = np.asarray(observation)[:, :2]
        return self._marginals(position, np.full((len(position), len(self.task.rocks)), 0.5))

    def update(
        self, belief: Tensor, action: Values, observation: Values, reward: Values | None = None
    ) -> tuple[Tensor, Tensor]:
        task, belief = self.task, _beliefs(belief, self.size)
        actions = _indices("action", action, rock_sample.FIRST_CHECK + len(task.rocks), belief).numpy()
        x, y, reading = (
            _indices("observation", column, count, belief).numpy()
            for column, count in zip(np.asarray(observation).T, (task.size, task.size, 3), strict=True)
        )
        axes, good = np.split(belief.numpy().copy(), [2 * task.size], axis=1)
        position, left = task.drive(axes.reshape(-1, 2, task.size).argmax(-1), actions)
        checked = actions >= rock_sample.FIRST_CHECK
        arrived = (position[:, 0] == x) & (position[:, 1] == y)
        possible = axes.any(-1) & arrived & (checked == (reading != rock_sample.NOTHING))

        rock = np.maximum(actions - rock_sample.FIRST_CHECK, 0)
        accuracy, prior = task.accuracy(position, rock), good[np.arange(len(good)), rock]
        if_good = np.where(reading == rock_sample.GOOD, accuracy, 1 - accuracy)
        evidence = np.where(checked, prior * if_good + (1 - prior) * (1 - if_good), 1) * possible
        informed = checked & (evidence > 0)
        good[informed, rock[informed]] = (prior * if_good)[informed] / evidence[informed]

        sampled = task.sampled(position, actions)[:, None] == np.arange(len(task.rocks))
        if reward is not None:
            prizes = _column("reward", reward, belief).numpy() / rock_sample.PRIZE
            chance = (good * sampled).sum(-1)
            evidence *= np.where(
                sampled.any(-1), chance * (prizes == 1) + (1 - chance) * (prizes == -1), prizes == left
            )
        total = torch.from_numpy(evidence)
        return self._marginals(position, good * ~sampled) * (total > 0)[:, None], total.log()

    def _marginals(self, position: np.ndarray, good: np.ndarray) -> Tensor:
        axes = np.eye(self.task.size)[position].reshape(len(good), 2 * self.task.size)
        return torch.from_numpy(np.concatenate([axes, good], axis=1))


def _condition(joint: Tensor) -> tuple[Tensor, Tensor]:
    evidence = joint.sum(-1)
    return joint / evidence.where(evidence > 0, math.inf)[:, None], evidence.log()


def _beliefs(belief: Tensor, size: int) -> Tensor:
    if belief.shape[1:] != (size,):
        raise ValueError(f"belief must have shape [B, {size}], not {list(belief.shape)}")
    return belief.double()


def _column(name: str, values: Values, rows: Tensor) -> Tensor:
    column = torch.as_tensor(values, device=rows.device)
    if column.shape != rows.shape[:1]:
        raise ValueError(f"{name} must have shape [{len(rows)}], not {list(column.shape)}")
    return column


def _indices(name: str, values: Values, count: int, rows: Tensor) -> Tensor:
    column = _column(name, values, rows)
    if column.is_floating_point() or ((column < 0) | (column >= count)).any():
        raise ValueError(f"{name} must hold integers from 0 to {count - 1}")
    return column.long()
