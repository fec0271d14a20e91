"""Named, constrained parameters as points of an unconstrained space."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, MixtureSameFamily, VonMises, biject_to, constraints

from particlerl.smc.anatomy import elementwise, factor_of, support_of
from particlerl.smc.distributions import draw, log_prob

Values = dict[str, Tensor]


class Space:
    """Maps float64 points `[..., size]` to parameters `[..., *shape]` that lie in their supports."""

    def __init__(self, supports: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.transforms, self.shapes, self.slices, self.size = {}, {}, {}, 0
        self.supports = dict(supports)
        for name, support in supports.items():
            try:
                self.transforms[name] = biject_to(support)
            except NotImplementedError:
                raise ValueError(
                    f"{name} has the support {support}, to which torch maps no unconstrained space. "
                    "Make a discrete parameter part of the state, and give a covariance by its deviations "
                    "and an LKJCholesky"
                ) from None
            # The transform's `inverse_shape` would import SymPy, which takes longer than a small fit.
            self.shapes[name] = tuple(self.transforms[name].inv(torch.ones(shapes[name])).shape)
            self.slices[name] = slice(self.size, self.size + math.prod(self.shapes[name]))
            self.size = self.slices[name].stop

    def split(self, points: Tensor) -> Values:
        """Each parameter's coordinates."""
        lead = points.shape[:-1]
        return {
            name: points[..., part].reshape((*lead, *self.shapes[name])) for name, part in self.slices.items()
        }

    def join(self, coordinates: Values) -> Tensor:
        """The inverse of `split`."""
        parts = [x.unsqueeze(-1).flatten(-1 - len(self.shapes[name])) for name, x in coordinates.items()]
        return torch.cat(parts, -1)

    def constrain(self, coordinates: Values, dtype: torch.dtype) -> Values:
        """The parameters at those coordinates."""
        return {name: self.transforms[name](x).to(dtype) for name, x in coordinates.items()}

    def values(self, points: Tensor, dtype: torch.dtype) -> Values:
        """The parameters at `points`."""
        return self.constrain(self.split(points), dtype)

    def points(self, values: Values) -> Tensor:
        """The inverse of `values`."""
        return self.join({name: each.inv(values[name].double()) for name, each in self.transforms.items()})

    def start(self, start: Mapping[str, Any], count: int) -> Tensor:
        """`count` points at the values that a user gave: one for all, or one each."""
        if not isinstance(start, Mapping) or start.keys() != self.transforms.keys():
            raise ValueError(f"start must be a dict with the keys {', '.join(self.transforms)}")
        values = {}
        for name, transform in self.transforms.items():
            value = torch.as_tensor(start[name], dtype=torch.float64).detach().cpu()
            shape = tuple(transform(torch.zeros(self.shapes[name])).shape)
            if value.shape not in (shape, (count, *shape)):
                raise ValueError(
                    f"start[{name!r}] must have shape {list(shape)} or {[count, *shape]}, not "
                    f"{list(value.shape)}"
                )
            if not (self.supports[name].check(value).all() and transform.inv(value).isfinite().all()):
                raise ValueError(
                    f"start[{name!r}] must lie inside {self.supports[name]}, not at {start[name]}"
                )
            values[name] = value.expand(count, *shape)
        return self.points(values)


class Prior(Space):
    """The space of a dict of independent distributions. A batch of distributions is one parameter."""

    def __init__(self, prior: Mapping[str, Distribution]) -> None:
        if not isinstance(prior, Mapping) or not prior:
            raise TypeError("prior must be a dict of distributions, with at least one")
        for name, each in prior.items():
            if not isinstance(each, Distribution):
                raise TypeError(
                    f"prior[{name!r}] must be a Distribution, not {type(each).__name__}. "
                    "Fix a parameter with functools.partial"
                )
        self.distributions = dict(prior)
        shapes = {name: (*each.batch_shape, *each.event_shape) for name, each in prior.items()}
        super().__init__({name: domain(each) for name, each in prior.items()}, shapes)

    def draw_values(self, count: int) -> Values:
        """Independent draws, in the distributions' own dtype."""
        return {name: each.sample((count,)) for name, each in self.distributions.items()}

    def draw(self, count: int) -> Tensor:
        """Independent points `[count, size]`. A draw that rounding has put on a bound is moved inside."""
        values = {
            name: draw(each, (count, *each.batch_shape), True) for name, each in self.distributions.items()
        }
        return self.points(values).detach().nan_to_num(0, 88, -88)

    def log_density(self, coordinates: Values) -> Tensor:
        """That of the coordinates, which includes the transforms' Jacobians."""
        total: Any = 0
        for name, x in coordinates.items():
            prior, transform, rank = (
                self.distributions[name],
                self.transforms[name],
                x.ndim - len(self.shapes[name]),
            )
            value = transform(x)
            for term in log_prob(prior, value), transform.log_abs_det_jacobian(x, value):
                total = total + (term.flatten(rank).sum(-1) if term.ndim > rank else term)
        return total

    def at(self, points: Tensor) -> Tensor:
        """The log-density at `points`, and -inf where it overflows."""
        return self.log_density(self.split(points)).nan_to_num(-math.inf, -math.inf, -math.inf)

    def spreads(self) -> np.ndarray:
        """A standard deviation for each coordinate, which heavy tails do not sway."""
        points = self.draw(200).numpy()
        low, high = np.quantile(points, [0.16, 0.84], 0)
        return np.where(high > low, (high - low) / 2, 1)  # most draws of a vague Gamma round to one number


def domain(distribution: Distribution) -> Any:
    """The set in which a parameter with this law is to stay. Its density may be 0 in parts of it."""
    if isinstance(factor_of(distribution), VonMises):  # whose density repeats over all the reals
        return constraints.interval(-math.pi, math.pi)
    if isinstance(distribution, MixtureSameFamily):
        shared = domain(distribution.component_distribution)
        differs = any(isinstance(bound, Tensor) for bound in vars(elementwise(shared)).values())
        return constraints.real if differs else shared
    return support_of(distribution)
