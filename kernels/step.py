"""`normalize`, `resample` and `step`: one launch if a program can hold whole rows, otherwise tiled passes.

The launches of a call are planned once for its sizes, dtypes and options.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels import expand, gather, tiles
from particlerl.kernels.gather import Leaves
from particlerl.kernels.launch import DTYPES, SIZES, Launch, ceil_div, exp, row_block, signature
from particlerl.kernels.probes import check_uniforms
from particlerl.kernels.resample import row_ancestors
from particlerl.kernels.weights import Arrays, add, row_sum, summarize, weigh, write_weights
from particlerl.ops.cache import Cache
from particlerl.ops.outputs import compute_dtype

Plan = Callable[[Arrays, float, Leaves, Leaves], None]
"""Takes the arrays, the threshold, and the particles' sources and targets."""


@triton.jit(do_not_specialize=["rows", "rows_per_seed"])
def step_rows(
    arrays: Arrays,
    sources: tl.tuple,
    targets: tl.tuple,
    threshold: tl.float64,
    equal_log_weight: tl.float64,
    rows: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    divisors: tl.tuple,
    VECTORS: tl.constexpr,
    METHOD: tl.constexpr,
    CHECK: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Programs along the second axis write the same weights and ancestors, then share the copying."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)[:, None]
    live = row < rows
    index = tl.arange(0, COLUMNS)[None, :]
    values, base, top, old_top, old_total = weigh(arrays, row * count + index, live & (index < count), DTYPE)
    weights = exp(values)
    total = row_sum(weights)
    sums = (base, top, total, row_sum(weights * weights), old_top, old_total)
    log_total, resampled, fill = summarize(
        arrays, row, live, sums, threshold, equal_log_weight, count, CHECK, DTYPE
    )
    if arrays.normalized is not None:
        write_weights(arrays, row, live, index, add(values, -log_total), resampled, fill, count, num_samples)
    if arrays.ancestors is not None:
        draw = (row, live, num_samples, rows_per_seed)
        check_uniforms(arrays, draw, 0, index, METHOD)
        ancestors = tl.broadcast_to(index, [ROWS, COLUMNS])
        if arrays.resampled is None or tl.max(resampled.to(tl.int32)) > 0:
            ancestors = tl.where(
                resampled, row_ancestors(arrays, draw, index, weights, total, METHOD), ancestors
            )
        ancestors = tl.minimum(ancestors, count - 1)
        tl.store(arrays.ancestors + row * num_samples + index, ancestors, live & (index < num_samples))
    if VECTORS is not None:
        tl.debug_barrier()  # other threads wrote the ancestors that this one reads
        slots = (first_row * num_samples, tl.minimum(first_row + ROWS, rows) * num_samples)
        gather.copy_leaves(arrays.ancestors, sources, targets, slots, count, divisors, VECTORS, 1, BLOCK)


class Call(NamedTuple):
    """The sizes and options of a call."""

    device: int
    rows: int
    count: int  # type: ignore[assignment]
    num_samples: int
    rows_per_seed: int | None
    method: str | None
    has_spacings: bool
    check: bool
    dtype: Any

    @property
    def size(self) -> int:
        """The most particles, slots or spacings in a row."""
        return max(self.count, self.num_samples + self.has_spacings)

    @property
    def equal_log_weight(self) -> float:
        return 0 - math.log(max(self.num_samples, 1))


def _plan_rows(call: Call, targets: Leaves) -> Plan:
    device, rows, count, num_samples, rows_per_seed, method, _, check, dtype = call
    block = row_block(rows, call.size)
    groups, parts = ceil_div(rows, block[0]), 1
    copy_block = max(SIZES.block // 2, block[0] * block[1])
    widths = [target.numel() // (rows * num_samples) for target in targets]
    divisors = vectors = None
    if targets:
        divisors, vectors = gather.describe(targets, widths, num_samples)
        copies = block[0] * num_samples * sum(widths)
        parts = min(ceil_div(copies, 2 * copy_block), ceil_div(SIZES.programs, groups))
    launch = Launch(
        step_rows, (groups, parts), block[0] * block[1],
        call.equal_log_weight, rows, count, num_samples, rows_per_seed, divisors, vectors,
        method, check, dtype, *block, copy_block,
    )  # fmt: skip
    return lambda arrays, threshold, sources, targets: launch(device, arrays, sources, targets, threshold)


def _plan_tiles(call: Call, arrays: Arrays) -> Plan:
    device, rows, count, num_samples, rows_per_seed, method, has_spacings, check, dtype = call
    tile, like = SIZES.tile, arrays.log_weights
    num_tiles, windows = ceil_div(count, tile), num_samples // tile + 1
    stride = max(num_tiles + 1, windows + 1, 5)
    chunk = min(SIZES.chunk, 128 if stride <= 512 else SIZES.chunk)  # two choices keep the variants few
    residual, guided = method == "residual", method not in (None, "systematic", "stratified")
    buckets = min(count, num_samples) if residual else max(count // 4, tile // 2)
    span = buckets if guided and not residual else num_samples
    window = tile // 2 if guided and not residual else tile
    share = SIZES.windows * tile
    owners = ceil_div(max(count, num_samples), tile)
    per_row = owners + (0 if method is None else max(ceil_div(span, share) - 2, 0))
    weighed = max(num_tiles, windows) if has_spacings else num_tiles
    draws = ceil_div(num_samples, tile)

    # fmt: off
    weigh_tiles = Launch(
        tiles.weigh_tiles, (rows * weighed,), tile // 2,
        stride, weighed, count, num_samples, rows_per_seed, arrays.ess is not None, dtype, tile,
    )
    combine_tiles = Launch(
        tiles.combine_tiles, (rows,), chunk,
        call.equal_log_weight, stride, num_tiles, windows, count, span, check, dtype, chunk,
    )
    count_copies = Launch(
        expand.count_copies, (rows * num_tiles,), tile // 2, stride, num_tiles, count, dtype, tile
    )
    accumulate_copies = Launch(expand.accumulate_copies, (rows,), chunk, stride, num_tiles, chunk)
    expand_tiles = Launch(
        expand.expand_tiles, (rows * per_row,), tile if residual else tile // 2,
        stride, per_row, owners, num_tiles, count, num_samples, rows_per_seed, buckets,
        method, dtype, tile, window, share,
    )
    draw_guided = Launch(
        expand.draw_guided, (rows * draws,), tile,
        stride, draws, num_tiles, count, num_samples, rows_per_seed, buckets, method, tile,
    )
    # fmt: on

    def scratch(needed: bool, size: int, dtype: torch.dtype) -> Callable[[], Tensor | None]:
        return partial(torch.empty, rows * size, dtype=dtype, device=like.device) if needed else lambda: None

    new_tables = scratch(True, tiles.PLANES.value * stride, torch.float64)
    new_marks = scratch(method is not None, per_row * window, torch.int16)
    new_guide, new_fractions = scratch(guided, buckets, torch.int32), scratch(guided, count, torch.int32)

    def run(arrays: Arrays, threshold: float, sources: Leaves, targets: Leaves) -> None:
        # A kernel gets only the arrays that it uses, so that its variants serve many kinds of call.
        tables, seeds = new_tables(), arrays.seeds if has_spacings else None
        weights = Arrays(arrays.log_weights, arrays.increments, None, None, seeds)
        weigh_tiles(device, weights, tables)
        results = Arrays(None, *arrays[1:3], None, seeds, None, None, *arrays[7:])
        combine_tiles(device, results, tables, threshold)
        if not num_samples:
            return
        if residual:
            count_copies(device, weights, tables)
            accumulate_copies(device, tables)
        guide, fractions = new_guide(), new_fractions()
        expand_tiles(device, arrays, tables, new_marks(), guide, fractions)
        if guided:
            draw = Arrays(None, uniforms=arrays.uniforms, seeds=arrays.seeds, ancestors=arrays.ancestors)
            draw_guided(device, draw, tables, guide, fractions)
        if sources:
            gather.forward(arrays.ancestors, count, sources, targets)

    return run


def _plan(arrays: Arrays, method: str | None, check: bool, targets: Leaves) -> Plan:
    like, seeds = arrays.log_weights, arrays.seeds
    count = like.shape[-1]
    rows = like.numel() // count
    if not rows:
        return lambda *_: None
    num_samples = count if method is None else arrays.ancestors.shape[-1]
    rows_per_seed = None if seeds is None or seeds.numel() == 1 else rows // seeds.numel()
    has_spacings = method == "multinomial_sorted" and seeds is not None
    dtype = DTYPES[compute_dtype(like, arrays.increments)]
    call = Call(
        like.get_device(), rows, count, num_samples, rows_per_seed, method, has_spacings, check, dtype
    )
    return _plan_tiles(call, arrays) if call.size > SIZES.row else _plan_rows(call, targets)


_plans: Cache[Plan] = Cache()


def run(
    arrays: Arrays,
    method: str | None = None,
    threshold: float = 1.0,
    check: bool = False,
    sources: Leaves = (),
    targets: Leaves = (),
) -> None:
    """Fills the results in `arrays`, and `targets` with the offspring of `sources`. Results are aligned."""
    like, seeds, ancestors = arrays.log_weights, arrays.seeds, arrays.ancestors
    key = (
        like.shape, like.get_device(), signature(arrays[:5]), seeds is None or seeds.numel(),
        ancestors is None or ancestors.shape, arrays.ess is None, method, check,
    )  # fmt: skip
    others: tuple[Leaves, Leaves] = (), ()
    if sources:
        sources, targets = gather.copyable(sources, targets)
        if len(sources) > gather.MOST_LEAVES:
            others, sources, targets = (sources, targets), (), ()
        key += signature(sources), *[target.numel() for target in targets]  # type: ignore[assignment]
    (_plans.get(key) or _plans.add(key, _plan(arrays, method, check, targets)))(
        arrays, threshold, sources, targets
    )
    if others[0]:
        gather.forward(ancestors, like.shape[-1], *others)
