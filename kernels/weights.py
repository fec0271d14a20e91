"""Arithmetic on blocks of log-weights `[rows, particles]`, as in `csrc/common/normalize.h`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from particlerl.kernels.launch import INF, exp, load, require, store
from particlerl.ops import methods

BAD_ROW = tl.constexpr("cannot resample a row of log_weights with NaN, +inf or no mass")
BAD_THRESHOLD = tl.constexpr(methods.BAD_THRESHOLD)


class Arrays(NamedTuple):
    """The contiguous tensors of `normalize`, `resample` or `step`. Kernels skip the work for absent ones."""

    log_weights: Any
    increments: Any = None
    thresholds: Any = None
    uniforms: Any = None
    seeds: Any = None
    new_log_weights: Any = None
    normalized: Any = None
    log_sum: Any = None
    """In `step`, the log-evidence."""
    ess: Any = None
    resampled: Any = None
    ancestors: Any = None


@triton.jit
def zero_if_dead(top: tl.tensor) -> tl.tensor:
    """A maximum that can be subtracted even where all values are -inf."""
    return tl.where(top == -INF, 0.0, top)


@triton.jit
def find_top(values: tl.tensor) -> tl.tensor:
    """Each row's maximum. It may ignore NaN, which still reaches the row's sum."""
    return zero_if_dead(tl.max(values, 1, keep_dims=True))


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def add(log_weights: tl.tensor, increments: tl.tensor) -> tl.tensor:
    """A dead particle stays dead whatever its increment."""
    return tl.where(log_weights == -INF, log_weights, log_weights + increments)


@triton.jit
def add_centred(log_weights: tl.tensor, increments: tl.tensor, base: tl.tensor) -> tl.tensor:
    """log_weights + increments - base, with the sum's rounding error added back (Knuth's two-sum)."""
    total = add(log_weights, increments)
    share = total - log_weights
    error = (log_weights - (total - share)) + (increments - share)
    return tl.where(total == -INF, total, (total - base) + error)


@triton.jit
def weigh(arrays: Arrays, offsets: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The log-weights plus increments, less base and top; then base, top, and the old top and sum.

    Base and top stay apart because a huge base would absorb the top, which is 0 without increments.
    """
    log_weights = load(arrays.log_weights + offsets, mask, -INF, DTYPE)
    old_top = find_top(log_weights)
    values = add(log_weights, -old_top)
    base = old_top
    top = tl.zeros_like(base)
    old_sum = top
    if arrays.increments is not None:
        old_sum = row_sum(exp(values))
        increments = load(arrays.increments + offsets, mask, 0.0, DTYPE)
        base = find_top(add(log_weights, increments))
        values = add_centred(log_weights, increments, base)
        top = find_top(values)
        values = add(values, -top)
    return values, base, top, old_top, old_sum


@triton.jit
def summarize(
    arrays: Arrays,
    row: tl.tensor,
    live: tl.tensor,
    sums: tl.tuple,
    threshold: tl.tensor,
    equal_log_weight: tl.tensor,
    count: tl.tensor,
    CHECK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Writes the results that have one value a row.

    Returns the log of the total, whether to resample, and the new log-weight unless the old ones are kept.
    """
    base, top, total, squares, old_top, old_total = sums
    log_total = tl.log(total.to(DTYPE))
    resampled = total > 0
    log_sum = base + (top + log_total)
    fill = log_total
    if CHECK:
        require(resampled | ~live, BAD_ROW)
    if arrays.ess is not None:
        # Equal weights must give exactly K, and Triton's `/` on float32 is approximate.
        ess = tl.div_rn(total * total, squares) if total.dtype == tl.float32 else total * total / squares
        ess = tl.where(total == 0, 0.0, ess)
        ess = tl.where(ess > count, count, ess).to(DTYPE)
        if arrays.resampled is not None:
            if arrays.increments is None:
                log_sum = tl.zeros_like(log_total)
            else:
                log_sum = (base - old_top) + top + (log_total - tl.log(old_total.to(DTYPE)))
            log_sum = tl.where(resampled, log_sum, log_total)
            if arrays.thresholds is None:
                fraction = tl.full([], threshold, tl.float64)
            else:
                fraction = load(arrays.thresholds + row, live, 0.0, tl.float64)
                require((fraction >= 0) & (fraction <= 1), BAD_THRESHOLD)
            resampled &= ess < tl.where(fraction == 1, INF, fraction * count)
            tl.store(arrays.resampled + row, resampled, live)
            fill = tl.where(resampled, tl.full([], equal_log_weight, tl.float64).to(DTYPE), log_total)
        store(arrays.log_sum + row, log_sum, live)
        store(arrays.ess + row, ess, live)
    return log_total, resampled, fill


@triton.jit
def write_weights(
    arrays: Arrays,
    row: tl.tensor,
    live: tl.tensor,
    index: tl.tensor,
    normalized: tl.tensor,
    resampled: tl.tensor,
    fill: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
) -> None:
    """Writes the normalised log-weights, and those of the next step."""
    tl.store(arrays.normalized + row * count + index, normalized, live & (index < count))
    if arrays.new_log_weights is not None:
        new = tl.where(resampled | (count != num_samples), fill, normalized)
        tl.store(arrays.new_log_weights + row * num_samples + index, new, live & (index < num_samples))
