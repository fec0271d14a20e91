"""The uniforms, given or generated, that are compared with positions.

`draw` holds the rows, which of them exist, M, and the rows for each seed, or None if there is one seed.
A slot is named by a first slot plus an offset, so that the 64-bit work is done once for a block.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from particlerl.kernels.launch import INTERPRETED, load, require
from particlerl.kernels.positions import whole_slots
from particlerl.kernels.random import GAMMA, random_bits
from particlerl.kernels.weights import Arrays
from particlerl.ops import methods

BAD_UNIFORMS = tl.constexpr(methods.BAD_UNIFORMS)


@triton.jit
def _state(arrays: Arrays, draw: tl.tuple, first: tl.tensor) -> tl.tensor:
    row, live, num_samples, rows_per_seed = draw
    if rows_per_seed is None:
        seed = tl.load(arrays.seeds)
    else:
        seed = tl.load(arrays.seeds + row // rows_per_seed, live, 0)
        row %= rows_per_seed
    skipped = row * (tl.cast(num_samples, tl.int64) + 1) + first
    return seed.to(tl.uint64) + (skipped + 1).to(tl.uint64) * GAMMA


@triton.jit
def _given(arrays: Arrays, draw: tl.tuple, first: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    DTYPE: tl.constexpr = tl.float64 if arrays.uniforms.dtype.element_ty == tl.float64 else tl.float32
    row, live, num_samples = draw[0], draw[1], draw[2]
    if offsets is None:
        result = load(arrays.uniforms + row, live, 0.0, DTYPE)
    else:
        slots = first + offsets.to(tl.int64)
        result = load(arrays.uniforms + row * num_samples + slots, live & (slots < num_samples), 0.0, DTYPE)
    return result


@triton.jit
def uniforms(arrays: Arrays, draw: tl.tuple, first: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The slots' uniforms times 2^64, as uint64. With None for `offsets`, each row's only uniform."""
    if arrays.seeds is None:
        result = (_given(arrays, draw, first, offsets) * 2.0**64).to(tl.uint64)
    else:
        result = random_bits(
            _state(arrays, draw, first), tl.zeros([], tl.int32) if offsets is None else offsets
        )
    return result


@triton.jit
def check_uniforms(
    arrays: Arrays, draw: tl.tuple, first: tl.tensor, offsets: tl.tensor, METHOD: tl.constexpr
) -> None:
    if arrays.uniforms is not None:
        if METHOD == "systematic":
            given = _given(arrays, draw, first, None)
        else:
            given = _given(arrays, draw, first, offsets)
        require((given >= 0) & (given < 1), BAD_UNIFORMS)


@triton.jit
def spacings(arrays: Arrays, draw: tl.tuple, first: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """M + 1 exponentials, then zeros. Their normalised sums are M sorted uniforms. A draw makes two."""
    bits = uniforms(arrays, draw, first // 2, tl.arange(0, offsets.shape[1] // 2)[None, :])
    uniform = tl.interleave(whole_slots(bits), bits.to(tl.uint32)).to(tl.float32)
    uniform = tl.fma(uniform, 2.0**-32, 2.0**-33)
    logarithm = tl.log2(uniform) if INTERPRETED else libdevice.fast_log2f(uniform)
    last = tl.maximum(tl.minimum(draw[2] - first, offsets.shape[1]), -1).to(tl.int32)
    return tl.where(offsets <= last, tl.maximum(-logarithm, 2.0**-25), 0.0)


@triton.jit
def offspring(arrays: Arrays, draw: tl.tuple, positions: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """How many of the probes j + u_j lie strictly below each position, as uint32.

    Methods without strata have their probes at the integers.
    """
    if METHOD == "systematic":
        uniform = whole_slots(uniforms(arrays, draw, 0, None))
    elif METHOD == "stratified":
        uniform = whole_slots(uniforms(arrays, draw, 0, whole_slots(positions)))
    else:
        uniform = tl.zeros([], tl.uint32)
    return whole_slots(positions) + (positions.to(tl.uint32) > uniform).to(tl.uint32)
