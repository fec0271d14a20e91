"""Runs a compiled filter, and makes its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from particlerl.ops.checks import check_companion
from particlerl.ops.methods import BAD_THRESHOLD, METHODS
from particlerl.ops.paths import stack_steps
from particlerl.ops.require import require
from particlerl.ops.step import check_threshold
from particlerl.smc.compiled.executable import Executable
from particlerl.smc.compiled.plan import FIELDS, Call, Record
from particlerl.smc.state import History, Run, State
from particlerl.smc.trees import map_leaves, map_tensors

Summarize = Callable[[State], Any]

_ELEMENTS_AT_ONCE = 2**19  # of the particles that are kept for `summarize`
_FILTERED = "filtered_particles", "filtered_log_weights"


class _Steps:
    """The states of consecutive steps, whose moments are computed together when first asked for."""

    def __init__(self, states: State) -> None:
        self.states = states

    @functools.cached_property
    def means(self) -> Any:
        return self.states.mean()

    @functools.cached_property
    def variances(self) -> Any:
        return self.states.variance()


class _Step(State):
    """One of `_Steps`."""

    steps: _Steps

    def mean(self) -> Any:
        return map_tensors(lambda leaf: leaf[self.time - self.steps.states.time], self.steps.means)

    def variance(self) -> Any:
        return map_tensors(lambda leaf: leaf[self.time - self.steps.states.time], self.steps.variances)


class Runner:
    """An executable, with a filter's settings and the tensors that it is to read."""

    def __init__(self, executable: Executable, settings: Any, inputs: Sequence[Tensor]) -> None:
        self.executable, self.inputs = executable, inputs
        self.count, self.method, self.generator = settings.num_particles, settings.method, settings.generator
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        self.threshold = settings.ess_threshold
        if not isinstance(self.threshold, Tensor):
            self.threshold = check_threshold(self.threshold)
        elif self.threshold.ndim:
            check_companion(
                "ess_threshold", self.threshold, executable.batch, executable.new_log_likelihood()
            )
        self._seed = torch.empty((), dtype=torch.int64, device=executable.device)

    def _call(self, time: int, position: int, steps: int) -> Call:
        """A call that starts afresh, and keeps only the likelihood."""
        executable, threshold = self.executable, self.threshold
        if isinstance(threshold, Tensor):
            require((threshold >= 0) & (threshold <= 1), BAD_THRESHOLD)
            threshold = threshold.to(executable.device, torch.float64).expand(executable.batch).contiguous()
        seed, tables = self._seed.random_(generator=self.generator), executable.tables(self.inputs)
        result = executable.new_log_likelihood()
        return Call(
            self.count, self.method, threshold, seed, time, position, steps, tables, (), (), (), result, None
        )

    def _call_from(self, state: State | None, position: int, steps: int) -> Call:
        if state is None:
            return self._call(0, position, steps)
        if state.log_weights.shape != (shape := (*self.executable.batch, self.count)):
            raise ValueError(
                f"state has weights {list(state.log_weights.shape)}, but the filter {list(shape)}"
            )
        return self._call(state.time + 1, position, steps)

    def log_likelihoods(self, position: int, steps: int, state: State | None) -> tuple[Tensor, State]:
        """That after each step, and the last state."""
        state, every = self._advance(self._call_from(state, position, steps), 0, steps, state, FIELDS[:1])
        return cast(Tensor, every[0]), state

    def log_likelihood(self, steps: int) -> Tensor:
        """That of a filter that starts afresh. The executable must have no gradient."""
        self.executable.launch(call := self._call(0, 0, steps))
        return call.log_likelihood

    def run(
        self, position: int, steps: int, state: State | None, summarize: Summarize | None, history: bool
    ) -> Run:
        """As `ParticleFilter.run`, on `steps` observations from `position` on."""
        executable, call = self.executable, self._call_from(state, position, steps)
        fields: Sequence[str] = (*_FILTERED, "parents") if history else ()
        if summarize is not None:
            fields = (fields or _FILTERED) if summarize in (State.mean, State.variance) else State._fields
        at_once, times, summaries = steps, range(call.time, call.time + steps), []
        if summarize is not None and not history and not executable.learns:
            size = executable.plan.filters * self.count * (1 + executable.layout.columns)
            at_once = max(_ELEMENTS_AT_ONCE // size, len(executable.plan.stages))
        for done in range(0, steps, at_once):
            state, every = self._advance(call, done, min(at_once, steps - done), state, fields)
            if summarize is not None:
                summaries.append(self._summarize(summarize, times[done], every))
        assert state is not None
        kept = None
        if history:
            states = executable.to_state(times[0], every)
            kept = History(times, states.filtered_particles, states.filtered_log_weights, states.parents)
        if len(summaries) > 1:
            summaries = [
                map_leaves(
                    lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *summaries
                )
            ]
        return Run(state.log_likelihood, state, summaries[0] if summaries else None, kept)

    def _advance(
        self, call: Call, done: int, steps: int, state: State | None, kept: Sequence[str]
    ) -> tuple[State, Record]:
        """The last state, and a record of every step that has the fields `kept`."""
        executable = self.executable
        last, every = [make() for make in executable.new_record(self.count)], []
        if kept:
            leaves = len(executable.layout.leaves)
            names = *FIELDS, *["particles"] * leaves, *["filtered_particles"] * leaves
            makers = executable.new_record(self.count, steps)
            every = [make() if name in kept else None for make, name in zip(makers, names, strict=True)]
        gradients = (
            last[0].new_zeros((last[0].numel(), executable.gradients or 1)) if executable.learns else None
        )
        start = () if state is None else executable.to_record(state)
        time, position = call.time + done, call.position + done
        call = Call(
            *call[:4], time, position, steps, call.tables, start, last, every, call.log_likelihood, gradients
        )
        executable.launch(call, done > 0)
        records = executable.attach(call) if executable.gradients else (last, every)
        if executable.has_narrow_leaves:
            records = executable.in_own_dtypes(records[0]), executable.in_own_dtypes(records[1])
        return executable.to_state(time + steps - 1, records[0]), records[1]

    def _summarize(self, summarize: Summarize, time: int, every: Any) -> Any:
        steps = _Steps(self.executable.to_state(time, every))
        if summarize in (State.mean, State.variance):
            return summarize(steps.states)
        summaries = []
        for index, record in enumerate(zip(*[array.unbind() for array in every], strict=True)):
            state = _Step(*self.executable.to_state(time + index, record))
            state.steps = steps
            summaries.append(summarize(state))
        return stack_steps(summaries)
