"""Distributions for count models, and faster, safer draws and densities for torch's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from particlerl.ops.checks import as_parameters, as_real
from particlerl.ops.counts import (
    binomial_log_prob,
    negative_binomial_log_prob,
    poisson_log_prob,
    successes_log_prob,
)
from particlerl.ops.sample import binomial, gamma, poisson

Shape = Sequence[int]
Generator = torch.Generator | None


class _Counts(Distribution):
    """Draws and scores through the two tables below."""

    def sample(self, sample_shape: Shape = (), *, generator: Generator = None) -> Tensor:
        """Draws of shape `[*sample_shape, *batch_shape, *event_shape]`."""
        with torch.no_grad():
            return self._draw((*sample_shape, *self.batch_shape, *self.event_shape), generator)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self._score(value)

    def _draw(self, shape: Shape, generator: Generator) -> Tensor:
        raise NotImplementedError

    def _score(self, value: Tensor) -> Tensor:
        raise NotImplementedError


class NegativeBinomial(_Counts):
    """Counts with a given `mean`, which may be 0, and variance `mean` + `mean`² / `size`.

    `size` is R's and pomp's name; others call it the concentration, or k. An infinite size gives the Poisson.
    """

    arg_constraints: ClassVar = {"mean": constraints.nonnegative, "size": constraints.positive}
    support = constraints.nonnegative_integer

    def __init__(self, mean: Tensor | float, size: Tensor | float, validate_args: bool | None = None) -> None:
        # They are kept as given, so that the density computes what depends on `size` alone only once.
        self._mean, self._size = as_real(("mean", "size"), (mean, size))
        shape = as_parameters(("mean", "size"), (self._mean, self._size), None)[0].shape
        super().__init__(shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self._mean.expand(self.batch_shape)

    @property
    def size(self) -> Tensor:
        return self._size.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self._mean + self._mean.square() / self._size

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "NegativeBinomial":
        return NegativeBinomial(self._mean.expand(batch_shape), self._size, self._validate_args)

    def _draw(self, shape: Shape, generator: Generator) -> Tensor:
        size = self._size.detach().clamp(max=1e30)
        factor = gamma(size, shape=shape, generator=generator) / size
        return poisson(factor * self._mean, generator=generator)

    def _score(self, value: Tensor) -> Tensor:
        return negative_binomial_log_prob(value, self._mean, self._size)


class EulerMultinomial(_Counts):
    """How many of `count` individuals leave by each of R routes within a time `dt`, as in pomp.

    `rates` `[..., R]` are the routes' hazards. Each individual leaves with probability 1 - exp(-Σ rates dt),
    and takes a route in proportion to its rate. Draws are `[..., R]`, and never sum to more than `count`.
    """

    arg_constraints: ClassVar = {
        "count": constraints.nonnegative_integer,
        "rates": constraints.independent(constraints.nonnegative, 1),
        "dt": constraints.nonnegative,
    }
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        count: Tensor | float,
        rates: Tensor,
        dt: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        names = "count", "rates", "dt"
        self.count, self.rates, self.dt = as_real(names, (count, rates, dt))
        if not self.rates.ndim or not self.rates.shape[-1]:
            raise ValueError(f"rates must have shape [..., R] with R >= 1, not {list(self.rates.shape)}")
        names = "count", "rates[..., 0]", "dt"
        shape = as_parameters(names, (self.count, self.rates[..., 0], self.dt), None)[0].shape
        super().__init__(shape, self.rates.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.count[..., None] * self._probabilities()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self._probabilities())

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "EulerMultinomial":
        return EulerMultinomial(self.count.expand(batch_shape), self.rates, self.dt, self._validate_args)

    def _probabilities(self) -> Tensor:
        return self.rates * _per_rate(self.rates.sum(-1), self.dt)[..., None]

    def _draw(self, shape: Shape, generator: Generator) -> Tensor:
        # Those who leave, then of those who are left to place, the ones who take each route but the last.
        rates = self.rates.where(self.rates >= 0, math.nan).unbind(-1)
        totals = [rates[-1]]  # of each route and all that follow it
        for rate in reversed(rates[:-1]):
            totals.insert(0, rate + totals[0])
        left = binomial(self.count, -(-totals[0] * self.dt).expm1(), shape=shape[:-1], generator=generator)
        draws = []
        for rate, total in zip(rates[:-1], totals, strict=False):
            draws.append(binomial(left, rate / total.where(total != 0, 1), generator=generator))
            left = left - draws[-1]
        return torch.stack([*draws, left], -1)

    def _score(self, value: Tensor) -> Tensor:
        # A multinomial is independent Poisson counts, given their sum. Those who stay are scored apart,
        # since their probability may underflow where its logarithm does not.
        dtype = torch.promote_types(self.rates.dtype, value.dtype)
        count, rates, dt, value = (x.double() for x in (self.count, self.rates, self.dt, value))
        valid = (
            ((rates >= 0) & (rates < math.inf)).all(-1) & (dt >= 0) & (count >= 0) & (count == count.floor())
        )
        rates, dt, count = (
            rates.where(valid[..., None], 0),
            dt.where(valid, 0),
            count.detach().where(valid, 0),
        )
        total, stay = rates.sum(-1), count - value.detach().sum(-1)
        possible, hazard = stay >= 0, total * dt
        stay = stay.where(possible, 0)
        leave = poisson_log_prob(value, rates * _per_rate(total, dt)[..., None]).sum(-1) - (-hazard).expm1()
        log_prob = leave - stay * hazard + ((count + 1).lgamma() - (stay + 1).lgamma())
        log_prob = log_prob.where(possible & (leave > -math.inf), -math.inf)
        return log_prob.where(valid & (leave == leave), math.nan).to(dtype)


def _per_rate(total: Tensor, dt: Tensor) -> Tensor:
    """The probability of leaving, over the total rate; `dt` at a rate of 0."""
    return torch.where(total > 0, -(-total * dt).expm1() / total.where(total > 0, 1), dt)


def given_chance(distribution: Any) -> tuple[Tensor, bool]:
    """The parameter that a distribution of torch's was given, and whether it is the logit.

    Torch caches the other on first use, after clamping or rounding it, so that is the later of the two.
    """
    name = next(name for name in vars(distribution) if name in ("probs", "logits"))
    return getattr(distribution, name), name == "logits"


def _draw_binomial(distribution: Any, shape: Shape, generator: Generator) -> Tensor:
    count, (chance, is_logit) = distribution.total_count, given_chance(distribution)
    if not is_logit:
        return binomial(count, chance, shape=shape, generator=generator)
    rare = binomial(count, (-chance.abs()).sigmoid(), shape=shape, generator=generator)  # never rounded to 1
    return torch.where(chance > 0, count.detach() - rare, rare)


def _score_binomial(distribution: Any, value: Tensor) -> Tensor:
    chance, is_logit = given_chance(distribution)
    if is_logit:
        return binomial_log_prob(value, distribution.total_count, logits=chance)
    return binomial_log_prob(value, distribution.total_count, chance)


def _draw_successes(distribution: Any, shape: Shape, generator: Generator) -> Tensor:
    chance, is_logit = given_chance(distribution)
    odds = chance.exp() if is_logit else chance / (1 - chance)
    return poisson(
        gamma(distribution.total_count.detach(), shape=shape, generator=generator) * odds, generator=generator
    )


SAMPLERS: dict[type, Callable[[Any, Shape, Generator], Tensor]] = {
    distributions.Binomial: _draw_binomial,
    distributions.Poisson: lambda d, shape, generator: poisson(d.rate, shape=shape, generator=generator),
    distributions.NegativeBinomial: _draw_successes,
    distributions.Gamma: lambda d, shape, generator: gamma(
        d.concentration, d.rate, shape=shape, generator=generator
    ),
    NegativeBinomial: NegativeBinomial._draw,
    EulerMultinomial: EulerMultinomial._draw,
}
"""By exact type: (distribution, the draws' whole shape, generator) -> draws. Gamma's carry a gradient."""

LOG_PROBS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    distributions.Binomial: _score_binomial,
    distributions.Poisson: lambda d, value: poisson_log_prob(value, d.rate),
    distributions.NegativeBinomial: lambda d, value: successes_log_prob(
        value, d.total_count, *given_chance(d)
    ),
    NegativeBinomial: NegativeBinomial._score,
    EulerMultinomial: EulerMultinomial._score,
}
"""By exact type: (distribution, value) -> its log-density, with no validation. See `ops/counts.py`."""
