"""What a model did to a few particles, element by element.

Each element of each tensor has a number, and an `Array` holds the numbers of a tensor's elements. To view,
slice or join tensors is to do the same to their numbers. Arithmetic takes new numbers, and leaves a `Record`
of where they came from. Nothing here knows which axis is that of the particles: `extract.py` finds out.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from particlerl.smc.compiled.errors import Line
from particlerl.smc.compiled.operations import Arithmetic

INEXACT = "an integer is too large for the compiled filter to hold exactly, or comes from NaN"


class TooLong(Exception):
    """An axis is too long to unroll."""


class Fault(NamedTuple):
    """What to raise when a check fails."""

    kind: type[Exception]
    message: str
    line: Line | None


class Record(NamedTuple):
    """One operation, whose results are numbered from `first`."""

    first: int
    shape: tuple[int, ...]
    name: str
    operands: tuple[Any, ...]
    """Numbers of elements, which broadcast to `shape`, or Python floats."""
    detail: Any
    line: Line | None
    wide: bool
    """Whether it works in float64."""


class Array(Arithmetic):
    """The numbers of a tensor's elements."""

    __slots__ = ("dtype", "numbers", "tape")

    def __init__(self, tape: "Tape", numbers: Any, dtype: torch.dtype | None = None) -> None:
        self.tape, self.numbers, self.dtype = tape, np.asarray(numbers), dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def apply(self, name: str, *operands: Any) -> "Array":
        return self.tape.record(name, *operands)

    def moved(self, function: Callable[..., Any], *args: Any) -> "Array":
        """After a NumPy function that only moves elements."""
        return Array(self.tape, function(self.numbers, *args), self.dtype)

    def __getitem__(self, index: Any) -> "Array":
        return Array(self.tape, self.numbers[index], self.dtype)

    def unbind(self, axis: int) -> list["Array"]:
        parts = np.moveaxis(np.atleast_1d(self.numbers), axis, 0)
        return [Array(self.tape, parts[i]) for i in self.tape.unrolled(len(parts))]

    def checked(self, size: Any, limit: float, kind: type[Exception], message: str) -> "Array":
        """The same values, whose use is a fault unless |size| < limit."""
        return self.tape.record("checked", self, size, limit, detail=Fault(kind, message, self.tape.line))

    def exact(self) -> "Array":
        """The same integers, whose use is a fault if they may have been rounded."""
        return self.call("exact")


class Tape:
    """The records of one trace. Element 0 is the constant 0, so that torch's own padding pads rightly."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._firsts: list[int] = []
        self.size = 0
        self.line: Line | None = None
        self.wide = False
        self.longest = 0
        """How many elements the present operator may unroll."""
        self.requirements: list[tuple[Array, Fault, bool]] = []
        """What must be true, and whether it may be left unchecked."""
        self.constant(0.0)

    def record(self, name: str, *operands: Any, shape: Sequence[int] = (), detail: Any = None) -> Array:
        given = tuple(x.numbers if isinstance(x, Array) else float(x) for x in operands)
        shapes = {tuple(shape), *[x.shape for x in given if not isinstance(x, float)]} - {()}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        self.records.append(Record(self.size, shape, name, given, detail, self.line, self.wide))
        self._firsts.append(self.size)
        first, self.size = self.size, self.size + math.prod(shape)
        return Array(self, np.arange(first, self.size).reshape(shape))

    def constant(self, values: Any) -> Array:
        """`values` as an array, if they are not one already."""
        if isinstance(values, Array):
            return values
        values = np.array(values, np.float64)
        return self.record("constant", shape=values.shape, detail=values.ravel())

    def unknown(self, shape: Sequence[int], message: str) -> Array:
        """Values whose use is an error."""
        return self.record("unknown", shape=shape, detail=message)

    def unrolled(self, length: int) -> range:
        if length > self.longest:
            raise TooLong
        return range(length)

    def stack(self, parts: Sequence[Any], axis: int) -> Array:
        numbers = np.broadcast_arrays(*[self.constant(part).numbers for part in parts])
        return Array(self, np.stack(numbers, axis))

    def find(self, number: int) -> Record:
        """The record that made an element."""
        return self.records[bisect.bisect_right(self._firsts, number) - 1]
