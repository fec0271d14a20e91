"""Log-densities of counts, element by element, in plain torch with no branch on a value.

Arguments are tensors or numbers that broadcast. The result is -inf for a value that cannot occur, and NaN for
a NaN value or an invalid parameter; in both cases the gradient is 0. `value` and `count` get no gradient.

Terms of the size of k log k cancel, so they are computed in float64, whatever the result's dtype. The error
is then about 1e-16 k log k for the largest count or size k: 2e-6 at k = 1e9.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import as_parameters, as_real

Operand = Tensor | float


def poisson_log_prob(value: Operand, rate: Operand) -> Tensor:
    """log P(value) for a Poisson count of mean `rate`, which may be 0 or infinite."""
    dtype, value, rate = _widen(("value", "rate"), value, rate)
    k, whole = _whole(value)
    possible = whole & (rate < math.inf) & ((rate > 0) | ((rate == 0) & (k == 0)))
    safe = rate.where(possible, 1)
    log_prob = k * safe.where(k > 0, 1).log() - safe - (k + 1).lgamma()
    return _result(log_prob, possible, (rate >= 0) & (value == value), dtype)


def binomial_log_prob(
    value: Operand, count: Operand, probability: Operand | None = None, *, logits: Operand | None = None
) -> Tensor:
    """log P(value successes in `count` trials). Give `probability`, in [0, 1], or its `logits`."""
    if (probability is None) == (logits is None):
        raise ValueError("pass probability or logits, and not both")
    name, chance = ("probability", probability) if logits is None else ("logits", logits)
    dtype, value, count, chance = _widen(("value", "count", name), value, count, chance)
    (k, whole), (n, valid) = _whole(value), _whole(count)
    rest = (n - k).clamp(min=0)
    log_prob, possible, valid_chance = _trials(k, rest, chance, logits is not None)
    log_prob = log_prob + ((n + 1).lgamma() - (k + 1).lgamma() - (rest + 1).lgamma())
    return _result(
        log_prob, possible & whole & (k <= n) & valid, valid & valid_chance & (value == value), dtype
    )


def negative_binomial_log_prob(value: Operand, mean: Operand, size: Operand) -> Tensor:
    """log P(value) for a count of variance `mean` + `mean`² / `size`. An infinite size gives the Poisson."""
    dtype, value, mean, size = _widen(("value", "mean", "size"), value, mean, size)
    k, whole = _whole(value)
    possible = whole & (size > 0) & (mean < math.inf) & ((mean > 0) | ((mean == 0) & (k == 0)))
    m, r = mean.where(possible, 1), size.where(size > 0, 1).clamp(max=1e100)
    # log of Γ(k + r) / Γ(r) r^k. For a large r the log-gammas would cancel; Stirling's series does not.
    rising = torch.where(
        r < 1e4,
        (k + r).lgamma() - r.lgamma() - k * r.log(),
        (k + r - 0.5) * (k / r).log1p() - k + (1 / (k + r) - 1 / r) / 12,
    )
    log_prob = k * m.where(k > 0, 1).log() - (k + r) * (m / r).log1p() + (rising - (k + 1).lgamma())
    return _result(log_prob, possible, (mean >= 0) & (size > 0) & (value == value), dtype)


def successes_log_prob(value: Operand, failures: Operand, chance: Operand, is_logit: bool) -> Tensor:
    """log P(value successes before so many `failures`): the negative binomial as torch states it."""
    dtype, value, failures, chance = _widen(("value", "failures", "chance"), value, failures, chance)
    (k, whole), valid = _whole(value), (failures >= 0) & (failures < math.inf)
    r = failures.where(valid, 0)
    log_prob, possible, valid_chance = _trials(k, r, chance, is_logit)
    some = r.where(r > 0, 1)
    log_prob = log_prob + ((k + some).lgamma() - some.lgamma() - (k + 1).lgamma())
    possible = possible & whole & valid & ((r > 0) | (k == 0))
    return _result(log_prob, possible, valid & valid_chance & (value == value), dtype)


def _trials(successes: Tensor, failures: Tensor, chance: Tensor, is_logit: bool) -> tuple[Tensor, ...]:
    """successes log p + failures log(1 - p), finite everywhere; where that is its value; where p is valid."""
    never, always = (-math.inf, math.inf) if is_logit else (0, 1)
    valid, can_succeed, can_fail = (chance >= never) & (chance <= always), chance > never, chance < always
    if is_logit:
        logit = chance.where(can_succeed & can_fail, 0)
        # Not `abs`, whose gradient at 0 would be wrong for both logarithms.
        below = torch.where(logit > 0, -logit, logit)
        against = torch.where(logit > 0, failures, successes)
        log_prob = (against * below - (successes + failures) * below.exp().log1p()).where(
            can_succeed & can_fail, 0
        )
    else:
        log_prob = successes * chance.where(valid & can_succeed, 1).log()
        log_prob = log_prob + failures * (-chance.where(valid & can_fail, 0)).log1p()
    return log_prob, valid & (can_succeed | (successes == 0)) & (can_fail | (failures == 0)), valid


def _widen(names: Sequence[str], *operands: Operand | None) -> tuple[Any, ...]:
    """The result's dtype, then the operands in float64. They are not expanded, which would repeat work."""
    wide = any([isinstance(x, Tensor) and x.dtype is torch.float64 for x in operands])
    tensors = as_real(names, operands, torch.float64)
    as_parameters(names, tensors, None)
    return torch.float64 if wide else torch.float32, *tensors


def _whole(value: Tensor) -> tuple[Tensor, Tensor]:
    """The value where it is a count and 0 elsewhere, and where it is."""
    value = value.detach()
    whole = (value >= 0) & (value - value.floor() == 0)
    return value.where(whole, 0), whole


def _result(log_prob: Tensor, possible: Tensor, valid: Tensor, dtype: torch.dtype) -> Tensor:
    return log_prob.where(possible, -math.inf).where(valid, math.nan).to(dtype)
