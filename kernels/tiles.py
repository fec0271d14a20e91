"""The first two passes over long rows: weigh each tile, then combine the tiles of each row.

They fill a float64 table `[rows, PLANES, stride]`, in which a plane has an entry for each tile.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels.launch import INF, SIZES, ceil_div, exp, launch, load
from particlerl.kernels.resample import fixed_point_scale, quantize, spacings, stretch
from particlerl.kernels.weights import Arrays, add, add_centred, row_sum, summarize, weigh, zero_if_dead

# What `weigh` finds in each tile, with the sums of the weights and of their squares.
BASE, TOP, SUM, SQUARES, OLD_TOP, OLD_SUM = map(tl.constexpr, range(6))
# Masses, and after them their total. The next plane holds the fixed-point mass before each, and in all.
MASS, COPIES, REMAINDERS, SPACINGS = map(tl.constexpr, range(6, 14, 2))
# Five entries: the row's base and top, then what `summarize` returns.
SUMMARY = tl.constexpr(14)
PLANES = tl.constexpr(15)


class Call(NamedTuple):
    """The sizes and options of a call on long rows."""

    rows: int
    particles: int
    num_samples: int
    rows_per_seed: int
    size: int
    """The most particles, slots or spacings in a row."""
    method: str | None
    dtype: Any


@triton.jit
def locate(tables: tl.tensor, stride: tl.tensor, per_row: tl.tensor) -> tl.tuple:
    """This program's row, its number within the row, and the row's table."""
    row = (tl.program_id(0) // per_row).to(tl.int64)
    return row, (tl.program_id(0) % per_row).to(tl.int64), tables + row * PLANES * stride


@triton.jit
def is_resampled(table: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.load(table + SUMMARY * stride + 3) != 0


@triton.jit
def put(pointer: tl.tensor, value: tl.tensor) -> None:
    """Stores a `[1, 1]` block as a scalar."""
    tl.store(pointer + tl.zeros([1, 1], tl.int32), value.to(tl.float64))


@triton.jit
def tile_values(
    arrays: Arrays,
    row: tl.tensor,
    tile: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The values that `weigh` returned for a tile."""
    index = tile * TILE + tl.arange(0, TILE)[None, :]
    values = load(arrays.log_weights + row * count + index, index < count, -INF, DTYPE)
    base = tl.load(table + BASE * stride + tile).to(DTYPE)
    if arrays.increments is None:
        values = add(values, -base)
    else:
        increments = load(arrays.increments + row * count + index, index < count, 0.0, DTYPE)
        values = add(add_centred(values, increments, base), -tl.load(table + TOP * stride + tile).to(DTYPE))
    return values


@triton.jit
def boundary(
    masses: tl.tensor, stride: tl.tensor, tile: tl.tensor, tiles: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """Where a tile starts when the accumulated masses are laid end to end over [0, span]."""
    before = tl.load(masses + stride + tile)
    return stretch(before, tl.load(masses + stride + tiles), tl.zeros([], tl.float64), span)


@triton.jit
def accumulate(masses: tl.tensor, stride: tl.tensor, tiles: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Adds up a plane of masses, and fills the next plane."""
    lanes = tl.arange(0, CHUNK)
    sums = tl.zeros([CHUNK], tl.float64)
    first = 0
    while first < tiles:
        sums += tl.load(masses + first + lanes, first + lanes < tiles, 0.0)
        first += CHUNK
    total = tl.sum(sums)
    tl.store(masses + tiles, total)
    scale = fixed_point_scale(total)
    carry = tl.zeros([], tl.float64)
    tl.store(masses + stride, carry)
    first = 0
    while first < tiles:
        mask = first + lanes < tiles
        units = quantize(tl.load(masses + first + lanes, mask, 0.0), scale)
        tl.store(masses + stride + first + lanes + 1, carry + tl.cumsum(units, 0), mask)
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
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With `arrays.seeds`, it also adds up each window's spacings."""
    row, tile, table = locate(tables, stride, per_row)
    index = tile * TILE + tl.arange(0, TILE)[None, :]
    values, base, top, old_top, old_sum = weigh(arrays, row * count + index, index < count, DTYPE)
    weights = exp(values)
    put(table + BASE * stride + tile, base)
    put(table + TOP * stride + tile, top)
    put(table + SUM * stride + tile, row_sum(weights))
    put(table + SQUARES * stride + tile, row_sum(weights * weights))
    if arrays.increments is not None:
        put(table + OLD_TOP * stride + tile, old_top)
        put(table + OLD_SUM * stride + tile, old_sum)
    if arrays.seeds is not None:
        gaps = spacings(arrays, row, row >= 0, index, (num_samples, rows_per_seed))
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


@triton.jit(do_not_specialize=["stride", "tiles", "windows", "count", "num_samples"])
def combine_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    threshold: tl.float64,
    stride: tl.tensor,
    tiles: tl.tensor,
    windows: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    CHECK: tl.constexpr,
    DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """With `arrays.seeds`, it also accumulates the spacings of `windows` windows."""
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
    results = summarize(arrays, row, row >= 0, sums, threshold, count, num_samples, CHECK, DTYPE)
    tl.store(table + SUMMARY * stride, base)
    tl.store(table + SUMMARY * stride + 1, top)
    for i in tl.static_range(3):
        tl.store(table + SUMMARY * stride + 2 + i, results[i].to(tl.float64))
    if arrays.ancestors is not None:
        tl.debug_barrier()  # other threads may have written the masses that this one reads
        accumulate(table + MASS * stride, stride, tiles, CHUNK)
    if arrays.seeds is not None:
        accumulate(table + SPACINGS * stride, stride, windows, CHUNK)


def chunk_for(tiles: int) -> int:
    """How many tiles to combine at once. Two choices keep the compiled variants few."""
    return min(SIZES.chunk, 128 if tiles <= 512 else SIZES.chunk)


def weigh_rows(arrays: Arrays, call: Call, threshold: float, check: bool) -> Tensor:
    """Writes the results that have one value a row, and returns the table."""
    rows, count, num_samples, rows_per_seed, size, method, dtype = call
    tile, like = SIZES.tile, arrays.log_weights
    seeds = arrays.seeds if method == "multinomial_sorted" else None
    per_row = ceil_div(count if seeds is None else size, tile)
    stride = max(ceil_div(size, tile) + 1, 5)
    tables = like.new_empty(rows, PLANES.value, stride, dtype=torch.float64)
    launch(
        weigh_tiles, (rows * per_row,), tile // 2, like,
        Arrays(like, arrays.increments, seeds=seeds), tables, stride, per_row, count, num_samples,
        rows_per_seed, dtype, tile,
    )  # fmt: skip
    chunk = chunk_for(per_row)
    launch(
        combine_tiles, (rows,), chunk, like,
        arrays._replace(uniforms=None, seeds=seeds), tables, threshold, stride, ceil_div(count, tile),
        num_samples // tile + 1, count, num_samples, check, dtype, chunk,
    )  # fmt: skip
    return tables
