"""A belief with a policy, a value and a prior policy on top."""

import copy
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from particlerl.beliefs import Belief, BeliefOutput, ParticleFilter, Tensors
from particlerl.config import (
    Config,
    Count,
    Fraction,
    Natural,
    Positive,
    Settings,
    UsageError,
    When,
    equals,
    setting,
)
from particlerl.envs.inputs import MASK, Inputs
from particlerl.learners.base import Network
from particlerl.learners.optimizer import track
from particlerl.learners.policy import Mixture, Policy
from particlerl.learners.summary import GRUSummary, MomentSummary
from particlerl.learners.value import Value
from particlerl.ops.private import tree_map
from particlerl.spaces import Spaces


class ActorCriticSettings(Settings):
    """The policy and the value"""

    summary: Literal["mixture", "gru", "moments"] = setting(
        "mixture",
        "Mix one policy per particle, or summarise them first, as DVRL (gru) or DPFRL (moments).",
        trait="encoder",
    )
    hidden_size: Count = setting(
        64,
        "Width of the summary.",
        when=When("--summary gru or moments", lambda c: c.summary != "mixture"),
        trait="encoder",
    )
    moment_function: Literal["exp", "relu"] = setting(
        "exp",
        "The function under the mean: DPFRL's paper, or its code.",
        when=equals("summary", "moments"),
        trait="encoder",
    )
    head_size: Natural = setting(160, "Width of the hidden layers of each; 0 makes them linear.")
    head_layers: Count = setting(
        1, "Their number.", when=When("a --head-size", lambda config: config.head_size)
    )
    initial_std: Positive = setting(
        1.0,
        "Deviation of the policy before training, in half-widths of the action's range.",
        when=When("Box actions", lambda config: config.task.continuous),
    )
    std_speed: Positive = setting(
        1.0,
        "A step of the optimiser moves the logarithm of that deviation this many times as far as a weight.",
        when=When("Box actions", lambda config: config.task.continuous),
    )
    batch_norm: bool = setting(
        False, "Batch norm where DVRL has it, with the statistics of each time step.", trait="parameters"
    )
    joint_optimization: bool = setting(True, "Let their gradients into the belief.", trait="parameters")
    prior: Literal["tracking", "uniform", "none"] = setting(
        "tracking", "The prior policy: a slow copy of the policy, uniform (maximum entropy), or no KL term."
    )
    prior_rate: Fraction = setting(
        0.01,
        "Share of the policy mixed into the prior after each optimiser step.",
        when=When(
            "--prior tracking, and a use for it",
            lambda config: config.prior == "tracking" and (config.kl_coef or config.get("prior_in_weights")),
        ),
    )


class Output(NamedTuple):
    """T steps of B environments."""

    policy: Mixture
    value: Tensor  # [T, B]
    belief: BeliefOutput
    features: Tensor  # what the heads read: the belief's features, or their summary as one particle
    mask: Tensor | None  # of the actions


class ActorCritic(Network):
    """π̄ = Σ W_k π(· | particle k) and V̄ = Σ W_k V(particle k), on any belief.

    `prior` is μ, a copy of the policy's head that gets no gradient and follows it slowly.
    """

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__(belief, spaces, config)
        self.settings = settings = config.of(ActorCriticSettings)
        features = belief.feature_size
        self.summary: GRUSummary | MomentSummary | None = None
        if settings.summary == "gru":
            self.summary = GRUSummary(features, settings.hidden_size, settings.batch_norm)
        elif settings.summary == "moments":
            self.summary = MomentSummary(features, settings.hidden_size, settings.moment_function)
        features = features if self.summary is None else self.summary.size
        self.policy = Policy(
            features,
            spaces.action,
            settings.head_size,
            settings.initial_std,
            settings.head_layers,
            settings.std_speed,
        )
        self.value = Value(features, settings.head_size, settings.head_layers)
        self.prior = (
            copy.deepcopy(self.policy).requires_grad_(False) if settings.prior == "tracking" else None
        )
        # Only a tracking prior differs between particles; any other cancels in the weights.
        if config.get("prior_in_weights") and self.prior is not None:
            if not isinstance(belief, ParticleFilter):
                raise UsageError(f"{config.belief} has no weights for the prior: add --no-prior-in-weights")
            belief.action_prior = self._log_prior

    @property
    def device(self) -> torch.device:
        return self.value.mean.device

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Output:
        with self.autocast():
            belief = self.belief(inputs, state, draws)
            features, log_weights = belief.features, belief.log_weights
            if features.shape != (*log_weights.shape, self.belief.feature_size) or features.ndim != 4:
                raise UsageError(
                    f"{self.config.belief} must return features [T, B, K, {self.belief.feature_size}] and "
                    f"log_weights [T, B, K], not {list(features.shape)} and {list(log_weights.shape)}"
                )
            if not self.settings.joint_optimization:
                features, log_weights = features.detach(), log_weights.detach()
            if self.summary is not None:
                features = self.summary(features, log_weights).unsqueeze(-2)
                log_weights = log_weights.new_zeros(features.shape[:-1])
            return self._heads(belief, features, log_weights, inputs.observation.get(MASK))

    def join(self, outputs: list[Output], inputs: Inputs) -> Output:
        """The outputs of the last of `inputs` as one, with the policy and value that the heads give now."""
        mask = inputs.observation[MASK][-len(outputs) :] if MASK in inputs.observation else None
        columns = [(o.belief._replace(state={}), o.features, o.policy.log_weights) for o in outputs]
        belief, features, log_weights = tree_map(
            lambda *parts: None if parts[0] is None else torch.cat(parts), *columns
        )
        with self.autocast():
            return self._heads(belief._replace(state=outputs[-1].belief.state), features, log_weights, mask)

    def _heads(
        self, belief: BeliefOutput, features: Tensor, log_weights: Tensor, mask: Tensor | None
    ) -> Output:
        policy = self.policy(features, log_weights, mask)
        return Output(policy, self.value(features, log_weights), belief, features, mask)

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        draws = {name: tensor[None] for name, tensor in self.belief.draw(state).items()}
        return self(inputs, state, draws), draws

    def advance(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        """The state from which `forward` goes on after these steps."""
        with self.autocast():
            return self.belief.advance(inputs, state, draws)

    def actor_critic_parameters(self) -> list[nn.Parameter]:
        """Those that the learner's loss trains."""
        return list(self.parameters())

    def prior_policy(self, output: Output) -> Mixture:
        """μ̄ = Σ W_k μ(· | particle k), without gradients."""
        assert self.prior is not None
        with self.autocast():
            return self.prior(output.features.detach(), output.policy.log_weights.detach(), output.mask)

    def update_prior(self) -> None:
        if self.prior is not None:
            track(self.prior, self.policy, self.settings.prior_rate)

    def _log_prior(self, features: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        assert self.prior is not None
        return self.prior(features, features.new_zeros(features.shape[:-1]), mask).component_log_prob(action)
