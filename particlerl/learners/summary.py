"""Summaries of K weighted particles as one vector, for heads that are not linear in the belief.

Each maps features [T, B, K, F] and log-weights [T, B, K] to [T, B, size].
"""

import torch
from torch import Tensor, nn

from particlerl.nn.layers import BatchNorm, OverTime, exact_state, linear


class GRUSummary(nn.Module):
    """DVRL's: the last state of a GRU that runs along the particles, on [features, weight]."""

    def __init__(self, features: int, size: int, batch_norm: bool) -> None:
        super().__init__()
        self.size = size
        self.gru = nn.GRU(features + 1, self.size, batch_first=True)
        for parameter in self.gru.parameters():
            (nn.init.orthogonal_ if parameter.ndim == 2 else nn.init.zeros_)(parameter)
        self.norm = OverTime(*([BatchNorm(self.size)] if batch_norm else []))

    def forward(self, features: Tensor, log_weights: Tensor) -> Tensor:
        particles = torch.cat([features, log_weights.exp().unsqueeze(-1)], dim=-1)
        with exact_state(particles.device):
            _, last = self.gru(particles.flatten(0, 1))
        return self.norm(last[0].unflatten(0, features.shape[:2]))


class MomentSummary(nn.Module):
    """DPFRL's: the mean, and Σ W_k g(v_j · features_k) at learned points v_j."""

    def __init__(self, features: int, points: int, function: str) -> None:
        super().__init__()
        self.size = features + points
        self.points = linear(features, points, 0.5, bias=False)
        self.function = torch.exp if function == "exp" else torch.relu

    def forward(self, features: Tensor, log_weights: Tensor) -> Tensor:
        moments = torch.cat([features, self.function(self.points(features))], dim=-1)
        return (log_weights.exp().unsqueeze(-1) * moments).sum(-2)
