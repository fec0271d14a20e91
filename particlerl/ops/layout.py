"""Turns a density call into loops over strided memory, for the back ends that work on pointers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from particlerl.ops import outputs

Strides = tuple[int, ...]
Signature = tuple[tuple[torch.Size, Strides, torch.dtype], ...]


class Loop(NamedTuple):
    """One pass over the broadcast operands. Neighbouring axes are merged wherever all strides allow it."""

    sizes: tuple[int, ...]
    """At least one axis."""
    summed: tuple[bool, ...]
    """The axes over which the reduced results of this pass are summed."""
    operands: tuple[Strides, ...]
    """The strides of each operand, in elements; 0 where it is broadcast."""
    results: dict[int, Strides]
    """The formula's results that this pass writes, by position. Their strides are 0 where they are summed."""


class Layout(NamedTuple):
    """Everything about a density call that does not depend on the values."""

    dtype: torch.dtype
    """The dtype of the arithmetic."""
    results: dict[int, Tensor]
    """Meta tensors like the results to allocate, by their position in the formula."""
    loops: tuple[Loop, ...]
    """One for each pattern of summed axes. With no elements there is none, and the results are zeros."""


def signature(operands: Sequence[Tensor]) -> Signature:
    """A key under which a back end can cache what it derives from a `Layout`."""
    return tuple([(operand.shape, operand.stride(), operand.dtype) for operand in operands])


def density_layout(kind: str, backward: bool, option: int, operands: Signature) -> Layout:
    """The layout of `density` or `density_backward`, whose second argument is `option`."""
    metas = [
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in operands
    ]
    shape = outputs.broadcast_shape(kind, metas)
    if backward:
        positions = [i for i in range(len(metas)) if option >> i & 1]
        results = dict(zip(positions, outputs.density_backward(kind, option, *metas), strict=True))
        aligned = results
    else:
        results = dict(enumerate(outputs.density(kind, option, *metas)))
        aligned = {**results, 0: results[0].view((*results[0].shape, *[1] * option))}
    loops = _loops(shape, metas, aligned) if math.prod(shape) else ()
    return Layout(outputs.compute_dtype(*metas), results, loops)


def _loops(shape: list[int], operands: list[Tensor], results: dict[int, Tensor]) -> tuple[Loop, ...]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]

    def strides(tensor: Tensor) -> list[int]:
        expanded = tensor.expand(shape).stride()
        return [expanded[axis] for axis in axes]

    groups: dict[tuple[bool, ...], list[int]] = {}
    for position, result in results.items():
        groups.setdefault(tuple(stride == 0 for stride in strides(result)), []).append(position)
    nothing = (False,) * len(axes)
    if len(groups) > 1 and nothing in groups:  # full-size results ride along with a sum
        full_size = groups.pop(nothing)
        next(iter(groups.values())).extend(full_size)

    loops = []
    for summed, positions in groups.items():
        arrays = [strides(tensor) for tensor in (*operands, *[results[p] for p in positions])]
        sizes, kept = _merge([shape[axis] for axis in axes], arrays)
        merged = [tuple(array[i] for i in kept) or (1,) for array in arrays]
        loops.append(
            Loop(
                tuple(sizes) or (1,),
                tuple(summed[i] for i in kept) or (False,),
                tuple(merged[: len(operands)]),
                dict(zip(positions, merged[len(operands) :], strict=True)),
            )
        )
    return tuple(loops)


def _merge(sizes: list[int], arrays: list[list[int]]) -> tuple[list[int], list[int]]:
    """The sizes of the merged axes, and the innermost original axis of each."""
    merged: list[int] = []
    innermost: list[int] = []
    for axis, size in enumerate(sizes):
        if axis and all(strides[axis - 1] == strides[axis] * size for strides in arrays):
            merged[-1] *= size
            innermost[-1] = axis
        else:
            merged.append(size)
            innermost.append(axis)
    return merged, innermost
