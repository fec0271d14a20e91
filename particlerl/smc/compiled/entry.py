"""The two ways in: `run`, which looks for a change in the model each time, and `bind`, which does not."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.ops.backends import obstacle
from particlerl.ops.private import in_dual_level, transforms_active, validates
from particlerl.smc.compiled.errors import CompileError, GradientError
from particlerl.smc.compiled.executable import Executable
from particlerl.smc.compiled.runner import Runner, Summarize
from particlerl.smc.compiled.snapshot import Snapshot
from particlerl.smc.compiled.stages import Layout, Problem, trace
from particlerl.smc.context import tracing
from particlerl.smc.missing import may_be_missing
from particlerl.smc.state import Run, State
from particlerl.smc.trees import tensors

_MOST_SETTINGS, _MOST_TRACES = 256, 8  # the settings include the length of the series


class _Entry(NamedTuple):
    """A trace, and how to tell whether it serves a model."""

    names: frozenset[str]
    tokens: list[Any]
    positions: list[int]
    """Of its inputs, among a snapshot's tensors."""
    executable: Executable | GradientError


_entries: dict[tuple[Any, ...], list[_Entry]] = {}


def _check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise CompileError(f"a filter on {device.type} cannot be compiled")
    if found := obstacle("triton", device.index):
        raise CompileError(f"a compiled filter on a GPU needs Triton, which cannot run here: {found.reason}")


def _problem(particle_filter: Any, observations: Any, state: State | None) -> Problem:
    if tracing() or transforms_active() or in_dual_level():
        raise CompileError("a compiled filter cannot run under torch.compile, torch.func or a dispatch mode")
    if particle_filter.gradient == "soft":
        raise CompileError("soft resampling cannot be compiled")
    batch, counted = particle_filter.batch_shape, isinstance(observations, int)
    start = None if state is None else Layout.of(state.particles, len(batch) + 1)
    if counted:
        parameters: Any = getattr(particle_filter.model, "parameters", tuple)()
        like = next(iter([state.log_weights] if state is not None else parameters), torch.empty(0))
    else:
        like = tensors(observations)[0]
    if not like.is_cpu:
        _check_device(like.device)
    missing, steps = not counted and may_be_missing(observations), observations if counted else like.shape[0]
    model, gradient = particle_filter.model, particle_filter.gradient
    return Problem(model, observations, batch, gradient, missing, start, steps, like.device)


def _look_up(problem: Problem) -> tuple[Executable, list[Tensor]]:
    """An executable for the model as it is now, and its inputs."""
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), validates()
    settings = type(problem.model), *problem[2:], *modes
    roots, entries = (problem.model, problem.observations), _entries.get(settings, [])
    names, assumes = None, True
    for entry in entries:
        if entry.names is not names:
            names, snapshot = entry.names, Snapshot(roots, entry.names)
        if snapshot.tokens == entry.tokens:
            if isinstance(entry.executable, GradientError):
                raise GradientError(str(entry.executable))
            inputs = [snapshot.tensors[position] for position in entry.positions]
            if entry.executable.serves(inputs):
                return entry.executable, inputs
            assumes = False

    traced = trace(problem, assumes)
    result = traced.refusal or Executable(problem, traced)
    names = next((entry.names for entry in entries if entry.names == traced.names), traced.names)
    snapshot = Snapshot(roots, names)
    positions = {id(tensor): position for position, tensor in enumerate(snapshot.tensors)}
    # A model that reads a tensor from where no snapshot looks is traced for every run.
    if all(id(tensor) in positions for tensor in traced.inputs):
        entry = _Entry(names, snapshot.tokens, [positions[id(x)] for x in traced.inputs], result)
        if len(_entries) >= _MOST_SETTINGS:
            _entries.clear()
        _entries[settings] = [entry, *entries[: _MOST_TRACES - 1]]
    if isinstance(result, GradientError):
        raise GradientError(str(result))
    return result, traced.inputs


def run(
    particle_filter: Any, observations: Any, state: State | None, summarize: Summarize | None, history: bool
) -> Run:
    """`ParticleFilter.run`, in one native call."""
    problem = _problem(particle_filter, observations, state)
    if 0 in problem.batch:
        return particle_filter.run_eagerly(observations, state, summarize, history)
    try:
        if state is not None and torch.is_grad_enabled():
            carried = state.log_likelihood, state.log_weights, *tensors(state.particles)
            if any(tensor.requires_grad for tensor in carried):
                raise GradientError("the state that the run starts from carries a gradient")
        executable, inputs = _look_up(problem)
        return Runner(executable, particle_filter, inputs).run(0, problem.steps, state, summarize, history)
    except GradientError as error:
        advice = "Under torch.no_grad() it is compiled, and with compile=False this warning goes."
        warnings.warn(
            f"The filter runs eagerly, since its gradient cannot be compiled: {error}\n{advice}", stacklevel=3
        )
    return particle_filter.run_eagerly(observations, state, summarize, history)


class Bound:
    """A filter and its observations, traced once. It has no gradient.

    Each run reads afresh the memory of the tensors that the trace met, and looks at nothing else. To change
    a parameter, write into it.
    """

    def __init__(self, particle_filter: Any, observations: Any) -> None:
        self._filter = particle_filter
        with torch.no_grad():
            self._problem = _problem(particle_filter, observations, None)
        self._runners: dict[Layout | None, Runner] = {}
        self._runner(None)

    def _runner(self, start: Layout | None) -> Runner:
        runner = self._runners.get(start)
        if runner is None or not runner.executable.serves(runner.inputs):
            with torch.no_grad():
                executable, inputs = _look_up(self._problem._replace(start=start))
            runner = self._runners[start] = Runner(executable, self._filter, [x.detach() for x in inputs])
        return runner

    def log_likelihood(self) -> Tensor:
        """That of all the observations, `[*batch]`."""
        return self._runner(None).log_likelihood(self._problem.steps)

    def run(
        self,
        start: int = 0,
        stop: int | None = None,
        state: State | None = None,
        history: bool = False,
        summarize: Summarize | None = None,
    ) -> Run:
        """As `ParticleFilter.run`, on the observations from `start` to before `stop`."""
        runner, steps = self._resuming(start, stop, state)
        return runner.run(steps[0], len(steps), state, summarize, history)

    def log_likelihoods(
        self, start: int = 0, stop: int | None = None, state: State | None = None
    ) -> tuple[Tensor, State]:
        """The log-likelihood after each step of such a run, `[steps, *batch]`, and its last state.

        With the same seed, an earlier `stop` gives the first of the same steps.
        """
        runner, steps = self._resuming(start, stop, state)
        return runner.log_likelihoods(steps[0], len(steps), state)

    def _resuming(self, start: int, stop: int | None, state: State | None) -> tuple[Runner, range]:
        steps = range(self._problem.steps)[start:stop]
        if not steps:
            raise ValueError(f"there are no observations from {start} to before {stop}")
        layout = None if state is None else Layout.of(state.particles, len(self._problem.batch) + 1)
        return self._runner(layout), steps


def bind(particle_filter: Any, observations: Any) -> Bound:
    """Compiles a filter for many runs on one series, at the least cost for each. Raises `CompileError`."""
    return Bound(particle_filter, observations)
