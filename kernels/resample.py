"""From blocks of weights `[rows, particles]` to ancestors, as in `csrc/common/resample.h` and `random.h`.

Weights are rounded to integers whose total is near 2^52. Doubles add those exactly in any order, so a
parallel scan is monotone, flat across dead particles, and repeatable.
"""

import triton
import triton.language as tl

from particlerl.kernels.launch import load, require
from particlerl.kernels.weights import Arrays, row_sum
from particlerl.ops import methods

BAD_UNIFORMS = tl.constexpr(methods.BAD_UNIFORMS)
TWO_TO_52 = tl.constexpr(2.0**52)
BELOW_ONE = tl.constexpr(1 - 2.0**-53)


@triton.jit
def fixed_point_scale(total: tl.tensor) -> tl.tensor:
    """The power of two that brings max(total, 1) into [2^51, 2^52)."""
    exponent = tl.where(total > 1, total, 1.0).to(tl.float64).to(tl.int64, bitcast=True) >> 52
    return ((2 * 1023 + 51 - exponent) << 52).to(tl.float64, bitcast=True)


@triton.jit
def quantize(weights: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (weights.to(tl.float64) * scale + TWO_TO_52) - TWO_TO_52


@triton.jit
def stretch(cumulative: tl.tensor, total: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Maps [0, total] to [start, end], monotonically and with exact ends. It never returns NaN.

    The explicit `fma` makes every call round alike, whatever the compiler would have contracted.
    """
    position = tl.fma(cumulative, (end - start) / total, start)
    return tl.where((cumulative < total) & (position < end), position, end)


@triton.jit
def intervals(weights: tl.tensor, total: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The lower and upper ends of intervals as long as the weights, laid end to end over [start, end]."""
    units = quantize(weights, fixed_point_scale(total))
    cumulative = tl.cumsum(units, 1)
    exact_total = row_sum(units)
    return stretch(cumulative - units, exact_total, start, end), stretch(cumulative, exact_total, start, end)


@triton.jit
def split(lower: tl.tensor, upper: tl.tensor) -> tl.tuple:
    """The whole and fractional parts of the intervals' lengths. The latter add up exactly."""
    copies = tl.floor(upper - lower)
    return copies, quantize((upper - lower) - copies, 2.0**40) * 2.0**-40


@triton.jit
def random_state(arrays: Arrays, row: tl.tensor, live: tl.tensor, draw: tl.tuple) -> tl.tensor:
    num_samples, rows_per_seed = draw
    seed = tl.load(arrays.seeds + row // rows_per_seed, live, 0)
    skipped = row % rows_per_seed * (tl.cast(num_samples, tl.int64) + 1)
    return seed.to(tl.uint64) + (skipped + 1).to(tl.uint64) * 0x9E3779B97F4A7C15


@triton.jit
def uniforms(
    arrays: Arrays, row: tl.tensor, live: tl.tensor, slots: tl.tensor, draw: tl.tuple, METHOD: tl.constexpr
) -> tl.tensor:
    """The float64 uniforms of some slots, given or generated. `draw` holds M and the rows for each seed.

    The method "grid" has uniforms of 0.
    """
    if METHOD == "grid":
        result = tl.zeros([], tl.float64)
    elif arrays.seeds is not None:
        bits = random_state(arrays, row, live, draw)
        if METHOD != "systematic":
            bits += slots.to(tl.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        result = (((bits ^ (bits >> 31)) >> 12) | 0x3FF0000000000000).to(tl.float64, bitcast=True) - 1.0
    elif METHOD == "systematic":
        result = load(arrays.uniforms + row, live, 0.0, tl.float64)
    else:
        result = load(arrays.uniforms + row * draw[0] + slots, live & (slots < draw[0]), 0.0, tl.float64)
    return result


@triton.jit
def check_uniforms(
    arrays: Arrays, row: tl.tensor, live: tl.tensor, slots: tl.tensor, draw: tl.tuple, METHOD: tl.constexpr
) -> None:
    if arrays.uniforms is not None:
        given = uniforms(arrays, row, live, slots, draw, METHOD)
        require((given >= 0) & (given < 1), BAD_UNIFORMS)


@triton.jit
def spacings(arrays: Arrays, row: tl.tensor, live: tl.tensor, slots: tl.tensor, draw: tl.tuple) -> tl.tensor:
    """M + 1 standard exponentials, then zeros. Their normalised sums are M sorted uniforms."""
    complement = (1 - uniforms(arrays, row, live, slots, draw, "multinomial")).to(tl.float32)
    return tl.where(slots <= draw[0], 0 - tl.log(complement), 0.0)


@triton.jit
def below_one(probes: tl.tensor) -> tl.tensor:
    return tl.where(probes < 1, probes, tl.full([], BELOW_ONE, tl.float64))


@triton.jit
def sorted_probes(
    arrays: Arrays,
    row: tl.tensor,
    live: tl.tensor,
    slots: tl.tensor,
    draw: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """The sorted uniforms of some slots. If they are generated, their spacings cover [start, end]."""
    if arrays.seeds is None:
        probes = uniforms(arrays, row, live, slots, draw, "multinomial")
    else:
        gaps = spacings(arrays, row, live, slots, draw)
        probes = below_one(intervals(gaps, row_sum(gaps), start, end)[1])
    return probes


@triton.jit
def offspring(
    arrays: Arrays,
    row: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    draw: tl.tuple,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """How many of the probes j + u_j lie strictly below each position. j + u itself would not be exact."""
    whole = tl.floor(positions)
    uniform = uniforms(arrays, row, live, whole.to(tl.int64), draw, METHOD)
    return tl.where(positions - whole > uniform, whole + 1, whole)


@triton.jit
def search(keys: tl.tensor, probes: tl.tensor) -> tl.tensor:
    """For each probe, the first of its row's sorted keys that is above it, or else the last."""
    ROWS: tl.constexpr = keys.shape[0]
    COLUMNS: tl.constexpr = keys.shape[1]
    # With more than one axis, `tl.gather` takes a number of shuffles that is quadratic in the row's length.
    flat_keys = tl.reshape(keys, [ROWS * COLUMNS])
    flat_probes = tl.reshape(tl.broadcast_to(probes, [ROWS, COLUMNS]), [ROWS * COLUMNS])
    found = tl.arange(0, ROWS * COLUMNS) & -COLUMNS
    for level in tl.static_range(1, 16):
        if COLUMNS >> level:
            key = tl.gather(flat_keys, found + ((COLUMNS >> level) - 1), 0)
            found = tl.where(key <= flat_probes, found + (COLUMNS >> level), found)
    return tl.reshape(found & (COLUMNS - 1), [ROWS, COLUMNS])


@triton.jit
def row_ancestors(
    arrays: Arrays,
    row: tl.tensor,
    live: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    draw: tl.tuple,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """The ancestors of rows that fit in the block."""
    zero = tl.zeros([], tl.float64)
    if METHOD == "multinomial":
        probes = uniforms(arrays, row, live, slots, draw, METHOD)
        ancestors = search(intervals(weights, total, zero, zero + 1)[1], probes)
    elif METHOD == "multinomial_sorted":
        probes = sorted_probes(arrays, row, live, slots, draw, zero, zero + 1)
        ancestors = search(intervals(weights, total, zero, zero + 1)[1], probes)
    else:
        lower, upper = intervals(weights, total, zero, zero + draw[0])
        if METHOD == "residual":
            copies, remainders = split(lower, upper)
            certain = search(tl.cumsum(copies.to(tl.int32), 1), slots)
            probes = uniforms(arrays, row, live, slots, draw, METHOD)
            drawn = search(intervals(remainders, row_sum(remainders), zero, zero + 1)[1], probes)
            ancestors = tl.where(slots < row_sum(copies.to(tl.int32)), certain, drawn)
        else:
            ancestors = search(offspring(arrays, row, live, upper, draw, METHOD).to(tl.int32), slots)
    return ancestors
