"""A particle filter on a given model of the task, whose particles are hypotheses about its state."""

import math
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

import particlerl as prl
from particlerl.beliefs.base import SEVERAL_PARTICLES, Belief, BeliefOutput, Tensors
from particlerl.config import Config, Count, Fraction, Settings, UsageError, When, setting
from particlerl.envs.fingerprint import is_from_python
from particlerl.envs.inputs import Inputs
from particlerl.envs.laws import count_classes
from particlerl.envs.make import envs_for
from particlerl.envs.model import Dynamics, as_action, make_model, rows_of, with_rows
from particlerl.envs.observations import own_observation
from particlerl.envs.survey import survey
from particlerl.nn.cloud import CloudSummary, as_weights
from particlerl.ops.private import pytree, sequence_number
from particlerl.smc import log_prob
from particlerl.smc.context import drawing_from, surely_finite
from particlerl.smc.model import has
from particlerl.smc.rules import without_dead
from particlerl.smc.shield import shield
from particlerl.smc.trees import map_tensors, named_leaves, tensors, total
from particlerl.spaces import Spaces

CLASSES = 64


def model_of(config: Config) -> Any:
    """A new instance of the run's model: the one that `model` names, or else the environment's own."""
    if config.model:
        return make_model(config.model, config.model_kwargs)
    if not is_from_python(config.env):
        with closing(envs_for(config, 1)) as envs:
            if hasattr(envs.unwrapped, "own_model"):
                return envs.unwrapped.own_model()
    wrapped = " under a --wrapper" if config.wrapper else ""
    raise UsageError(
        f"{config.env}{wrapped} brings no model of its own to filter with: give --model module:Class"
    )


def model_has(method: str) -> When:
    return When(f"a model with a method {method}", lambda config: has(model_of(config), method))


class ModelFilterSettings(Settings):
    """The filter on the task's model"""

    particles: Count = setting(256, "K, the number of particles.")
    ess_threshold: Fraction | None = setting(
        None,
        "Resample when the effective sample size is below this share of K. None means 0.5, or 0 if the "
        "transition has no noise: copies would then never part, and resampling only loses hypotheses.",
        when=SEVERAL_PARTICLES,
    )
    reward_in_filter: bool = setting(True, "Weigh particles by the reward too.", when=model_has("payment"))


class Hypotheses(NamedTuple):
    """What a filter on a model believes. A batch of filters adds a first axis."""

    states: Any  # [K, ...], or the model's pytree of such
    weights: Tensor  # [K], summing to 1


class _Weighed(NamedTuple):
    """Particles `[B, K, ...]` on their way into `step`."""

    x: Any
    log_weights: Tensor
    increments: Tensor


class ModelFilter(Belief):
    """A bootstrap filter on a `particlerl.envs.Model`. After action a, reward r and observation o:

        x ~ transition(x⁻, a)        w = W⁻ · observation(x, a)(o) · payment(x⁻, a, x)(r)

    among the particles for which a was not `terminal`. The evidence of a step is Σ w. Under `flicker`, an
    observation of zeros counts as none.

    The features are one vector: a `CloudSummary`, and the expected `reward` of each `Discrete` action. The
    policy does not train the model, so `track` filters once and leaves that vector among the draws, and a
    replay only reads it.

    If no particle explains a step, the filter starts again from the typical states of a `Survey` that
    explain the observation. If none does, it keeps its particles and ignores the step's evidence.
    """

    settings_class, lacks = ModelFilterSettings, ("parameters", "recurrence", "evidence", "encoder")
    reward_scale: Tensor

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        if config.agent != "filter":
            raise UsageError(f"{config.belief} works only under --agent filter")
        self.settings, self.spaces, self.flicker = config.of(ModelFilterSettings), spaces, config.flicker
        self.model = model_of(config)
        self.dynamics = Dynamics(self.model, any(part.dtype == "float64" for part in spaces.parts("real")))
        self.reads_rewards = self.settings.reward_in_filter and self.dynamics.has("payment")
        discrete = spaces.action.kind == "categorical" and not spaces.action.shape
        self.rated_actions = spaces.action.size if discrete and self.dynamics.has("reward") else 0
        with torch.no_grad(), drawing_from(torch.Generator().manual_seed(0)):
            self._typical, largest_reward, noisy = survey(self.dynamics, spaces)
            listed = [count_classes(law) for _, law in named_leaves(self.model.initial())]
            classes = getattr(self.model, "classes", max(CLASSES, *listed))
            self.summary = CloudSummary(self._features(self._typical), classes)
        self.register_buffer("reward_scale", torch.tensor(largest_reward or 1.0))
        given = self.settings.ess_threshold
        self.threshold = (0.5 if noisy else 0.0) if given is None else given
        self._structure = pytree.tree_structure(self._typical)
        self.feature_size = self.summary.size + self.rated_actions

    def initial_state(self, batch: int) -> Tensors:
        shape = (batch, self.settings.particles)
        x = map_tensors(lambda leaf: leaf[:1].expand(*shape, *leaf.shape[2:]).contiguous(), self._typical)
        return _packed(x, torch.full(shape, -math.log(shape[1])))

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        features, terms = draws["summary"].unsqueeze(2), {name: draws[name] for name in ("bound", "ess")}
        return BeliefOutput(features, features.new_zeros(features.shape[:-1]), state, terms=terms)

    def track(self, inputs: Inputs, state: Tensors) -> tuple[Tensors, Tensors, Tensor]:
        """One step: the next state, its draws `[1, B, ...]`, and the log-evidence `[B]` with its gradient.

        `draws["lost"]` marks the filters whose particles all died. Their evidence counts as 0.
        """
        since, first = sequence_number(), inputs.first[0]
        observation, action = own_observation(self.spaces, inputs.observation), self._action(inputs.action[0])
        starting = first.nonzero()[:, 0]
        cloud = _Weighed(self._states(state), state["log_weights"], state["log_weights"])
        if len(starting) < len(first):
            cloud = self._moved(cloud, action, observation, inputs)
        if len(starting):
            cloud = with_rows(cloud, starting, self._started(rows_of(observation, starting), starting))
        out = prl.step(*cloud, ess_threshold=self.threshold)
        x, log_weights, evidence = out.particles, out.log_weights, out.log_evidence
        if evidence.requires_grad:
            shield([evidence, *tensors(x)], since)
        lost = evidence == -math.inf
        if not surely_finite(evidence):
            if not (evidence < math.inf).all():
                raise FloatingPointError("the model's density of an observation or a reward is NaN or +inf")
            for row in lost.nonzero():
                given = None if first[row] else action[row]
                x = with_rows(x, row, self._recovered(rows_of(x, row), given, rows_of(observation, row)))
            log_weights = log_weights.masked_fill(lost[:, None], -math.log(self.settings.particles))
            evidence = evidence.masked_fill(lost, 0)
        x = without_dead(x, log_weights)
        with torch.no_grad():
            draws = {
                "summary": self._summary(x, log_weights),
                "bound": evidence,
                "ess": out.ess,
                "lost": lost,
            }
        return _packed(x, log_weights), {name: row.detach()[None] for name, row in draws.items()}, evidence

    def hypotheses(self, state: Tensors) -> Hypotheses:
        """Copies of the particles of B filters."""
        return Hypotheses(map_tensors(Tensor.clone, self._states(state)), state["log_weights"].exp())

    def expected_reward(self, state: Tensors, action: Tensor) -> Tensor:
        """Σ W_k reward(x_k, a), `[B]`, for an agent's actions `[B, A]`."""
        return self._mean_reward(self._states(state), as_weights(state["log_weights"]), self._action(action))

    def _moved(self, cloud: _Weighed, action: Tensor, observation: Any, inputs: Inputs) -> _Weighed:
        dynamics, before, log_weights = self.dynamics, cloud.x, cloud.log_weights
        shape = (len(log_weights), self.settings.particles)
        # The steps that end an episode are not scored, so the others are scored given that they did not.
        if (ends := dynamics.terminal(shape, before, action) & ~inputs.first.T).any():
            log_weights = log_weights.masked_fill(ends, -math.inf)
        x, scores, _ = dynamics.move(shape, before, action)
        terms = [scores, self._likelihood(shape, x, action, observation)]
        if self.reads_rewards:
            paid = log_prob(dynamics.payment(shape, before, action, x), inputs.reward.T)
            terms.append(paid if inputs.reward_seen.all() else paid.where(inputs.reward_seen.T, 0))
        return _Weighed(x, log_weights, _sum(terms, log_weights))

    def _started(self, observation: Any, rows: Tensor) -> _Weighed:
        shape = (len(rows), self.settings.particles)
        x, scores, _ = self.dynamics.start(shape, rows)
        log_weights = torch.zeros(shape, device=rows.device)
        return _Weighed(
            x, log_weights, _sum([scores, self._likelihood(shape, x, None, observation)], log_weights)
        )

    def _likelihood(self, shape: tuple[int, int], x: Any, action: Tensor | None, seen: Any) -> Tensor | None:
        if action is None and not self.dynamics.has("first_observation"):
            return None
        terms = self.dynamics.likelihood(shape, x, action, seen)
        return terms.where(seen.reshape(len(seen), -1).any(1, keepdim=True), 0) if self.flicker else terms

    @torch.no_grad()
    def _recovered(self, x: Any, action: Tensor | None, observation: Any) -> Any:
        """Particles of equal weight for one filter, whose own `x` have all died."""
        if action is None and not self.dynamics.has("first_observation"):
            return x
        typical = map_tensors(lambda leaf: leaf.to(self.reward_scale.device), self._typical)
        count = len(tensors(typical)[0])
        given = None if action is None else action.expand(count, *action.shape[1:])
        fits = self.dynamics.likelihood((count, 1), typical, given, observation).T
        if not fits.amax().isfinite():
            return x
        chosen = prl.resample(fits, self.settings.particles)
        return prl.gather(map_tensors(lambda leaf: leaf.transpose(0, 1), typical), chosen)

    def _summary(self, x: Any, log_weights: Tensor) -> Tensor:
        summary = self.summary(self._features(x), log_weights)
        if self.rated_actions:
            weights, first = as_weights(log_weights), int(self.spaces.action.low[0])
            actions = torch.arange(first, first + self.rated_actions, device=weights.device)
            rewards = [
                self._mean_reward(x, weights, a) for a in actions[:, None, None].repeat(1, len(weights), 1)
            ]
            summary = torch.cat([summary, (3 * torch.stack(rewards, -1) / self.reward_scale).asinh()], -1)
        if not surely_finite(summary) and not summary.isfinite().all():
            raise FloatingPointError("the model's states, features or rewards are not finite")
        return summary

    def _mean_reward(self, x: Any, weights: Tensor, action: Tensor) -> Tensor:
        rewards = self.dynamics.reward((len(weights), self.settings.particles), x, action).float()
        return rewards[:, 0].expand(len(weights)) if rewards.shape[1] == 1 else (weights * rewards).sum(-1)

    def _features(self, x: Any) -> list[Tensor]:
        return tensors(self.dynamics.call("features", x) if self.dynamics.has("features") else x)

    def _action(self, action: Tensor) -> Tensor:
        return as_action(self.spaces.action_to_env(action.cpu().numpy()), action.device)

    def _states(self, state: Tensors) -> Any:
        return pytree.tree_unflatten([state[f"x{i}"] for i in range(len(state) - 1)], self._structure)


def _packed(x: Any, log_weights: Tensor) -> Tensors:
    return {f"x{i}": leaf for i, leaf in enumerate(tensors(x))} | {"log_weights": log_weights}


def _sum(terms: list[Tensor | None], like: Tensor) -> Tensor:
    result = total(terms)
    return torch.zeros_like(like) if result is None else result.to(like.dtype).expand_as(like)
