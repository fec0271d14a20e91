"""`normalize`, `resample` and `step`: one launch if a program can hold whole rows, otherwise tiled passes."""

import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels import expand, gather
from particlerl.kernels.launch import DTYPES, SIZES, ceil_div, exp, launch, row_block
from particlerl.kernels.resample import check_uniforms, row_ancestors
from particlerl.kernels.tiles import Call
from particlerl.kernels.weights import Arrays, add, row_sum, summarize, weigh, write_weights
from particlerl.ops.outputs import compute_dtype


@triton.jit(do_not_specialize=["rows", "rows_per_seed"])
def step_rows(
    arrays: Arrays,
    sources: tl.tuple,
    targets: tl.tuple,
    threshold: tl.float64,
    rows: tl.tensor,
    count: tl.tensor,
    num_samples: tl.tensor,
    rows_per_seed: tl.tensor,
    METHOD: tl.constexpr,
    CHECK: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTHS: tl.constexpr,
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
        arrays, row, live, sums, threshold, count, num_samples, CHECK, DTYPE
    )
    if arrays.normalized is not None:
        write_weights(arrays, row, live, index, add(values, -log_total), resampled, fill, count, num_samples)
    if arrays.ancestors is not None:
        draw = (num_samples, rows_per_seed)
        check_uniforms(arrays, row, live, index, draw, METHOD)
        ancestors = tl.broadcast_to(index, [ROWS, COLUMNS])
        if tl.max(resampled.to(tl.int32)) > 0:
            drawn = row_ancestors(arrays, row, live, index, weights, total, draw, METHOD)
            ancestors = tl.where(resampled, drawn, ancestors)
        ancestors = tl.minimum(ancestors, count - 1)
        tl.store(arrays.ancestors + row * num_samples + index, ancestors, live & (index < num_samples))
    if WIDTHS is not None:
        tl.debug_barrier()  # other threads wrote the ancestors that this one reads
        slots = (first_row * num_samples, tl.minimum(first_row + ROWS, rows) * num_samples)
        gather.copy_leaves(arrays.ancestors, sources, targets, slots, count, num_samples, 1, WIDTHS, BLOCK)


def run(
    arrays: Arrays,
    method: str | None = None,
    threshold: float = 1.0,
    check: bool = False,
    sources: tuple[Tensor, ...] = (),
    targets: tuple[Tensor, ...] = (),
) -> None:
    """Fills the results in `arrays`, and `targets` with the offspring of `sources`."""
    like = arrays.log_weights
    count = like.shape[-1]
    rows = like.numel() // count
    if not rows:
        return
    num_samples = count if method is None else arrays.ancestors.shape[-1]
    rows_per_seed = 1 if arrays.seeds is None else rows // arrays.seeds.numel()
    dtype = DTYPES[compute_dtype(like, arrays.increments)]
    has_spacings = method == "multinomial_sorted" and arrays.seeds is not None
    size = max(count, num_samples + has_spacings)
    if size > SIZES.row:
        call = Call(rows, count, num_samples, rows_per_seed, size, method, dtype)
        expand.run(arrays, call, threshold, check)
        if sources:
            gather.forward(arrays.ancestors, sources, targets)
        return
    block = row_block(rows, size)
    groups, parts = ceil_div(rows, block[0]), 1
    copy_block = max(SIZES.block // 2, block[0] * block[1])
    sources, targets, widths = gather.plain_leaves(sources, targets, rows * num_samples)
    if widths:
        copies = block[0] * num_samples * sum(widths)
        parts = min(ceil_div(copies, 2 * copy_block), ceil_div(SIZES.programs, groups))
    launch(
        step_rows, (groups, parts), block[0] * block[1], like,
        arrays, sources or None, targets or None, threshold, rows, count, num_samples, rows_per_seed,
        method, check, dtype, widths or None, *block, copy_block,
    )  # fmt: skip
