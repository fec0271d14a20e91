"""Runs a plan as Triton: one launch for a whole series of small filters, else one a phase before `step`."""

import hashlib
import linecache
import math
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from particlerl.kernels import step
from particlerl.kernels.filter import NO_FAULT, Tape, differentiate, one_phase, whole_series
from particlerl.kernels.launch import INTERPRETED, SIZES, Launch, ceil_div, power_of_two
from particlerl.kernels.weights import Arrays
from particlerl.smc.compiled.errors import CompileError
from particlerl.smc.compiled.graph import in_order
from particlerl.smc.compiled.plan import FIELDS, Call, Plan, Record
from particlerl.smc.compiled.printer import Printer

_FEWEST_THREADS, _MOST_THREADS = 128, 512  # of a program. Each runs one particle at a time
_LONG = 64  # operations. A longer step gets half the threads, which then have twice the registers
_MOST_SUMS = 2**24  # partial gradients, in all programs together


@cache
def _functions(source: str) -> list[Any]:
    """`prepare`, `forward` and `backward`. Triton reads their text through `linecache`."""
    name = f"<particlerl {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": f"filter_{name[12:-1]}"}
    exec(compile(source, name, "exec"), namespace)
    return [namespace.get(function) for function in ("prepare", "forward", "backward")]


def _launch(kernel: Any, grid: tuple[int, ...], threads: int, *constants: Any) -> Launch:
    return Launch(kernel, grid, 8 * threads, *constants, threads)


class Kernels:
    """Runs a plan on a GPU."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        if INTERPRETED:
            raise CompileError("Triton's interpreter lacks the functions that a compiled filter calls")
        printer = Printer(plan)
        self._plan, self._period, self._carried = plan, printer.period, printer.carried
        self._prepare, self._forward, self._backward = _functions(printer.source)
        self._starts = torch.tensor(printer.starts or [0], device=device)
        self._width = max(len(stage.advance.outputs) - 1 for stage in plan.stages) + plan.auxiliary
        self._threads = _MOST_THREADS // (1 + (len(in_order(plan.stages[-1].advance.outputs)) > _LONG))
        self._checks = any(program and program.effects for stage in plan.stages for program in stage[:2])

    def __call__(self, call: Call) -> tuple[int, int]:
        """Returns the step and the number of the first fault, or a step of -1. That waits for the device."""
        phases, like = call.steps * self._period, call.log_likelihood
        slots = phases + 1 if call.every or call.gradients is not None else 2
        tape, device = self._new_tape(call, slots), like.get_device()
        views = self._unflattened(tape)
        self._begin(call.start, views)
        arrays = self._arguments_of_step(tape)
        shared = (*call.tables, self._starts), slots, call.time, call.position

        size = call.particles + (call.method == "multinomial_sorted")
        if size <= SIZES.row:
            columns = max(power_of_two(size), _FEWEST_THREADS)
            constants = self._period, self._prepare, self._forward, call.method, columns
            threads = min(columns, max(self._threads, columns // 8))
            launch = _launch(whole_series, (tape.filters,), threads, *constants)
            launch(device, tape, arrays, *shared, phases, 0 - math.log(call.particles))
        else:
            self._run_by_phase(call, tape, views, arrays, shared)
        if call.gradients is not None:
            self._differentiate(call.gradients, tape, shared)

        if call.start and slots > phases:
            views.ancestors[0] = cast(Tensor, call.start[FIELDS.index("ancestors")]).view(tape.filters, -1)
        last, before = phases % slots, (phases - 1) % slots
        like.view(-1).copy_(tape.log_likelihood[last])
        self._write(call.last, views, slice(last, last + 1), slice(before, before + 1))
        period = self._period
        self._write(call.every, views, slice(period, None, period), slice(period - 1, -1, period))
        fault = NO_FAULT.value if tape.faults is None else tape.faults.min().item()
        return (-1, 0) if fault == NO_FAULT.value else divmod(fault, 2**32)

    def _new_tape(self, call: Call, slots: int) -> Tape:
        filters, count, like = self._plan.filters, call.particles, call.log_likelihood
        stride, real = ceil_div(filters * count, 16) * 16, torch.float64 if self._plan.wide else torch.float32
        new, threshold = like.new_empty, call.threshold
        return Tape(
            columns=new((slots, self._width, stride), dtype=real),
            log_weights=new((slots, stride), dtype=real),
            filtered_log_weights=new((slots, stride), dtype=real),
            ancestors=new((slots, stride), dtype=torch.int64),
            log_likelihood=new((slots, filters)),
            died_at=new((slots, filters), dtype=torch.int64),
            ess=new((slots, filters), dtype=real),
            seed=call.seed,
            thresholds=threshold if isinstance(threshold, Tensor) else like.new_full((filters,), threshold),
            faults=like.new_full((stride,), NO_FAULT.value, dtype=torch.int64) if self._checks else None,
            count=count,
            filters=filters,
            width=self._width,
            stride=stride,
        )

    def _unflattened(self, tape: Tape) -> Tape:
        """With axes of filters and particles in place of `stride`."""
        shape = tape.filters, tape.count
        return Tape._make([*[x[..., : math.prod(shape)].unflatten(-1, shape) for x in tape[:4]], *tape[4:]])

    def _arguments_of_step(self, tape: Tape) -> Arrays:
        """Those that are not kept from one phase to the next."""
        new, rows = tape.columns.new_empty, (tape.filters,)
        return Arrays(
            None,
            increments=new((*rows, tape.count)),
            thresholds=new(rows, dtype=torch.float64),
            seeds=new(rows, dtype=torch.int64),
            log_sum=new(rows),
            ess=new(rows),
            resampled=new(rows, dtype=torch.bool),
        )

    def _begin(self, start: Any, views: Tape) -> None:
        """Fills the first slot."""
        views.ancestors[0] = torch.arange(views.count, device=views.ancestors.device)
        if not start:
            views.log_likelihood[0], views.died_at[0], views.log_weights[0] = 0, -1, 0
            return
        log_likelihood, died_at, _, log_weights = start[:4]
        views.log_likelihood[0], views.died_at[0] = log_likelihood.view(-1), died_at.view(-1)
        views.log_weights[0] = log_weights.view(views.filters, -1)
        for leaf, columns in zip(start[len(FIELDS) :], self._leaves(views.columns[:1]), strict=False):
            columns.copy_(leaf.view(columns.shape))

    def _leaves(self, columns: Tensor) -> tuple[Tensor, ...]:
        """Each leaf of some slots, `[slots, filters, K, elements]`."""
        widths = [math.prod(leaf.event) for leaf in self._plan.layout.leaves]
        return columns[:, : sum(widths)].movedim(1, -1).split(widths, -1)

    def _run_by_phase(self, call: Call, tape: Tape, views: Tape, arrays: Arrays, shared: Any) -> None:
        device, slots, phases = tape.columns.get_device(), len(tape.columns), call.steps * self._period
        threads, constants = 2 * _FEWEST_THREADS, (self._period, self._prepare)
        move = _launch(
            one_phase, (tape.filters * ceil_div(tape.count, threads),), threads, *constants, self._forward
        )
        log_weights, filtered, ancestors = (x.unbind() for x in views[1:4])
        for phase in range(phases):
            move(device, tape, arrays, *shared, phase)
            new = (phase + 1) % slots
            own = arrays._replace(
                log_weights=log_weights[phase % slots],
                new_log_weights=log_weights[new],
                normalized=filtered[new],
                ancestors=ancestors[new],
            )
            step.run(own, call.method)
        _launch(one_phase, (tape.filters,), threads, self._period, None, None)(
            device, tape, arrays, *shared, phases
        )

    def _differentiate(self, gradients: Tensor, tape: Tape, shared: Any) -> None:
        filters, size = gradients.shape
        parts = min(ceil_div(tape.count, _FEWEST_THREADS), ceil_div(SIZES.programs, filters))
        sums = gradients.new_zeros((filters, max(min(parts, _MOST_SUMS // gradients.numel()), 1), size))
        constants = self._period, self._prepare, self._backward, self._carried
        _launch(differentiate, sums.shape[:2], _FEWEST_THREADS, *constants)(
            sums.get_device(), tape, sums, *shared, size
        )
        gradients += sums.sum(1)

    def _write(self, record: Record, views: Tape, after: slice, before: slice) -> None:
        """Fills a record from the slots that some steps wrote, and those that they moved on from."""
        if not record:
            return
        fields = [getattr(views, name)[after] for name in FIELDS[:-1]] + [views.ancestors[before]]
        filtered = self._leaves(views.columns[after])
        resampled: list[Any] = [
            out if out is None else leaf.gather(2, views.ancestors[after, ..., None].expand(leaf.shape))
            for out, leaf in zip(record[len(FIELDS) :], filtered, strict=False)
        ]
        for out, values in zip(record, [*fields, *resampled, *filtered], strict=True):
            if out is not None:
                out.view(values.shape).copy_(values)
