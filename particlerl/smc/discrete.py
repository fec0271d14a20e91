"""Densities of torch's distributions over categories, exact at a probability of 0.

Torch clamps probabilities, so that an impossible outcome has a log-density of about -16.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from particlerl.ops.counts import binomial_log_prob, successes_log_prob
from particlerl.smc.counts import LOG_PROBS, given_chance


def log_probabilities(categorical: Any) -> Tensor:
    """The log-probability of each category."""
    chance, is_logit = given_chance(categorical)
    return chance if is_logit else chance.where(chance != 0, 1).log().masked_fill(chance == 0, -math.inf)


def _bernoulli(distribution: Any, value: Tensor) -> Tensor:
    chance, is_logit = given_chance(distribution)
    return binomial_log_prob(value, 1.0, logits=chance) if is_logit else binomial_log_prob(value, 1.0, chance)


def _geometric(distribution: Any, value: Tensor) -> Tensor:
    chance, is_logit = given_chance(distribution)
    dtype = torch.promote_types(chance.dtype, value.dtype)
    return successes_log_prob(value, 1.0, -chance if is_logit else 1 - chance.double(), is_logit).to(dtype)


def _categorical(distribution: Any, value: Tensor) -> Tensor:
    table = log_probabilities(distribution)
    possible = distribution.support.check(value)
    index, table = torch.broadcast_tensors(value.where(possible, 0).long()[..., None], table)
    return _masked(table.gather(-1, index[..., :1])[..., 0], possible, value.isnan())


def _multinomial(distribution: Any, value: Tensor) -> Tensor:
    (categorical,) = [x for x in vars(distribution).values() if isinstance(x, distributions.Categorical)]
    table = log_probabilities(categorical)
    possible = ((value >= 0) & (value == value.floor())).all(-1)
    if isinstance(distribution, distributions.OneHotCategorical):
        possible = possible & (value.sum(-1) == 1)
    counts = value.double().where(possible[..., None], 0)
    orders = (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
    terms = (counts * table.where(counts > 0, 0)).sum(-1) + orders
    return _masked(terms.to(torch.promote_types(table.dtype, value.dtype)), possible, value.isnan().any(-1))


def _masked(terms: Tensor, possible: Tensor, nan: Tensor) -> Tensor:
    return terms.where(possible, -math.inf).masked_fill(nan, math.nan)


_OWN: dict[type[Distribution], Callable[[Any, Tensor], Tensor]] = {
    distributions.Bernoulli: _bernoulli,
    distributions.Geometric: _geometric,
    distributions.Categorical: _categorical,
    distributions.OneHotCategorical: _multinomial,
    distributions.Multinomial: _multinomial,
}
_DENSITIES = (*_OWN.items(), *LOG_PROBS.items())


def exact_density(distribution: Distribution) -> Callable[[Any, Tensor], Tensor] | None:
    """What replaces its `log_prob`, unless a subclass has its own. It handles every value, valid or not."""
    for kind, density in _DENSITIES:
        if isinstance(distribution, kind) and type(distribution).log_prob is kind.log_prob:  # type: ignore[attr-defined]
            return density
    return None
