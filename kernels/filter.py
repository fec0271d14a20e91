"""The kernels of the compiled filter, around the functions that `smc/compiled/printer.py` prints for a model.

A phase is one program for every particle, and then `step`. A step of a filter is one phase, or two if it
looks ahead. Phase q reads slot q of the tape and writes slot q + 1, and the slots form a ring. `step` only
chooses ancestors: the next phase gathers as it reads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from particlerl.kernels import sample
from particlerl.kernels.launch import INF, exp
from particlerl.kernels.random import GAMMA, random_bits
from particlerl.kernels.step import step_rows
from particlerl.kernels.weights import Arrays

NO_FAULT = tl.constexpr(2**62)
_VARYING = ["slots", "time", "position", "phase", "phases"]


class Tape(NamedTuple):
    """The memory of a run. An axis of `stride` holds the particles of all filters, and is aligned."""

    columns: Any
    """`[slots, width, stride]`: the particles before resampling, then the draws or the favour."""
    log_weights: Any
    """`[slots, stride]`, as are the next two."""
    filtered_log_weights: Any
    ancestors: Any
    log_likelihood: Any
    """`[slots, filters]`, as are the next two."""
    died_at: Any
    ess: Any
    seed: Any
    thresholds: Any
    faults: Any
    """For each particle 2^32 step + the number of its first fault. None if the programs check nothing."""
    count: Any
    filters: Any
    width: Any
    stride: Any


class Place(NamedTuple):
    """What a printed program knows. `old` and `new` point to the first column of a block of particles."""

    tables: Any
    filter: Any
    step: Any
    time: Any
    position: Any
    index: Any
    mask: Any
    old: Any
    new: Any
    stride: Any


@triton.jit
def draw_key(stream: tl.tensor, draw: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The generator's state for each particle. Draw 0 is that of resampling."""
    return random_bits(stream, tl.cast(draw, tl.int64)) + tl.cast(index, tl.uint64) * GAMMA


@triton.jit
def uniform(key: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """In (0, 1), even once it is rounded."""
    draws = sample.uniform(key, 0).to(REAL)
    return draws if draws.dtype == tl.float64 else tl.minimum(draws, 1 - 2.0**-24)


@triton.jit
def element(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Clamps, since a dead particle's index may be anything."""
    return tl.where(index > 0, tl.minimum(index, size - 1), 0).to(tl.int64)


@triton.jit
def check(
    fault: tl.tensor, size: tl.tensor, limit: tl.tensor, number: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The lowest number of a check that has failed."""
    return tl.where(mask & ~(tl.abs(size) < limit), tl.minimum(fault, number), fault)


@triton.jit
def accumulate(sums: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Adds to `sums[index]`, one distinct index at a time, so that the result is repeatable."""
    index += tl.zeros(mask.shape, tl.int64)
    first = tl.min(tl.where(mask, index, NO_FAULT))
    while first < NO_FAULT:
        total = tl.load(sums + first) + tl.sum(tl.where(mask & (index == first), values, 0).to(tl.float64))
        tl.debug_barrier()
        tl.store(sums + first, total)
        tl.debug_barrier()
        first = tl.min(tl.where(mask & (index > first), index, NO_FAULT))


@triton.jit
def _place(
    tape: Tape, tables: tl.tuple, clock: tl.tuple, row: tl.tensor, phase: tl.tensor, index: tl.tensor
) -> tl.tuple:
    """Also returns the particles' offset in the slot that is read, and their parents."""
    slots, time, position, period = clock
    step, mask, first = phase // period, index < tape.count, row * tape.count
    offsets = phase % slots * tape.stride + first + index
    parents = tl.load(tape.ancestors + offsets, mask, 0)
    old = tape.columns + (phase % slots * tape.width * tape.stride + first) + parents
    new = tape.columns + ((phase + 1) % slots * tape.width * tape.stride + first) + index
    stride = tl.cast(tape.stride, tl.int64)
    return (
        Place(tables, row, step, time + step, position + step, index, mask, old, new, stride),
        offsets,
        parents,
    )


@triton.jit
def _move(
    tape: Tape,
    arrays: Arrays,
    tables: tl.tuple,
    uniforms: tl.tuple,
    clock: tl.tuple,
    row: tl.tensor,
    phase: tl.tensor,
    first: tl.tensor,
    FORWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs a block of particles, and fills the arguments of `step`."""
    at, offsets, _ = _place(tape, tables, clock, row, phase, first + tl.arange(0, BLOCK))
    stream = random_bits(tl.load(tape.seed).to(tl.uint64), tl.full([], 1, tl.int64))
    stream = random_bits(random_bits(stream, row), at.time)
    live = tl.load(tape.log_weights + offsets, at.mask, -INF) > -INF
    increments, pauses, fault = FORWARD(at, uniforms, phase, stream, live)
    tl.store(arrays.increments + row * tape.count + at.index, increments, at.mask)
    if tape.faults is not None:
        faults = tape.faults + row * tape.count + at.index
        tl.store(faults, (at.step << 32) + fault, tl.load(faults, fault < NO_FAULT, 0) == NO_FAULT)
    if first == 0:
        tl.store(arrays.thresholds + row, tl.where(pauses, 0, tl.load(tape.thresholds + row)))
        tl.store(arrays.seeds + row, draw_key(stream, 0, 0).to(tl.int64))


@triton.jit
def _tally(tape: Tape, arrays: Arrays, clock: tl.tuple, row: tl.tensor, phase: tl.tensor) -> None:
    """Keeps what `step` has found for one filter."""
    slots, time, _, period = clock
    old, new = phase % slots * tape.filters + row, (phase + 1) % slots * tape.filters + row
    total = tl.load(tape.log_likelihood + old) + tl.load(arrays.log_sum + row).to(tl.float64)
    died_at = tl.load(tape.died_at + old)
    tl.store(tape.log_likelihood + new, total)
    tl.store(tape.died_at + new, tl.where((died_at >= 0) | (total > -INF), died_at, time + phase // period))
    tl.store(tape.ess + new, tl.load(arrays.ess + row))


@triton.jit(do_not_specialize=_VARYING)
def whole_series(
    tape: Tape,
    arrays: Arrays,
    tables: tl.tuple,
    slots: tl.int64,
    time: tl.int64,
    position: tl.int64,
    phases: tl.int64,
    equal_log_weight: tl.float64,
    PERIOD: tl.constexpr,
    PREPARE: tl.constexpr,
    FORWARD: tl.constexpr,
    METHOD: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each filter. Barriers stand where one thread reads what another has written."""
    row, clock = tl.program_id(0).to(tl.int64), (slots, time, position, PERIOD)
    uniforms = PREPARE(tables, row)
    phase = tl.zeros([], tl.int64)
    while phase < phases:
        first = tl.zeros([], tl.int64)
        while first < tape.count:
            _move(tape, arrays, tables, uniforms, clock, row, phase, first, FORWARD, BLOCK)
            first += BLOCK
        tl.debug_barrier()
        old, new = phase % slots * tape.stride, (phase + 1) % slots * tape.stride
        # fmt: off
        own = Arrays(
            tape.log_weights + old, arrays.increments, arrays.thresholds, None, arrays.seeds,
            tape.log_weights + new, tape.filtered_log_weights + new,
            arrays.log_sum, arrays.ess, arrays.resampled, tape.ancestors + new,
        )
        step_rows(
            own, None, None, 0.0, equal_log_weight, tape.filters, tape.count, tape.count, 1, None, None,
            METHOD, False, tape.columns.dtype.element_ty, 1, COLUMNS, BLOCK,
        )
        # fmt: on
        tl.debug_barrier()
        _tally(tape, arrays, clock, row, phase)
        phase += 1


@triton.jit(do_not_specialize=_VARYING)
def one_phase(
    tape: Tape,
    arrays: Arrays,
    tables: tl.tuple,
    slots: tl.int64,
    time: tl.int64,
    position: tl.int64,
    phase: tl.int64,
    PERIOD: tl.constexpr,
    PREPARE: tl.constexpr,
    FORWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each block of each filter. With None for `FORWARD`, it only ends the phase before."""
    blocks, clock = tl.num_programs(0) // tape.filters, (slots, time, position, PERIOD)
    row, first = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    if (first == 0) & (phase > 0):
        _tally(tape, arrays, clock, row, phase - 1)
    if FORWARD is not None:
        _move(tape, arrays, tables, PREPARE(tables, row), clock, row, phase, first, FORWARD, BLOCK)


@triton.jit(do_not_specialize=[*_VARYING, "size"])
def differentiate(
    tape: Tape,
    sums: tl.tensor,
    tables: tl.tuple,
    slots: tl.int64,
    time: tl.int64,
    position: tl.int64,
    size: tl.int64,
    PERIOD: tl.constexpr,
    PREPARE: tl.constexpr,
    BACKWARD: tl.constexpr,
    CARRIED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Follows each of the last particles back to the start. A program has its own row of `size` sums."""
    row, clock = tl.program_id(0).to(tl.int64), (slots, time, position, PERIOD)
    sums += (row * tl.num_programs(1) + tl.program_id(1)) * size
    uniforms, first = PREPARE(tables, row), tl.program_id(1).to(tl.int64) * BLOCK
    while first < tape.count:
        index = first + tl.arange(0, BLOCK)
        last = tape.filtered_log_weights + (slots - 1) * tape.stride + row * tape.count
        weights = exp(tl.load(last + index, index < tape.count, -INF))
        carried, is_seen, phase = (tl.zeros_like(weights),) * CARRIED, tl.zeros([], tl.int1), slots - 2
        while phase >= 0:
            at, _, index = _place(tape, tables, clock, row, phase, index)
            carried, is_seen = BACKWARD(at, uniforms, sums, weights, carried, is_seen)
            phase -= PERIOD
        first += tl.num_programs(1) * BLOCK
