"""From a tape of all the traced particles to the expressions of one.

A column holds, for each filter and particle, the number of the element that plays one part in its
computation. All of a column's elements must come from one record, and their operands form columns in turn.
Whatever mixes particles or treats them differently breaks that rule somewhere, and is refused there.
"""

import math
from collections.abc import Generator, Hashable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from particlerl.smc.compiled.errors import CompileError, Line
from particlerl.smc.compiled.graph import FILTER, Graph, Node
from particlerl.smc.compiled.operations import DRAWS
from particlerl.smc.compiled.sources import Constant, Source
from particlerl.smc.compiled.tape import INEXACT, Array, Fault, Record, Tape

_MOST_NODES = 100_000
_MIXES = "this mixes particles or filters, or gives each a constant or a draw that is not torch's"


class _Mixes(Exception):
    pass


class Site(NamedTuple):
    """Element i for filter f is element starts[f] + i · stride of a source. All may share one start."""

    source: Source
    size: int
    stride: int
    starts: tuple[int, ...]


def _largest(node: Node) -> float:
    """A bound on a node's magnitude, where one is plain to see."""
    if node.name == "constant":
        return abs(node.detail)
    if node.name == "where" and 0 < node.choices <= 8:
        return max(map(_largest, node.operands[1:]), key=lambda size: math.inf if math.isnan(size) else size)
    if node.name in ("add", "sub") and node.operands[0].is_truth and node.operands[1].name == "constant":
        return 1 + abs(node.operands[1].detail)
    return 1 if node.is_truth else math.inf


class Catalogue:
    """The nodes, sites and faults that the programs of one filter share."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.sites: list[Site] = []
        self.faults: list[Fault] = []
        self.lines: dict[Node, Line | None] = {}
        self.wide = False
        self._numbers: dict[Hashable, int] = {}

    def number(self, entries: list[Any], entry: Any, key: Any) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(entries)
            entries.append(entry)
        return self._numbers[key]


class Extractor:
    """Extracts one program. `shape` is that of the traced particles, and its draws count from `draws`."""

    def __init__(
        self, catalogue: Catalogue, tape: Tape, shape: tuple[int, ...], draws: int, device: Any
    ) -> None:
        self.catalogue, self.graph, self.tape, self.shape = catalogue, catalogue.graph, tape, shape
        self.draws, self.device = draws, device
        self.checks: dict[Node, None] = {}
        self._count = shape[-1]
        self._lanes = np.arange(math.prod(shape))
        self._nodes: dict[bytes, Node] = {}
        self._operands: dict[int, list[Any]] = {}
        self._drawn: dict[int, np.ndarray] = {}

    def columns(self, array: Array, line: Line | None) -> list[Node]:
        """The expression of each element of the event, for an array `[*batch, K, *event]`."""
        rank = len(self.shape)
        numbers = np.broadcast_to(array.numbers, (*self.shape, *array.shape[rank:]))
        columns = numbers.reshape(len(self._lanes), -1).T
        return [self.graph.convert(self._node(column, line), False) for column in columns]

    def require(self, valid: Array, fault: Fault, optional: bool) -> None:
        """Adds the checks that all of `valid`, of any shape, is true."""
        batch, shape = self.shape[:-1], valid.shape
        if len(shape) <= len(batch) or any(a not in (1, b) for a, b in zip(shape, self.shape, strict=False)):
            own = batch if shape[: len(batch)] == batch else (1,) * len(batch)
            valid = valid.moved(np.reshape, (*own, 1, -1))
        if optional and math.prod(valid.shape[len(self.shape) :]) > 64:
            return
        try:
            for node in self.columns(valid, fault.line):
                if not optional or node.level == FILTER:
                    self._check(~node, 1, fault)
        except CompileError:
            if not optional:
                raise

    def _check(self, size: Node, limit: Any, fault: Fault) -> None:
        limit = self.graph.constant(limit)
        if not _largest(size) < (limit.detail or 2**24):
            number = self.catalogue.number(self.catalogue.faults, fault, fault)
            self.checks[self.graph.apply("check", size, limit, detail=number)] = None

    def _node(self, column: np.ndarray, line: Line | None) -> Node:
        """Runs `_build` on a stack of its own, since an expression may be deeper than Python's."""
        stack, node = [(self._build(column, line), column, line)], cast(Any, None)
        while stack:
            try:
                column, line = stack[-1][0].send(node)
                stack.append((self._build(column, line), column, line))
                node = None
            except StopIteration as finished:
                stack.pop()
                node = finished.value
            except _Mixes:
                # It shows at a leaf. The line to blame is the one that took the particles out of their order.
                while len(stack) > 1 and (np.diff(stack[-2][1]) <= 0).any():
                    stack.pop()
                raise CompileError(_MIXES, stack[-1][2]) from None
        return node

    def _record_of(self, column: np.ndarray) -> tuple[Record, np.ndarray] | None:
        record = self.tape.find(int(column[0]))
        offsets = column - record.first
        return (record, offsets) if offsets.view(np.uint64).max() < math.prod(record.shape) else None

    def _build(
        self, column: np.ndarray, user: Line | None
    ) -> Generator[tuple[np.ndarray, Line | None], Node, Node]:
        key = column.tobytes()
        if (node := self._nodes.get(key)) is not None:
            return node
        if len(self._nodes) > _MOST_NODES:
            raise CompileError(f"a step takes more than {_MOST_NODES:,} operations for each particle", user)
        if (found := self._record_of(column)) is None:
            raise _Mixes
        record, offsets = found
        line = record.line or user
        if record.name == "table" and (own := record.detail[1]) is not None:
            # The program does the work on parameters itself where it can, which spares a call of torch.
            found = self._record_of(own[offsets])
            if found is not None and found[0].name != "unknown":
                node = self._nodes[key] = yield own[offsets], line
                return node
        if record.first not in self._operands:
            self._operands[record.first] = [
                self.graph.constant(x) if type(x) is float
                else (x if x.shape == record.shape else np.broadcast_to(x, record.shape)).ravel()
                for x in record.operands
            ]  # fmt: skip
        operands = []
        for operand in self._operands[record.first]:
            operands.append(operand if type(operand) is Node else (yield operand[offsets], line))
        operands = [self.graph.convert(operand, record.wide) for operand in operands]
        node = self._nodes[key] = self._make(record, offsets, operands, user)
        self.catalogue.lines.setdefault(node, user if record.name == "constant" else line)
        return node

    def _make(self, record: Record, offsets: np.ndarray, operands: list[Node], user: Line | None) -> Node:
        graph, name, detail = self.graph, record.name, record.detail
        match name:
            case "unknown":
                raise CompileError(detail, record.line)
            case "constant":
                values = self._by_filter(detail[offsets].view(np.int64)).view(np.float64)
                if len(values) == 1:
                    return graph.constant(values[0])
                source = Constant(torch.from_numpy(values.copy()).to(self.device))
                return self._load(Site(source, 1, 0, tuple(range(len(values)))), graph.constant(0), user)
            case "table":
                starts = tuple(self._by_filter(offsets).tolist())
                return self._load(Site(detail[0], 1, 0, starts), graph.constant(0), user)
            case "lookup":
                starts = tuple(self._by_filter(detail.starts[offsets]).tolist())
                self.catalogue.wide |= detail.size > 2**24
                return self._load(Site(detail.source, detail.size, detail.stride, starts), operands[0], user)
            case "input":
                first, width = detail
                if not np.array_equal(offsets, self._lanes * width + offsets[0]):
                    raise _Mixes
                return graph.make("input", (), first + int(offsets[0]))
            case "particle" if np.array_equal(offsets, self._lanes % self._count):
                return graph.make(name)
            case "particle":
                if offsets.min() != offsets.max():
                    raise _Mixes
                return graph.constant(offsets[0])
            case "checked":
                self._check(operands[1], operands[2], detail)
                return operands[0]
            case "exact":
                return self._exact(operands[0], record.line)
            case "after":
                return operands[0]
        if name not in DRAWS:
            return graph.apply(name, *operands)
        drawn = self._drawn.setdefault(record.first, np.zeros(math.prod(record.shape), bool))
        before, drawn[offsets] = np.count_nonzero(drawn), True
        if np.count_nonzero(drawn) - before < len(offsets):
            raise CompileError("particles share this draw, but each must make its own", record.line)
        self.draws += 1
        self.catalogue.wide |= record.wide
        return graph.make(name, operands, self.draws - 1)

    def _by_filter(self, values: np.ndarray) -> np.ndarray:
        """What each filter's particles agree on, or the one value if all filters do."""
        if values.min() == values.max():
            return values[:1]
        rows = values.reshape(-1, self._count)
        if (rows != rows[:, :1]).any():
            raise _Mixes
        return np.ascontiguousarray(rows[:, 0])

    def _load(self, site: Site, index: Node, line: Line | None) -> Node:
        number = self.catalogue.number(self.catalogue.sites, site, (site.source.key, *site[1:]))
        if (dtype := site.source.dtype) is torch.float64:
            self.graph.wide_sites.add(number)
        node = self.graph.apply("load", index, detail=number)
        if dtype.is_complex:
            raise CompileError("complex numbers cannot be compiled", line)
        return node if dtype.is_floating_point or dtype.itemsize < 4 else self._exact(node, line)

    def _exact(self, node: Node, line: Line | None) -> Node:
        if not node.is_truth:
            self._check(node, self.graph.make("largest"), Fault(OverflowError, INEXACT, line))
        return node
