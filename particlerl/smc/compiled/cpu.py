"""Assembles programs for the interpreter in `csrc/cpu/`, and calls it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl import _cpu  # type: ignore[attr-defined]
from particlerl.ops.backends import cpu
from particlerl.ops.methods import METHODS
from particlerl.smc.compiled.graph import FILTER, PARTICLE, STEP, Node, in_order
from particlerl.smc.compiled.operations import OPERATIONS
from particlerl.smc.compiled.plan import ELEMENTS, Call, Plan
from particlerl.smc.compiled.stages import Layout, Program

_OPCODES = {name: code for code, name in enumerate(_cpu.operations)}
_OPCODES |= {name: _OPCODES[row.instruction] for name, row in OPERATIONS.items() if row.instruction}
_METHODS = {method: code for code, method in enumerate(METHODS)}
_INPUT, _OUTPUT, _REGISTER, _SERIES, _UNIFORM = range(5)  # the kinds of slot, in the order of their numbers


class Slot(NamedTuple):
    kind: int
    number: int
    """Among those of its kind."""
    wide: bool = False


def _scheduled(program: Program, in_place: int) -> tuple[list[Node], list[Node]]:
    """All nodes in their order, and one of its own for each output.

    Checks follow the outputs, since they read the log-increment. The first `in_place` outputs may lie where
    the inputs do, so one that is ready while its input is still needed waits in a register.
    """
    given, results = program.outputs, []
    for i, node in enumerate(given):
        is_own = node.level == PARTICLE and node.name != "input" and node not in given[:i]
        results.append(node if is_own else node.graph.make("copy", [node], i))
    nodes = in_order([program.pause, *results, *program.effects])
    places = {node: place for place, node in enumerate(nodes)}
    needed = {x.detail: places[node] for node in nodes for x in node.operands if x.name == "input"}
    for i, node in enumerate(results[:in_place]):
        if needed.get(i, -1) > places[node] and (given[i].name, given[i].detail) != ("input", i):
            results[i] = node.graph.make("copy", [node], i)
            nodes.append(results[i])
    return nodes, results


class _Assembler:
    """Gives each node a slot. A register is used again as soon as its last reader has run."""

    def __init__(self, program: Program, largest: float, in_place: int) -> None:
        nodes, results = _scheduled(program, in_place)
        self.counts = [program.inputs, len(program.outputs), 0, 0, 0]
        self.wide: list[Slot] = []
        self.code: list[list[Any]] = [[], [], []]
        self.broadcasts: dict[Slot, Slot] = {}

        # A constant has a slot for each type in which it is read.
        reads = [(x, node.wide) for node in nodes for x in node.operands] + [(program.pause, False)]
        literals = dict.fromkeys(read for read in reads if read[0].is_literal)
        self.constants = [0.0, *[largest if node.detail is None else node.detail for node, _ in literals]]
        self.unused, *slots = [self._new(_UNIFORM, wide) for _, wide in [(None, False), *literals]]
        self.literals = dict(zip(literals, slots, strict=True))

        self.slots = {node: Slot(_INPUT, node.detail) for node in nodes if node.name == "input"}
        last_reader = {operand: node for node in nodes for operand in node.operands}
        outputs = {node: Slot(_OUTPUT, i) for i, node in enumerate(results)}
        free: dict[bool, list[Slot]] = {False: [], True: []}
        for node in nodes:
            if node in self.slots or node.is_literal:
                continue
            if node.level == PARTICLE:
                spare = free[node.wide]
                for x in dict.fromkeys(node.operands):
                    if last_reader[x] is node and x.level == PARTICLE and self.slots[x].kind == _REGISTER:
                        free[x.wide].append(self.slots[x])
                slot = outputs.get(node) or (spare.pop() if spare else self._new(_REGISTER, node.wide))
                if slot.kind == _REGISTER and node not in last_reader:
                    spare.append(slot)
            else:
                slot = self._new(_UNIFORM if node.level == FILTER else _SERIES, node.wide)
            self.slots[node] = slot
            operands = [*[self._operand(x, node.level, node.wide) for x in node.operands], *[self.unused] * 5]
            self.code[node.level].append((_OPCODES[node.name], [slot, *operands[:5]], node.detail or 0))
        self.pause = self._operand(program.pause, PARTICLE, False)

    def _new(self, kind: int, wide: bool) -> Slot:
        slot = Slot(kind, self.counts[kind], wide)
        self.counts[kind] += 1
        self.wide += [slot] * wide
        return slot

    def _operand(self, node: Node, level: int, wide: bool) -> Slot:
        slot = self.literals[node, wide] if node.is_literal else self.slots[node]
        if node.level == STEP and level == PARTICLE:
            return self.broadcasts.get(slot) or self.broadcasts.setdefault(
                slot, self._new(_UNIFORM, slot.wide)
            )
        return slot

    def finish(self) -> Any:
        starts = [sum(self.counts[:kind]) for kind in range(5)]

        def numbers(slots: Sequence[Slot]) -> list[int]:
            return [starts[slot.kind] + slot.number for slot in slots]

        code = [
            [(opcode, *numbers(slots), immediate) for opcode, slots, immediate in level]
            for level in self.code
        ]
        broadcasts, (pause,) = [numbers(pair) for pair in self.broadcasts.items()], numbers([self.pause])
        return _cpu.Program(self.counts, numbers(self.wide), self.constants, code, broadcasts, pause)


def _arrays(layout: Layout | None) -> list[tuple[int, int]]:
    leaves = layout.leaves if layout else []
    return [(ELEMENTS.get(leaf.dtype, ELEMENTS[torch.int64]), math.prod(leaf.event)) for leaf in leaves]


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Interpreter:
    """Runs a plan on the CPU."""

    def __init__(self, plan: Plan) -> None:
        def assemble(program: Program | None, in_place: int = 0) -> Any:
            return program and _Assembler(program, plan.largest, in_place).finish()

        stages = [
            _cpu.Stage(assemble(advance, plan.layout.columns), assemble(look_ahead), assemble(backward))
            for advance, look_ahead, backward in plan.stages
        ]
        tables = [
            (ELEMENTS.get(source.dtype, ELEMENTS[torch.float64]), source.size) for source in plan.sources
        ]
        sites = [
            _cpu.Site(table, site.size, site.stride, site.starts, gradient)
            for site, table, gradient in plan.sites
        ]
        leaves = _arrays(plan.start), _arrays(plan.layout)
        self._plan = _cpu.FilterPlan(
            plan.wide, plan.filters, stages, tables, sites, *leaves, ELEMENTS[plan.weights]
        )
        self._auxiliary = plan.auxiliary

    def __call__(self, call: Call) -> tuple[int, int]:
        """Returns the step and the number of the first fault, or a step of -1."""
        threshold = call.threshold
        return cpu.kernels.run_filter(
            self._plan,
            call.particles,
            call.time,
            call.position,
            call.steps,
            call.seed.item(),
            _METHODS[call.method],
            self._auxiliary,
            *((0.0, threshold.data_ptr()) if isinstance(threshold, Tensor) else (threshold, 0)),
            [table.data_ptr() for table in call.tables],
            call.start and _addresses(call.start),
            call.last and _addresses(call.last),
            call.every and _addresses(call.every),
            call.log_likelihood.data_ptr(),
            0 if call.gradients is None else call.gradients.data_ptr(),
            torch.get_num_threads(),
        )
