"""Draws and densities of `torch.distributions`, as a filter needs them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    MixtureSameFamily,
    Normal,
    TransformedDistribution,
    constraints,
)

from particlerl.ops.density import normal_log_prob
from particlerl.ops.noise import randn
from particlerl.ops.normalize import normalize
from particlerl.ops.private import validates
from particlerl.ops.require import require
from particlerl.smc.anatomy import (
    any_over,
    elementwise,
    factor_of,
    faults,
    in_one_dtype,
    inherits,
    is_transformed,
    support_of,
    varies,
)
from particlerl.smc.context import surely_finite, surely_none, tracing
from particlerl.smc.counts import SAMPLERS
from particlerl.smc.discrete import exact_density, log_probabilities


def draw(distribution: Distribution, shape: tuple[int, ...], wide: bool = False) -> Tensor:
    """Independent draws `[*shape, *event]`, reparameterised if the distribution allows.

    With `wide`, what would be float32 is float64.
    """
    factor, full = factor_of(distribution), (*shape, *distribution.event_shape)
    if type(factor) is Normal:
        loc = widened(_real(factor.loc), wide)
        noise = (
            torch.randn(full, dtype=loc.dtype, device=loc.device)
            if tracing()
            else randn(full, loc.dtype, loc.device)
        )
        return torch.addcmul(loc, factor.scale, noise)
    if (sampler := SAMPLERS.get(type(factor))) is not None:
        return widened(sampler(factor, full, None), wide)
    if (unified := in_one_dtype(factor, torch.float64 if wide else torch.bool)) is not factor:
        return _sample(unified.expand(full[:-1]), ())
    found = distribution.batch_shape
    if not found or found == shape:
        return widened(_sample(distribution, () if found else shape), wide)
    try:
        return widened(_sample(distribution.expand(shape), ()), wide)
    except NotImplementedError:  # a user's own need not expand: draw along new axes, and swap them in
        axes = [axis for axis in range(len(shape)) if found[axis] != shape[axis]]
        x = _sample(distribution, tuple(shape[axis] for axis in axes))
        for index, axis in enumerate(axes):
            x = x.transpose(index, len(axes) + axis)
        return widened(x.reshape(full), wide)


def widened(x: Tensor, wide: bool) -> Tensor:
    """`x`, in float64 if it is float32 and `wide`."""
    return x.double() if wide and x.dtype is torch.float32 else x


def log_prob(distribution: Distribution, value: Tensor, *, skip_nan: bool = False) -> Tensor:
    """The log-density, and -inf with gradient 0 outside the support, where torch would raise or be wrong.

    With `skip_nan`, the independent factors whose value is NaN are left out, which marginalises them.
    """
    factor = factor_of(distribution)
    factor_dims = len(factor.event_shape)
    event_dims = len(distribution.event_shape) - factor_dims
    if type(factor) is Normal:
        if not skip_nan and not tracing():
            summed = _normal_kernel(factor, value, event_dims)
            if not varies(factor.scale) or surely_finite(summed):
                return summed
        terms = _normal_terms(factor, value.masked_fill(value.isnan(), 0) if skip_nan else value)
    else:
        terms = _terms(factor, value)
    if skip_nan:
        missing = value.isnan()
        if factor_dims:
            elements = missing.flatten(-factor_dims)
            missing = elements.any(-1)
            message = f"an observation is only partly NaN, which {type(factor).__name__} cannot marginalise"
            require(missing == elements.all(-1), message)
        terms = terms.masked_fill(missing, 0)
    return terms.flatten(-event_dims).sum(-1) if event_dims else terms


def feasible(distribution: Distribution, like: Tensor) -> Tensor:
    """A constant in the support, to stand in for a value whose density is then discarded.

    Masking the density alone would not do: NaN in a discarded branch still reaches the gradient.
    """
    factor = factor_of(distribution)
    if isinstance(factor, TransformedDistribution):
        shape = like.shape
        for transform in reversed(factor.transforms):
            shape = transform.inverse_shape(shape)
        point = feasible(factor.base_dist, like.new_empty(shape))
        for transform in factor.transforms:
            point = transform(point)
        return point.detach()
    if isinstance(factor, MixtureSameFamily):
        axis = -len(factor.event_shape) - 1
        return feasible(factor.component_distribution, like.unsqueeze(axis)).select(axis, 0)
    support, zeros = elementwise(support_of(factor)), torch.zeros_like(like)
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if support is constraints.one_hot:
        return zeros + (torch.arange(like.shape[-1], device=like.device) == 0)
    if support.is_discrete:
        return zeros if lower is None else zeros + lower
    if support is constraints.real:
        return zeros
    if lower is not None or upper is not None:
        low, high = (
            zeros + (-math.inf if lower is None else lower),
            zeros + (math.inf if upper is None else upper),
        )
        near = (low + 1 + low.abs()).where(low > -math.inf, high - 1 - high.abs()).nan_to_num(0)
        return ((low + high) / 2).where(high - low < math.inf, near).detach()
    transform = torch.distributions.transform_to(support)
    return transform(like.new_zeros(transform.inverse_shape(like.shape))).detach()


def _sample(distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
    return distribution.rsample(shape) if distribution.has_rsample else distribution.sample(shape)


def _normal_kernel(factor: Normal, value: Tensor, event_dims: int) -> Tensor:
    if not value.is_floating_point():
        value = value.to(torch.promote_types(_real(factor.loc).dtype, torch.float32))
    loc, scale = _with_rank(_real(factor.loc), value.ndim), _with_rank(_real(factor.scale), value.ndim)
    return normal_log_prob(value, loc, scale, event_dims=event_dims)


def _normal_terms(factor: Normal, value: Tensor) -> Tensor:
    loc, scale = factor.loc, factor.scale
    if tracing():  # the compiler fuses the formula with the model
        z = (_full_precision(value) - loc) / scale
        terms = -0.5 * z * z - (scale.log() + 0.5 * math.log(2 * math.pi))
    else:
        terms = _normal_kernel(factor, value, 0)
    if not varies(scale):
        return terms
    return terms.masked_fill((scale == math.inf) | ((scale == 0) & (value != loc)), -math.inf)


def _terms(factor: Any, value: Tensor) -> Tensor:
    """The log-density of each of a factor's events."""
    value, event_dims = _as_taken(factor, value), len(factor.event_shape)
    factor = in_one_dtype(factor, value.dtype)
    if (density := exact_density(factor)) is not None:
        return density(factor, value)
    if inherits(factor, MixtureSameFamily):  # torch's own assumes that all components have one support
        density, outside = _mixture_terms, any_over(value.isnan(), event_dims)
    else:
        density = _transformed_terms if is_transformed(factor) else type(factor).log_prob
        outside = _outside(factor, value)
    if surely_none(outside):
        terms = density(factor, value)
    else:
        inside = value
        if not tracing() or torch.is_grad_enabled() or validates():
            inside = feasible(factor, value).where(outside[(..., *[None] * event_dims)], value)
        terms = (
            density(factor, inside)
            .masked_fill(outside, -math.inf)
            .masked_fill(any_over(value.isnan(), event_dims), math.nan)
        )
    if surely_finite(terms):
        return terms
    # At the edge of a parameter's range a formula gives inf - inf, where the density tends to 0.
    vanishes = terms.isnan() & faults(factor)[0] & ~any_over(value.isnan(), event_dims)
    if not event_dims and isinstance(loc := vars(factor).get("loc"), Tensor):
        vanishes = vanishes & (value != loc)
    return terms.masked_fill(vanishes, -math.inf)


def _mixture_terms(factor: Any, value: Tensor) -> Tensor:
    terms = log_prob(factor.component_distribution, value.unsqueeze(-len(factor.event_shape) - 1))
    terms = terms + log_probabilities(factor.mixture_distribution)
    return terms.logsumexp(-1) if tracing() else normalize(terms).log_sum


def _transformed_terms(factor: Any, value: Tensor) -> Tensor:
    """As torch's, but the base is scored as any distribution is here, and a count may carry rounding."""
    rank, terms, size = value.ndim - len(factor.event_shape), [], value.detach().abs()
    for transform in reversed(factor.transforms):
        source = transform.inv(value)
        terms.append(-transform.log_abs_det_jacobian(source, value))
        value = source
    if support_of(factor.base_dist).is_discrete and value.is_floating_point():
        nearest = value.detach().round()
        slack = 8 * torch.finfo(value.dtype).eps * (1 + size * terms[0].detach().exp() + nearest.abs())
        value = nearest.where((value - nearest).abs() <= slack, value)
    result = log_prob(factor.base_dist, value)
    result = result.flatten(rank).sum(-1) if result.ndim > rank else result
    for term in terms:
        result = result + (term.flatten(rank).sum(-1) if term.ndim > rank else term)
    return result


def _outside(factor: Any, value: Tensor) -> Tensor:
    """Whether each event of `value` is outside the support, or for a transformed one outside the range."""
    outside = ~support_of(factor).check(value)
    if is_transformed(factor):
        rank = value.ndim - len(factor.event_shape)
        for transform in reversed(factor.transforms):
            flags = ~transform.codomain.check(value)
            outside = outside | any_over(flags, max(0, flags.ndim - rank))
            value = transform.inv(value)
    return outside


def _as_taken(factor: Distribution, value: Tensor) -> Tensor:
    """`value` in a dtype that the density can take. A user's own discrete one may index with integers."""
    if value.is_floating_point():
        return _full_precision(value)
    support = support_of(factor)
    if not type(factor).__module__.startswith(("torch.", "particlerl.")) and (
        support.is_discrete or type(factor).support is Distribution.support
    ):
        return value
    wide = any([isinstance(x, Tensor) and x.dtype is torch.float64 for x in vars(factor).values()])
    return value.to(torch.float64 if wide else torch.get_default_dtype())


def _full_precision(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.bfloat16, torch.float16, torch.bool) else value


def _real(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]
