"""The last passes over long rows: recompute each tile, and write the ancestors of the probes within it.

Slots are grouped in windows. Each tile has a program that fills its slots up to the next multiple of
`SIZES.windows` windows, and each such multiple has a program that carries on with whichever tile it falls
in. So no program has much to do, however the weight is spread.

Independent draws store the CDF, and expand evenly spaced probes into a guide table that shortens the search.
"""

import torch
import triton
import triton.language as tl

from particlerl.kernels.launch import SIZES, ceil_div, exp, launch, power_of_two
from particlerl.kernels.resample import (
    below_one,
    check_uniforms,
    intervals,
    offspring,
    search,
    sorted_probes,
    split,
    uniforms,
)
from particlerl.kernels.tiles import (
    BASE,
    COPIES,
    MASS,
    REMAINDERS,
    SPACINGS,
    SUM,
    SUMMARY,
    TOP,
    Call,
    accumulate,
    boundary,
    chunk_for,
    is_resampled,
    locate,
    put,
    tile_values,
    weigh_rows,
)
from particlerl.kernels.weights import Arrays, add, row_sum, write_weights


@triton.jit
def _write_tile(
    arrays: Arrays,
    place: tl.tuple,
    tile: tl.tensor,
    draw: tl.tuple,
    METHOD: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes a tile of all the results but the ancestors of a resampled row."""
    row, table, stride, count, tiles = place
    index = tile * TILE + tl.arange(0, TILE)[None, :]
    resampled = is_resampled(table, stride)
    if arrays.normalized is not None:
        summary = table + SUMMARY * stride
        own = tl.minimum(tile, tiles - 1)  # past the last tile, only slots are written
        level = tl.load(table + BASE * stride + own) - tl.load(summary)
        level = (level + tl.load(table + TOP * stride + own)) - tl.load(summary + 1)
        values = tile_values(arrays, row, own, table, stride, count, DTYPE, TILE)
        normalized = add(values, (level - tl.load(summary + 2)).to(DTYPE))
        fill = tl.load(summary + 4).to(DTYPE)
        write_weights(arrays, row, row >= 0, index, normalized, resampled, fill, count, draw[0])
    if arrays.ancestors is not None:
        check_uniforms(arrays, row, row >= 0, index, draw, METHOD)
        if not resampled:
            tl.store(arrays.ancestors + row * draw[0] + index, tl.minimum(index, count - 1), index < draw[0])


@triton.jit
def _weight_intervals(
    arrays: Arrays, place: tl.tuple, tile: tl.tensor, span: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The intervals of a tile's particles, when the row's cover [0, span]."""
    row, table, stride, count, tiles = place
    weights = exp(tile_values(arrays, row, tile, table, stride, count, DTYPE, TILE))
    start = boundary(table + MASS * stride, stride, tile, tiles, span)
    end = boundary(table + MASS * stride, stride, tile + 1, tiles, span)
    return intervals(weights, tl.load(table + SUM * stride + tile), start, end)


@triton.jit
def _split_tile(
    arrays: Arrays,
    place: tl.tuple,
    tile: tl.tensor,
    slots: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The copies and remainders of residual resampling."""
    lower, upper = _weight_intervals(arrays, place, tile, tl.cast(slots, tl.float64), DTYPE, TILE)
    return split(lower, upper)


@triton.jit
def _tile_at(
    masses: tl.tensor, stride: tl.tensor, tiles: tl.tensor, span: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """The last tile that starts at or below `position`."""
    low = tl.zeros([], tl.int64)
    high = low + tiles
    while high - low > 1:
        middle = (low + high) >> 1
        passed = boundary(masses, stride, middle, tiles, span) <= position
        low = tl.where(passed, middle, low)
        high = tl.where(passed, high, middle)
    return low


@triton.jit
def _window_start(
    arrays: Arrays, place: tl.tuple, window: tl.tensor, num_samples: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """A bound between the sorted uniforms of a window and those before it."""
    row, table, stride = place[0], place[1], place[2]
    if arrays.seeds is None:
        start = uniforms(arrays, row, row >= 0, window * TILE, (num_samples, 1), "multinomial")
    else:
        one = tl.full([], 1, tl.float64)
        start = boundary(table + SPACINGS * stride, stride, window, num_samples // TILE + 1, one)
    return start


@triton.jit
def _expand_sorted(
    arrays: Arrays,
    place: tl.tuple,
    tile: tl.tensor,
    window: tl.tensor,
    draw: tl.tuple,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """Starts from `tile` if `window` is 0, and otherwise from `window`."""
    row, table, stride, _, tiles = place
    num_samples = draw[0]
    masses, one = table + MASS * stride, tl.full([], 1, tl.float64)
    windows = (tl.cast(num_samples, tl.int64) + (TILE - 1)) // TILE
    if window > 0:
        position = below_one(_window_start(arrays, place, window, num_samples, TILE))
        tile = _tile_at(masses, stride, tiles, one, position)
    start = boundary(masses, stride, tile, tiles, one)
    end = boundary(masses, stride, tile + 1, tiles, one)
    if start < end:
        high = tl.where(window > 0, window, windows)
        while high - window > 1:  # finds the last window that starts below the tile, or the first
            middle = (window + high) >> 1
            passed = below_one(_window_start(arrays, place, middle, num_samples, TILE)) < start
            window = tl.where(passed, middle, window)
            high = tl.where(passed, high, middle)
        positions = _weight_intervals(arrays, place, tile, one, DTYPE, TILE)[1]
        stop = tl.minimum((window // WINDOWS + 1) * WINDOWS, windows)
        lowest = _window_start(arrays, place, window, num_samples, TILE)
        while (window < stop) & (below_one(lowest) < end):
            slots = window * TILE + tl.arange(0, TILE)[None, :]
            highest = _window_start(arrays, place, window + 1, num_samples, TILE)
            probes = sorted_probes(arrays, row, row >= 0, slots, draw, lowest, highest)
            mask = (slots < num_samples) & (probes >= start) & (probes < end)
            ancestors = tile * TILE + search(positions, probes)
            tl.store(arrays.ancestors + row * num_samples + slots, ancestors, mask)
            lowest = highest
            window += 1


@triton.jit
def _expand_strata(
    arrays: Arrays,
    place: tl.tuple,
    tile: tl.tensor,
    window: tl.tensor,
    draw: tl.tuple,
    target: tl.tensor,
    length: tl.tensor,
    cdf: tl.tensor,
    PLANE: tl.constexpr,
    METHOD: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """Expands the masses in `PLANE` at the probes j + u_j into `target` `[rows, length]`."""
    row, table, stride, count, tiles = place
    masses = table + PLANE * stride
    span = tl.load(masses + tiles) if PLANE == COPIES else tl.cast(length, tl.float64)
    owns_tile = window == 0
    if not owns_tile:
        tile = _tile_at(masses, stride, tiles, span, (window * TILE).to(tl.float64))
    start = boundary(masses, stride, tile, tiles, span)
    end = boundary(masses, stride, tile + 1, tiles, span)
    first = offspring(arrays, row, row >= 0, start, draw, METHOD).to(tl.int64)
    last = offspring(arrays, row, row >= 0, end, draw, METHOD).to(tl.int64)
    # A tile that starts in this very window is left to its own program.
    has_work = tl.where(owns_tile, first < last, (first < window * TILE) & (window * TILE < last))
    window = tl.where(owns_tile, first // TILE, window)
    if cdf is not None:
        has_work |= owns_tile
    if has_work:
        if PLANE == MASS:
            positions = _weight_intervals(arrays, place, tile, span, DTYPE, TILE)[1]
        else:
            parts = _split_tile(arrays, place, tile, draw[0], DTYPE, TILE)
            part = parts[0] if PLANE == COPIES else parts[1]
            positions = intervals(part, tl.load(masses + tile), start, end)[1]
        lanes = tl.arange(0, TILE)[None, :]
        if cdf is not None:
            index = tile * TILE + lanes
            tl.store(cdf + row * count + index, positions, owns_tile & (index < count))
        ends = offspring(arrays, row, row >= 0, positions, draw, METHOD) - (window * TILE).to(tl.float64)
        keys = tl.minimum(tl.maximum(ends, 0.0), 1.0 * WINDOWS * TILE).to(tl.int32)
        stop = tl.minimum((window // WINDOWS + 1) * WINDOWS * TILE, last)
        slot = window * TILE
        while slot < stop:
            low, high = tl.maximum(first - slot, 0).to(tl.int32), tl.minimum(last - slot, TILE).to(tl.int32)
            ancestors = tile * TILE + search(keys, lanes)
            tl.store(target + (row * length + slot) + lanes, ancestors, (lanes >= low) & (lanes < high))
            keys -= TILE
            slot += TILE


@triton.jit(do_not_specialize=["stride", "per_row", "owners", "tiles", "rows_per_seed", "length"])
def expand_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    target: tl.tensor,
    cdf: tl.tensor,
    stride: tl.tensor,
    per_row: tl.tensor,
    owners: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    length: tl.tensor,
    PLANE: tl.constexpr,
    METHOD: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """The first `owners` programs of a row each have a tile. The others start at multiples of `WINDOWS`."""
    row, program, table = locate(tables, stride, per_row)
    place = (row, table, stride, count, tiles)
    draw = (num_samples, rows_per_seed)
    if PLANE != REMAINDERS and program < owners:  # the pass for the copies has already done this
        _write_tile(arrays, place, program, draw, METHOD, DTYPE, TILE)
    if target is not None:
        window = tl.maximum(program - owners + 1, 0) * WINDOWS
        if is_resampled(table, stride) & ((program < tiles) | (window > 0)):
            if METHOD == "multinomial_sorted":
                _expand_sorted(arrays, place, program, window, draw, DTYPE, TILE, WINDOWS)
            else:
                PROBES: tl.constexpr = METHOD if METHOD == "systematic" or METHOD == "stratified" else "grid"
                _expand_strata(
                    arrays, place, program, window, draw, target, length, cdf,
                    PLANE, PROBES, DTYPE, TILE, WINDOWS,
                )  # fmt: skip


@triton.jit(do_not_specialize=["stride", "tiles", "num_samples"])
def split_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds up each tile's copies and remainders."""
    row, tile, table = locate(tables, stride, tiles)
    if is_resampled(table, stride):
        parts = _split_tile(arrays, (row, table, stride, count, tiles), tile, num_samples, DTYPE, TILE)
        put(table + COPIES * stride + tile, row_sum(parts[0]))
        put(table + REMAINDERS * stride + tile, row_sum(parts[1]))


@triton.jit(do_not_specialize=["stride", "tiles"])
def accumulate_parts(tables: tl.tensor, stride: tl.tensor, tiles: tl.tensor, CHUNK: tl.constexpr) -> None:
    _, part, table = locate(tables, stride, 2)
    if is_resampled(table, stride):
        accumulate(table + (COPIES + 2 * part) * stride, stride, tiles, CHUNK)


@triton.jit(do_not_specialize=["stride", "per_row", "tiles", "count", "rows_per_seed", "buckets"])
def draw_independently(
    arrays: Arrays,
    tables: tl.tensor,
    guide: tl.tensor,
    cdf: tl.tensor,
    stride: tl.tensor,
    per_row: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    buckets: tl.tensor,
    METHOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Searches the CDF, which ends at `buckets`, between the ancestors of the integers around a probe."""
    row, block, table = locate(tables, stride, per_row)
    if is_resampled(table, stride):
        slots = block * BLOCK + tl.arange(0, BLOCK)
        mask = slots < num_samples
        if METHOD == "residual":
            mask &= slots >= tl.load(table + COPIES * stride + tiles).to(tl.int64)
        probes = uniforms(arrays, row, row >= 0, slots, (num_samples, rows_per_seed), METHOD) * buckets
        bucket = probes.to(tl.int64)
        low = tl.load(guide + row * buckets + bucket, mask, 0)
        high = tl.load(guide + row * buckets + bucket + 1, mask & (bucket + 1 < buckets), 0)
        high = tl.where(mask & (bucket + 1 == buckets), count - 1, high)
        gap = tl.max(high - low)
        while gap > 0:
            middle = (low + high) >> 1
            searching = low < high
            passed = tl.load(cdf + row * count + middle, searching, 0.0) <= probes
            low = tl.where(searching & passed, middle + 1, low)
            high = tl.where(passed, high, middle)
            gap >>= 1
        tl.store(arrays.ancestors + row * num_samples + slots, low, mask)


def run(arrays: Arrays, call: Call, threshold: float, check: bool) -> None:
    """Fills the results in `arrays`."""
    rows, count, num_samples, rows_per_seed, _, method, dtype = call
    tables = weigh_rows(arrays, call, threshold, check)
    tile, stride = SIZES.tile, tables.shape[-1]
    tiles, owners = ceil_div(count, tile), ceil_div(max(count, num_samples), tile)

    def expand(plane: tl.constexpr, target: torch.Tensor | None, cdf: torch.Tensor | None = None) -> None:
        length = 0 if target is None else target.shape[-1]
        per_row = owners + max(length - 1, 0) // (SIZES.windows * tile)
        launch(
            expand_tiles, (rows * per_row,), tile, tables,
            arrays, tables, target, cdf, stride, per_row, owners, tiles, count, num_samples, rows_per_seed,
            length, plane.value, method, dtype, tile, SIZES.windows,
        )  # fmt: skip

    if not num_samples:
        return
    if method not in ("multinomial", "residual"):
        return expand(MASS, arrays.ancestors)
    if method == "residual":
        weights, chunk = Arrays(arrays.log_weights, arrays.increments), chunk_for(tiles)
        sizes = stride, tiles, count, num_samples
        launch(split_tiles, (rows * tiles,), tile, tables, weights, tables, *sizes, dtype, tile)
        launch(accumulate_parts, (2 * rows,), chunk, tables, tables, stride, tiles, chunk)
        expand(COPIES, arrays.ancestors)
    buckets = power_of_two(min(count // 4, num_samples))  # so that a uniform times it is exact
    guide, cdf = tables.new_empty(rows, buckets, dtype=torch.int64), tables.new_empty(rows, count)
    expand(REMAINDERS if method == "residual" else MASS, guide, cdf)
    block = tile // 4
    per_row = ceil_div(num_samples, block)
    launch(
        draw_independently, (rows * per_row,), block, tables,
        Arrays(None, uniforms=arrays.uniforms, seeds=arrays.seeds, ancestors=arrays.ancestors), tables,
        guide, cdf, stride, per_row, tiles, count, num_samples, rows_per_seed, buckets, method, block,
    )  # fmt: skip
