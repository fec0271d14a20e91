"""Traces the filter's rules for a model, and makes the programs of its steps."""

import math
import operator
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from particlerl.ops.private import pytree
from particlerl.smc.compiled.calls import Calls
from particlerl.smc.compiled.errors import CompileError, GradientError
from particlerl.smc.compiled.extract import Catalogue, Extractor
from particlerl.smc.compiled.frames import Frames
from particlerl.smc.compiled.fusion import fuse
from particlerl.smc.compiled.gradient import differentiate
from particlerl.smc.compiled.graph import Node, values_of
from particlerl.smc.compiled.numbers import Number
from particlerl.smc.compiled.snapshot import Snapshot, Unwatched, names_in
from particlerl.smc.compiled.sources import Pattern
from particlerl.smc.compiled.tracer import Tracer
from particlerl.smc.context import drawing_from
from particlerl.smc.rules import Rules
from particlerl.smc.trees import at, tensors

_COUNTS = 19, 23, 29, 31, 37, 41, 43, 47  # of traced particles: sizes that an axis of a model seldom has
_FEW = 3, 5, 7, 11, 13  # tried first for many filters, since each of their particles takes time
_MOST_STAGES = 6
_ONE_AT_A_TIME = threading.RLock()  # a trace borrows torch's generator, and the model's `math`


class Leaf(NamedTuple):
    """A tensor of the state."""

    event: tuple[int, ...]
    dtype: torch.dtype
    learned: bool


class Layout(NamedTuple):
    """The structure of a state. Its leaves that are no tensors stand as they are."""

    tree: Any
    entries: tuple[Any, ...]

    def __hash__(self) -> int:
        return hash(self.entries)  # a tree may hold what cannot be hashed

    @classmethod
    def of(cls, particles: Any, rank: int) -> "Layout":
        leaves, tree = (
            ([particles], None) if isinstance(particles, Tensor) else pytree.tree_flatten(particles)
        )
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, str, type(None))):
                raise CompileError(f"a state that holds a {type(leaf).__name__} cannot be compiled")
        grad = torch.is_grad_enabled()
        entries = [
            Leaf(x.shape[rank:], x.dtype, grad and x.requires_grad) if isinstance(x, Tensor) else x
            for x in leaves
        ]
        return cls(tree, tuple(entries))

    @property
    def leaves(self) -> list[Leaf]:
        return [entry for entry in self.entries if isinstance(entry, Leaf)]

    @property
    def columns(self) -> int:
        """How many numbers a particle has."""
        return sum(math.prod(leaf.event) for leaf in self.leaves)

    def builder(self) -> Callable[[Sequence[Any]], Any]:
        """What makes the pytree of its tensors. A plain dict is spared the microseconds that torch takes."""
        tree, entries = self.tree, self.entries
        if tree is None:
            return operator.itemgetter(0)
        if tree.type is dict and tree.num_nodes - 1 == tree.num_children == len(self.leaves):
            return lambda leaves: dict(zip(tree.context, leaves, strict=True))

        def build(leaves: Sequence[Any]) -> Any:
            given = iter(leaves)
            return tree.unflatten([next(given) if isinstance(entry, Leaf) else entry for entry in entries])

        return build


class Program(NamedTuple):
    """What to compute for each particle. `Stage` in `csrc/cpu/program.h` names the inputs and outputs."""

    inputs: int
    outputs: list[Node]
    effects: list[Node]
    pause: Node
    """Whether the filter sees nothing."""


class Stage(NamedTuple):
    """One kind of step."""

    advance: Program
    look_ahead: Program | None
    backward: Program | None = None


class Problem(NamedTuple):
    """What is to be traced."""

    model: Any
    observations: Any
    batch: tuple[int, ...]
    gradient: str
    missing: bool
    start: Layout | None
    steps: int
    device: torch.device


class Traced(NamedTuple):
    """Step i of a run is stage i, or the last."""

    catalogue: Catalogue
    stages: list[Stage]
    layout: Layout
    weights: torch.dtype
    auxiliary: bool
    inputs: list[Tensor]
    patterns: list[Pattern]
    names: frozenset[str]
    """The attributes that the trace may have read."""
    refusal: GradientError | None
    """Why there are no stages, if a gradient is wanted that they cannot give."""


class _Pass:
    """One trace, of `count` particles. The first step has its own stage, as has any that changes a dtype."""

    def __init__(
        self, problem: Problem, count: int, catalogue: Catalogue, frames: Frames, assumes: bool
    ) -> None:
        self.problem, self.catalogue, self.frames = problem, catalogue, frames
        self.shape, data = (*problem.batch, count), set(map(id, tensors(problem.observations)))
        self.tracer = Tracer(self.shape, frames.locate, lambda tensor: assumes and id(tensor) not in data)
        wide = any(leaf.dtype is torch.float64 for leaf in tensors(problem.observations))
        with frames.watching(sys._getframe()):  # for the attributes that it reads
            self.rules = Rules(problem.model, self.shape, wide, problem.gradient, traced=True)
        self.stages: list[Stage] = []
        self.layouts: list[Layout] = []
        self.weights, self.learns, self._draws = torch.float32, False, 0
        before = problem.start
        while len(self.stages) < problem.steps:
            look_ahead = self._program(before, True) if before is not None and self.rules.auxiliary else None
            self.stages.append(Stage(self._program(before, False), look_ahead))
            if self.layouts[-1] == before:
                break
            self._check_change(before, self.layouts[-1])
            before = self.layouts[-1]

    def _check_change(self, before: Layout | None, after: Layout) -> None:
        line = self.frames.end_of("transition")
        if len(self.stages) == _MOST_STAGES:
            raise CompileError("the dtypes of the state change at every step", line)
        if before is None:
            return
        events = [[leaf.event for leaf in layout.leaves] for layout in (before, after)]
        if before.tree != after.tree or events[0] != events[1]:
            raise CompileError(
                "a state that changes its structure, order of keys or shape cannot be compiled", line
            )
        if any(
            torch.can_cast(a.dtype, b.dtype) is False
            for a, b in zip(before.leaves, after.leaves, strict=True)
        ):
            raise CompileError("a state that turns from real to integer cannot be compiled", line)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # The tracer runs random operators for their shapes, which must not move the user's generator.
        with drawing_from(torch.Generator(self.problem.device)), self.frames.watching(sys._getframe(2)):
            try:
                with self.tracer, Calls(self.tracer):
                    yield
            except (TypeError, ValueError) as error:
                error.add_note(f"The model was being traced with {self.shape[-1]} particles, and t a tensor.")
                raise

    def _program(self, before: Layout | None, looks_ahead: bool) -> Program:
        tracer, rules, problem, rank = self.tracer, self.rules, self.problem, len(self.shape)
        widths = [math.prod(leaf.event) for leaf in before.leaves] if before else []
        with self.tracer:
            t, position = (torch.ones((), dtype=torch.int64, device=problem.device) for _ in range(2))
            leaves = [
                torch.ones((*self.shape, *leaf.event), dtype=leaf.dtype, device=problem.device)
                .requires_grad_(leaf.learned).clone()
                for leaf in (before.leaves if before else ())
            ]  # fmt: skip
        tracer.declare(t, "time")
        tracer.declare(position, "position")
        for i, leaf in enumerate(leaves):
            tracer.declare(leaf, "input", (sum(widths[:i]), widths[i]))
        with self._tracing():
            y = None if isinstance(problem.observations, int) else at(problem.observations, position)
            seen, x, t = (
                rules.see(y, problem.missing),
                before and before.builder()(leaves),
                t.as_subclass(Number),
            )
            if looks_ahead:
                x = increments = rules.look_ahead(t, x, seen).detach()
            else:
                x, increments = rules.advance(t, x, seen)

        graph, line = self.catalogue.graph, self.frames.locate()
        extractor = Extractor(self.catalogue, tracer.tape, self.shape, self._draws, problem.device)
        results = [*tensors(x), increments]
        lines = [self.frames.end_of("transition", "initial")] * (len(results) - 1) + [line]
        outputs = [
            node
            for result, end in zip(results, lines, strict=True)
            for node in extractor.columns(tracer.read(result), end)
        ]
        while tracer.tape.requirements:
            extractor.require(*tracer.tape.requirements.pop(0))
        pause = (
            graph.constant(0) if seen.gap is None else extractor.columns(tracer.read(seen.gap.blind), line)[0]
        )
        self._draws, inputs = extractor.draws, sum(widths)
        self.catalogue.wide |= tracer.has_large_integers or any(
            result.dtype is torch.float64 for result in results
        )
        self.weights = torch.promote_types(self.weights, increments.dtype)
        if not looks_ahead:
            self.layouts.append(Layout.of(x, rank))
            self.learns |= torch.is_grad_enabled() and any(result.requires_grad for result in results)
            if before is not None and rules.auxiliary:
                outputs[-1], inputs = outputs[-1] - graph.make("input", (), inputs), inputs + 1
        return Program(inputs, outputs, list(extractor.checks), pause)

    def roots(self) -> list[Node]:
        programs = [program for stage in self.stages for program in stage if program is not None]
        return [node for program in programs for node in (*program.outputs, program.pause)]

    def carried(self) -> list[int] | None:
        """The columns through which a gradient flows, or None if none is wanted."""
        if self.rules.needs_eager:
            raise GradientError("a proposal has parameters, or one acts through a draw, a jump or a bound")
        if not self.learns:
            return None
        if self.problem.gradient == "drop":
            raise GradientError("gradient='drop' does not follow the particles' paths")
        leaves = zip(*[layout.leaves for layout in self.layouts], strict=True)
        flags = [any(x.learned for x in same) for same in leaves for _ in range(math.prod(same[0].event))]
        return [column for column, flag in enumerate(flags) if flag]

    def is_ambiguous(self) -> bool:
        """Whether some axis has as many elements as there were particles."""
        shapes = [x.shape for x in self.tracer.inputs] + [
            x.event for layout in self.layouts for x in layout.leaves
        ]
        return any(self.shape[-1] in shape for shape in shapes)


def _first_difference(first: Node, second: Node) -> Node:
    while (first.name, len(first.operands)) == (second.name, len(second.operands)):
        own = [x for x in first.operands if x not in second.operands]
        other = [x for x in second.operands if x not in first.operands]
        if not own or not other or other[0].name == "constant":
            break
        first, second = own[0], other[0]
    return second


def _surroundings(problem: Problem, names: frozenset[str]) -> Snapshot:
    """The model, and the generators that it could use in place of torch's."""
    snapshot = Snapshot([problem.model, np.random.get_state(False), hash(random.getstate())], names)
    snapshot.tokens = [token for token in snapshot.tokens if not isinstance(token, Unwatched)]
    return snapshot


def _lowered(program: Program, values: dict[Node, Node], draws: Sequence[Node] = ()) -> Program:
    """The program as it is to run."""
    *particle, increment = [values[node] for node in program.outputs]
    checks = [values[check] for check in program.effects]
    return _fused(Program(program.inputs, [*particle, *draws, increment], checks, values[program.pause]))


def _fused(program: Program) -> Program:
    pause, *roots = fuse([program.pause, *program.outputs, *program.effects])
    return Program(program.inputs, roots[: len(program.outputs)], roots[len(program.outputs) :], pause)


def _finish(stage: Stage, catalogue: Catalogue, carried: list[int] | None) -> Stage:
    advance, look_ahead, _ = stage
    programs = [advance] if look_ahead is None else [advance, look_ahead]
    values = values_of(node for x in programs for node in (*x.outputs, *x.effects, x.pause))
    draws: list[Node] = []
    backward = None
    if carried is not None:
        draws, adjoints, accumulations = differentiate(catalogue, advance.outputs, values, carried)
        inputs = 2 * (len(advance.outputs) - 1) + len(draws) + len(carried) + 1
        backward = _fused(Program(inputs, adjoints, accumulations, values[advance.pause]))
    return Stage(_lowered(advance, values, draws), look_ahead and _lowered(look_ahead, values), backward)


def trace(problem: Problem, assumes: bool) -> Traced:
    """Traces twice, with different numbers of particles, and requires the same program and no side effect.

    With `assumes`, the zeros and ones of the model's constant matrices are taken for granted.
    """
    if math.prod(problem.batch) > 16:
        with suppress(Exception):  # an axis of the model may be taken for so few particles
            return _trace(problem, assumes, _FEW)
    return _trace(problem, assumes, _COUNTS)


def _trace(problem: Problem, assumes: bool, choices: Sequence[int]) -> Traced:
    catalogue, frames = Catalogue(), Frames()
    counts = (count for count in choices if count not in problem.batch)

    def run() -> _Pass:
        for count in counts:
            with torch.set_grad_enabled(grad), torch.autocast(problem.device.type, enabled=False):
                if not (result := _Pass(problem, count, catalogue, frames, assumes)).is_ambiguous():
                    return result
        raise CompileError("the model has axes of every size that the tracer could use for its particles")

    grad = torch.is_grad_enabled()
    with _ONE_AT_A_TIME, torch.inference_mode(False):
        first = run()
        names = names_in(frames.codes)
        before, second = _surroundings(problem, names), run()
        if not (after := _surroundings(problem, names)).is_like(before):
            # This raises, unless no line is to blame because it was another thread that drew from NumPy.
            frames.has_changed = lambda: not _surroundings(problem, names).is_like(after)
            run()
    for one, other in zip(first.roots(), second.roots(), strict=False):
        if one is not other:
            message = "this uses the number of particles, or randomness that is not torch's"
            raise CompileError(message, catalogue.lines.get(_first_difference(one, other)))

    if catalogue.wide:
        catalogue.graph.forget_types()
    stages, refusal = [], None
    try:
        stages = [_finish(stage, catalogue, second.carried()) for stage in second.stages]
    except GradientError as error:
        refusal = error.with_traceback(None)
    state = second.layouts[-1], second.weights, second.rules.auxiliary
    return Traced(catalogue, stages, *state, second.tracer.inputs, second.tracer.patterns, names, refusal)
