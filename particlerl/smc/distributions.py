"""Draws and densities of `torch.distributions`, as a filter needs them."""

import math
import operator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import (
    Distribution,
    Independent,
    MixtureSameFamily,
    Normal,
    TransformedDistribution,
    constraints,
)

from particlerl.ops.density import normal_log_prob
from particlerl.ops.noise import randn
from particlerl.ops.normalize import normalize
from particlerl.ops.require import require


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values.

    That waits for a GPU. It is done only to record a gradient, for which the alternative is to move twice.
    """
    if is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return tensor.is_cpu or (
        tensor.is_cuda and torch.is_grad_enabled() and not torch.cuda.is_current_stream_capturing()
    )


def surely_equal(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal and that can be read."""
    return can_read(first) and torch.equal(first, second)


def draw(distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
    """Independent draws `[*shape, *event]`, reparameterised if the distribution allows."""
    factor = _factor(distribution)
    if type(factor) is Normal:
        loc = _real(factor.loc)
        noise = randn((*shape, *distribution.event_shape), loc.dtype, loc.device)
        return torch.addcmul(loc, factor.scale, noise)
    if distribution.batch_shape:
        if distribution.batch_shape != shape:
            distribution = distribution.expand(shape)
        shape = ()
    return distribution.rsample(shape) if distribution.has_rsample else distribution.sample(shape)


def log_prob(distribution: Distribution, value: Tensor, *, skip_nan: bool = False) -> Tensor:
    """The log-density, and -inf with gradient 0 outside the support, where torch would raise or be wrong.

    With `skip_nan`, the independent factors whose value is NaN are left out, which marginalises them.
    """
    factor = _factor(distribution)
    factor_dims = len(factor.event_shape)
    event_dims = len(distribution.event_shape) - factor_dims
    if type(factor) is Normal and not is_compiling():  # the compiler fuses torch's formula with the model
        rank = value.ndim
        operands = _real(value), _with_rank(_real(factor.loc), rank), _with_rank(_real(factor.scale), rank)
        if not skip_nan:
            return normal_log_prob(*operands, event_dims=event_dims)
        terms = normal_log_prob(*operands, event_dims=0)
    else:
        terms = _supported_log_prob(factor, value)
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
    factor = _factor(distribution)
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
    support, zeros = _support(factor), torch.zeros_like(like)
    while hasattr(support, "base_constraint") and support.is_discrete:
        support = support.base_constraint
    if support is constraints.one_hot:
        zeros[..., 0] = 1
        return zeros
    if support.is_discrete:
        return zeros + getattr(support, "lower_bound", 0)
    if support is constraints.real:
        return zeros
    transform = torch.distributions.transform_to(support)
    return transform(like.new_zeros(transform.inverse_shape(like.shape))).detach()


def _supported_log_prob(factor: Distribution, value: Tensor) -> Tensor:
    if value.dtype in (torch.bfloat16, torch.float16):
        value = value.float()
    density = partial(_mixture_log_prob, factor) if _is(factor, MixtureSameFamily) else factor.log_prob
    inside = _inside(factor, value)
    if inside.is_cpu and surely_equal(inside, torch.ones_like(inside)):
        return density(value)
    factor_dims, outside, nan = len(factor.event_shape), ~inside, value.isnan()
    stand_in = feasible(factor, value).where(outside[(..., *[None] * factor_dims)], value)
    terms = density(stand_in).masked_fill(outside, -math.inf)
    return terms.masked_fill(_any(nan, factor_dims), math.nan)


def _mixture_log_prob(mixture: Any, value: Tensor) -> Tensor:
    """Torch's own assumes that all components have one support."""
    terms = log_prob(mixture.component_distribution, value.unsqueeze(-len(mixture.event_shape) - 1))
    return normalize(terms + mixture.mixture_distribution.logits).log_sum


def _inside(distribution: Any, value: Tensor) -> Tensor:
    """Whether each event of `value` is in the support. For a mixture, only whether it is a number."""
    factor: Any = _factor(distribution)
    rank = value.ndim - len(distribution.event_shape)
    checks = [~value.isnan() if _is(factor, MixtureSameFamily) else _support(factor).check(value)]
    if type(factor).support is TransformedDistribution.support:
        # That is only the last transform's range: all the reals for a shifted exponential.
        for transform in reversed(factor.transforms):
            checks.append(transform.codomain.check(value))
            value = transform.inv(value)
        checks.append(_inside(factor.base_dist, value))
    return reduce(operator.and_, [~_any(~x, x.ndim - rank) if x.ndim > rank else x for x in checks])


def _any(flags: Tensor, axes: int) -> Tensor:
    return flags.flatten(-axes).any(-1) if axes else flags


def _is(factor: Distribution, kind: type[Distribution]) -> bool:
    """Whether it has that class's density, and not a subclass's own."""
    return type(factor).log_prob is kind.log_prob


def _factor(distribution: Distribution) -> Distribution:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def _support(factor: Distribution) -> constraints.Constraint:
    """A user's own distribution need not state one."""
    if type(factor).support is not Distribution.support and factor.support is not None:
        return factor.support
    return constraints.independent(constraints.real, len(factor.event_shape))


def _real(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]
