"""Weights laid end to end in integer arithmetic, as in `csrc/cuda/positions.cuh`.

A position is a uint64 that counts slots, with 32 bits after the point. Integers add exactly in any order, so
a parallel scan of them is monotone, flat across dead particles and repeatable, and it needs no float64.
"""

import triton
import triton.language as tl

from particlerl.kernels.weights import row_sum


@triton.jit
def to_position(slots: tl.tensor) -> tl.tensor:
    return tl.cast(slots, tl.uint64) << 32


@triton.jit
def whole_slots(positions: tl.tensor) -> tl.tensor:
    """Rounded down, as uint32."""
    return (positions >> 32).to(tl.uint32)


@triton.jit
def quantize(weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The weights as integers, scaled by the power of two that brings their `total` into [2^61, 2^62)."""
    exponent = tl.maximum(total.to(tl.float32), 2.0**-60).to(tl.int32, bitcast=True) >> 23
    scale = ((2 * 127 + 61 - exponent) << 23).to(tl.float32, bitcast=True)
    return (weights * scale).to(tl.uint64)


@triton.jit
def stretch(cumulative: tl.tensor, total: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Maps sums of quantized weights in [0, total] to [0, span], monotonically and with exact ends.

    It is exact throughout where doubles can hold span / total, so that equal weights get equal lengths.
    """
    shift = tl.where(span >> 60 == 0, 0, 4).to(tl.uint64)  # keeps the ratio within 64 bits
    ratio = tl.ceil((span >> shift).to(tl.float64) * 2.0**64 / tl.maximum(total, 1).to(tl.float64)).to(
        tl.uint64
    )
    ratio = tl.where(tl.umulhi(total, ratio) << shift < span, ratio + (ratio >> 50) + 1, ratio)
    return tl.minimum(tl.umulhi(cumulative, ratio) << shift, span)


@triton.jit
def _scan_pairs(values: tl.tensor) -> tl.tuple:
    if len(values.shape) == 2:
        cumulative, total = tl.cumsum(values, 1), row_sum(values)
    else:
        first, second = tl.split(values)
        sums, total = _scan_pairs(first + second)
        cumulative = tl.join(sums - second, sums)
    return cumulative, total


@triton.jit
def scan(values: tl.tensor) -> tl.tuple:
    """The cumulative sums of each row of integers, and its total.

    Splitting gives a thread neighbouring values. `tl.cumsum` alone keeps the layout of the nearest load, in
    which an unaligned row takes five shuffles for every value.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    if ROWS * COLUMNS >= 1024 and COLUMNS >= 16:
        cumulative, total = _scan_pairs(tl.reshape(values, [ROWS, COLUMNS // 8, 2, 2, 2]))
    else:
        cumulative, total = _scan_pairs(values)
    return tl.reshape(cumulative, [ROWS, COLUMNS]), total


@triton.jit
def lay_out(weights: tl.tensor, total: tl.tensor, span: tl.tensor) -> tl.tuple:
    """The lower and upper ends of intervals as long as each row's weights, which cover [0, span].

    `total` is about the sum of the weights.
    """
    units = quantize(weights, total)
    cumulative, exact_total = scan(units)
    return stretch(cumulative - units, exact_total, span), stretch(cumulative, exact_total, span)
