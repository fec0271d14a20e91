"""The variational particle filter of DVRL (Igl et al., 2018) and of the joint agent (Shvechikov et al.)."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import particlerl as prl
from particlerl.beliefs.base import Belief, BeliefOutput, ParticleSettings, Tensors
from particlerl.config import Config, UsageError, equals, setting
from particlerl.envs.inputs import MASK, Inputs
from particlerl.nn import fused
from particlerl.nn.decoder import ModelSettings, RewardModel, observation_models
from particlerl.nn.encoder import Codes, InputEncoder, has_batch_norm
from particlerl.nn.layers import GRUCell, dense, full_precision, gaussian, split_mlp
from particlerl.ops.noise import randn
from particlerl.spaces import Spaces


class FilterSettings(ModelSettings, ParticleSettings):
    """The particle filter"""

    prior_in_weights: bool = setting(
        False,
        "Weigh particles by the prior policy's probability of the action taken.",
        when=equals("prior", "tracking"),
    )

    def check(self, config: Config) -> None:
        if self.prior_in_weights and config.get("summary", "mixture") != "mixture":
            raise UsageError(
                f"--summary {config.summary} has no policy per particle: add --no-prior-in-weights"
            )


class _Paths(NamedTuple):
    """The particles of one step, each [B, K, ...], or of T steps stacked."""

    parent: Tensor  # the resampled h, before any reset
    q_mean: Tensor
    q_std: Tensor
    code: Tensor  # of z
    h: Tensor


class ParticleFilter(Belief):
    """K particles (z, h), resampled at every step. With h⁻ and z⁻ those of the ancestor:

        z ~ q(· | h⁻, a, r, o)        h = GRU(z, h⁻, a, r, o)
        w = μ(a | z⁻, h⁻) p(r | h⁻, a) p(z | h⁻, a) p(o | h⁻, a, z) / q(z | h⁻, a, r, o)

    and the evidence of a step is the mean of w. The features are [h, code of z]. Without
    `reward_in_filter` r is absent throughout, and without `action_prior` so is μ: that is DVRL.
    An episode's first weights are p(z) p(o | z) / q(z), and the last reward of the episode before
    adds log mean p(r | h⁻, a) to that step's evidence.

    The ancestors are among the draws, so no weight feeds the recurrence, and all densities are
    computed after it for the whole window at once. No gradient passes through the ancestors.
    """

    settings_class, capturable = FilterSettings, True

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.settings = settings = config.of(FilterSettings)
        self.spaces = spaces
        hidden, width, latent = settings.hidden_size, settings.latent_layer_size, settings.latent_size
        self.feature_size = hidden + width
        self.encoder = InputEncoder(spaces, config)
        self.proposal = split_mlp(
            self.encoder.size, hidden, width, 2 * latent, batch_norm=has_batch_norm(config)
        )
        self.transition = split_mlp(settings.action_layer_size, hidden, width, 2 * latent)
        self.embed = nn.Sequential(*dense(latent, width))
        self.cell = GRUCell(self.encoder.size, width, hidden)
        self.emissions: Any = nn.ModuleDict(observation_models(self.feature_size, spaces, config))
        self.reward = RewardModel(hidden, config) if settings.reward_in_filter else None
        # (features [T, B, K, F], action [T, B, A], its mask) → log μ [T, B, K]. The policy's owner sets it.
        self.action_prior: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None

    def initial_state(self, batch: int) -> Tensors:
        shape = (batch, self.settings.particles)
        state = {
            "h": torch.zeros(*shape, self.settings.hidden_size),
            "code": torch.zeros(*shape, self.settings.latent_layer_size),
            "log_weights": torch.full(shape, -math.log(self.settings.particles)),
        }
        if self.action_prior is not None and self.spaces.maskable:  # μ needs the mask of the step before
            state[MASK] = torch.ones(batch, self.spaces.action.size, dtype=torch.bool)
        return state

    def draw(self, state: Tensors) -> Tensors:
        log_weights = state["log_weights"]
        return {
            # Non-finite weights reach the loss, whose check names their cause.
            "ancestors": prl.resample(log_weights, method=self.settings.resampling, check=False),
            "noise": randn(
                (*log_weights.shape, self.settings.latent_size), log_weights.dtype, log_weights.device
            ),
        }

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        codes = self.encoder(inputs)
        paths = self._propagate(codes, state, draws)
        features = torch.cat([paths.h, paths.code], dim=-1)
        keep = codes.keep.squeeze(-1)
        action, previous, source = self._conditions(codes, paths)

        p_mean, p_std = gaussian(self.transition(self.transition.share(action), previous))
        _, log_w = prl.sample_proposal(paths.q_mean, paths.q_std, p_mean, p_std, noise=draws["noise"])
        seen = (model.log_prob(action, source, inputs.observation[x]) for x, model in self.emissions.items())
        factors = {"bound_observation": reduce(torch.add, seen)}
        earlier, latest = _masks(inputs, state)
        if self.action_prior is not None:
            before = torch.cat([torch.cat([state["h"], state["code"]], dim=-1)[None], features[:-1]])
            log_prior = self.action_prior(before, inputs.action, earlier)
            factors["bound_prior"] = keep * prl.gather(log_prior, draws["ancestors"])

        log_count = math.log(self.settings.particles)
        closing: Tensor | float = 0.0
        if self.reward is not None:
            log_reward = self.reward.log_prob(codes.action, paths.parent, inputs.reward)
            log_reward = log_reward * inputs.reward_seen.unsqueeze(-1)
            factors["bound_reward"] = keep * log_reward
            closing = inputs.first * (prl.normalize(log_reward).log_sum - log_count)

        weights = prl.normalize(sum(factors.values(), log_w))
        state = {"h": paths.h[-1], "code": paths.code[-1], "log_weights": weights.log_weights[-1]} | latest
        evidence = weights.log_sum - log_count + closing
        terms = _terms(factors, weights.log_weights, closing, evidence) if torch.is_grad_enabled() else None
        return BeliefOutput(features, weights.log_weights, state, evidence, terms)

    def advance(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        """The particles without their weights, which `forward` does not read.

        On a CPU, where shapes may depend on data, only the particles that have offspring are moved.
        """
        survivors: list[Tensor] = []
        if fused.applies(state["h"]):
            survivors, ancestors = _genealogy(draws["ancestors"])
            draws = draws | {"ancestors": ancestors}
        *_, last = self._steps(self.encoder(inputs), state, draws, survivors)
        return {"h": last.h, "code": last.code} | _masks(inputs, state)[1]

    def reconstruct(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        """Each particle's mean of each image, or of its `foreground`: [T, B, K, C, H, W] in [0, 1]."""
        codes = self.encoder(inputs)
        action, _, source = self._conditions(codes, self._propagate(codes, state, draws))
        return {key: self.emissions[key].mean(action, source) for key in self.spaces.images}

    def _propagate(self, codes: Codes, state: Tensors, draws: Tensors) -> _Paths:
        return _Paths(
            *(torch.stack(column) for column in zip(*self._steps(codes, state, draws), strict=True))
        )

    def _steps(
        self, codes: Codes, state: Tensors, draws: Tensors, survivors: Sequence[Tensor] = ()
    ) -> Iterator[_Paths]:
        """A step that has `survivors` [B, M] moves those particles alone."""
        shared = self.proposal.share(codes.context), self.cell.share(codes.context)
        h = state["h"]
        for to_proposal, to_cell, keep, ancestors, noise, moved in zip_longest(
            *shared, codes.keep, draws["ancestors"], draws["noise"], survivors
        ):
            parent = prl.gather(h, ancestors)
            previous = parent * keep
            if moved is None:
                proposed = self.proposal(to_proposal, previous)
            else:
                proposed = self.proposal.for_some(to_proposal, previous, moved)
                previous, noise = prl.gather((previous, noise), moved)
            mean, std = gaussian(proposed)
            code = full_precision(self.embed(torch.addcmul(mean, std, noise)))
            h = self.cell(to_cell, previous, code)
            yield _Paths(parent, mean, std, code, h)

    @staticmethod
    def _conditions(codes: Codes, paths: _Paths) -> tuple[Tensor, Tensor, Tensor]:
        """What the model conditions on: the action's code and h⁻, zero at a reset, and [h⁻, code of z]."""
        previous = paths.parent * codes.keep
        return codes.action * codes.keep.squeeze(-1), previous, torch.cat([previous, paths.code], dim=-1)


@torch.no_grad()
def _terms(factors: Tensors, log_weights: Tensor, closing: Tensor | float, evidence: Tensor) -> Tensors:
    """The weighted mean of each log-factor of w, and the KL term, by which their sum exceeds the evidence.

    Since log mean w = Σ W log w - KL(W ‖ uniform), that term is Σ W log q(z) / p(z) + KL(W ‖ uniform).
    """
    weights = log_weights.exp()
    terms = {name: (weights * factor).sum(-1) for name, factor in factors.items()}
    if "bound_reward" in terms:
        terms["bound_reward"] += closing
    return terms | {"bound_kl": sum(terms.values(), -evidence)}


def _masks(inputs: Inputs, state: Tensors) -> tuple[Tensor | None, Tensors]:
    """If the state keeps a mask: the one under which each of the inputs' actions was chosen, and the next."""
    if MASK not in state:
        return None, {}
    masks = inputs.observation.get(MASK, torch.ones_like(state[MASK]).expand(len(inputs.first), -1, -1))
    return torch.cat([state[MASK][None], masks[:-1]]), {MASK: masks[-1]}


def _genealogy(ancestors: Tensor) -> tuple[list[Tensor], Tensor]:
    """From ancestors [T, B, K]: the particles with offspring of each step but the last, and the ancestors
    as positions among those. Rows with fewer than the most are filled up with childless particles.
    """
    later = ancestors[1:]
    fertile = torch.zeros_like(later).scatter_(-1, later, 1)
    order, counts = fertile.argsort(dim=-1, descending=True, stable=True), fertile.sum(-1).amax(-1)
    survivors = [step[:, :count] for step, count in zip(order, counts.tolist(), strict=True)]
    return survivors, torch.cat([ancestors[:1], (fertile.cumsum(-1) - 1).gather(-1, later)])
