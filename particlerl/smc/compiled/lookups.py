"""Torch's indexing operators, for an index that differs between particles or steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from particlerl.smc.compiled.sources import Source
from particlerl.smc.compiled.tape import Array

_MOST_CHOICES = 8  # up to here, comparing the index with each candidate beats reading from memory


class Table(NamedTuple):
    """A tensor that all particles share, and so can be read from memory."""

    source: Source
    offsets: np.ndarray
    """Of each element, in the source."""
    strides: tuple[int, ...]
    flows: bool


class Lookup(NamedTuple):
    """Each result is element `starts` + index · `stride` of a source, for an index below `size`."""

    source: Source
    starts: np.ndarray
    size: int
    stride: int


def _in_range(index: Array, size: int, wraps: bool) -> Array:
    low = -size if wraps else 0
    message = f"an index is out of bounds for a dimension of size {size}"
    index = index.checked(index - (low + size - 1) / 2, (size - low) / 2, IndexError, message)
    return (index < 0).where(index + size, index) if wraps else index


def index(x: Array, table: Table | None, indices: Sequence[Any], wraps: bool, particles: int) -> Array:
    """`x[indices]`, each of which is None, a NumPy array of integers, or an `Array`."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    varying = [axis for axis in axes if isinstance(indices[axis], Array)]
    shape = np.broadcast_shapes(*[indices[axis].shape for axis in axes])
    after = len(x.shape) - len(axes) - (axes[0] if axes[-1] - axes[0] < len(axes) else 0)
    placed = {
        axis: _in_range(indices[axis], x.shape[axis], wraps).moved(np.broadcast_to, shape)[
            (..., *[None] * after)
        ]
        for axis in varying
    }

    def at(chosen: dict[int, int]) -> tuple[Any, ...]:
        picks = [chosen.get(axis, index) for axis, index in enumerate(indices)]
        return tuple(slice(None) if pick is None else np.broadcast_to(pick, shape) for pick in picks)

    def choose(chosen: dict[int, int]) -> Array:
        if len(chosen) == len(varying):
            return x[at(chosen)]
        axis = varying[len(chosen)]
        *others, result = [choose(chosen | {axis: i}) for i in x.tape.unrolled(x.shape[axis])]
        for i, other in reversed(list(enumerate(others))):
            result = placed[axis].equals(i).where(other, result)
        return result if others else x.tape.record("after", result, placed[axis])

    if table is None or math.prod(x.shape[axis] for axis in varying) <= _MOST_CHOICES:
        return choose({})
    if any(x.shape[a] == particles and stride and a not in varying for a, stride in enumerate(table.strides)):
        return choose({})  # the table has a copy for each particle
    stride = math.gcd(*[table.strides[axis] for axis in varying]) or 1
    position = sum(placed[axis] * (table.strides[axis] // stride) for axis in varying)
    size = 1 + sum((x.shape[axis] - 1) * (table.strides[axis] // stride) for axis in varying)
    starts = table.offsets[at(dict.fromkeys(varying, 0))]
    lookup = Lookup(table.source, starts.ravel(), size, stride)
    result = x.tape.record("lookup", position, shape=starts.shape, detail=lookup)
    return result if table.flows or not table.source.learned else result.call("detach")


def along(axis: int, index: Any, rank: int) -> list[Any]:
    """The indices with which `index` does what `torch.gather` does."""
    indices: list[Any] = list(np.indices(index.shape, sparse=True))
    indices[axis % rank] = index
    return indices


def scatter(x: Array, dim: int, index: Array, values: Any, adds: bool = False) -> Array | None:
    """`torch.scatter`, for an index that spans the other axes."""
    dim %= len(x.shape)
    if index.shape[:dim] + index.shape[dim + 1 :] != x.shape[:dim] + x.shape[dim + 1 :]:
        return None
    slots = x.tape.constant(np.indices(x.shape, sparse=True)[dim])
    index = _in_range(index, x.shape[dim], False)
    for i in x.tape.unrolled(index.shape[dim]):
        at = tuple(slice(i, i + 1) if axis == dim else slice(size) for axis, size in enumerate(index.shape))
        value = values[at] if isinstance(values, Array) else values
        x = index[at].equals(slots).where(x + value if adds else value, x)
    return x
