"""What a distribution is made of: its independent factor, its support and its parameters."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import (
    Distribution,
    Independent,
    LowRankMultivariateNormal,
    MixtureSameFamily,
    MultivariateNormal,
    Transform,
    TransformedDistribution,
    constraints,
)
from torch.distributions.utils import lazy_property


def inherits(distribution: Distribution, kind: type[Distribution]) -> bool:
    """Whether it has that class's density and draws, and not a subclass's own."""
    own = type(distribution)
    return own is kind or (
        own.log_prob is kind.log_prob and own.sample is kind.sample and own.rsample is kind.rsample
    )


def factor_of(distribution: Distribution) -> Any:
    """What is left without `Independent`."""
    while inherits(distribution, Independent):
        distribution = distribution.base_dist  # type: ignore[attr-defined]
    return distribution


def is_transformed(factor: Distribution) -> bool:
    """Whether its base and its transforms say all about it. `LogNormal` and the like state their support."""
    return (
        inherits(factor, TransformedDistribution) and type(factor).support is TransformedDistribution.support
    )


def support_of(factor: Distribution) -> Any:
    """A user's own distribution need not state one."""
    if type(factor).support is not Distribution.support and factor.support is not None:
        return factor.support
    return constraints.independent(constraints.real, len(factor.event_shape))


def elementwise(constraint: Any) -> Any:
    """The constraint on each element, if there is one."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def has_density(distribution: Distribution) -> bool:
    """Whether `log_prob` is implemented."""
    factor = factor_of(distribution)
    if inherits(factor, TransformedDistribution):
        return has_density(factor.base_dist) and all([each.bijective for each in factor.transforms])
    return type(factor).log_prob is not Distribution.log_prob


def may_learn(part: Any) -> bool:
    """False if a distribution is sure to hold nothing that requires a gradient."""
    if isinstance(part, Tensor):
        return part.requires_grad
    if isinstance(part, (list, tuple)):
        return any([may_learn(item) for item in part])
    if not isinstance(part, (Distribution, Transform)):
        return False
    if is_compiling() or not type(part).__module__.startswith(("torch.distributions.", "particlerl.")):
        return True
    return any([may_learn(value) for value in vars(part).values() if value is not part])


def unwrapped(distribution: Distribution) -> tuple[Distribution, list[Transform]]:
    """The distribution whose score is to be taken, and the transforms that make draws of its into these.

    An inverse transform may round, or not exist. So it is taken only where a parameter calls for it.
    """
    factor = factor_of(distribution)
    if not inherits(factor, TransformedDistribution):
        return distribution, []
    transforms, kept = factor.transforms, 0
    if factor.has_rsample and has_density(factor):
        kept = max([0] + [index + 1 for index, each in enumerate(transforms) if may_learn(each)])
    if kept == len(transforms):
        return distribution, []
    source = TransformedDistribution(factor.base_dist, transforms[:kept], False) if kept else factor.base_dist
    return Independent(source, len(source.batch_shape) - len(distribution.batch_shape), False), transforms[
        kept:
    ]


def in_one_dtype(factor: Any, dtype: torch.dtype) -> Any:
    """Torch's Gaussians over vectors mix no dtypes. This one's parameters are all at least `dtype`."""
    if type(factor) not in (MultivariateNormal, LowRankMultivariateNormal):
        return factor
    held = {name: x for name, x in vars(factor).items() if isinstance(x, Tensor)}
    for x in held.values():
        dtype = torch.promote_types(dtype, x.dtype)
    if all([x.dtype is dtype for x in held.values()]):
        return factor
    factor = copy.copy(factor)
    vars(factor).update({name: x.to(dtype) for name, x in held.items()})
    return factor


def faults(distribution: Any) -> tuple[Tensor, Tensor]:
    """Where a parameter is at the edge of its range, and where one is beyond it. Both fit the batch shape.

    A scale of 0 and an infinite rate are at the edge. They arise from an extinct population or an overflow,
    and are no mistake, although torch's validation may refuse them. One number for all particles is.
    """
    rank = len(distribution.batch_shape)
    edge = beyond = torch.zeros((), dtype=torch.bool)
    inner = getattr(distribution, "base_dist", None)
    if isinstance(distribution, MixtureSameFamily):
        inner = distribution.component_distribution
    if isinstance(inner, Distribution):
        axes = max(0, len(inner.batch_shape) - rank)
        edge, beyond = [any_over(flags, min(axes, flags.ndim)) for flags in faults(inner)]
    stated = type(distribution).arg_constraints is not Distribution.arg_constraints
    stated &= not isinstance(distribution, TransformedDistribution)  # whose parameters are its base's
    for name, constraint in distribution.arg_constraints.items() if stated else ():
        derived = isinstance(getattr(type(distribution), name, None), lazy_property)
        value = vars(distribution).get(name) if derived else getattr(distribution, name, None)
        if not isinstance(value, Tensor) or constraints.is_dependent(constraint):
            continue
        limit = value.isinf()
        for side in "lower_bound", "upper_bound":
            if (bound := getattr(elementwise(constraint), side, None)) is not None:
                limit = limit | (value == bound)
        limit, refused = any_over(limit, constraint.event_dim), ~constraint.check(value)
        edge = edge | limit
        beyond = beyond | (refused & ~limit if varies(value) else refused)
    return edge & ~beyond, beyond


def varies(parameter: Tensor) -> bool:
    """Whether it is more than one number, broadcast."""
    return any(parameter.stride())


def any_over(flags: Tensor, axes: int) -> Tensor:
    """`any` over that many last axes."""
    return flags.flatten(-axes).any(-1) if axes else flags
