"""The last passes over long rows: recompute each tile, and write the ancestors of the probes within it.

A particle's slots are a run. It marks where its run starts, and a running maximum fills the runs, a window
at a time. A tile's own program stops at the second multiple of a share of slots that it reaches, and each
multiple has a program that carries on from there. So no program has much to do, however the weight is spread.

The methods without strata expand the integers into a guide table, which names the particle at each, and keep
the fractional part of each particle's position. A probe searches those between its two integers.
"""

import triton
import triton.language as tl

from particlerl.kernels.launch import exp
from particlerl.kernels.positions import lay_out, scan, to_position, whole_slots
from particlerl.kernels.probes import check_uniforms, offspring, spacings, uniforms
from particlerl.kernels.tiles import (
    BASE,
    COPIES,
    MASS,
    SPACINGS,
    SUM,
    SUMMARY,
    TOP,
    accumulate,
    is_resampled,
    locate,
    put,
    starts,
    tile_lanes,
    tile_values,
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
    row, table, stride, count = place
    lanes = tl.arange(0, TILE)[None, :]
    index = tile * TILE + lanes
    resampled = is_resampled(table, stride)
    if arrays.normalized is not None:
        summary = table + SUMMARY * stride
        own = tl.minimum(tile, (count - 1) // TILE)  # past the last tile, only slots are written
        level = tl.load(table + BASE * stride + own) - tl.load(summary)
        level = (level + tl.load(table + TOP * stride + own)) - tl.load(summary + 1)
        normalized = add(
            tile_values(arrays, place, own, DTYPE, TILE), (level - tl.load(summary + 2)).to(DTYPE)
        )
        fill = tl.load(summary + 4).to(DTYPE)
        write_weights(arrays, row, row >= 0, index, normalized, resampled, fill, count, draw[2])
    if arrays.ancestors is not None:
        check_uniforms(arrays, draw, tile * TILE, lanes, METHOD)
        if not resampled:
            tl.store(arrays.ancestors + row * draw[2] + index, tl.minimum(index, count - 1), index < draw[2])


@triton.jit
def _intervals(
    arrays: Arrays, place: tl.tuple, tile: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The position at which a tile starts, and from there its particles' lower and upper ends."""
    table, stride = place[1], place[2]
    weights = exp(tile_values(arrays, place, tile, DTYPE, TILE))
    start = tl.load(starts(table, stride, MASS) + tile)
    span = tl.load(starts(table, stride, MASS) + tile + 1) - start
    lower, upper = lay_out(weights, tl.load(table + SUM * stride + tile).to(DTYPE), span)
    return start, lower, upper


@triton.jit
def _tile_at(positions: tl.tensor, tiles: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The last tile that starts at or below `position`."""
    low = tl.zeros([], tl.int32)
    high = low + tiles
    while high - low > 1:
        middle = (low + high) >> 1
        passed = tl.load(positions + middle) <= position
        low = tl.where(passed, middle, low)
        high = tl.where(passed, high, middle)
    return low.to(tl.int64)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _fill_runs(
    target: tl.tensor,
    marks: tl.tensor,
    ends: tl.tensor,
    begin: tl.tensor,
    stop: tl.tensor,
    first_particle: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:
    """Names in the slots [begin, stop) of `target` the particles of a tile, whose runs stop at `ends`.

    Triton cannot scatter to shared memory, so `marks` is a window of global memory, which stays in the cache.
    """
    TILE: tl.constexpr = ends.shape[1]
    particles, lanes = tl.arange(0, TILE), tl.arange(0, WINDOW)
    size = (stop - begin).to(tl.int32)
    upper = tl.reshape(tl.minimum(tl.maximum(ends, begin), stop) - begin, [TILE]).to(tl.int32)
    lower = tl.where(particles > 0, tl.gather(upper, tl.maximum(particles - 1, 0), 0), 0)
    target += begin.to(tl.int64)
    offset = 0
    while offset < size:
        tl.store(marks + lanes, tl.zeros([WINDOW], tl.int16))
        tl.debug_barrier()
        start = tl.maximum(lower, offset)
        tl.store(marks + (start - offset), particles.to(tl.int16), start < tl.minimum(upper, offset + WINDOW))
        tl.debug_barrier()
        found = tl.associative_scan(tl.load(marks + lanes).to(tl.int32), 0, _larger)
        found = found.to(tl.uint32) + first_particle.to(tl.uint32)
        tl.store(target + offset + lanes, found.to(target.dtype.element_ty), lanes < size - offset)
        tl.debug_barrier()
        offset += WINDOW


@triton.jit
def _keep_fractions(
    fractions: tl.tensor, place: tl.tuple, tile: tl.tensor, positions: tl.tensor, TILE: tl.constexpr
) -> None:
    """Between two guides a position lies in (b, b + 1], so the low half of it less one is enough."""
    row, count = place[0], place[3]
    lanes, mask = tile_lanes(tile, count, TILE)
    tl.store(fractions + row * count + tile * TILE + lanes, positions.to(tl.int32) - 1, mask)


@triton.jit(do_not_specialize=["stride", "per_row", "owners", "tiles", "rows_per_seed", "buckets"])
def expand_tiles(
    arrays: Arrays,
    tables: tl.tensor,
    marks: tl.tensor,
    guide: tl.tensor,
    fractions: tl.tensor,
    stride: tl.tensor,
    per_row: tl.tensor,
    owners: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    buckets: tl.tensor,
    METHOD: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """The first `owners` programs of a row each have a tile. The others have the shares from the third on."""
    row, program, table = locate(tables, stride, per_row)
    place = (row, table, stride, count)
    draw = (row, row >= 0, num_samples, rows_per_seed)
    is_owner = program < owners
    if is_owner:
        _write_tile(arrays, place, program, draw, METHOD, DTYPE, TILE)
    if marks is not None:  # noqa: SIM102
        if is_resampled(table, stride) & ((program < tiles) | ~is_owner):
            positions = starts(table, stride, COPIES if METHOD == "residual" else MASS)
            share, tile = program - owners + 2, program
            if not is_owner:
                tile = _tile_at(positions, tiles, to_position(share * SHARE))
            first = offspring(arrays, draw, tl.load(positions + tile), METHOD)
            last = offspring(arrays, draw, tl.load(positions + tile + 1), METHOD)
            own_shares = first.to(tl.int64) // SHARE + 2
            begin = tl.where(is_owner, first.to(tl.int64), share * SHARE)
            stop = tl.minimum(tl.where(is_owner, own_shares, share + 1) * SHARE, last.to(tl.int64))
            has_work = (begin < stop) & (is_owner | (share >= own_shares))
            if guide is not None:
                has_work |= is_owner
            if has_work:
                own_marks = marks + tl.program_id(0).to(tl.int64) * WINDOW
                start, lower, upper = _intervals(arrays, place, tile, DTYPE, TILE)
                if METHOD == "residual":
                    ends = first + scan(whole_slots(upper - lower))[0]
                    upper = start + upper - to_position(ends)  # now among the remainders
                else:
                    upper += start
                    ends = offspring(arrays, draw, upper, METHOD)
                if guide is None or METHOD == "residual":
                    target = arrays.ancestors + row * num_samples
                else:
                    target = guide + row * buckets
                _fill_runs(
                    target, own_marks, ends, begin.to(tl.uint32), stop.to(tl.uint32), tile * TILE, WINDOW
                )
                if guide is not None:  # noqa: SIM102
                    if is_owner:
                        _keep_fractions(fractions, place, tile, upper, TILE)
                        if METHOD == "residual":  # a remainder is less than a slot, so these need no sharing
                            end = tl.load(starts(table, stride, MASS) + tile + 1)
                            _fill_runs(
                                guide + row * buckets, own_marks, offspring(arrays, draw, upper, METHOD),
                                offspring(arrays, draw, start - to_position(first), METHOD),
                                offspring(arrays, draw, end - to_position(last), METHOD),
                                tile * TILE, WINDOW // 2,
                            )  # fmt: skip


@triton.jit(do_not_specialize=["stride", "tiles"])
def count_copies(
    arrays: Arrays,
    tables: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds up the whole parts of the lengths of each tile's intervals."""
    row, tile, table = locate(tables, stride, tiles)
    if is_resampled(table, stride):
        _, lower, upper = _intervals(arrays, (row, table, stride, count), tile, DTYPE, TILE)
        put(table + COPIES * stride + tile, row_sum(whole_slots(upper - lower)))


@triton.jit(do_not_specialize=["stride", "tiles"])
def accumulate_copies(tables: tl.tensor, stride: tl.tensor, tiles: tl.tensor, CHUNK: tl.constexpr) -> None:
    table = locate(tables, stride, 1)[2]
    if is_resampled(table, stride):
        accumulate(table, stride, tiles, None, COPIES, CHUNK)


@triton.jit
def _count_below(keys: tl.tensor, sizes: tl.tensor, probes: tl.tensor) -> tl.tensor:
    """Each probe has `sizes` sorted uint32 at `keys`. Returns how many of them are below it."""
    found = tl.zeros_like(sizes)
    step = tl.max(sizes)
    for shift in tl.static_range(5):
        step |= step >> (1 << shift)
    step -= step >> 1  # the highest bit of the largest size
    while step > 0:
        tried = found + step
        key = tl.load(keys + tried.to(tl.int64) - 1, tried <= sizes, -1).to(tl.uint32)
        found = tl.where(key < probes, tried, found)
        step >>= 1
    return found


@triton.jit(do_not_specialize=["stride", "per_row", "tiles", "count", "rows_per_seed", "buckets"])
def draw_guided(
    arrays: Arrays,
    tables: tl.tensor,
    guide: tl.tensor,
    fractions: tl.tensor,
    stride: tl.tensor,
    per_row: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    buckets: tl.tensor,
    METHOD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fills a window of slots. Residual resampling uses a bucket for each slot that its copies leave."""
    row, window, table = locate(tables, stride, per_row)
    if is_resampled(table, stride):
        draw = (row, row >= 0, num_samples, rows_per_seed)
        lanes, mask = tile_lanes(window, num_samples, TILE)
        guide += row * buckets
        fractions += row * count
        used, certain = buckets.to(tl.int64), tl.zeros([], tl.int64)
        if METHOD == "residual":
            certain = whole_slots(tl.load(starts(table, stride, COPIES) + tiles)).to(tl.int64)
            used = num_samples - certain
            mask &= ~tile_lanes(window, certain, TILE)[1]
        if certain < (window + 1) * TILE:
            if METHOD == "multinomial_sorted" and arrays.seeds is not None:
                start = tl.load(starts(table, stride, SPACINGS) + window)
                span = tl.load(starts(table, stride, SPACINGS) + window + 1) - start
                gaps = spacings(arrays, draw, window * TILE, lanes)
                probes = start + lay_out(gaps, tl.load(table + SPACINGS * stride + window), span)[1]
                probes = tl.minimum(probes, to_position(used) - 1)
            else:
                probes = tl.umulhi(uniforms(arrays, draw, window * TILE, lanes), to_position(used))
            bucket, fraction = whole_slots(probes), probes.to(tl.uint32)
            guides = guide + bucket.to(tl.int64)
            low = tl.load(guides, mask, 0).to(tl.uint32)
            high = tl.load(guides + 1, mask & (bucket < (used - 1).to(tl.uint32)), (count - 1).to(tl.int32))
            low += _count_below(
                fractions + low.to(tl.int64), tl.where(mask, high.to(tl.uint32) - low, 0), fraction
            )
            tl.store(arrays.ancestors + row * num_samples + window * TILE + lanes, low.to(tl.int64), mask)
