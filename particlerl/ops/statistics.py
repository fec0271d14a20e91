"""Summaries of weighted particles.

Each takes particles `[..., K, *event]`, or a pytree of them, and unnormalised log-weights `[..., K]`. All but
the covariance treat every element of the event by itself. A dead particle counts for nothing even if its
value is NaN. A row with NaN, +inf or no mass gives NaN. Results are float32, or float64 if an argument is.
A moment overflows only if its own value does, but in float32 a weight below e^-86 of the largest may count
as zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.caches import is_cache
from particlerl.ops.checks import FLOATS, check_log_weights, check_particles, flatten
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors, is_plain
from particlerl.ops.gather import leaf_gradients
from particlerl.ops.normalize import normalize
from particlerl.ops.outputs import compute_dtype
from particlerl.ops.require import require


def weighted_mean(particles: Any, log_weights: Tensor) -> Any:
    """Σ W_k x_k, `[..., *event]`. Differentiable in both arguments."""
    return _each_leaf(lambda values: _moment(log_weights, values, False)[0], particles, log_weights)


def weighted_variance(particles: Any, log_weights: Tensor) -> Any:
    """Σ W_k (x_k - mean)², `[..., *event]`. Differentiable in both arguments."""
    return _each_leaf(lambda values: _moment(log_weights, values, True)[1], particles, log_weights)


def weighted_covariance(particles: Any, log_weights: Tensor) -> Any:
    """Σ W_k (x_k - mean) (x_k - mean)ᵀ, `[..., *event, *event]`, for each leaf. Differentiable in both.

    The sum is torch's matrix product, whose last bits may depend on the number of threads.
    """

    def covariance(values: Tensor) -> Tensor:
        axis, event = log_weights.ndim - 1, values.shape[log_weights.ndim :]
        flat = values.to(compute_dtype(values, log_weights)).reshape(*log_weights.shape, math.prod(event))
        normalized, log_sum, _ = normalize(log_weights.to(flat.dtype))
        good = log_sum.isfinite()[..., None, None]
        roots = (0.5 * normalized[..., None]).where(good, -math.inf).exp()
        scaled = roots * (flat - _moment(log_weights, flat, False)[0].unsqueeze(axis)).where(roots > 0, 0)
        device = flat.device.type
        with (
            torch.autocast(device, enabled=False)
            if torch.amp.is_autocast_available(device)
            else nullcontext()
        ):
            products = scaled.mT @ scaled
        return products.where(good, math.nan).reshape((*log_weights.shape[:-1], *event, *event))

    return _each_leaf(covariance, particles, log_weights)


def weighted_circular_mean(particles: Any, log_weights: Tensor, *, period: float = math.tau) -> Any:
    """The direction of Σ W_k exp(2πi x_k / `period`), `[..., *event]`, within half a period of 0.

    `period` is 360 for degrees and 24 for hours. Differentiable in both arguments. Where the directions
    cancel the mean is arbitrary.
    """
    if not 0 < period < math.inf:
        raise ValueError(f"period must be positive and finite, not {period}")

    def mean(values: Tensor) -> Tensor:
        live = (log_weights > -math.inf)[(..., *[None] * (values.ndim - log_weights.ndim))]
        angles = values.to(compute_dtype(values, log_weights)).where(live, 0)
        if period != math.tau:  # whole turns go first, since that is exact and scaling them is not
            angles = angles.fmod(period) * (math.tau / period)
        sine, cosine = (_moment(log_weights, part, False)[0] for part in (angles.sin(), angles.cos()))
        return sine.atan2(cosine) * (period / math.tau)

    return _each_leaf(mean, particles, log_weights)


def weighted_quantile(particles: Any, log_weights: Tensor, q: float | Sequence[float] | Tensor) -> Any:
    """The smallest live particle whose cumulative weight reaches `q`, with no interpolation.

    A number `q` gives `[..., *event]`, and Q of them give `[Q, ..., *event]`. Differentiable in `particles`.
    """
    check_log_weights(log_weights)
    probes, many = _remembered_probes(q) if type(q) is float and is_plain(()) else _probes(q)
    probes = _send(probes, log_weights.device)

    def quantile(values: Tensor) -> Tensor:
        result = _quantile(log_weights, values, probes)[0]
        return result.movedim(-1, 0) if many else result.squeeze(-1)

    return _each_leaf(quantile, particles, log_weights)


def _probes(q: Any) -> tuple[Tensor, bool]:
    """A probe for each level, and whether `q` has an axis.

    From the largest particle down, the quantile is the first whose cumulative weight is strictly above
    1 - q: the inverse CDF that resampling uses. A nudge past the rounding of q keeps a tie, such as 0.1 of
    10, a tie.
    """
    levels = torch.as_tensor(q, dtype=torch.float64)
    if levels.ndim > 1:
        raise ValueError(f"q must be a number or have one axis, not shape {list(levels.shape)}")
    require(levels.clamp(0, 1) == levels, "q must lie in [0, 1]")
    if isinstance(q, Tensor) and q.dtype is torch.float32:
        levels = levels.where(levels == 1, levels * (1 - 2**-24))
    return ((1 - levels.flatten()) * (1 + 2**-40)).clamp(max=1 - 2**-53), levels.ndim == 1


@functools.lru_cache
def _remembered_probes(q: float) -> tuple[Tensor, bool]:
    """Making them takes longer than a small quantile."""
    return _probes(torch.tensor(q, dtype=torch.float64, device="cpu"))


def _send(probes: Tensor, device: torch.device) -> Tensor:
    """A copy from the host would wait for the device, and could not be captured. Filling does neither."""
    if probes.device == device or not (probes.is_cpu and len(probes) and is_plain((probes,))):
        return probes.to(device)
    return torch.cat([probes.new_full((1,), probe, device=device) for probe in probes.tolist()])


def _each_leaf(summary: Callable[[Tensor], Tensor], particles: Any, log_weights: Tensor) -> Any:
    shape = check_log_weights(log_weights)
    leaves, rebuild = check_particles(particles, shape[:-1], shape[-1], "log_weights", log_weights)
    if isinstance(particles, Tensor) and particles.dtype in FLOATS:  # a small call would notice the rest
        return summary(particles)
    if any([is_cache(node) for node in flatten(particles)[0]]):
        raise TypeError("particles must not hold a cache, which has no statistics")
    if any([leaf.is_complex() for leaf in leaves]):
        raise TypeError("particles must be real: use torch.view_as_real")
    return rebuild([summary(x if x.dtype in FLOATS else x.to(compute_dtype(log_weights))) for x in leaves])


def _setup_quantile(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    ctx.axis, ctx.count = args[0].ndim - 1, args[0].shape[-1]
    ctx.save_for_backward(*results)
    ctx.mark_non_differentiable(*results[1 if ctx.needs_input_grad[1] else 0 :])


def _quantile_backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    found, picks = saved
    upstream = None if grads[0] is None else grads[0].where(found == found, 0)
    (grad,) = leaf_gradients(picks, ctx.count, False, [upstream])
    return None, None if grad is None else grad.movedim(-1, ctx.axis), None


_quantile = Op(
    "quantile",
    "Tensor log_weights, Tensor values, Tensor probes",
    Gradient(_setup_quantile, _quantile_backward),
)


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    log_weights, values, central = args
    ctx.save_for_backward(log_weights, values, results[0], results[1] if central else None)
    ctx.mark_non_differentiable(*results[:-1])


def _backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if grads[-1] is None:
        return None, None, None
    return (*_moment_backward(*saved, grads[-1], ctx.needs_input_grad[1]), None, None)[:3]


_moment = Op("moment", "Tensor log_weights, Tensor values, bool central", Gradient(_setup, _backward))
_moment_backward = Op(
    "moment_backward",
    "Tensor log_weights, Tensor values, Tensor mean, Tensor? variance, Tensor grad, bool of_values",
    FIRST_ORDER_ONLY,
)
