"""Copies particles from their ancestors, and sums the gradients back in a fixed order, with no atomics.

A leaf is a matrix with a line for each particle. Its width is known only at run time, so that a state which
grows compiles few kernels. It is cut into words: vectors of 16 bytes where the width allows, or elements.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels.launch import (
    DTYPES,
    SIZES,
    Launch,
    ceil_div,
    launch,
    load,
    power_of_two,
    require,
    signature,
    store,
)
from particlerl.ops.cache import Cache
from particlerl.ops.outputs import compute_dtype

BAD_INDEX = tl.constexpr("ancestors: index out of bounds")
MOST_LEAVES = 8
"""In one launch. A kernel is compiled for each number of leaves."""
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

Leaves = tuple[Tensor, ...]


def _divisor(value: int) -> tuple[int, int] | None:
    """What `_divide` takes. Both numbers are odd, since Triton compiles again for a multiple of 16."""
    return None if value == 1 else (2 * value + 1, (2**63 // value - 1) | 1)


@triton.jit
def _value(divisor: tl.tuple) -> tl.tensor:
    return tl.full([], 1, tl.int64) if divisor is None else (divisor[0] >> 1).to(tl.int64)


@triton.jit
def _divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and remainder of an int64, by multiplying. A GPU's own division is a branch and a call."""
    if divisor is None:
        quotient, remainder = index, tl.zeros_like(index)
    else:
        quotient = tl.umulhi(index.to(tl.uint64), divisor[1].to(tl.uint64) << 1).to(tl.int64)
        remainder = index - quotient * _value(divisor)
        too_low = remainder >= _value(divisor)  # by at most 1
        quotient, remainder = quotient + too_low, tl.where(too_low, remainder - _value(divisor), remainder)
    return quotient, remainder


def describe(leaves: Leaves, widths: Sequence[int], per_row: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Divisors for the words in each leaf's line, then for the lines in a row; and the elements in a word."""
    vectors = [16 // leaf.element_size() for leaf in leaves]
    vectors = [1 if width % vector else vector for width, vector in zip(widths, vectors, strict=True)]
    words = [width // vector for width, vector in zip(widths, vectors, strict=True)]
    return tuple(map(_divisor, [*words, per_row])), tuple(vectors)


@triton.jit
def copy_leaves(
    ancestors: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    slots: tl.tuple,
    count: tl.tensor,
    divisors: tl.tuple,
    VECTORS: tl.constexpr,
    AXIS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills a range of `slots`, counted across rows. The programs along `AXIS` take turns."""
    for leaf in tl.static_range(len(sources)):
        words = _value(divisors[leaf])
        first = slots[0] * words + tl.program_id(AXIS).to(tl.int64) * (BLOCK // VECTORS[leaf])
        while first < slots[1] * words:
            word = first + tl.arange(0, BLOCK // VECTORS[leaf])[:, None]
            element = tl.arange(0, VECTORS[leaf])[None, :]
            live = word < slots[1] * words
            slot, column = _divide(word, divisors[leaf])
            ancestor = tl.load(ancestors + slot, live, 0)
            valid = ancestor.to(tl.uint64) < tl.cast(count, tl.uint64)
            require(valid | ~live, BAD_INDEX)
            line = _divide(slot, divisors[len(sources)])[0] * count + ancestor
            values = tl.load(sources[leaf] + (line * words + column) * VECTORS[leaf] + element, live & valid)
            tl.store(targets[leaf] + word * VECTORS[leaf] + element, values, live & valid)
            first += tl.num_programs(AXIS).to(tl.int64) * (BLOCK // VECTORS[leaf])


@triton.jit(do_not_specialize=["slots", "count"])
def gather_blocks(
    ancestors: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    divisors: tl.tuple,
    VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    whole = (tl.zeros([], tl.int64), slots.to(tl.int64))
    copy_leaves(ancestors, sources, targets, whole, count, divisors, VECTORS, 0, BLOCK)


def as_words(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that Triton can copy. Only complex128 changes shape."""
    return tensor.view(_WORDS[tensor.element_size()])


def copyable(sources: Leaves, targets: Leaves) -> tuple[Leaves, Leaves]:
    """The leaves that have elements, in dtypes that Triton can copy."""
    if all([x.dtype in DTYPES and x.numel() for x in targets]):
        return sources, targets
    pairs = [
        pair if pair[0].dtype in DTYPES else [as_words(x.view(-1)) for x in pair]
        for pair in zip(sources, targets, strict=True)
        if pair[1].numel()
    ]
    return tuple([source for source, _ in pairs]), tuple([target for _, target in pairs])


def _plan(ancestors: Tensor, count: int, targets: Leaves) -> Launch:
    slots = ancestors.numel()
    widths = [target.numel() // slots for target in targets]
    sizes = slots, count, *describe(targets, widths, ancestors.shape[-1]), SIZES.block
    return Launch(gather_blocks, (ceil_div(slots * max(widths), SIZES.block),), SIZES.block, *sizes)


_plans: Cache[Launch] = Cache()


def forward(ancestors: Tensor, count: int, sources: Leaves, targets: Leaves) -> None:
    """Fills `targets`, which are aligned, with the offspring of `sources`, which are `copyable`."""
    device = ancestors.get_device()
    for first in range(0, len(sources), MOST_LEAVES):
        old, new = sources[first : first + MOST_LEAVES], targets[first : first + MOST_LEAVES]
        key = device, ancestors.shape, count, signature((ancestors, *old)), *[x.numel() for x in new]
        (_plans.get(key) or _plans.add(key, _plan(ancestors, count, new)))(device, ancestors, old, new)


def _columns(width: int, choices: tuple[int, ...]) -> int:
    """How many columns a block has: the most of `choices` that the width at least half fills."""
    return max([choice for choice in choices if choice <= 2 * width and choice <= SIZES.block // 4])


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
    """Copies into the vacant slots of `view`."""
    lines, columns = ancestors.numel() * per_row, _columns(width, (1, 8, 64, 512))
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
    width: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Each particle looks at all its row's slots. `grads` and `ancestors` point to the rows' first slots."""
    total = tl.zeros(mask.shape, DTYPE)
    first = 0
    while first < num_samples:
        for i in tl.static_range(4):  # independent loads hide each other's latency
            ancestor = tl.load(ancestors + tl.minimum(first + i, num_samples - 1))
            own = mask & (ancestor == particle) & (first + i < num_samples)
            total += load(grads + (first + i).to(tl.int64) * width, own, 0.0, DTYPE)
        first += 4
    return total


@triton.jit
def sum_leaves(
    ancestors: tl.tensor,
    grads: tl.tuple,
    targets: tl.tuple,
    item: tl.tensor,
    lines: tl.tensor,
    num_samples: tl.tensor,
    divisors: tl.tuple,
    VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills block `item` of the targets laid one after another, for rows with few slots."""
    for leaf in tl.static_range(len(grads)):
        words = _value(divisors[leaf])
        blocks = (lines * words * VECTORS[leaf] + (BLOCK - 1)) // BLOCK
        if (item >= 0) & (item < blocks):
            word = item * (BLOCK // VECTORS[leaf]) + tl.arange(0, BLOCK // VECTORS[leaf])[:, None]
            element = tl.arange(0, VECTORS[leaf])[None, :]
            mask = tl.broadcast_to(word < lines * words, [BLOCK // VECTORS[leaf], VECTORS[leaf]])
            line, column = _divide(tl.minimum(word, lines * words - 1), divisors[leaf])
            row, particle = _divide(line, divisors[len(grads)])
            slot = row * num_samples
            total = sum_offspring(
                grads[leaf] + (slot * words + column) * VECTORS[leaf] + element, ancestors + slot,
                particle, mask, num_samples, words * VECTORS[leaf],
                tl.float64 if targets[leaf].dtype.element_ty == tl.float64 else tl.float32,
            )  # fmt: skip
            store(targets[leaf] + word * VECTORS[leaf] + element, total, mask)
        item -= blocks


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
    width: tl.tensor,
    ADD: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the runs of equal keys in a tile. Its last run may go on, so that is left for the next level."""
    across = (width + COLUMNS - 1) // COLUMNS
    tile = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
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
    mask = live & (column < width)
    values = load(grad + at * width + column, mask, 0.0, target.dtype.element_ty)
    _, sums = tl.associative_scan((tl.broadcast_to(starts, [LINES, COLUMNS]), values), 0, _add_within_run)
    if last_keys is not None:
        tl.store(last_keys + tile + 0 * lane, key, live & is_last & (tl.program_id(0) % across == 0))
        tl.store(last_sums + (tile + 0 * lane) * width + column, sums, mask & is_last)
        ends &= ~is_last
    pointers = target + (row * count + key) * width + column
    if ADD:
        sums += tl.load(pointers, mask & ends, 0.0)
    tl.store(pointers, sums, mask & ends)


def _sum_runs(keys: Tensor, order: Tensor | None, grad: Tensor, target: Tensor, count: int) -> None:
    rows, num_samples = keys.numel() // keys.shape[-1], keys.shape[-1]
    width = target.numel() // (rows * count)
    columns = _columns(width, (1, 4, 32))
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
            width, adds, lines, columns,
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
