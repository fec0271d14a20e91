"""The bounds of a support that move with a parameter.

The derivative of ∫ p(x) f(x) dx over [a, b] has the terms b' p(b) f(b) - a' p(a) f(a), and no particle lies
on a bound. So the score misses them, unless the density fades to 0 there.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, MixtureSameFamily, Normal, Transform

from particlerl.smc.anatomy import elementwise, factor_of, inherits, is_transformed, support_of
from particlerl.smc.context import surely_none
from particlerl.smc.distributions import log_prob


def moving_bounds(distribution: Any, transforms: tuple[Transform, ...] = ()) -> list[Tensor]:
    """The bounds that require a gradient, but for those at which the density is known to fade."""
    factor = factor_of(distribution)
    if type(factor) is Normal:
        return []
    if inherits(factor, MixtureSameFamily):
        return moving_bounds(factor.component_distribution)
    if is_transformed(factor):
        return moving_bounds(factor.base_dist, (*_parts(factor.transforms), *transforms))
    support, found = elementwise(support_of(factor)), []
    if support.is_discrete:  # each of its points is a bound
        point = _pushed(factor, 1.0, transforms)[0]
        return [point] if _moves(point) else []
    for side, inward in ("lower_bound", 1), ("upper_bound", -1):
        bound = getattr(support, side, None)
        if bound is not None:
            image, stretched = _pushed(factor, bound, transforms)
            if _moves(image) and not surely_none(
                image.isfinite() & ~stretched & _abrupt(factor, bound, inward)
            ):
                found.append(image)
    return found


def _moves(bound: Any) -> bool:
    return isinstance(bound, Tensor) and bound.requires_grad


def _parts(transforms: list[Transform]) -> list[Transform]:
    return [x for t in transforms for x in (_parts(t.parts) if isinstance(t, ComposeTransform) else [t])]


def _pushed(factor: Any, bound: Any, transforms: tuple[Transform, ...]) -> tuple[Any, Tensor]:
    """The image of a bound, and where a transform stretches it into a tail, as the logit does."""
    stretched = torch.zeros((), dtype=torch.bool)
    for transform in transforms:
        affine = isinstance(transform, AffineTransform)
        if affine and not isinstance(bound, Tensor) and bound == 0:  # which no scale moves
            bound = transform.loc  # type: ignore[attr-defined]
            continue
        source = _spread(factor, bound)
        bound = transform(source)
        if not affine and not transform.domain.event_dim:
            stretched = stretched | ~(transform.log_abs_det_jacobian(source, bound) < 12)
    return bound, stretched


def _abrupt(factor: Any, bound: Any, inward: int) -> Tensor:
    """Where the density falls towards the bound more slowly than a straight line to 0.

    Between that and a jump, the score is right in the mean but has no variance to speak of: it is infinite.
    """
    with torch.no_grad():
        bound = _spread(factor, bound)
        gap = inward * (16 * torch.finfo(bound.dtype).eps * bound.abs() + 1e-20)
        near, further = log_prob(factor, bound + gap), log_prob(factor, bound + 64 * gap)
        abrupt = further - near < 0.9 * math.log(64)
        return abrupt.any() if factor.event_shape else abrupt


def _spread(factor: Any, bound: Any) -> Tensor:
    if not isinstance(bound, Tensor):
        like = next((x for x in vars(factor).values() if isinstance(x, Tensor)), torch.zeros(()))
        bound = like.new_full((), bound)
    return bound.expand(torch.broadcast_shapes(bound.shape, factor.batch_shape + factor.event_shape))
