"""A belief with a policy, a value and a prior policy on top."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from particlerl.beliefs import Belief, BeliefOutput, ParticleFilter, Tensors
from particlerl.config import Config, UsageError
from particlerl.inputs import Inputs
from particlerl.learners.optimizers import track
from particlerl.learners.policy import Mixture, Policy
from particlerl.learners.summary import SUMMARIES
from particlerl.learners.value import Value
from particlerl.spaces import Spaces


class Output(NamedTuple):
    """T steps of B environments."""

    policy: Mixture
    value: Tensor  # [T, B]
    belief: BeliefOutput
    features: Tensor  # what the heads read: the belief's features, or their summary as one particle


class ActorCritic(nn.Module):
    """π̄ = Σ W_k π(· | particle k) and V̄ = Σ W_k V(particle k), on any belief.

    `prior` is μ, a copy of the policy's head that gets no gradient and follows it slowly.
    """

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.belief, self.config = belief, config
        summary = SUMMARIES.get(config.summary)
        self.summary = summary(belief.feature_size, config) if summary else None
        features = belief.feature_size if self.summary is None else self.summary.size
        self.policy = Policy(features, spaces.action, config)
        self.value = Value(features, config.head_size)
        self.prior = copy.deepcopy(self.policy).requires_grad_(False) if config.prior == "tracking" else None
        # Only a tracking prior differs between particles; any other cancels in the weights.
        if config.prior_in_weights and self.prior is not None:
            if not isinstance(belief, ParticleFilter):
                raise UsageError(f"{config.belief} has no weights for the prior: add --no-prior-in-weights")
            belief.action_prior = self._log_prior

    @property
    def device(self) -> torch.device:
        return self.value.mean.device

    def initial_state(self, batch: int) -> Tensors:
        return {name: tensor.to(self.device) for name, tensor in self.belief.initial_state(batch).items()}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Output:
        with self.autocast():
            belief = self.belief(inputs, state, draws)
            features, log_weights = belief.features, belief.log_weights
            if features.shape != (*log_weights.shape, self.belief.feature_size) or features.ndim != 4:
                raise UsageError(
                    f"{self.config.belief} must return features [T, B, K, {self.belief.feature_size}] and "
                    f"log_weights [T, B, K], not {list(features.shape)} and {list(log_weights.shape)}"
                )
            if not self.config.joint_optimization:
                features, log_weights = features.detach(), log_weights.detach()
            if self.summary is not None:
                features = self.summary(features, log_weights).unsqueeze(-2)
                log_weights = log_weights.new_zeros(features.shape[:-1])
            return self._heads(belief, features, log_weights)

    def join(self, outputs: list[Output]) -> Output:
        """Consecutive outputs as one, with the policy and the value that the heads give now."""
        columns = [(o.belief._replace(state={}), o.features, o.policy.log_weights) for o in outputs]
        belief, features, log_weights = tree_map(
            lambda *parts: None if parts[0] is None else torch.cat(parts), *columns
        )
        with self.autocast():
            return self._heads(belief._replace(state=outputs[-1].belief.state), features, log_weights)

    def _heads(self, belief: BeliefOutput, features: Tensor, log_weights: Tensor) -> Output:
        return Output(self.policy(features, log_weights), self.value(features, log_weights), belief, features)

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        """One step with fresh draws, and those draws, [1, B, ...]."""
        draws = {name: tensor[None] for name, tensor in self.belief.draw(state).items()}
        return self(inputs, state, draws), draws

    def advance(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        """The state from which `forward` goes on after these steps."""
        with self.autocast():
            return self.belief.advance(inputs, state, draws)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.precision == "bfloat16")

    def prior_policy(self, output: Output) -> Mixture:
        """μ̄ = Σ W_k μ(· | particle k), without gradients."""
        assert self.prior is not None
        with self.autocast():
            return self.prior(output.features.detach(), output.policy.log_weights.detach())

    def update_prior(self) -> None:
        if self.prior is not None:
            track(self.prior, self.policy, self.config.prior_rate)

    def _log_prior(self, features: Tensor, action: Tensor) -> Tensor:
        assert self.prior is not None
        return self.prior(features, features.new_zeros(features.shape[:-1])).component_log_prob(action)
