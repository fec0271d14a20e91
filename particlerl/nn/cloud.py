"""Weighted states of any types, as one vector that a policy can read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import particlerl as prl

WAVES = 32
WAVE_PARTICLES = 64  # a cosine for each wave and particle would otherwise cost more than the filter
GAIN = 3.0  # of a histogram's unit vector, which would be faint beside the other features


class CloudSummary(nn.Module):
    """Leaves `[B, K, ...]` of finite values, with normalised log-weights `[B, K]`, → `[B, size]`.

    - Of each boolean, its probability.
    - Of each integer, the square root of its histogram over `classes` bins, which wrap around.
    - Of each integer and each real number, its mean and its deviation.
    - Of all real numbers together, the mean of cos(ω·x + φ) at 32 random ω and φ, on 64 resampled particles.
      Those are points of the characteristic function, which tells several modes from a wide one.

    `typical` holds the same leaves as `[N, 1, ...]`. Numbers are measured by their mean and deviation there.
    """

    centre: Tensor
    scale: Tensor
    frequencies: Tensor
    phases: Tensor

    def __init__(self, typical: Sequence[Tensor], classes: int) -> None:
        super().__init__()
        self.classes = classes
        flags, integers, reals = _by_kind(typical)
        numbers = torch.cat([typical[0].new_zeros(len(typical[0]), 1, 0), *integers, *reals], -1).double()
        centre = numbers.mean((0, 1))
        scale = (numbers - centre).square().mean((0, 1)).sqrt()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale.where(scale > 1e-6 * centre.abs(), centre.abs().clamp_min(1)))
        width, waves = _width(reals), WAVES if reals else 0
        lengths = torch.logspace(0, 1, waves) / math.sqrt(max(width, 1))
        self.register_buffer("frequencies", torch.randn(width, waves) * lengths)
        self.register_buffer("phases", math.tau * torch.rand(waves))
        self.size = _width(flags) + classes * _width(integers) + 2 * len(centre) + waves

    def forward(self, leaves: Sequence[Tensor], log_weights: Tensor) -> Tensor:
        flags, integers, reals = _by_kind(leaves)
        weights = as_weights(log_weights)
        # Torch converts bytes with vector instructions, and booleans one by one.
        parts = [2 * (weights[:, None] @ leaf.view(torch.uint8).float())[:, 0] for leaf in flags]
        parts += [GAIN * self._histograms(leaf.long(), weights).sqrt() for leaf in integers]
        if numbers := [leaf.float() for leaf in integers] + reals:
            mean = torch.cat([prl.weighted_mean(leaf, log_weights) for leaf in numbers], -1)
            variance = torch.cat([prl.weighted_variance(leaf, log_weights) for leaf in numbers], -1)
            # A good policy may go far beyond the typical states.
            parts += [((mean - self.centre) / self.scale).asinh(), (3 * variance.sqrt() / self.scale).asinh()]
        if reals:
            parts.append(self._waves(reals, log_weights))
        return torch.cat([part.float() for part in parts], -1)

    def _histograms(self, leaf: Tensor, weights: Tensor) -> Tensor:
        low, high = leaf.aminmax()
        bins = (leaf if low >= 0 and high < self.classes else leaf % self.classes).mT
        counts = weights.new_zeros(*bins.shape[:2], self.classes)
        return counts.scatter_add_(2, bins, weights[:, None].expand_as(bins)).flatten(1)

    def _waves(self, reals: list[Tensor], log_weights: Tensor) -> Tensor:
        drawn = torch.cat(prl.gather(reals, prl.resample(log_weights, WAVE_PARTICLES)), -1)
        own = slice(-drawn.shape[-1], None)
        points = ((drawn - self.centre[own].to(drawn)) / self.scale[own].to(drawn)).float()
        return nn.functional.linear(points, self.frequencies.T, self.phases).cos_().mean(1)


def _by_kind(leaves: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The booleans, the integers and the real numbers, each `[B, K, D]`."""
    kinds: tuple[list[Tensor], list[Tensor], list[Tensor]] = [], [], []
    for leaf in leaves:
        kind = 0 if leaf.dtype is torch.bool else 2 if leaf.is_floating_point() else 1
        kinds[kind].append(leaf.reshape(*leaf.shape[:2], -1))
    return kinds


def _width(leaves: list[Tensor]) -> int:
    return sum(leaf.shape[-1] for leaf in leaves)


def as_weights(log_weights: Tensor) -> Tensor:
    """In float32, and at least 1e-26: a CPU is many times slower on numbers that underflow."""
    return log_weights.float().clamp_min(-60).exp_()
