"""Assembles programs for the interpreter in `csrc/cpu/`, and calls it."""

import math
from collections.abc import Sequence
from typing import Any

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

Slot = tuple[int, int]


class _Assembler:
    """Gives each node a slot. A register is used again as soon as its last reader has run."""

    def __init__(self, program: Program, largest: float) -> None:
        # Checks come last, since they read the log-increment, and so an output that is a copy needs a node.
        given, results = program.outputs, []
        for i, node in enumerate(given):
            is_own = node.level == PARTICLE and node.name != "input" and node not in given[:i]
            results.append(node if is_own else node.graph.make("copy", [node], i))
        nodes = in_order([program.pause, *results, *program.effects])
        literals = [node for node in nodes if node.name in ("constant", "largest")]
        self.constants = [0.0, *[largest if node.detail is None else node.detail for node in literals]]
        self.counts = [program.inputs, len(program.outputs), 0, 0, len(self.constants)]
        self.slots = {node: (_UNIFORM, i) for i, node in enumerate(literals, 1)}
        self.slots |= {node: (_INPUT, node.detail) for node in nodes if node.name == "input"}
        self.code: list[list[Any]] = [[], [], []]
        self.broadcasts: dict[Slot, Slot] = {}

        last_reader = {operand: node for node in nodes for operand in node.operands}
        outputs = {node: (_OUTPUT, i) for i, node in enumerate(results)}
        free: list[Slot] = []
        for node in nodes:
            if node in self.slots:
                continue
            if node.level == PARTICLE:
                done = [self.slots[x] for x in dict.fromkeys(node.operands) if last_reader[x] is node]
                free += [slot for slot in done if slot[0] == _REGISTER]
                slot = outputs.get(node) or (free.pop() if free else self._new(_REGISTER))
                if slot[0] == _REGISTER and node not in last_reader:
                    free.append(slot)
            else:
                slot = self._new(_UNIFORM if node.level == FILTER else _SERIES)
            self.slots[node] = slot
            self._emit(node.level, node.name, slot, node.operands, node.detail or 0)
        self.pause = self._operand(program.pause, PARTICLE)

    def _new(self, kind: int) -> Slot:
        self.counts[kind] += 1
        return kind, self.counts[kind] - 1

    def _operand(self, node: Node, level: int) -> Slot:
        slot = self.slots[node]
        if node.level == STEP and level == PARTICLE:
            return self.broadcasts.get(slot) or self.broadcasts.setdefault(slot, self._new(_UNIFORM))
        return slot

    def _emit(self, level: int, name: str, result: Slot, operands: Sequence[Node], immediate: int) -> None:
        slots = [*[self._operand(node, level) for node in operands], *[(_UNIFORM, 0)] * 3]
        self.code[level].append((_OPCODES[name], [result, *slots[:3]], immediate))

    def finish(self) -> Any:
        starts = [sum(self.counts[:kind]) for kind in range(5)]

        def numbers(slots: Sequence[Slot]) -> list[int]:
            return [starts[kind] + index for kind, index in slots]

        code = [
            [(opcode, *numbers(slots), immediate) for opcode, slots, immediate in level]
            for level in self.code
        ]
        broadcasts = [numbers(pair) for pair in self.broadcasts.items()]
        return _cpu.Program(self.counts, self.constants, code, broadcasts, *numbers([self.pause]))


def _arrays(layout: Layout | None) -> list[tuple[int, int]]:
    leaves = layout.leaves if layout else []
    return [(ELEMENTS.get(leaf.dtype, ELEMENTS[torch.int64]), math.prod(leaf.event)) for leaf in leaves]


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Interpreter:
    """Runs a plan on the CPU."""

    def __init__(self, plan: Plan) -> None:
        stages = [
            _cpu.Stage(*[program and _Assembler(program, plan.largest).finish() for program in stage])
            for stage in plan.stages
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
