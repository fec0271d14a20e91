"""VRM (Han, Doya and Tani, 2020): soft actor-critic on the states of two variational recurrent models."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from particlerl.beliefs import Belief, BeliefOutput, Tensors, VariationalRNN
from particlerl.config import Config, Count, Fraction, Positive, Settings, UsageError, setting
from particlerl.envs.inputs import Inputs
from particlerl.envs.stream import Stream
from particlerl.learners.base import Runtime, finite_means
from particlerl.learners.off_policy import (
    OffPolicyLearner,
    OffPolicyNetwork,
    Output,
    ReplaySettings,
    Scales,
    cut,
)
from particlerl.learners.optimizer import Optimizer, OptimizerSettings, track
from particlerl.learners.replay import Windows
from particlerl.nn.layers import dense, full_precision, linear
from particlerl.spaces import Spaces

LOG_STD_RANGE = (-5.0, 2.0)
PRETRAINING_CHUNK = 20  # updates, after which the loop may save or stop


class SACSettings(Settings):
    """Soft actor-critic, and the training of its model"""

    head_size: Count = setting(64, "Width of the two hidden layers of the policy and of each critic.")
    entropy_coef: Positive = setting(0.02, "The first weight of the entropy bonus, which is then tuned.")
    target_rate: Fraction = setting(0.005, "Share of the critics mixed into their targets after each step.")
    pretraining: Count = setting(1000, "Updates of the model before its first impression is frozen.")
    model_updates: Count = setting(1, "Updates of the model after each rollout.")
    model_learning_rate: Positive = setting(3e-3, "The step size for the model.")


class SquashedGaussian(NamedTuple):
    """The law of tanh(u), with u ~ N(mean, std²), over [..., A]."""

    mean: Tensor
    log_std: Tensor

    def greedy(self) -> Tensor:
        return self.mean.tanh()

    def sample(self) -> Tensor:
        return self.draw()[0]

    def draw(self) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and its log-density [...]."""
        noise = torch.randn_like(self.mean)
        u = torch.addcmul(self.mean, self.log_std.exp(), noise)
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), finite for every u
        return u.tanh(), -(noise.square() / 2 + math.log(2 * math.pi) / 2 + self.log_std + log_slope).sum(-1)


class Critics(nn.Module):
    """Two Q-networks with two hidden layers each, stacked so that they run as one."""

    def __init__(self, features: int, actions: int, width: int) -> None:
        super().__init__()
        self.sizes = [features, actions]
        shapes = (features + actions, width), (width, width), (width, 1)
        twins = [[nn.Linear(*shape) for _ in range(2)] for shape in shapes]
        self.weights = nn.ParameterList(torch.stack([x.weight.T for x in pair]) for pair in twins)
        self.biases = nn.ParameterList(torch.stack([x.bias[None] for x in pair]) for pair in twins)

    def forward(self, features: Tensor, action: Tensor, proposed: Tensor | None = None) -> list[Tensor]:
        """Q [2, N] of `action`; and of `proposed`, with gradients for that action alone."""
        to_features, to_action = self.weights[0].split(self.sizes, dim=1)
        shared = torch.baddbmm(self.biases[0], features.expand(2, -1, -1), to_features)
        parts = [shared, to_action, self.biases[1], self.weights[1], self.biases[2], self.weights[2]]
        values = [self._finish(action, *parts)]
        if proposed is not None:
            values.append(self._finish(proposed, *(part.detach() for part in parts)))
        return values

    @staticmethod
    def _finish(action: Tensor, shared: Tensor, to_action: Tensor, *layers: Tensor) -> Tensor:
        x = torch.baddbmm(shared, action.expand(2, -1, -1), to_action)
        for bias, weight in zip(layers[::2], layers[1::2], strict=True):
            x = torch.baddbmm(bias, x.relu_(), weight)
        return full_precision(x).squeeze(-1)


class SoftActorCritic(OffPolicyNetwork):
    """A policy and two critics on [h of the model, h of its first impression, the vector observation].

    The first impression is a frozen copy of the model, with the scales that it was trained on.
    """

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__(belief, spaces, config)
        settings = config.of(SACSettings)
        action, width = spaces.action, settings.head_size
        if action.kind != "real" or not action.bounded.all():
            kind = "an unbounded Box" if action.kind == "real" else "discrete ones"
            raise UsageError(f"{config.agent} squashes its actions into a Box with finite bounds, not {kind}")
        if not isinstance(belief, VariationalRNN):
            raise UsageError(f"{config.agent} needs a subclass of VariationalRNN, not {config.belief}")
        self.first_scales, self.first_belief = copy.deepcopy(self.scales), copy.deepcopy(belief)
        self.first_belief.requires_grad_(False)
        size = 2 * belief.feature_size + spaces.vector_size
        self.actor = nn.Sequential(
            *dense(size, width), *dense(width, width), linear(width, 2 * action.size, 0.01)
        )
        self.critics = Critics(size, action.size, width)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.entropy_coef)))

    def initial_state(self, batch: int) -> Tensors:
        """Of both models, [B, 2, ...]."""
        return {
            name: torch.stack([tensor] * 2, dim=1) for name, tensor in super().initial_state(batch).items()
        }

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        belief = self.read(inputs, state)
        return Output(self.policy(belief.features.squeeze(2)), belief), {}

    @torch.no_grad()
    def read(self, inputs: Inputs, state: Tensors) -> BeliefOutput:
        """What the policy and the critics are given, from raw inputs."""
        models = (self.scales, self.belief), (self.first_scales, self.first_belief)
        new, old = (
            self._run(*model, inputs, {name: both[:, i] for name, both in state.items()})
            for i, model in enumerate(models)
        )
        vector = self.first_scales(inputs).observation.get("vector", new.features[:, :, 0, :0])
        features = torch.cat([new.features, old.features, vector.unsqueeze(2)], dim=-1)
        state = {name: torch.stack([new.state[name], old.state[name]], dim=1) for name in state}
        return BeliefOutput(features, new.log_weights, state)

    def policy(self, features: Tensor) -> SquashedGaussian:
        with self.autocast():
            mean, log_std = full_precision(self.actor(features)).chunk(2, dim=-1)
        return SquashedGaussian(mean, log_std.clamp(*LOG_STD_RANGE))

    def bound(self, windows: Windows, burn_in: int) -> Tensors:
        """The model's mean ELBO and its terms, over the steps after the burn-in that are not padding."""
        inputs, state = windows.inputs, super().initial_state(windows.valid.shape[1])
        if burn_in:
            with torch.no_grad():
                state = self._run(self.scales, self.belief, cut(inputs, slice(burn_in)), state).state
        inputs = cut(inputs, slice(burn_in, None))
        # A last reward is scored in the window that holds its episode, not in one that opens after it.
        first, seen = torch.cat([inputs.first[:1], windows.terminated]), inputs.reward_seen & ~inputs.first
        belief = self._run(self.scales, self.belief, inputs._replace(first=first, reward_seen=seen), state)
        assert belief.log_evidence is not None
        valid = torch.cat([windows.valid[:1], windows.valid])
        terms = {"bound": belief.log_evidence} | (belief.terms or {})
        return {name: term[valid].mean() for name, term in terms.items()}

    def freeze_first_impression(self) -> None:
        self.first_scales.load_state_dict(self.scales.state_dict())
        self.first_belief.load_state_dict(self.belief.state_dict())

    def _run(self, scales: Scales, belief: Belief, inputs: Inputs, state: Tensors) -> BeliefOutput:
        noise = inputs.reward.new_empty(*inputs.first.shape, self.config.latent_size).normal_()
        with self.autocast():
            return belief(scales(inputs), state, {"noise": noise})


class Transitions(NamedTuple):
    """N steps, each from the features that the models gave it."""

    features: Tensor  # [N, F]
    action: Tensor  # [N, A]
    reward: Tensor  # [N]
    terminated: Tensor  # [N] bool
    following: Tensor  # [N, F]


class SACLearner(OffPolicyLearner):
    """Trains the model by its ELBO alone, and SAC (Haarnoja et al., 2018) on the models' features.

    After the warm-up, `pretraining` updates of the model come before any more steps. A copy of the model is
    then frozen, while the other goes on learning. SAC, with two critics and a tuned temperature, reads the
    states of both and the vector observation, and sends them no gradient.
    """

    network_class, parts = SoftActorCritic, (SACSettings, ReplaySettings, OptimizerSettings)
    COUNTERS = (*OffPolicyLearner.COUNTERS, "pretrained")

    def __init__(self, network: SoftActorCritic, config: Config, runtime: Runtime) -> None:
        super().__init__(network, config, runtime)
        self.sac = config.of(SACSettings)
        self.target = copy.deepcopy(network.critics).requires_grad_(False)
        control = [*network.actor.parameters(), *network.critics.parameters(), network.log_temperature]
        self.optimizer = Optimizer(control, config, runtime)
        self.model_optimizer = Optimizer(
            network.belief.parameters(), config, runtime, self.sac.model_learning_rate
        )
        self.pretrained = 0

    @property
    def trained(self) -> bool:
        return bool(self.optimizer.optimizers[0].state)

    def explore(self, policy: SquashedGaussian) -> Tensor:
        return policy.sample()[0] if self.warm else torch.empty_like(policy.mean[0]).uniform_(-1, 1)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        if not self.warm:
            self.collect(stream)
            return {}
        if count := min(PRETRAINING_CHUNK, self.sac.pretraining - self.pretrained):
            figures = finite_means([self.update_model() for _ in range(count)])
            self.pretrained += count
            self.network.freeze_first_impression()
            return figures
        return super().iterate(stream, progress)

    def learn(self, progress: float) -> list[Tensors]:
        settings = self.settings
        self.optimizer.schedule(progress)
        self.model_optimizer.schedule(progress)
        model = [self.update_model() for _ in range(self.sac.model_updates)][-1]
        # The models stand still meanwhile, so one pass serves all updates, and each mixes all the windows.
        steps = self.transitions(self.sample(settings.updates * settings.batch_size))
        picks = np.resize(
            self.random.permutation(len(steps.reward)),
            (settings.updates, settings.batch_size * settings.window),
        )
        batches = torch.from_numpy(picks).to(self.network.device)
        return [model | self.update(Transitions(*(column[rows] for column in steps))) for rows in batches]

    def transitions(self, windows: Windows) -> Transitions:
        """The steps that are not padding."""
        state = self.network.initial_state(windows.valid.shape[1])
        features = self.network.read(windows.inputs, state).features[self.burn_in :, :, 0]
        columns = features[:-1], windows.action, windows.reward, windows.terminated, features[1:]
        return Transitions(*(column[windows.valid] for column in columns))

    def losses(self, steps: Transitions) -> Tensors:
        """With a and a' drawn from π, temperature α and A action entries, the means of

            critic_loss = (Q_i(s, taken) - r - γ (min Q⁻(s', a') - α log π(a' | s')))², over both critics
            policy_loss = α log π(a | s) - min Q(s, a)
            temperature_loss = log α · (-log π(a | s) + A)

        Each sends gradients to its own parameters alone. At a termination the target is r.
        """
        network = self.network
        temperature = network.log_temperature.detach().exp()
        with network.autocast():
            with torch.no_grad():
                action, log_prob = network.policy(steps.following).draw()
                value = self.target(steps.following, action)[0].amin(0) - temperature * log_prob
                target = steps.reward + self.settings.discount * value.masked_fill_(steps.terminated, 0)
            action, log_prob = network.policy(steps.features).draw()
            taken, proposed = network.critics(steps.features, steps.action, action)
        entropy = -log_prob.mean()
        return {
            "critic_loss": (taken - target).square().mean(),
            "policy_loss": -temperature * entropy - proposed.amin(0).mean(),
            "temperature_loss": network.log_temperature * (entropy.detach() + action.shape[-1]),
            "entropy": entropy,
            "temperature": temperature,
        }

    def update(self, steps: Transitions) -> Tensors:
        terms = self.losses(steps)
        terms["grad_norm"] = self.optimizer.step(
            terms["critic_loss"] + terms["policy_loss"] + terms.pop("temperature_loss")
        )
        track(self.target, self.network.critics, self.sac.target_rate)
        return {name: term.detach() for name, term in terms.items()}

    def update_model(self) -> Tensors:
        terms = self.network.bound(self.sample(self.settings.batch_size), self.burn_in)
        terms["model_grad_norm"] = self.model_optimizer.step(-terms["bound"])
        return {name: term.detach() for name, term in terms.items()}

    def inherit(self, state: dict[str, Any]) -> None:
        super().inherit(state)
        self.pretrained = min(state["pretrained"], self.sac.pretraining)  # the first impression stays

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name).state_dict() for name in ("target", "optimizer", "model_optimizer")}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name in ("target", "optimizer", "model_optimizer"):
            getattr(self, name).load_state_dict(state[name])
