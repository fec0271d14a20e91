"""Prints a plan as the three Triton functions that the kernels of `kernels/filter.py` call.

`prepare` computes what depends on the parameters alone, `forward` runs one phase for a block of particles,
and `backward` takes a block of paths one step back.
"""

from collections.abc import Callable, Iterable, Iterator

from particlerl.smc.compiled.graph import FILTER, PARTICLE, Node, in_order
from particlerl.smc.compiled.operations import DRAWS, OPERATIONS
from particlerl.smc.compiled.plan import Plan
from particlerl.smc.compiled.stages import Program, Stage

_HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from particlerl.kernels import sample
from particlerl.kernels.filter import NO_FAULT, accumulate, check, draw_key, element, uniform
"""
_CLOCKS = {"time": "at.time", "position": "at.position", "particle": "at.index"}


def _name(node: Node) -> str:
    return f"v{node.number}"


def _dtype(node: Node) -> str:
    return "tl.float64" if node.wide else "REAL"


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _roots(program: Program) -> list[Node]:
    return [program.pause, *program.outputs, *[x for effect in program.effects for x in effect.operands]]


class Printer:
    """`source` is a module. `starts` has a row for each site whose filters start at different elements."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.columns = plan, plan.layout.columns
        self.period = 1 + plan.auxiliary
        self.starts: list[tuple[int, ...]] = []
        self.carried = 1
        """How many numbers a path carries back. Triton has no empty tuples to carry, so one is spare."""
        nodes = in_order(x for stage in plan.stages for program in stage if program for x in _roots(program))
        uniforms = [node for node in nodes if node.level == FILTER]
        names = _tuple(map(_name, uniforms))
        opening = [f"{names} = uniforms", "tables, filter = at.tables, at.filter"]
        functions = {
            "prepare(tables, filter)": [*map(self._assignment, uniforms), f"return {names}"],
            "forward(at, uniforms, phase, stream, live)": [*opening, *self._forward()],
        }
        if plan.stages[0].backward is not None:
            functions["backward(at, uniforms, sums, weights, carried, is_seen)"] = [
                *opening,
                *self._backward(),
            ]
        lines = [_HEADER, f"REAL = tl.constexpr(tl.float{64 if plan.wide else 32})"]
        for head, body in functions.items():
            lines += ["", "@triton.jit", f"def {head}:", *_indented(body)]
        self.source = "\n".join(lines) + "\n"

    def _assignment(self, node: Node) -> str:
        operands = self._operands(node)
        if node.name in OPERATIONS:
            value = OPERATIONS[node.name].triton.format(*operands)
        elif node.name in DRAWS:
            value = DRAWS[node.name].format(*operands, key=f"draw_key(stream, {node.detail + 1}, at.index)")
        elif node.name in _CLOCKS:
            value = f"{_CLOCKS[node.name]}.to(REAL)"
        elif node.name == "load":
            site, table, _ = self.plan.sites[node.detail]
            start = str(site.starts[0])
            if len(site.starts) > 1:
                row = f"tables[{len(self.plan.sources)}] + {len(self.starts) * len(site.starts)}"
                start = f"tl.load({row} + filter)"
                self.starts.append(site.starts)
            offset = f"{start} + element({operands[0]}, {site.size}) * {site.stride}"
            value = f"tl.load(tables[{table}] + {offset}).to({_dtype(node)})"
        else:
            value = self._literal(node, "REAL")
        return f"{_name(node)} = {value}"

    def _literal(self, node: Node, dtype: str) -> str:
        return f"tl.full([], float('{self.plan.largest if node.detail is None else node.detail}'), {dtype})"

    def _operands(self, node: Node) -> list[str]:
        return [self._literal(x, _dtype(node)) if x.is_literal else _name(x) for x in node.operands]

    def _computed(self, program: Program, read: Callable[[int], str]) -> Iterator[str]:
        for node in in_order(_roots(program)):
            if node.level != FILTER:
                yield (
                    f"{_name(node)} = {read(node.detail)}" if node.name == "input" else self._assignment(node)
                )

    def _by_stage(self, lines: Callable[[Stage], Iterable[str]]) -> Iterator[str]:
        for number, stage in enumerate(self.plan.stages):
            yield f"if at.step {'>=' if number == len(self.plan.stages) - 1 else '=='} {number}:"
            yield from _indented(lines(stage))

    def _forward(self) -> Iterator[str]:
        def lines(stage: Stage) -> Iterator[str]:
            if self.period == 1:
                yield from self._phase(stage.advance, 0, True)
                return
            if stage.look_ahead is not None:
                copies = [_store(column, _load("old", column)) for column in range(self.columns)]
                yield "if phase % 2 == 0:"
                yield from _indented([*copies, *self._phase(stage.look_ahead, self.columns, True)])
            yield "if phase % 2 == 1:"
            yield from _indented(self._phase(stage.advance, 0, False))

        yield "zeros, pauses = tl.zeros(live.shape, REAL), tl.full([], 1, tl.int1)"
        yield "increments, fault = zeros, tl.full(live.shape, NO_FAULT, tl.int64)"
        yield from self._by_stage(lines)
        yield "return increments, pauses, fault"

    def _phase(self, program: Program, first_column: int, resamples: bool) -> Iterator[str]:
        *kept, increment = program.outputs
        yield from self._computed(program, lambda column: _load("old", column))
        yield from (_store(column, _name(node)) for column, node in enumerate(kept, first_column))
        yield f"increments = zeros + {_name(increment)}"
        if resamples:
            yield f"pauses = {_name(program.pause)} != 0"
        for effect in program.effects:
            mask = "live & (increments != float('-inf'))" if effect.level == PARTICLE else "at.mask"
            yield f"fault = check(fault, {', '.join(self._operands(effect))}, {effect.detail}, {mask})"

    def _backward(self) -> Iterator[str]:
        """A path carries its adjoints, and its share of each gradient that has a fixed place."""
        programs = [stage.backward for stage in self.plan.stages if stage.backward is not None]
        adjoints = [f"adjoint{i}" for i in range(len(programs[0].outputs))]
        places = [self._fixed_place(effect) for program in programs for effect in program.effects]
        totals = {place: f"total{place}" for place in places if place is not None}
        self.carried += len(adjoints) + len(totals)

        def lines(stage: Stage) -> Iterator[str]:
            assert stage.backward is not None
            inputs = [_load("old", column) for column in range(self.columns)]
            inputs += [_load("new", column) for column in range(len(stage.advance.outputs) - 1)]
            yield from self._computed(stage.backward, [*inputs, *adjoints, "weights"].__getitem__)
            # After the last observation the scores are pure noise, and the adjoints are 0.
            yield f"is_seen |= {_name(stage.backward.pause)} == 0"
            yield "mask = is_seen & (weights > 0)"
            for adjoint, node in zip(adjoints, stage.backward.outputs, strict=True):
                yield f"{adjoint} = tl.where(mask, {_name(node)}, 0)"
            for effect in stage.backward.effects:
                (index, value), (site, _, first) = self._operands(effect), self.plan.sites[effect.detail]
                if (place := self._fixed_place(effect)) is None:
                    yield f"accumulate(sums + {first}, element({index}, {site.size}), {value}, mask)"
                else:
                    yield f"{totals[place]} += tl.where(mask, {value}, 0)"

        carried = _tuple(["spare", *adjoints, *totals.values()])
        yield f"{carried} = carried"
        yield from self._by_stage(lines)
        if totals:
            yield "if at.step == 0:"
            yield from _indented(
                f"accumulate(sums, {place}, {x}, weights > 0)" for place, x in totals.items()
            )
        yield f"return {carried}, is_seen"

    def _fixed_place(self, accumulation: Node) -> int | None:
        site, _, first = self.plan.sites[accumulation.detail]
        return first if site.size == 1 else None


def _load(frame: str, column: int) -> str:
    return f"tl.load(at.{frame} + {column} * at.stride, at.mask, 0)"


def _store(column: int, value: str) -> str:
    return f"tl.store(at.new + {column} * at.stride, {value}, at.mask)"
