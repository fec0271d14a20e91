"""Deep Q-learning (Mnih et al., 2015), on any belief that draws no random numbers."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from particlerl.beliefs import Belief, BeliefOutput, FrameStack, Tensors
from particlerl.beliefs.layers import dense, full_precision
from particlerl.config import Config, UsageError
from particlerl.inputs import Inputs
from particlerl.learners.off_policy import OffPolicyLearner, OffPolicyNetwork, Output, cut
from particlerl.learners.optimizers import Descent
from particlerl.learners.perceptron import Perceptron
from particlerl.learners.policy import head
from particlerl.learners.replay import Windows
from particlerl.spaces import Spaces
from particlerl.stream import Stream

TARGET_STEPS = 4096  # in one pass of the target network, on vectors: few calls, and still in cache


class Greedy(NamedTuple):
    """The best action under `values` [T, B, actions]. Exploration belongs to the learner."""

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
        size, width = belief.feature_size, config.layer_size
        layers = [*dense(size, width), *dense(width, width)] if self.exact else []
        self.head = nn.Sequential(
            *layers, *head(width if layers else size, config.head_size, spaces.action.size, 0.1)
        )
        plain = self.exact or (type(belief) is FrameStack and not spaces.images)
        plain &= (config.frames, config.burn_in, config.window, config.precision) == (1, 0, 1, "float32")
        self.perceptron = Perceptron(self) if plain else None  # the same layers, with less Python

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        if self.perceptron and not self.exact:
            signals = self.perceptron(self.scales(inputs).observation["vector"][0])
            code = signals[-3 if self.config.head_size else -2][None, :, None]  # the encoder's output
            belief = BeliefOutput(code, code.new_zeros(code.shape[:3]), state)
            return Output(Greedy(signals[-1][None]), belief), {}
        with self.autocast():
            belief = self.belief(self.scales(inputs), state, {})
            if belief.features.shape[2:] != (1, self.belief.feature_size):
                raise UsageError(
                    f"{self.config.belief} must give {self.config.agent} features [T, B, 1, "
                    f"{self.belief.feature_size}], not {list(belief.features.shape)}"
                )
            return Output(Greedy(full_precision(self.head(belief.features.squeeze(2)))), belief), {}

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

    At the end of a window or at a truncation λ is 0, and at a termination G = r.
    The loss is the mean, over the steps that are not padding, of half the squared error or of Huber's loss.
    """

    network_class = QNetwork
    COUNTERS = (*OffPolicyLearner.COUNTERS, "copied_at")

    def __init__(self, network: QNetwork, config: Config) -> None:
        super().__init__(network, config)
        shared = {id(network.belief): network.belief} if network.exact else {}  # its tables can be large
        self.target = copy.deepcopy(network, shared).requires_grad_(False).to(network.device)
        self.descent = Descent(network.parameters(), config)
        self.delta = 1.0 if config.td_loss == "huber" else torch.inf
        steps = torch.arange(config.window - 1, device=network.device)
        self.trace = ((config.discount * config.td_lambda) ** (1 + (steps - steps[:, None]).abs())).triu()
        self.copied_at = 0

    @property
    def unit(self) -> float:
        """The largest reward, or the mean reward's value if larger: an LSTM saturates to reach a large Q."""
        stopping = 1 - self.config.discount * (1 - self.episodes / self.steps)  # 1 / the mean horizon
        typical = abs(self.total_reward) / self.steps / stopping
        return max(super().unit, typical) if self.config.normalize_returns else 1.0

    @property
    def epsilon(self) -> float:
        config = self.config
        fallen = min(1, self.steps / (config.exploration_steps or config.steps / 3)) if self.warm else 0
        return 1 - fallen * (1 - config.final_epsilon)

    def explore(self, policy: Greedy) -> Tensor:
        values, epsilon = policy.values.cpu().numpy()[0], self.epsilon
        action, coins = values.argmax(1), self.random.random(len(values))
        exploring = coins < epsilon
        action[exploring] = coins[exploring] / epsilon * values.shape[1]  # below ε, a coin is still uniform
        return torch.from_numpy(action[:, None]).to(policy.values.device)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        figures = super().iterate(stream, progress)
        if figures:
            figures["value"] *= self.unit
        return figures | {"epsilon": self.epsilon}

    def learn(self, progress: float) -> list[Tensors]:
        config, size = self.config, self.config.batch_size
        if self.steps - self.copied_at >= config.target_period:
            self.target.load_state_dict(self.network.state_dict())
            self.copied_at = self.steps
        self.descent.schedule(progress)
        # The target network stands still meanwhile, so one sample and one pass serve several updates.
        group = 1 if self.network.spaces.images else max(1, TARGET_STEPS // (size * config.window))
        records = []
        for done in range(0, config.updates, group):
            windows = self.sample(min(group, config.updates - done) * size)
            windows = windows._replace(inputs=self.network.scales(windows.inputs))
            records += (self._fit_perceptron if self.network.perceptron else self._fit)(windows)
        return records

    def _targets(self, windows: Windows, following: Tensor) -> Tensor:
        """[T, N], from the target network's values [T, N, actions] after each action."""
        best = following.amax(-1).masked_fill_(windows.terminated, 0)
        targets = windows.reward.add(best, alpha=self.config.discount)
        if self.config.td_lambda:  # G unrolls to a discounted sum of the later steps' errors
            targets[:-1] += self.trace @ ((targets[1:] - best[:-1]) * windows.valid[1:])
        return targets

    def _fit(self, windows: Windows) -> list[Tensors]:
        """An update for each batch of these standardised windows."""
        with torch.no_grad():
            targets = self._targets(windows, self.target(windows.inputs, self.burn_in + 1))
        records, size = [], self.config.batch_size
        for start in range(0, targets.shape[1], size):
            batch = slice(start, start + size)
            values = self.network(cut(windows.inputs, (slice(-1), batch)), self.burn_in)
            valid = windows.valid[:, batch]
            values = values.gather(-1, windows.action[:, batch]).squeeze(-1)[valid]
            loss = F.huber_loss(values, targets[:, batch][valid], delta=self.delta)
            records.append(
                {"loss": loss.detach(), "value": values.detach().mean(), "grad_norm": self.descent.step(loss)}
            )
        return records

    @torch.inference_mode()
    def _fit_perceptron(self, windows: Windows) -> list[Tensors]:
        """The same updates as `_fit`, and one record for all."""
        online, target = self.network.perceptron, self.target.perceptron
        assert online and target
        ((before, after),) = windows.inputs.observation.values()
        targets = self._targets(windows, target(after)[-1][None]).T
        values, norms = [], []
        columns = (x.split(self.config.batch_size) for x in (before, windows.action[0], targets))
        for inputs, action, aim in zip(*columns, strict=True):
            values.append(online.differentiate(inputs, action, aim, self.delta))
            norms.append(self.descent.apply())
        taken = torch.cat(values)
        loss = F.huber_loss(taken, targets, delta=self.delta)
        return [{"loss": loss, "value": taken.mean(), "grad_norm": torch.stack(norms).mean()}]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "descent": self.descent.state_dict(),
            "target": self.target.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.descent.load_state_dict(state["descent"])
        self.target.load_state_dict(state["target"])
