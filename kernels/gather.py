"""Copies particles from their ancestors, and sums the gradients back in a fixed order, with no atomics.

A leaf is a matrix with a line for each particle. Its width is a compile-time constant, so that loads are as
wide as its alignment allows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels.launch import DTYPES, SIZES, ceil_div, launch, load, power_of_two, require, store
from particlerl.ops.outputs import compute_dtype

BAD_INDEX = tl.constexpr("ancestors: index out of bounds")
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

Leaves = tuple[Tensor, ...]


@triton.constexpr_function
def _columns(width: int, block: int) -> int:
    return min(1 << (width - 1).bit_length(), block)


@triton.jit
def _block(item: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The lines `[n, 1]` and columns `[1, BLOCK / n]` of a matrix's `item`-th block."""
    COLUMNS: tl.constexpr = _columns(WIDTH, BLOCK)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    lines = item // ACROSS * (BLOCK // COLUMNS) + tl.arange(0, BLOCK // COLUMNS)[:, None]
    return lines, item % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _blocks(lines: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    COLUMNS: tl.constexpr = _columns(WIDTH, BLOCK)
    return (lines + (BLOCK // COLUMNS - 1)) // (BLOCK // COLUMNS) * ((WIDTH + COLUMNS - 1) // COLUMNS)


@triton.jit
def copy_leaves(
    ancestors: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    slots: tl.tuple,
    count: tl.tensor,
    num_samples: tl.tensor,
    AXIS: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills a range of `slots`, counted across rows. The programs along `AXIS` take turns."""
    for leaf in tl.static_range(len(sources)):
        item = tl.program_id(AXIS).to(tl.int64)
        while item < _blocks(slots[1] - slots[0], WIDTHS[leaf], BLOCK):
            slot, column = _block(item, WIDTHS[leaf], BLOCK)
            slot += slots[0]
            ancestor = tl.load(ancestors + slot, slot < slots[1], 0)
            valid = (ancestor >= 0) & (ancestor < count)
            require(valid | (slot >= slots[1]), BAD_INDEX)
            mask = valid & (slot < slots[1]) & (column < WIDTHS[leaf])
            line = slot // num_samples * count + ancestor
            values = tl.load(sources[leaf] + line * WIDTHS[leaf] + column, mask)
            tl.store(targets[leaf] + slot * WIDTHS[leaf] + column, values, mask)
            item += tl.num_programs(AXIS)


@triton.jit(do_not_specialize=["slots", "count", "num_samples"])
def gather_blocks(
    ancestors: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    whole = (tl.zeros([], tl.int64), slots.to(tl.int64))
    copy_leaves(ancestors, sources, targets, whole, count, num_samples, 0, WIDTHS, BLOCK)


def as_words(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that Triton can copy. Only complex128 changes shape."""
    return tensor.view(_WORDS[tensor.element_size()])


def plain_leaves(sources: Leaves, targets: Leaves, lines: int) -> tuple[Leaves, Leaves, tuple[int, ...]]:
    """The leaves that have elements, in dtypes that Triton can copy, and their widths."""
    pairs = [
        pair if pair[0].dtype in DTYPES else [as_words(x.view(-1)) for x in pair]
        for pair in zip(sources, targets, strict=True)
        if pair[1].numel()
    ]
    targets = tuple([target for _, target in pairs])
    return tuple([source for source, _ in pairs]), targets, tuple([x.numel() // lines for x in targets])


def forward(ancestors: Tensor, sources: Leaves, targets: Leaves) -> None:
    """Fills `targets` with the offspring of `sources`, in one launch."""
    slots, count = ancestors.numel(), sources[0].shape[ancestors.ndim - 1]
    sources, targets, widths = plain_leaves(sources, targets, slots)
    programs = ceil_div(slots * max(widths, default=0), SIZES.block)
    sizes = slots, count, ancestors.shape[-1], widths, SIZES.block
    launch(gather_blocks, (programs,), SIZES.block, ancestors, ancestors, sources, targets, *sizes)


@triton.jit(do_not_specialize=["lines", "per_row", "count"])
def fill_vacant(
    ancestors: tl.tensor,
    particles: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    lines: tl.tensor,
    per_row: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A line is one part of one particle. Only survivors are read and none is written, so nothing races."""
    item, across = tl.program_id(0).to(tl.int64), (width + (COLUMNS - 1)) // COLUMNS
    line = item // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = item % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part, slot = line // count, line % count
    ancestor = tl.load(ancestors + part // per_row * count + slot, line < lines, 0)
    mask = (line < lines) & (ancestor != slot) & (column < width)
    first = particles + column + part * 0
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        first += part % sizes[axis] * strides[axis]
        part = part // sizes[axis]
    tl.store(first + slot * stride, tl.load(first + ancestor * stride, mask), mask)


def in_place(
    ancestors: Tensor,
    view: Tensor,
    axes: list[tuple[int, int]],
    per_row: int,
    count: int,
    stride: int,
    width: int,
) -> None:
    """Copies into the vacant slots of `view`. Its width varies at run time, as a growing cache's does."""
    lines, columns = ancestors.numel() * per_row, min(power_of_two(width), SIZES.block)
    rows = SIZES.block // columns
    sizes, strides = zip((1, 0), *axes, strict=True)
    grid = (ceil_div(lines, rows) * ceil_div(width, columns),)
    arguments = ancestors, view, sizes, strides, lines, per_row, count, stride, width, rows, columns
    launch(fill_vacant, grid, SIZES.block, view, *arguments)


@triton.jit
def sum_offspring(
    grads: tl.tensor,
    ancestors: tl.tensor,
    particle: tl.tensor,
    mask: tl.tensor,
    num_samples: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Each particle looks at all its row's slots. `grads` and `ancestors` point to the rows' first slots."""
    total = tl.zeros(mask.shape, DTYPE)
    first = 0
    while first < num_samples:
        for i in tl.static_range(4):  # independent loads hide each other's latency
            ancestor = tl.load(ancestors + tl.minimum(first + i, num_samples - 1))
            own = mask & (ancestor == particle) & (first + i < num_samples)
            total += load(grads + (first + i).to(tl.int64) * WIDTH, own, 0.0, DTYPE)
        first += 4
    return total


@triton.jit
def sum_leaves(
    ancestors: tl.tensor,
    grads: tl.tuple,
    targets: tl.tuple,
    item: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills block `item` of the targets laid one after another, for rows with few slots."""
    lines = rows.to(tl.int64) * count
    for leaf in tl.static_range(len(grads)):
        blocks = _blocks(lines, WIDTHS[leaf], BLOCK)
        if (item >= 0) & (item < blocks):
            line, column = _block(item, WIDTHS[leaf], BLOCK)
            mask = (line < lines) & (column < WIDTHS[leaf])
            slot = tl.minimum(line // count, rows - 1) * num_samples
            total = sum_offspring(
                grads[leaf] + slot * WIDTHS[leaf] + column, ancestors + slot, line % count, mask, num_samples,
                WIDTHS[leaf], tl.float64 if targets[leaf].dtype.element_ty == tl.float64 else tl.float32,
            )  # fmt: skip
            store(targets[leaf] + line * WIDTHS[leaf] + column, total, mask)
        item -= blocks


def count_blocks(lines: int, width: int, block: int) -> int:
    """How many blocks cover a matrix."""
    columns = min(power_of_two(width), block)
    return ceil_div(lines, block // columns) * ceil_div(width, columns)


def has_few_slots(num_samples: int, elements: int) -> bool:
    """Whether `sum_leaves`, which takes M steps for each of `elements`, should beat `sum_runs`."""
    return num_samples <= 32 or (num_samples <= SIZES.row // 16 and num_samples * elements <= 2**28)


@triton.jit
def _add_within_run(starts_a: tl.tensor, a: tl.tensor, starts_b: tl.tensor, b: tl.tensor) -> tl.tuple:
    return starts_a | starts_b, tl.where(starts_b != 0, b, a + b)


@triton.jit(do_not_specialize=["count", "num_samples", "tiles"])
def sum_tiles(
    keys: tl.tensor,
    order: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    last_keys: tl.tensor,
    last_sums: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    tiles: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the runs of equal keys in a tile. Its last run may go on, so that is left for the next level."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tile // tiles
    lane = tl.arange(0, LINES)[:, None]
    slot = tile % tiles * LINES + lane
    live = slot < num_samples
    at = row * num_samples + slot
    key = tl.load(keys + at, live, -1)
    starts = (key != tl.load(keys + at - 1, live & (lane > 0), -1)).to(tl.int32)
    is_last = (lane == LINES - 1) | (slot == num_samples - 1)
    ends = key != tl.load(keys + at + 1, live & ~is_last, -1)
    if order is not None:
        at = row * num_samples + tl.load(order + at, live, 0)
    mask = live & (column < WIDTH)
    values = load(grad + at * WIDTH + column, mask, 0.0, target.dtype.element_ty)
    _, sums = tl.associative_scan((tl.broadcast_to(starts, [LINES, COLUMNS]), values), 0, _add_within_run)
    if last_keys is not None:
        tl.store(last_keys + tile + 0 * lane, key, live & is_last & (tl.program_id(0) % ACROSS == 0))
        tl.store(last_sums + (tile + 0 * lane) * WIDTH + column, sums, mask & is_last)
        ends &= ~is_last
    pointers = target + (row * count + key) * WIDTH + column
    if ADD:
        sums += tl.load(pointers, mask & ends, 0.0)
    tl.store(pointers, sums, mask & ends)


def _sum_runs(keys: Tensor, order: Tensor | None, grad: Tensor, target: Tensor, count: int) -> None:
    rows, num_samples = keys.numel() // keys.shape[-1], keys.shape[-1]
    width = target.numel() // (rows * count)
    columns = min(power_of_two(width), 32, SIZES.block // 4)
    lines = min(SIZES.block // columns, max(power_of_two(num_samples), 128))
    dtype = compute_dtype(grad)
    sums = target.zero_() if target.dtype is dtype else torch.zeros_like(target, dtype=dtype)
    adds = False
    while True:
        tiles = ceil_div(num_samples, lines)
        last_keys = keys.new_empty(rows, tiles) if tiles > 1 else None
        last_sums = sums.new_empty(rows, tiles, width) if tiles > 1 else None
        launch(
            sum_tiles, (rows * tiles * ceil_div(width, columns),), lines * columns, keys,
            keys, order, grad, sums, last_keys, last_sums, count, num_samples, tiles,
            adds, width, lines, columns,
        )  # fmt: skip
        if last_keys is None or last_sums is None:
            break
        keys, order, grad, num_samples, adds = last_keys, None, last_sums, tiles, True
    if sums is not target:
        target.copy_(sums)


def sum_runs(ancestors: Tensor, count: int, ordered: bool, grads: Leaves, targets: Leaves) -> None:
    """Fills `targets`, which have elements, with sums over runs of equal ancestors, sorted if need be."""
    keys, order = ancestors, None
    if not ordered:  # a radix sort takes a pass for each byte
        keys, order = (ancestors.int() if count < 2**31 else ancestors).sort(stable=True)
    for grad, target in zip(grads, targets, strict=True):
        _sum_runs(keys, order, grad, target, count)
