"""The ancestors of rows `[rows, particles]` that fit in one block."""

import triton
import triton.language as tl

from particlerl.kernels.positions import lay_out, quantize, scan, to_position, whole_slots
from particlerl.kernels.probes import offspring, spacings, uniforms
from particlerl.kernels.weights import Arrays, row_sum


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
    draw: tl.tuple,
    slots: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """The ancestors of `slots`, which count the block's columns. `total` is about each row's sum of weights.

    Of `arrays`, it reads the uniforms or the seeds. `kernels/probes.py` describes `draw`.
    """
    if METHOD == "multinomial" or METHOD == "multinomial_sorted":
        units = quantize(weights, total)
        cumulative, span = scan(units)
        if METHOD == "multinomial" or arrays.seeds is None:
            probes = tl.umulhi(uniforms(arrays, draw, 0, slots), span)
        else:
            gaps = spacings(arrays, draw, 0, slots)
            probes = tl.minimum(lay_out(gaps, row_sum(gaps), span)[1], span - 1)
        ancestors = search(cumulative, probes)
    else:
        span = to_position(draw[2])
        lower, upper = lay_out(weights, total, span)
        if METHOD == "residual":
            copies = whole_slots(upper - lower).to(tl.int32)
            ends, certain = scan(copies)
            probes = tl.umulhi(uniforms(arrays, draw, 0, slots), span - to_position(certain))
            ancestors = tl.where(
                slots < certain, search(ends, slots), search(upper - to_position(ends), probes)
            )
        else:
            ancestors = search(offspring(arrays, draw, upper, METHOD).to(tl.int32), slots)
    return ancestors
