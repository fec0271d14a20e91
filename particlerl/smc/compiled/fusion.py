"""The last pass: joins operations, since each costs the interpreter a round trip through the cache."""

from collections.abc import Sequence
from typing import Any

from particlerl.smc.compiled.graph import PARTICLE, Node, in_order

_PRODUCTS = {"add": "mul_add", "sub": "sub_mul", "less": "mul_sub"}
_DOTS = {"add": "dot_add", "sub": "sub_dot"}


def fuse(roots: Sequence[Node]) -> list[Node]:
    """`roots`, with the products and sums that only one sum reads folded into it."""
    nodes = in_order(roots)
    uses = dict.fromkeys(nodes, 0)
    for operand in (*roots, *[operand for node in nodes for operand in node.operands]):
        uses[operand] += 1
    new: dict[Node, Node] = {}
    for node in nodes:
        name, operands = node.name, [new[operand] for operand in node.operands]
        if node.level == PARTICLE and name in ("add", "sub"):
            private = [new[x] for x in node.operands if uses[x] == 1 and x.level == PARTICLE]
            name, *operands = _joined(name, operands, private)
        new[node] = node.graph.make(name, operands, node.detail)
    return [new[root] for root in roots]


def _joined(name: str, operands: list[Node], private: list[Node]) -> tuple[Any, ...]:
    """The name and the operands of a sum or a difference that has taken in its `private` operands."""
    left, right = operands
    for inner, other in (right, left), (left, right):
        if inner not in private:
            continue
        sign = name if inner is right or name == "add" else "less"
        subject: Any = sign, inner.name, other.name if other in private else None
        match subject:
            case "add", "mul", "mul":
                return "dot_add", *_factors(inner), *_factors(other), inner.graph.constant(0)
            case ("add", "mul", "mul_add") | ("sub", "mul", "sub_mul"):
                return _DOTS[sign], *_factors(inner), *_factors(other), other.operands[2]
            case "add" | "sub", "dot_add", _ if inner.operands[4].is_constant(0):
                return _DOTS[sign], *inner.operands[:4], other
            case _, "mul", _:
                return _PRODUCTS[sign], *inner.operands, other
            case "add", "times", _:
                return "times_add", *inner.operands, other
            case "add", "add", rest if rest not in ("mul", "times"):
                return "add_add", *inner.operands, other
    return name, left, right


def _factors(product: Node) -> list[Node]:
    """The second is the particle's own, as the interpreter requires."""
    return sorted(product.operands[:2], key=lambda factor: factor.level)
