"""The gradients of `normalize`, `gather` and `step`: one launch for short rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels import gather, step
from particlerl.kernels.gather import Leaves
from particlerl.kernels.launch import INF, SIZES, ceil_div, exp, launch, load, row_block
from particlerl.kernels.weights import Arrays, add, find_top, row_sum
from particlerl.ops import outputs


class Gradients(NamedTuple):
    """The contiguous tensors of the weights' backward pass. Kernels skip the work for absent ones."""

    normalized: Any
    ess: Any
    of_normalized: Any
    of_log_sum: Any
    of_ess: Any
    result: Any
    of_slots: Any = None
    """Of the new log-weights `[..., M]`: each adds to its ancestor's."""
    routed: Any = None
    """`[..., K]`: adds to `of_normalized`, except in the rows that `skip` marks."""
    skip: Any = None
    old_log_weights: Any = None
    old_result: Any = None


@triton.jit
def _upstream(
    grads: Gradients, row: tl.tensor, live: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """The normalised log-weights and their gradients."""
    normalized = tl.load(grads.normalized + offsets, mask, -INF)
    upstream = tl.zeros_like(normalized)
    if grads.of_normalized is not None:
        upstream += load(grads.of_normalized + offsets, mask, 0.0, normalized.dtype)
    if grads.routed is not None:
        if grads.skip is not None:
            mask &= tl.load(grads.skip + row, live, 0) == 0
        upstream += load(grads.routed + offsets, mask, 0.0, normalized.dtype)
    return normalized, tl.where(normalized == -INF, 0.0, upstream)


@triton.jit
def _write_gradients(
    grads: Gradients,
    row: tl.tensor,
    live: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    normalized: tl.tensor,
    upstream: tl.tensor,
    upstream_sum: tl.tensor,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    """In parts of rows, the old log-weights must already be normalised."""
    # With respect to input k: d log W_j = δ_jk - W_k, d log_sum = W_k, d ESS = 2 ESS W_k (1 - ESS W_k).
    DTYPE: tl.constexpr = normalized.dtype
    weights = exp(normalized)
    ess = tl.load(grads.ess + row, live, 0.0)
    factor = -upstream_sum
    if grads.of_log_sum is not None:
        of_log_sum = load(grads.of_log_sum + row, live, 0.0, DTYPE)
        factor += of_log_sum
    if grads.of_ess is not None:
        factor = factor + 2 * load(grads.of_ess + row, live, 0.0, DTYPE) * ess * (1 - ess * weights)
    result = tl.where(normalized == -INF, 0.0, upstream + weights * factor)
    tl.store(grads.result + offsets, result, mask)
    if grads.old_result is not None:
        # log_evidence = logsumexp(log_weights + log_increments) - logsumexp(log_weights)
        old = load(grads.old_log_weights + offsets, mask, -INF, DTYPE)
        if WHOLE_ROWS:
            old_weights = exp(add(old, -find_top(old)))
            old_weights /= row_sum(old_weights)
        else:
            old_weights = exp(old)
        result = tl.where(old == -INF, 0.0, result - of_log_sum * old_weights)
        tl.store(grads.old_result + offsets, tl.where(ess == 0, 0.0, result), mask)


@triton.jit(do_not_specialize=["groups", "rows", "num_samples"])
def backward_rows(
    grads: Gradients,
    ancestors: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    divisors: tl.tuple,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first `groups` programs take the weights of whole rows, and the others a block of a leaf each."""
    program = tl.program_id(0).to(tl.int64)
    if ROWS > 0 and program < groups:
        row = program * ROWS + tl.arange(0, ROWS)[:, None]
        live = row < rows
        index = tl.arange(0, COLUMNS)[None, :]
        offsets, mask = row * count + index, live & (index < count)
        normalized, upstream = _upstream(grads, row, live, offsets, mask)
        if grads.of_slots is not None:
            slot = tl.minimum(row, rows - 1) * num_samples + 0 * index
            upstream += gather.sum_offspring(
                grads.of_slots + slot, ancestors + slot, index, normalized != -INF, num_samples,
                1, normalized.dtype,
            )  # fmt: skip
        _write_gradients(grads, row, live, offsets, mask, normalized, upstream, row_sum(upstream), True)
    if VECTORS is not None:
        item, lines = program - groups, rows.to(tl.int64) * count
        gather.sum_leaves(ancestors, sources, targets, item, lines, num_samples, divisors, VECTORS, BLOCK)


@triton.jit(do_not_specialize=["tiles"])
def backward_tiles(
    grads: Gradients,
    tile_sums: tl.tensor,
    row_sums: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Fills `tile_sums` with the sums of the upstream gradients if it is given, and otherwise the results."""
    row = (tl.program_id(0) // tiles).to(tl.int64)
    index = (tl.program_id(0) % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    offsets, mask = row * count + index, index < count
    normalized, upstream = _upstream(grads, row, row >= 0, offsets, mask)
    if tile_sums is not None:
        tl.store(tile_sums + tl.program_id(0), tl.sum(upstream))
    else:
        total = tl.zeros([], normalized.dtype) if row_sums is None else tl.load(row_sums + row)
        _write_gradients(grads, row, row >= 0, offsets, mask, normalized, upstream, total, False)


def _long_rows(grads: Gradients, rows: int, count: int) -> None:
    like, tile = grads.normalized, SIZES.tile
    tiles, row_sums = ceil_div(count, tile), None
    if grads.of_normalized is not None or grads.routed is not None:
        tile_sums = like.new_empty(rows, tiles)
        launch(backward_tiles, (rows * tiles,), tile, like, grads, tile_sums, None, tiles, count, tile)
        row_sums = tile_sums.sum(-1)
    if grads.old_result is not None:
        old = grads.old_log_weights.to(like.dtype)
        normalized, log_sum, ess = outputs.normalize(old)
        step.run(Arrays(old, normalized=normalized, log_sum=log_sum, ess=ess))
        grads = grads._replace(old_log_weights=normalized)
    launch(backward_tiles, (rows * tiles,), tile, like, grads, None, row_sums, tiles, count, tile)


def _short_rows(
    grads: Gradients | None,
    like: Tensor,
    rows: int,
    count: int,
    ancestors: Tensor | None,
    sources: Leaves,
    targets: Leaves,
) -> None:
    shape = (0, 0) if grads is None else row_block(rows, count)
    groups, block = 0 if grads is None else ceil_div(rows, shape[0]), SIZES.block // 4
    widths = [target.numel() // (rows * count) for target in targets]
    programs = groups + sum([ceil_div(target.numel(), block) for target in targets])
    num_samples = 0 if ancestors is None else ancestors.shape[-1]
    launch(
        backward_rows, (programs,), shape[0] * shape[1], like,
        grads, ancestors, sources, targets, groups, rows, count, num_samples,
        *(gather.describe(targets, widths, count) if targets else (None, None)), *shape, block,
    )  # fmt: skip


def run(
    grads: Gradients | None,
    count: int,
    ancestors: Tensor | None = None,
    ordered: bool = False,
    sources: Leaves = (),
    targets: Leaves = (),
) -> None:
    """Fills the results in `grads`, and `targets` with the sums of `sources` over each particle's offspring.

    The forward pass has already checked the ancestors.
    """
    like = ancestors if grads is None else grads.normalized
    assert like is not None
    rows = like.shape[:-1].numel()
    if not rows * count:
        return
    sources, targets = [tuple([x for x in leaves if x.numel()]) for leaves in (sources, targets)]
    num_samples = 0 if ancestors is None else ancestors.shape[-1]
    if not num_samples and targets:
        for target in targets:
            target.zero_()
        return
    is_long = grads is not None and count > SIZES.row
    elements = rows * count + sum([target.numel() for target in targets])
    if ancestors is not None and (is_long or not gather.has_few_slots(num_samples, elements)):
        if grads is not None and grads.of_slots is not None:
            routed = torch.empty_like(grads.result)
            sources, targets = (*sources, grads.of_slots), (*targets, routed)
            grads = grads._replace(of_slots=None, routed=routed)
        if targets:
            gather.sum_runs(ancestors, count, ordered, sources, targets)
        ancestors, sources, targets = None, (), ()
    if is_long:
        assert grads is not None
        return _long_rows(grads, rows, count)
    while True:
        leaves = sources[: gather.MOST_LEAVES], targets[: gather.MOST_LEAVES]
        _short_rows(grads, like, rows, count, ancestors, *leaves)
        grads, sources, targets = None, sources[gather.MOST_LEAVES :], targets[gather.MOST_LEAVES :]
        if not targets:
            return
