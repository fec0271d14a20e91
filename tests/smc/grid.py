"""An exact filter for a scalar state, on a grid in float64, with torch's own densities."""

import math

from torch import distributions as td


def density(distribution, value):
    """0 outside the support, which torch leaves to validation."""
    inside, base, source = distribution.support.check(value), distribution, value
    if type(distribution) is td.TransformedDistribution:
        for transform in reversed(distribution.transforms):
            source = transform.inv(source)
        base = distribution.base_dist
        inside = inside & base.support.check(source)
    return distribution.log_prob(value).exp().where(inside, 0)


def grid_log_likelihood(model, y, points):
    """`points` are evenly spaced: the values of a discrete state, or the middles of cells."""
    before = td.Distribution._validate_args
    td.Distribution.set_default_validate_args(False)
    try:
        points, total = points.double(), 0.0
        cell = points[1] - points[0]
        mass = density(model.initial(), points) * cell
        for t, value in enumerate(y.double()):
            if t:
                kernel = density(model.transition(t, points[:, None]), points).expand(len(points), -1)
                mass = mass @ (kernel / kernel.sum(-1, keepdim=True).clamp(min=1e-300))
            if not value.isnan():
                mass = mass * density(model.observation(t, points[None]), value).flatten()
                total, mass = total + math.log(mass.sum()), mass / mass.sum()
        return total
    finally:
        td.Distribution.set_default_validate_args(before)
