"""Log-densities and their gradients: one pass for each `Loop` of `ops/layout.py`, with no expanded copies.

A program keeps some positions along the axes that are not summed, and walks along the others.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels.launch import DTYPES, SIZES, ceil_div, convert, exp, launch, load, store
from particlerl.ops import layout

HALF_LOG_TWO_PI = tl.constexpr(math.log(2 * math.pi) / 2)


@triton.jit
def _nan_unless(valid: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(valid, values, float("nan"))


@triton.jit
def _times(factor: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A product in which a factor of 0 wins over infinity and NaN."""
    return tl.where(factor == 0, 0.0, factor * values)


@triton.jit
def _log1p_unit(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x in [0, 1], as 2 atanh(x / (x + 2)). The general function would bound the speed."""
    TERMS: tl.constexpr = 16 if x.dtype == tl.float64 else 7
    s = x / (x + 2)
    series = tl.full(x.shape, 2 / (2 * TERMS - 1), x.dtype)
    for n in tl.static_range(TERMS - 2, -1, -1):
        series = tl.fma(series, s * s, tl.full([], 2 / (2 * n + 1), x.dtype))
    return s * series


@triton.jit
def _normal(x: tl.tuple) -> tl.tuple:
    value, mean, std = x
    score = (value - mean) / std
    return (-0.5 * score * score - _nan_unless(std > 0, tl.log(std) + HALF_LOG_TWO_PI),)


@triton.jit
def _normal_backward(x: tl.tuple) -> tl.tuple:
    value, mean, std, grad = x
    score = (value - mean) / std
    grad_mean = _times(grad, score / std)
    return -grad_mean, grad_mean, _times(grad, (score * score - 1) / std)


@triton.jit
def _bernoulli(x: tl.tuple) -> tl.tuple:
    value, logits = x
    against = tl.where(logits > 0, 1 - value, value)
    log_prob = -_times(against, tl.abs(logits)) - _log1p_unit(exp(-tl.abs(logits)))
    return (_nan_unless((value >= 0) & (value <= 1), log_prob),)


@triton.jit
def _bernoulli_backward(x: tl.tuple) -> tl.tuple:
    value, logits, grad = x
    odds = exp(-tl.abs(logits))
    tail = odds / (1 + odds)
    return _times(grad, logits), _times(grad, tl.where(logits > 0, value - 1 + tail, value - tail))


@triton.jit
def _proposal(x: tl.tuple) -> tl.tuple:
    q_mean, q_std, p_mean, p_std, noise = x
    score = (q_mean - p_mean + q_std * noise) / p_std
    log_ratio = 0.5 * (noise - score) * (noise + score) + (tl.log(q_std) - tl.log(p_std))
    return _nan_unless(q_std > 0, _nan_unless(p_std > 0, log_ratio)), q_mean + q_std * noise


@triton.jit
def _proposal_backward(x: tl.tuple) -> tl.tuple:
    # log q(z) is -noise² / 2 - log q_std plus a constant, and log p(z) is a normal density at the sample.
    q_mean, q_std, p_mean, p_std, noise, grad, grad_sample = x
    through_p, grad_p_mean, grad_p_std = _normal_backward((q_std * noise, p_mean - q_mean, p_std, grad))
    total = grad_sample + through_p
    grad_q_std = _times(total, noise) + _times(grad, 1 / q_std)
    return total, grad_q_std, grad_p_mean, grad_p_std, _times(total, q_std) + _times(grad, noise)


_FORMULAS = {
    "normal": (_normal, _normal_backward),
    "bernoulli": (_bernoulli, _bernoulli_backward),
    "proposal": (_proposal, _proposal_backward),
}


def _encode(size: int, aligned: bool) -> int:
    """Hides from Triton whether 16 divides a size or a stride, since it would compile a kernel for each case.

    `do_not_specialize` does not reach into tuples. 1 stays 1, and so a constant. With `aligned`, a multiple
    of 8 shows, which allows wide loads.
    """
    return 2 * size - (not aligned or size % 8 != 0)


@triton.jit
def _decode(code: tl.tensor) -> tl.tensor:
    return code - (code >> 1)


@triton.jit
def _offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offsets of flat indices into some axes, innermost first."""
    offsets = tl.zeros_like(index)
    for axis in tl.static_range(len(sizes) - 1):
        offsets += index % _decode(sizes[axis]) * _decode(strides[axis])
        index //= _decode(sizes[axis])
    return offsets + index * _decode(strides[len(sizes) - 1])


@triton.jit
def _read(
    pointer: tl.tensor, strides: tl.tuple, kept: tl.tuple, walked: tl.tuple, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads no more of an operand than differs, so that what depends on it alone is computed once."""
    if strides[0] is None and strides[1] is None:
        values = convert(tl.load(pointer), DTYPE)
    elif strides[1] is None:
        values = load(pointer + _offsets(kept[0], kept[2], strides[0]), kept[1], 1.0, DTYPE)
    elif strides[0] is None:
        values = load(pointer + _offsets(walked[0], walked[2], strides[1]), walked[1], 1.0, DTYPE)
    else:
        offsets = _offsets(kept[0], kept[2], strides[0]) + _offsets(walked[0], walked[2], strides[1])
        values = load(pointer + offsets, kept[1] & walked[1], 1.0, DTYPE)
    return values


@triton.jit(do_not_specialize=["parts"])
def evaluate(
    operands: tl.tuple,
    results: tl.tuple,
    operand_strides: tl.tuple,
    result_strides: tl.tuple,
    kept_sizes: tl.tuple,
    walked_sizes: tl.tuple,
    kept_code: tl.tensor,
    walked_code: tl.tensor,
    parts: tl.tensor,
    FORMULA: tl.constexpr,
    POSITIONS: tl.constexpr,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    AXIS: tl.constexpr,
    KEPT: tl.constexpr,
    WALKED: tl.constexpr,
) -> None:
    """Strides are pairs, for the kept and the walked axes, with None for an array that is constant there.

    `parts` programs take turns along the walk, which is the block's `AXIS`, and each writes its own sums.
    Sizes and strides are encoded.
    """
    kept_size, walked_size = _decode(kept_code), _decode(walked_code)
    part = (tl.program_id(0) % parts).to(INDEX)
    index = tl.expand_dims((tl.program_id(0) // parts).to(INDEX) * KEPT + tl.arange(0, KEPT), AXIS)
    kept = (index, index < kept_size, kept_sizes)
    lanes = tl.expand_dims(tl.arange(0, WALKED), 1 - AXIS)
    zeros = tl.zeros((index + lanes).shape, DTYPE)
    sums: tl.tuple = ()
    for _ in tl.static_range(len(results)):
        sums += (zeros,)
    step = part
    while step * WALKED < walked_size:
        position = step * WALKED + lanes
        walked = (position, position < walked_size, walked_sizes)
        mask = kept[1] & walked[1]
        arguments: tl.tuple = ()
        for i in tl.static_range(len(operands)):
            arguments += (_read(operands[i], operand_strides[i], kept, walked, DTYPE),)
        terms = FORMULA(arguments)
        new_sums: tl.tuple = ()
        for i in tl.static_range(len(results)):
            if result_strides[i][1] is None:
                new_sums += (sums[i] + tl.where(mask, terms[POSITIONS[i]], 0.0),)
            else:
                offsets = _offsets(index, kept_sizes, result_strides[i][0])
                offsets += _offsets(position, walked_sizes, result_strides[i][1])
                store(results[i] + offsets, tl.broadcast_to(terms[POSITIONS[i]], zeros.shape), mask)
                new_sums += (sums[i],)
        sums = new_sums
        step += parts
    for i in tl.static_range(len(results)):
        if result_strides[i][1] is None:
            offsets = part * kept_size + _offsets(index, kept_sizes, result_strides[i][0])
            store(results[i] + offsets, tl.sum(sums[i], AXIS, keep_dims=True), kept[1])


class _Pass(NamedTuple):
    programs: int
    elements: int
    parts: int
    summed: dict[int, bool]
    """By the position of each result that it writes."""
    arguments: tuple[Any, ...]


def _block(size: int, walked: bool) -> tuple[int, int]:
    """A block's extent along the innermost axes, which hold `size` elements, and along the others.

    There are few to choose from, since each is a kernel to compile. A thread walks a very short row alone,
    which leaves no lane idle and no sum to take across lanes.
    """
    block = SIZES.block // 2
    if size <= 4:
        return (1, block // 2) if walked else (4, block // 4)
    inner = 8 if size < 32 else 32 if size < 256 else block if walked and size >= 2 * block else block // 4
    return inner, block // inner


def _plan_pass(loop: layout.Loop, formula: Any, dtype: torch.dtype) -> _Pass:
    axes = range(len(loop.sizes) - 1, -1, -1)
    walked = [axis for axis in axes if loop.summed[axis]] or [axes[0]]
    kept = [axis for axis in axes if axis not in walked]

    kept_size, walked_size = (math.prod([loop.sizes[axis] for axis in group]) for group in (kept, walked))
    # Neighbouring threads go along the innermost axis, so that is the block's last.
    walks_innermost = walked[0] == axes[0]
    inner, outer = _block(walked_size if walks_innermost else kept_size, walks_innermost)
    aligned = inner >= 32 and loop.sizes[-1] % 8 == 0

    def shape(group: list[int]) -> tuple[int, ...]:
        return tuple([_encode(loop.sizes[axis], aligned and axis == axes[0]) for axis in group]) or (1,)

    def pick(strides: layout.Strides, group: list[int]) -> tuple[int, ...]:
        return tuple([_encode(strides[axis], aligned and strides[-1] == 1) for axis in group]) or (1,)

    def pair(strides: layout.Strides) -> tuple[Any, ...]:
        return tuple([pick(strides, g) if any(strides[axis] for axis in g) else None for g in (kept, walked)])

    kept_block, walked_block = (outer, inner) if walks_innermost else (inner, outer)
    groups, steps = ceil_div(kept_size, kept_block), ceil_div(walked_size, walked_block)
    parts = steps if inner > 1 else 1
    if any(loop.summed):  # a second launch must pay for itself, but long running sums would lose precision
        parts = max(min(SIZES.programs // groups, steps // 8), ceil_div(steps, 256))
    arrays = [*loop.operands, *loop.results.values()]
    reach = max(sum((n - 1) * s for n, s in zip(loop.sizes, strides, strict=True)) for strides in arrays)
    index = tl.int32 if max(reach, kept_size * walked_size) < 2**29 else tl.int64
    result_pairs = [(pick(strides, kept), pair(strides)[1]) for strides in loop.results.values()]
    summed = {position: x[1] is None for position, x in zip(loop.results, result_pairs, strict=True)}
    arguments = (
        tuple(map(pair, loop.operands)), tuple(result_pairs), shape(kept), shape(walked),
        _encode(kept_size, aligned and not walks_innermost),
        _encode(walked_size, aligned and walks_innermost), parts,
        formula, tuple(loop.results), DTYPES[dtype], index, int(walks_innermost), kept_block, walked_block,
    )  # fmt: skip
    return _Pass(groups * parts, inner * outer, parts, summed, arguments)


@functools.lru_cache(maxsize=1024)
def _plan(kind: str, backward: bool, option: int, signature: layout.Signature) -> tuple[Any, list[_Pass]]:
    plan = layout.density_layout(kind, backward, option, signature)
    return plan, [_plan_pass(loop, _FORMULAS[kind][backward], plan.dtype) for loop in plan.loops]


def run(kind: str, backward: bool, option: int, operands: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The results of `density` or `density_backward`, whose second argument is `option`."""
    like = operands[0]
    plan, passes = _plan(kind, backward, option, layout.signature(operands))
    allocate = like.new_empty if passes else like.new_zeros
    results = {position: allocate(meta.shape, dtype=meta.dtype) for position, meta in plan.results.items()}
    for programs, elements, parts, summed, arguments in passes:
        partial = {
            position: like.new_empty(parts, *results[position].shape, dtype=plan.dtype)
            for position in summed
            if summed[position] and parts > 1
        }
        targets = tuple([partial.get(position, results[position]) for position in summed])
        launch(evaluate, (programs,), elements, like, operands, targets, *arguments)
        for position, sums in partial.items():
            results[position] = sums.sum(0).to(results[position].dtype)
    return tuple(results.values())
