"""The discriminative particle filter of DPFRL (Ma et al., 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import particlerl as prl
from particlerl.beliefs.base import SEVERAL_PARTICLES, Belief, BeliefOutput, ParticleSettings, Tensors
from particlerl.config import Config, Count, Fraction, setting
from particlerl.envs.inputs import Inputs
from particlerl.nn.encoder import EncoderSettings, InputEncoder
from particlerl.nn.layers import GRUCell, SplitLinear, StateSettings, full_precision, split_mlp
from particlerl.ops.noise import randn
from particlerl.spaces import Spaces


class DiscriminativeSettings(StateSettings, EncoderSettings, ParticleSettings):
    """The discriminative particle filter"""

    layer_size: Count = setting(64, "Width of the layers that encode vectors and score particles.")
    soft_resampling: Fraction = setting(
        0.9, "Ancestors come from this share of the weights, and else uniformly.", when=SEVERAL_PARTICLES
    )


class DiscriminativeFilter(Belief):
    """K GRUs with a Gaussian candidate state, weighed by a learned score instead of a likelihood.

    Ancestors come from q = α W + (1 - α) / K, and the new weight is (W / q)[ancestor] · exp f(h, x),
    so gradients pass through resampling. f has a hidden layer: were it linear, its x part would
    cancel in the normalisation. There is no evidence; only the policy and the value train it.
    """

    settings_class, lacks, capturable = DiscriminativeSettings, ("evidence",), True

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.settings = config.of(DiscriminativeSettings)
        self.feature_size = hidden = self.settings.hidden_size
        self.encoder = InputEncoder(spaces, config)
        self.cell = GRUCell(self.encoder.size, 0, hidden)
        self.spread = SplitLinear(self.encoder.size, hidden, hidden)
        self.score = split_mlp(self.encoder.size, hidden, self.settings.layer_size, 1)

    def initial_state(self, batch: int) -> Tensors:
        shape = (batch, self.settings.particles)
        return {
            "h": torch.zeros(*shape, self.feature_size),
            "log_weights": torch.full(shape, -math.log(self.settings.particles)),
        }

    def draw(self, state: Tensors) -> Tensors:
        softened = self._soften(state["log_weights"])
        return {
            "ancestors": prl.resample(softened, method=self.settings.resampling, check=False),
            "noise": randn(state["h"].shape, softened.dtype, softened.device),
        }

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        context, _, keeps = self.encoder(inputs)
        h, particles = state["h"], []
        for to_cell, to_spread, keep, ancestors, noise in zip(
            self.cell.share(context),
            self.spread.share(context),
            keeps,
            draws["ancestors"],
            draws["noise"],
            strict=True,
        ):
            previous = prl.gather(h, ancestors) * keep
            mean, update = self.cell.propose(to_cell, previous)
            std = F.softplus(self.spread(to_spread, previous) - 2)  # starts near 0.1, so memory survives
            h = self.cell.blend(torch.addcmul(mean, std, noise), update, previous)
            particles.append(h)
        features = torch.stack(particles)

        scores = full_precision(self.score(self.score.share(context), features)).squeeze(-1)
        log_w, weights = state["log_weights"], []
        for score, keep, ancestors in zip(scores, keeps.squeeze(-1), draws["ancestors"], strict=True):
            log_w = prl.normalize(
                keep * prl.gather(log_w - self._soften(log_w), ancestors) + score
            ).log_weights
            weights.append(log_w)
        return BeliefOutput(features, torch.stack(weights), {"h": h, "log_weights": log_w})

    def _soften(self, log_weights: Tensor) -> Tensor:
        share = self.settings.soft_resampling
        if share == 1:
            return log_weights
        return (share * log_weights.exp() + (1 - share) / self.settings.particles).log()
