"""Expressions over the scalars of one particle, simplified as they are built."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from particlerl.smc.compiled.operations import DRAWS, OPERATIONS, Arithmetic

FILTER, STEP, PARTICLE = range(3)
"""What a value varies with, and so how often it is computed."""

_LEVELS = {"time": STEP, "position": STEP} | dict.fromkeys(
    ("input", "particle", "copy", "accumulate", *DRAWS), PARTICLE
)
_COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "and", "or", "maximum", "minimum"})
_TRUTHS = frozenset({"lt", "le", "eq", "ne", "and", "or"})
_NEVER_ROUND = _TRUTHS | {"where", "neg", "abs", "maximum", "minimum", "floor", "round"}
_LONGEST_CHOICE = 3


class Node(Arithmetic):
    """One scalar. Equal expressions are the same node.

    Besides the table's operations there are the interpreter's special ones, `constant`, `input`, and three
    that only the gradient sees: `detach`; `score`, which is x - detach(x); and `opaque`, whose derivative
    is unknown. `largest` is the bound on the integers that the program's type holds.

    A `wide` node is computed in float64, even where the particles are float32. So are its operands, but for
    that of `widen`. A literal takes the type of whatever reads it.
    """

    __slots__ = ("choices", "detail", "graph", "level", "name", "number", "operands", "wide")

    def __init__(self, graph: "Graph", name: str, operands: tuple["Node", ...], detail: Any) -> None:
        self.graph, self.name, self.operands, self.number = graph, name, operands, len(graph.nodes)
        self.detail = detail  # a constant's value, or which input, draw, site or fault
        self.level: int = max([_LEVELS.get(name, FILTER), *[operand.level for operand in operands]])
        self.wide: bool = graph.is_wide(name, operands, detail)
        self.choices = 0  # how many conditions it takes to choose it from values that all particles share
        if name == "where" and operands[0].level == PARTICLE and operands[1].level < PARTICLE:
            rest = operands[2]
            self.choices = 1 if rest.level < PARTICLE else rest.choices and rest.choices + 1

    def apply(self, name: str, *operands: Any) -> "Node":
        return self.graph.apply(name, *operands)

    @property
    def is_truth(self) -> bool:
        """Whether it is surely 0 or 1."""
        return self.name in _TRUTHS or (self.name in ("widen", "narrow") and self.operands[0].is_truth)

    @property
    def is_literal(self) -> bool:
        return self.name in ("constant", "largest")

    @property
    def fits_float32(self) -> bool:
        """Whether `narrow` surely leaves its value as it is."""
        if self.name == "constant":
            return not math.isfinite(self.detail) or (
                abs(self.detail) < 1e38 and float(np.float32(self.detail)) == self.detail
            )
        return not self.wide or self.name == "widen" or self.is_truth

    def is_constant(self, value: float) -> bool:
        return self.name == "constant" and self.detail == value


class Graph:
    """Makes nodes."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.wide_sites: set[int] = set()
        self._mixes = True

    def forget_types(self) -> None:
        """For particles in float64. No node is `wide` from now on, and `apply` drops the conversions."""
        self._mixes = False
        self.wide_sites.clear()
        for node in self.nodes.values():
            node.wide = False

    def is_wide(self, name: str, operands: Sequence[Node], detail: Any) -> bool:
        if name == "load":
            return detail in self.wide_sites
        return name == "widen" or (name != "narrow" and any([operand.wide for operand in operands]))

    def convert(self, node: Node, wide: bool) -> Node:
        """The node in float64, or else in the particles' type."""
        if node.wide == wide or node.is_literal or not self._mixes:
            return node
        if node.name == "widen" or (node.name == "narrow" and node.is_truth):
            return node.operands[0]
        if not wide and node.name == "where":
            condition, _, other = node.operands
            if condition.fits_float32 and (other.name == "constant" or 0 < node.choices <= _LONGEST_CHOICE):
                return self.apply("where", *[self.convert(operand, False) for operand in node.operands])
        return self.make("widen" if wide else "narrow", [node])

    def make(self, name: str, operands: Sequence[Node] = (), detail: Any = None) -> Node:
        """The node, as it is."""
        key = name, detail.hex() if name == "constant" else detail, *operands
        return self.nodes.get(key) or self.nodes.setdefault(key, Node(self, name, tuple(operands), detail))

    def constant(self, value: Any) -> Node:
        return value if isinstance(value, Node) else self.make("constant", (), float(value))

    def apply(self, name: str, *given: Any, detail: Any = None) -> Node:
        """The node, or a simpler one of the same value."""
        operands = [self.constant(operand) for operand in given]
        if name in OPERATIONS and all(operand.name == "constant" for operand in operands):
            with np.errstate(all="ignore"):
                return self.constant(OPERATIONS[name].value(*[np.float64(x.detail) for x in operands]))
        if name in ("widen", "narrow"):
            return self.convert(operands[0], name == "widen")
        wide = self.is_wide(name, operands, detail)
        if wide and name in _NEVER_ROUND and all(operand.fits_float32 for operand in operands):
            return self.convert(self.apply(name, *[self.convert(x, False) for x in operands]), True)
        operands = [self.convert(operand, wide) for operand in operands]
        if name in _COMMUTATIVE:
            operands.sort(key=lambda operand: (operand.name == "constant", operand.number))
        simpler = self._simplify(name, *operands)
        return self.make(name, operands, detail) if simpler is None else self.convert(simpler, wide)

    def _simplify(self, name: str, *operands: Node) -> Node | None:
        subject: Any = name, *operands
        match subject:
            case "add" | "sub" | "or", a, b if b.is_constant(0):
                return a
            case "mul" | "div" | "and" | "pow" | "times", a, b if b.is_constant(1):
                return a
            case "mul" | "and" | "times", _, b if b.is_constant(0):
                return b
            case "or", _, b if b.is_constant(1):
                return b
            case "and" | "or" | "maximum" | "minimum", a, b if a is b:
                return a
            case "mul" | "times", a, b if b.is_constant(-1):
                return -a
            case "times", a, b if a.name == "constant" or (b.name == "constant" and math.isfinite(b.detail)):
                return a * b
            case "div", a, Node(name="constant", detail=b) if (
                abs(math.frexp(b)[0]) == 0.5 and 1e-30 < abs(b) < 1e30
            ):
                return a * (1 / b)
            case "sub", a, b if a.is_constant(0):
                return -b
            case "sub", a, Node(name="detach", operands=[b]) if a is b:
                return self.make("score", [a])
            case "sub", Node(name="detach") as a, b if a is b:
                return self.constant(0)
            case ("add", a, Node(name="neg", operands=[b])) | ("add", Node(name="neg", operands=[b]), a):
                return a - b
            case "sub", a, Node(name="neg", operands=[b]):
                return a + b
            case "neg", Node(name="neg", operands=[a]):
                return a
            case "mul" | "div", Node(name="neg", operands=[a]), b if b.level < a.level:
                return self.apply(name, a, -b)
            case "log", Node(name="exp", operands=[a]):
                return a
            case "floor" | "round" | "abs", a if a.is_truth:
                return a
            case "lt", a, b if a.is_truth and b.is_constant(0):
                return b
            case "detach", Node(name="constant" | "detach") as a:
                return a
            case "where", Node(name="constant", detail=condition), a, b:
                return a if condition else b
            case "where", _, a, b if a is b:
                return a
            case "where", condition, a, b if condition.is_truth and a.is_constant(1) and b.is_constant(0):
                return condition
            case "where", Node(name="eq", operands=[condition, zero]), a, b if zero.is_constant(0):
                return condition.where(b, a)
            case "eq", Node(name="eq", operands=[a, zero]), b if (
                zero is b and b.is_constant(0) and a.is_truth
            ):
                return a
        return self._choose_last(name, operands) if name in OPERATIONS else None

    def _choose_last(self, name: str, operands: Sequence[Node]) -> Node | None:
        """f(table[s]) is f(table)[s], which leaves f to be computed once for all particles."""
        own = [x.operands[0] if x.name == "widen" else x for x in operands if x.level == PARTICLE]
        if not own or not all(
            0 < x.choices <= _LONGEST_CHOICE and x.operands[0] is own[0].operands[0] for x in own
        ):
            return None

        def branch(x: Node, i: int) -> Node:
            if x.level < PARTICLE:
                return x
            return self.convert((x.operands[0] if x.name == "widen" else x).operands[i], x.wide)

        condition = self.convert(own[0].operands[0], any(x.wide for x in operands))
        return condition.where(*[self.apply(name, *[branch(x, i) for x in operands]) for i in (1, 2)])


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """All that `roots` depend on, each after its operands and close to its first use."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or is_leaf(node):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *[(operand, False) for operand in reversed(node.operands)]]
    return list(done)


def values_of(roots: Iterable[Node]) -> dict[Node, Node]:
    """For every node that `roots` depend on, its value without the marks that steer the gradient."""
    values: dict[Node, Node] = {}
    for node in in_order(roots):
        operands = [values[operand] for operand in node.operands]
        if node.name == "score":
            values[node] = node.graph.constant(0)
        elif node.name in ("detach", "opaque"):
            values[node] = operands[0]
        else:
            values[node] = node.graph.apply(node.name, *operands, detail=node.detail) if operands else node
    return values


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """`roots`, with some nodes replaced."""
    new = dict(replacements)
    for node in in_order(roots, replacements.__contains__):
        if node not in new:
            new[node] = node.graph.make(node.name, [new[operand] for operand in node.operands], node.detail)
    return [new[root] for root in roots]
