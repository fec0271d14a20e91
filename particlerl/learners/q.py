"""Deep Q-learning (Mnih et al., 2015), on any belief that draws no random numbers."""

import copy
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from particlerl.beliefs import Belief, ExactBelief, Tensors
from particlerl.config import Config, Count, Fraction, Natural, Settings, UsageError, When, setting
from particlerl.envs.inputs import MASK, Inputs
from particlerl.envs.stream import Stream
from particlerl.learners.base import Runtime
from particlerl.learners.off_policy import OffPolicyLearner, OffPolicyNetwork, Output, ReplaySettings, cut
from particlerl.learners.optimizer import Optimizer, OptimizerSettings
from particlerl.learners.replay import Windows
from particlerl.nn.layers import dense, full_precision, head
from particlerl.spaces import Spaces

TARGET_STEPS = 4096  # in one pass of the target network, on vectors: few calls, and still in cache


class QSettings(Settings):
    """Q-learning"""

    head_size: Natural = setting(0, "Width of a hidden layer between the belief and Q; 0 is none.")
    layer_size: Count = setting(
        64,
        "Width of the two layers that read an exact belief.",
        when=When("an exact belief", lambda config: issubclass(config.belief_class, ExactBelief)),
    )
    target_period: Count = setting(2000, "Steps between copies of the Q-network into its target.")
    final_epsilon: Fraction = setting(
        0.05, "The probability of a random action falls linearly from 1 to this."
    )
    exploration_steps: Count | None = setting(None, "The steps of that fall. None is a third of the run.")
    td_lambda: Fraction = setting(
        0.0,
        "The share of a target that comes from the next one in its window; 0 is one-step Q-learning.",
        when=When("a --window of several steps", lambda config: config.window > 1),
        trait="recurrence",
    )
    td_loss: Literal["squared", "huber"] = setting(
        "squared", "The loss of a TD error. Huber's, as published, discounts rare large rewards."
    )


class Greedy(NamedTuple):
    """The best action under `values` [T, B, actions], which are -inf where an action is illegal."""

    values: Tensor

    def greedy(self) -> Tensor:
        return self.values.argmax(-1, keepdim=True)

    def sample(self) -> Tensor:
        return self.greedy()


class QNetwork(OffPolicyNetwork):
    """Q(belief, ·). An exact belief has no layers of its own, so it gets those of a vector observation."""

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__(belief, spaces, config)
        if len(spaces.action.classes) != 1:
            kind = "MultiDiscrete" if spaces.action.classes else "Box"
            raise UsageError(
                f"{config.agent} compares the values of all actions, so it needs Discrete ones, not {kind}"
            )
        if belief.draw(belief.initial_state(1)):
            raise UsageError(f"{config.agent} cannot replay the random draws of {config.belief}")
        settings = config.of(QSettings)
        size, width = belief.feature_size, settings.layer_size
        layers = [*dense(size, width), *dense(width, width)] if self.exact else []
        self.head = nn.Sequential(
            *layers, *head(width if layers else size, settings.head_size, spaces.action.size, 0.1)
        )

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        with self.autocast():
            belief = self.belief(self.scales(inputs), state, {})
            if belief.features.shape[2:] != (1, self.belief.feature_size):
                raise UsageError(
                    f"{self.config.belief} must give {self.config.agent} features [T, B, 1, "
                    f"{self.belief.feature_size}], not {list(belief.features.shape)}"
                )
            values = full_precision(self.head(belief.features.squeeze(2)))
        return Output(Greedy(_legal(values, inputs)), belief), {}

    def forward(self, inputs: Inputs, skip: int) -> Tensor:
        """Q [T - skip, N, actions] of standardised windows, from a blank state and a burn-in of `skip`."""
        with self.autocast():
            if self.exact:
                return full_precision(self.head(inputs.observation["belief"][skip:]))
            state = self.initial_state(inputs.first.shape[1])
            if skip:
                with torch.no_grad():
                    state = self.belief.advance(cut(inputs, slice(skip)), state, {})
                inputs = cut(inputs, slice(skip, None))
            return full_precision(self.head(self.belief(inputs, state, {}).features.squeeze(2)))


class QLearner(OffPolicyLearner):
    """Acts ε-greedily, and moves Q(b, a) toward Peng's λ-return under the target network Q⁻:

        G = r + γ ((1 - λ) max Q⁻(b', ·) + λ G')

    The maximum is over the legal actions. At the end of a window or at a truncation λ is 0, and at a
    termination G = r. The loss is the mean, over the steps that are not padding, of half the squared error
    or of Huber's loss. The recurrent agents have λ > 0 by default, since one-step targets miss the T-maze's
    cue. A saved agent acts greedily.
    """

    network_class, parts = QNetwork, (QSettings, ReplaySettings, OptimizerSettings)
    COUNTERS = (*OffPolicyLearner.COUNTERS, "copied_at")

    def __init__(self, network: QNetwork, config: Config, runtime: Runtime) -> None:
        super().__init__(network, config, runtime)
        self.q = config.of(QSettings)
        shared = {id(network.belief): network.belief} if network.exact else {}  # its tables can be large
        self.target = copy.deepcopy(network, shared).requires_grad_(False).to(network.device)
        self.optimizer = Optimizer(network.parameters(), config, runtime)
        self.delta = 1.0 if self.q.td_loss == "huber" else torch.inf
        steps = torch.arange(self.settings.window - 1, dtype=torch.float32, device=network.device)
        self.trace = ((config.discount * self.q.td_lambda) ** (1 + (steps - steps[:, None]).abs())).triu()
        self.copied_at = 0

    @property
    def unit(self) -> float:
        """The largest reward, or the mean reward's value if larger: an LSTM saturates to reach a large Q."""
        stopping = 1 - self.settings.discount * (1 - self.episodes / self.steps)  # 1 / the mean horizon
        typical = abs(self.total_reward) / self.steps / stopping
        return max(super().unit, typical) if self.settings.normalize_returns else 1.0

    @property
    def epsilon(self) -> float:
        fallen = min(1, self.steps / (self.q.exploration_steps or self.config.steps / 3)) if self.warm else 0
        return 1 - fallen * (1 - self.q.final_epsilon)

    def explore(self, policy: Greedy) -> Tensor:
        values, epsilon = policy.values.cpu().numpy()[0], self.epsilon
        action, coins = values.argmax(1), self.random.random(len(values))
        if np.count_nonzero(exploring := coins < epsilon):
            legal = (values[exploring] != -np.inf).cumsum(1)
            picks = coins[exploring, None] / epsilon * legal[:, -1:]  # below ε, a coin is still uniform
            action[exploring] = (legal > picks).argmax(1)
        return torch.from_numpy(action[:, None]).to(policy.values.device)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        figures = super().iterate(stream, progress)
        if figures:
            figures["value"] *= self.unit
        return figures | {"epsilon": self.epsilon}

    def learn(self, progress: float) -> list[Tensors]:
        settings, size = self.settings, self.settings.batch_size
        if self.steps - self.copied_at >= self.q.target_period:
            self.target.load_state_dict(self.network.state_dict())
            self.copied_at = self.steps
        self.optimizer.schedule(progress)
        # The target network stands still meanwhile, so one sample and one pass serve several updates.
        group = 1 if self.network.spaces.images else max(1, TARGET_STEPS // (size * settings.window))
        records = []
        for done in range(0, settings.updates, group):
            windows = self.sample(min(group, settings.updates - done) * size)
            windows = windows._replace(inputs=self.network.scales(windows.inputs))
            records += self._fit(windows)
        return records

    @torch.no_grad()
    def _targets(self, windows: Windows) -> Tensor:
        """[T, N]."""
        following = _legal(self.target(windows.inputs, self.burn_in + 1), windows.inputs)
        best = following.amax(-1).masked_fill_(windows.terminated, 0)
        targets = windows.reward.add(best, alpha=self.settings.discount)
        if self.q.td_lambda:  # G unrolls to a discounted sum of the later steps' errors
            targets[:-1] += self.trace @ ((targets[1:] - best[:-1]) * windows.valid[1:])
        return targets

    def _fit(self, windows: Windows) -> list[Tensors]:
        """An update for each batch of these standardised windows."""
        records, size, all_targets = [], self.settings.batch_size, self._targets(windows)
        for start in range(0, all_targets.shape[1], size):
            batch = slice(start, start + size)
            values = self.network(cut(windows.inputs, (slice(-1), batch)), self.burn_in)
            values, targets = values.gather(-1, windows.action[:, batch]), all_targets[:, batch, None]
            if self.settings.window > 1:  # a single step is never padding
                values, targets = values[windows.valid[:, batch]], targets[windows.valid[:, batch]]
            loss = F.huber_loss(values, targets, delta=self.delta)
            norm = self.optimizer.step(loss)
            records.append({"loss": loss.detach(), "value": values.detach().mean(), "grad_norm": norm})
        return records

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "optimizer": self.optimizer.state_dict(),
            "target": self.target.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(state["optimizer"])
        self.target.load_state_dict(state["target"])


def _legal(values: Tensor, inputs: Inputs) -> Tensor:
    """`values` [T, B, actions] of the last T of `inputs`, with -inf for the illegal actions."""
    mask = inputs.observation.get(MASK)
    return values if mask is None else values.where(mask[-len(values) :], -torch.inf)
