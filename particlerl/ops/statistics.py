"""Summaries of weighted particles.

Each takes particles `[..., K, *event]`, or a pytree of them, and unnormalised log-weights `[..., K]`, and
treats every element of the event by itself. A dead particle counts for nothing even if its value is NaN. A
row with NaN, +inf or no mass gives NaN. Results are float32, or float64 if an argument is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import check_log_weights, check_particles
from particlerl.ops.gather import gather
from particlerl.ops.normalize import normalize
from particlerl.ops.outputs import compute_dtype
from particlerl.ops.require import require
from particlerl.ops.resample import resample

_ELEMENTS_AT_ONCE = 2**17


def weighted_mean(particles: Any, log_weights: Tensor) -> Any:
    """Σ W_k x_k, `[..., *event]`. Differentiable in both arguments."""
    return _moment(particles, log_weights, central=False)


def weighted_variance(particles: Any, log_weights: Tensor) -> Any:
    """Σ W_k (x_k - mean)², `[..., *event]`. Differentiable in both arguments."""
    return _moment(particles, log_weights, central=True)


def weighted_quantile(particles: Any, log_weights: Tensor, q: float | Sequence[float] | Tensor) -> Any:
    """The smallest live particle whose cumulative weight reaches `q`, with no interpolation.

    A number `q` gives `[..., *event]`, and Q of them give `[Q, ..., *event]`. Differentiable in `particles`.
    """
    axis = len(check_log_weights(log_weights)) - 1
    levels = torch.as_tensor(q, dtype=torch.float64)
    if levels.ndim > 1:
        raise ValueError(f"q must be a number or have one axis, not shape {list(levels.shape)}")
    require((levels >= 0) & (levels <= 1), "q must lie in [0, 1]")
    # From the largest particle down, the quantile is the first whose cumulative weight is strictly above
    # 1 - q: the inverse CDF that resampling uses. The nudge keeps a tie, such as 0.1 of 10, a tie.
    probes = ((1 - levels.flatten()) * (1 + 2**-40)).clamp(max=1 - 2**-53).to(log_weights.device)

    def quantile(values: Tensor) -> Tensor:
        values, order = values.movedim(axis, -1).sort(descending=True)
        sorted_log_weights = _align(log_weights, values).movedim(axis, -1).expand_as(order).gather(-1, order)
        uniforms = probes.expand(*values.shape[:-1], -1)
        picks = resample(
            sorted_log_weights, len(probes), method="multinomial", uniforms=uniforms, check=False
        )
        bad = ~sorted_log_weights.amax(-1).isfinite() | (
            values.isnan() & (sorted_log_weights > -math.inf)
        ).any(-1)
        result = gather(values, picks).masked_fill(bad[..., None], math.nan).movedim(-1, 0)
        return result if levels.ndim else result[0]

    return _each_leaf(quantile, particles, log_weights)


def _moment(particles: Any, log_weights: Tensor, central: bool) -> Any:
    axis = len(check_log_weights(log_weights)) - 1
    weights = normalize(log_weights).log_weights.exp()
    # The rounding of log W, which grows with log K, would otherwise scale every estimate.
    total = weights.sum(-1, keepdim=True)
    empty = total == 0
    weights = weights / total.masked_fill(empty, 1)

    def moment(values: Tensor) -> Tensor:
        # On a CPU, temporaries that outgrow the cache cost several times the arithmetic.
        in_pieces = values.is_cpu and not torch.compiler.is_compiling()
        count = min(weights.shape[-1], values.numel() // _ELEMENTS_AT_ONCE + 1) if in_pieces else 1
        pieces = list(zip(_align(weights, values).chunk(count, axis), values.chunk(count, axis), strict=True))

        def average(function: Callable[[Tensor], Tensor]) -> Tensor:
            sums = [(w * function(x.where(w != 0, 0))).sum(axis, keepdim=True) for w, x in pieces]
            return sums[0] if len(sums) == 1 else torch.stack(sums).sum(0)

        result = mean = average(lambda x: x)
        if central:
            result = average(lambda x: (x - mean).square())
        return result.masked_fill(_align(empty, values), math.nan).squeeze(axis)

    return _each_leaf(moment, particles, log_weights)


def _align(weights: Tensor, values: Tensor) -> Tensor:
    return weights[(..., *[None] * (values.ndim - weights.ndim))]


def _each_leaf(summary: Callable[[Tensor], Tensor], particles: Any, log_weights: Tensor) -> Any:
    shape = log_weights.shape
    leaves, rebuild = check_particles(particles, shape[:-1], shape[-1], "log_weights", log_weights)
    if any(leaf.is_complex() for leaf in leaves):
        raise TypeError("particles must be real: use torch.view_as_real")
    return rebuild([summary(leaf.to(compute_dtype(leaf, log_weights))) for leaf in leaves])
