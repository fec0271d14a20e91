"""The first two passes over long rows: weigh each tile, then combine the tiles of each row.

They fill a table `[rows, PLANES, stride]` of 8-byte words, in which a plane has an entry for each tile.
"""

import triton
import triton.language as tl

from particlerl.kernels.launch import INF, exp, load
from particlerl.kernels.positions import quantize, stretch, to_position
from particlerl.kernels.probes import spacings
from particlerl.kernels.weights import Arrays, add, add_centred, row_sum, summarize, weigh, zero_if_dead

# Doubles: what `weigh` finds in each tile, with the sums of the weights and of their squares.
BASE, TOP, SUM, SQUARES, OLD_TOP, OLD_SUM = map(tl.constexpr, range(6))
# Doubles: each tile's share of the weights, of the spacings, and of residual resampling's copies. The plane
# after each holds the positions at which the tiles start, and at which the last ends.
MASS, SPACINGS, COPIES = map(tl.constexpr, range(6, 12, 2))
# Five doubles: the row's base and top, then what `summarize` returns.
SUMMARY = tl.constexpr(12)
PLANES = tl.constexpr(13)


@triton.jit
def locate(tables: tl.tensor, stride: tl.tensor, per_row: tl.tensor) -> tl.tuple:
    """This program's row, its number within the row, and the row's table."""
    row = tl.program_id(0) // per_row
    return (
        row.to(tl.int64),
        (tl.program_id(0) - row * per_row).to(tl.int64),
        tables + row.to(tl.int64) * PLANES * stride,
    )


@triton.jit
def starts(table: tl.tensor, stride: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Points to the positions that go with a plane of masses."""
    return (table + (PLANE + 1) * stride).to(tl.pointer_type(tl.uint64))


@triton.jit
def is_resampled(table: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.load(table + SUMMARY * stride + 3) != 0


@triton.jit
def put(pointer: tl.tensor, value: tl.tensor) -> None:
    """Stores a `[1, 1]` block as a scalar."""
    tl.store(pointer + tl.zeros([1, 1], tl.int32), value.to(tl.float64))


@triton.jit
def tile_lanes(tile: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A tile's lanes `[1, TILE]`, and which of them lie within a row of `size`."""
    lanes = tl.arange(0, TILE)[None, :]
    return lanes, lanes < tl.maximum(tl.minimum(size - tile * TILE, TILE), 0).to(tl.int32)


@triton.jit
def tile_values(
    arrays: Arrays, place: tl.tuple, tile: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The values that `weigh` returned for a tile."""
    row, table, stride, count = place
    lanes, mask = tile_lanes(tile, count, TILE)
    first = row * count + tile * TILE
    values = load(arrays.log_weights + first + lanes, mask, -INF, DTYPE)
    base = tl.load(table + BASE * stride + tile).to(DTYPE)
    if arrays.increments is None:
        values -= base
    else:
        increments = load(arrays.increments + first + lanes, mask, 0.0, DTYPE)
        values = add(add_centred(values, increments, base), -tl.load(table + TOP * stride + tile).to(DTYPE))
    return values


@triton.jit
def accumulate(
    table: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    span: tl.tensor,
    PLANE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Lays a plane's masses end to end over `span` slots. If that is None, they count slots themselves."""
    lanes = tl.arange(0, CHUNK)
    masses, positions = table + PLANE * stride, starts(table, stride, PLANE)
    if span is not None:
        sums, units = tl.zeros([CHUNK], tl.float64), tl.zeros([CHUNK], tl.uint64)
        first = 0
        while first < tiles:
            sums += tl.load(masses + first + lanes, first + lanes < tiles, 0.0)
            first += CHUNK
        mass = tl.sum(sums)
        first = 0
        while first < tiles:
            units += quantize(tl.load(masses + first + lanes, first + lanes < tiles, 0.0), mass)
            first += CHUNK
        total = tl.sum(units)
    carry = tl.zeros([], tl.uint64)
    tl.store(positions, carry)
    first = 0
    while first < tiles:
        mask = first + lanes < tiles
        values = tl.load(masses + first + lanes, mask, 0.0)
        units = to_position(values) if span is None else quantize(values, mass)
        ends = carry + tl.cumsum(units, 0)
        if span is not None:
            ends = stretch(ends, total, to_position(span))
        tl.store(positions + first + lanes + 1, ends, mask)
        carry += tl.sum(units)
        first += CHUNK


@triton.jit(do_not_specialize=["stride", "per_row", "num_samples", "rows_per_seed"])
def weigh_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    stride: tl.tensor,
    per_row: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    SQUARED: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With `arrays.seeds`, it also adds up each window's spacings."""
    row, tile, table = locate(tables, stride, per_row)
    lanes, mask = tile_lanes(tile, count, TILE)
    values, base, top, old_top, old_sum = weigh(arrays, row * count + tile * TILE + lanes, mask, DTYPE)
    weights = exp(values)
    put(table + BASE * stride + tile, base)
    put(table + TOP * stride + tile, top)
    put(table + SUM * stride + tile, row_sum(weights))
    if SQUARED:
        put(table + SQUARES * stride + tile, row_sum(weights * weights))
    if arrays.increments is not None:
        put(table + OLD_TOP * stride + tile, old_top)
        put(table + OLD_SUM * stride + tile, old_sum)
    if arrays.seeds is not None:
        gaps = spacings(arrays, (row, row >= 0, num_samples, rows_per_seed), tile * TILE, lanes)
        put(table + SPACINGS * stride + tile, row_sum(gaps))


@triton.jit
def _highest(
    sums: tl.tensor, bases: tl.tensor, base: tl.tensor, tops: tl.tensor, tiles: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The largest (bases - base) + tops among the tiles that have mass. `tops` may be None."""
    highest = tl.full([CHUNK], -INF, tl.float64)
    first = 0
    while first < tiles:
        tile = first + tl.arange(0, CHUNK)
        level = tl.load(bases + tile, tile < tiles, 0.0) - base
        if tops is not None:
            level += tl.load(tops + tile, tile < tiles, 0.0)
        has_mass = tl.load(sums + tile, tile < tiles, 0.0) > 0
        highest = tl.where(has_mass & (level > highest), level, highest)
        first += CHUNK
    return zero_if_dead(tl.max(highest))


@triton.jit(do_not_specialize=["stride", "tiles", "windows", "count", "span"])
def combine_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    threshold: tl.float64,
    equal_log_weight: tl.float64,
    stride: tl.tensor,
    tiles: tl.tensor,
    windows: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    CHECK: tl.constexpr,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Lays the tiles over `span` slots, and with `arrays.seeds` the spacings of `windows` windows too."""
    row, _, table = locate(tables, stride, 1)
    zero = tl.zeros([], tl.float64)
    base = _highest(table + SUM * stride, table + BASE * stride, zero, None, tiles, CHUNK)
    top, old_top = zero, zero
    if arrays.increments is not None:
        top = _highest(table + SUM * stride, table + BASE * stride, base, table + TOP * stride, tiles, CHUNK)
        old_top = _highest(table + OLD_SUM * stride, table + OLD_TOP * stride, zero, None, tiles, CHUNK)

    totals = tl.zeros([CHUNK], tl.float64)
    squares, old_totals = totals, totals
    first = 0
    while first < tiles:
        entries = table + first + tl.arange(0, CHUNK)
        mask = first + tl.arange(0, CHUNK) < tiles
        tile_sum = tl.load(entries + SUM * stride, mask, 0.0)
        level = tl.load(entries + BASE * stride, mask, 0.0) - base
        if arrays.increments is not None:
            level = (level + tl.load(entries + TOP * stride, mask, 0.0)) - top
            old_sum = tl.load(entries + OLD_SUM * stride, mask, 0.0)
            old_level = tl.load(entries + OLD_TOP * stride, mask, 0.0) - old_top
            old_totals += old_sum * exp(tl.where(old_sum > 0, old_level, 0.0))
        factor = exp(tl.where(tile_sum > 0, level, 0.0))
        tl.store(entries + MASS * stride, tile_sum * factor, mask)
        totals += tile_sum * factor
        if arrays.ess is not None:
            squares += tl.load(entries + SQUARES * stride, mask, 0.0) * factor * factor
        first += CHUNK

    sums = (base, top, tl.sum(totals), tl.sum(squares), old_top, tl.sum(old_totals))
    results = summarize(arrays, row, row >= 0, sums, threshold, equal_log_weight, count, CHECK, DTYPE)
    tl.store(table + SUMMARY * stride, base)
    tl.store(table + SUMMARY * stride + 1, top)
    for i in tl.static_range(3):
        tl.store(table + SUMMARY * stride + 2 + i, results[i].to(tl.float64))
    if arrays.ancestors is not None:
        tl.debug_barrier()  # other threads may have written the masses that this one reads
        accumulate(table, stride, tiles, span, MASS, CHUNK)
    if arrays.seeds is not None:
        accumulate(table, stride, windows, span, SPACINGS, CHUNK)
