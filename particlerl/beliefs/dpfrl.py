"""The discriminative particle filter of DPFRL (Ma et al., 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import particlerl as prl
from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.encoder import InputEncoder
from particlerl.beliefs.layers import GRUCell, SplitLinear, full_precision, split_mlp
from particlerl.config import Config
from particlerl.inputs import Inputs
from particlerl.ops.noise import randn
from particlerl.spaces import Spaces


class DiscriminativeFilter(Belief):
    """K GRUs with a Gaussian candidate state, weighed by a learned score instead of a likelihood.

    Ancestors come from q = α W + (1 - α) / K, and the new weight is (W / q)[ancestor] · exp f(h, x),
    so gradients pass through resampling. f has a hidden layer: were it linear, its x part would
    cancel in the normalisation. There is no evidence; only the policy and the value train it.
    """

    capturable = True

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.config = config
        self.feature_size = hidden = config.hidden_size
        self.encoder = InputEncoder(spaces, config)
        self.cell = GRUCell(self.encoder.size, 0, hidden)
        self.spread = SplitLinear(self.encoder.size, hidden, hidden)
        self.score = split_mlp(self.encoder.size, hidden, config.layer_size, 1)

    def initial_state(self, batch: int) -> Tensors:
        shape = (batch, self.config.particles)
        return {
            "h": torch.zeros(*shape, self.feature_size),
            "log_weights": torch.full(shape, -math.log(self.config.particles)),
        }

    def draw(self, state: Tensors) -> Tensors:
        softened = self._soften(state["log_weights"])
        return {
            "ancestors": prl.resample(softened, method=self.config.resampling, check=False),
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
        share = self.config.soft_resampling
        if share == 1:
            return log_weights
        return (share * log_weights.exp() + (1 - share) / self.config.particles).log()
