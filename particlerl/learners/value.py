"""The value of a belief, and estimates of the advantage of an action."""

import torch
from torch import Tensor, nn

from particlerl.nn.layers import full_precision, head


class Value(nn.Module):
    """Σ W_k V(particle k), in the units of the reward.

    The head predicts (value - mean) / std. `rescale` moves these two and corrects the head, so that
    no prediction changes (PopArt; van Hasselt et al., 2016).
    """

    RATE = 0.05
    mean: Tensor
    std: Tensor
    updates: Tensor

    def __init__(self, features: int, hidden: int, layers: int = 1) -> None:
        super().__init__()
        self.net = head(features, hidden, 1, 0.0, layers)  # a first value of 0 suits every scale of reward
        for name, start in (("mean", 0.0), ("std", 1.0), ("updates", 0.0)):
            self.register_buffer(name, torch.tensor(start))

    def forward(self, features: Tensor, log_weights: Tensor) -> Tensor:
        values = full_precision(self.net(features)).squeeze(-1)
        return self.mean + self.std * (log_weights.exp() * values).sum(-1)

    @torch.no_grad()
    def rescale(self, targets: Tensor) -> None:
        # Squares are taken in float64, where those of any reward neither overflow nor vanish.
        targets, old_mean, old_std = targets.double(), self.mean.double(), self.std.double()
        rate = (1 / self.updates.add_(1)).clamp_min(self.RATE)
        shift = targets.mean() - old_mean
        mean = old_mean + rate * shift
        variance = (1 - rate) * (old_std**2 + rate * shift**2) + rate * targets.var(correction=0)
        std = torch.maximum(variance.sqrt(), 1e-3 * mean.abs()).clamp_min(1e-30)
        weight, bias = self.net[-1].parameters()
        weight.mul_(old_std / std)
        bias.copy_((old_std * bias + old_mean - mean) / std)
        self.mean.copy_(mean)
        self.std.copy_(std)


def generalized_advantages(errors: Tensor, ended: Tensor, decay: float) -> Tensor:
    """A_t = δ_t + decay · A_{t+1} within an episode, from one-step errors δ [T, B]; decay is γ λ."""
    advantages = errors.clone()
    for t in reversed(range(len(errors) - 1)):
        advantages[t] += advantages[t + 1] * ~ended[t] * decay
    return advantages


def average_advantages(errors: Tensor, ended: Tensor, discount: float) -> Tensor:
    """The mean of the n-step advantages, over every n up to the end of the episode or the rollout.

    With N_t such horizons, δ_t is in all of them, so their sum is S_t = N_t δ_t + γ S_{t+1}.
    """
    horizons = generalized_advantages(torch.ones_like(errors), ended, 1.0)
    return generalized_advantages(horizons * errors, ended, discount) / horizons
