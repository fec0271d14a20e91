"""The reverse pass of one step, as another program.

The gradient of the log-likelihood is the weighted mean, over the last particles, of the gradient of the
log-increments along their paths. That holds for the score, whose terms the filter's rules put into the
increments, and for whatever flows through the particles themselves.
"""

from collections.abc import Sequence

from particlerl.smc.compiled.errors import GradientError
from particlerl.smc.compiled.extract import Catalogue
from particlerl.smc.compiled.graph import PARTICLE, Node, in_order, substitute
from particlerl.smc.compiled.operations import DRAWS, OPERATIONS


def _is_active(node: Node, active: set[Node], catalogue: Catalogue, carried: Sequence[int]) -> bool:
    """Whether the node has a derivative in something that is being learned."""
    if node.name == "load":
        return catalogue.sites[node.detail].source.learned
    if node.name == "input":
        return node.detail in carried
    smooth = node.name in ("score", "gamma") or (node.name in OPERATIONS and OPERATIONS[node.name].partials)
    return node.name == "opaque" or bool(smooth and any(operand in active for operand in node.operands))


def differentiate(
    catalogue: Catalogue, outputs: Sequence[Node], values: dict[Node, Node], carried: Sequence[int]
) -> tuple[list[Node], list[Node], list[Node]]:
    """The draws to keep, the adjoints of the old particle's `carried` columns, and the accumulations.

    `outputs` are the new particle and its log-increment, and `values` has what the forward pass computes.
    The inputs are the old particle, the new one, those draws, its adjoints and the weight of its descendants.
    """
    graph, columns, nodes = catalogue.graph, len(outputs) - 1, in_order(outputs)
    active: set[Node] = set()
    for node in nodes:
        if _is_active(node, active, catalogue, carried):
            active.add(node)

    adjoints: dict[Node, Node] = {}

    def add(node: Node, adjoint: Node) -> None:
        if node in active and not adjoint.is_constant(0):
            adjoint = graph.convert(adjoint, node.wide)
            adjoints[node] = adjoints[node] + adjoint if node in adjoints else adjoint

    seeds = [graph.make("input", (), ("adjoint", i)) for i in range(len(carried) + 1)]
    for column, seed in zip([*carried, columns], seeds, strict=True):
        add(outputs[column], seed)
    accumulations = []
    for node in reversed(nodes):
        if node not in adjoints or node.name == "input":
            continue
        adjoint, operands = adjoints[node], [values[operand] for operand in node.operands]
        if node.name == "load":
            accumulations.append(graph.apply("accumulate", operands[0], adjoint, detail=node.detail))
        elif node.name == "score":  # a draw that rounding has put outside its own support has none
            add(node.operands[0], (abs(operands[0]) < float("inf")).where(adjoint, 0))
        elif node.name == "where":
            add(node.operands[1], operands[0].where(adjoint, 0))
            add(node.operands[2], operands[0].where(0, adjoint))
        elif node.name in OPERATIONS and (partials := OPERATIONS[node.name].partials):
            for operand, partial in zip(node.operands, partials(values[node], *operands), strict=True):
                add(operand, adjoint.call("times", partial))
        else:
            cause = "a gamma draw" if node.name == "gamma" else "an autograd.Function"
            raise GradientError(f"the gradient flows through {cause}", catalogue.lines.get(node))
    results = [adjoints.get(graph.make("input", (), column), graph.constant(0)) for column in carried]

    made = {values[output]: columns + i for i, output in enumerate(outputs[:-1])}
    stored = {node: place for node, place in made.items() if node.level == PARTICLE and node.name != "input"}

    def is_kept(node: Node) -> bool:
        return node in stored or node.name in DRAWS or node.name == "particle"

    draws = [x for x in in_order(results + accumulations, is_kept) if is_kept(x) and x not in stored]
    stored |= {node: 2 * columns + i for i, node in enumerate(draws + seeds)}
    replacements = {node: graph.make("input", (), place) for node, place in stored.items()}
    rewritten = substitute(results + accumulations, replacements)
    return draws, rewritten[: len(results)], rewritten[len(results) :]
