"""A family of models and a series, as filters that are traced once and rerun with new parameters."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.smc import compiled
from particlerl.smc.context import tracing
from particlerl.smc.filter import ParticleFilter, count_steps
from particlerl.smc.inference.session import mixes, warn
from particlerl.smc.inference.space import Space, Values
from particlerl.smc.model import check_model, validation
from particlerl.smc.state import Run, State
from particlerl.smc.trees import at, map_tensors, tensors

OWN_PARAMETERS = (
    "gives each particle parameters of its own, [chains, K, ...], and the model must broadcast them against "
    "the particles without dropping or mixing that axis"
)


@dataclass
class Problem:
    """`build(**parameters)` is a model of `observations` `[T, *event]`."""

    build: Callable[..., Any]
    space: Space
    observations: Any
    compile: bool

    def __post_init__(self) -> None:
        if not callable(self.build) or (
            hasattr(self.build, "transition") and not isinstance(self.build, type)
        ):
            raise TypeError("model must be a class or a function that builds a model from its parameters")
        self.num_steps, leaves = count_steps(self.observations), tensors(self.observations)
        self.wide = any(leaf.dtype is torch.float64 for leaf in leaves)
        self.dtype = torch.float64 if self.wide else torch.get_default_dtype()
        self.device = leaves[0].device if leaves else torch.device("cpu")
        self.shared = map_tensors(lambda leaf: leaf.detach().unsqueeze(1), self.observations)
        """The observations for a batch of filters."""

    def model(self, points: Tensor) -> Any:
        """The model at `points` `[*batch, 1, size]`."""
        values = self.space.values(points, self.dtype)
        return self.build(**{name: value.to(self.device) for name, value in values.items()})

    def check(self, points: Tensor) -> None:
        """Lets the eager filter, whose errors say the most, take the first steps at `points` `[B, size]`."""
        self._first_steps(points, 5)
        # So many particles that counts come from the kernels, in which no draw depends on another's value.
        other = points[0] + 0.2 * (1 + points[0].abs())
        if mixes(lambda rows: self._first_steps(rows, 700), points[0], other, self.device):
            raise ValueError(
                "the model mixes the parameters of different filters. Each is [filters, 1, *shape]: reduce "
                "and index only its last axes, as in w.sum(-1) and w[..., 0]"
            )

    def _first_steps(self, points: Tensor, num_particles: int) -> Tensor:
        model = self.model(points[:, None])
        check_model(model)
        particle_filter = ParticleFilter(model, num_particles, batch_shape=points.shape[:1])
        return particle_filter.run(_between(self.shared, 0, min(2, self.num_steps))).log_likelihood

    def explain(self, points: Tensor, num_particles: int) -> ValueError:
        """The error for a likelihood that is nowhere finite. Torch's validation may raise a better one."""
        with validation(True):
            particle_filter = ParticleFilter(self.model(points[:1, None]), num_particles, batch_shape=(1,))
            state = particle_filter.run(self.shared).state
        example = f"; one filter died at step {int(state.died_at)}" if state.died_at >= 0 else ""
        return ValueError(
            f"the likelihood is 0 or NaN at every parameter tried{example}. Check the model and the "
            "observations, start nearer the data, or raise num_particles"
        )

    def bind(self, model: Any, observations: Any, shape: tuple[int, int], **options: Any) -> Any:
        """Filters that read the model's tensors afresh on each run, compiled if they can be."""
        particle_filter = ParticleFilter(model, shape[1], batch_shape=shape[:1], **options)
        if self.compile:
            try:
                return compiled.bind(particle_filter, observations)
            except compiled.CompileError as error:
                self.compile = False
                warn(f"the model cannot be compiled, and runs far more slowly for it: {error}")
        return Eager(particle_filter, observations)

    def function(self, of: Callable[[Values], Any], points: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        """A log-density of coordinates `[B, 1, *shape]`, as a function of points like `points` `[B, size]`.

        Torch takes longer over a prior than a small filter runs, so it is compiled, as a filter of one step.
        """
        cells = Cells(self.space, points[:, None], points.device, points.dtype)
        run = lambda: of(cells.tensors)[:, 0]  # noqa: E731
        if self.compile and self.device.type == "cpu":
            model = SimpleNamespace(
                initial=lambda: 0.0, transition=lambda t, x: x, weigh=lambda t, x, y: x + of(cells.tensors)
            )
            with suppress(compiled.CompileError):
                particle_filter = ParticleFilter(model, 1, batch_shape=points.shape[:1])
                run = compiled.bind(particle_filter, points.new_zeros(1, 1)).log_likelihood

        def function(points: np.ndarray) -> np.ndarray:
            cells.write(points)
            return run().numpy()

        return function


@dataclass
class Eager:
    """The eager filter, with the methods of what `compiled.bind` returns."""

    particle_filter: ParticleFilter
    observations: Any

    def run(
        self, start: int = 0, stop: int | None = None, state: State | None = None, history: bool = False
    ) -> Run:
        stop = count_steps(self.observations) if stop is None else stop
        return self.particle_filter.run(_between(self.observations, start, stop), state, history=history)

    def log_likelihood(self) -> Tensor:
        return self.run().log_likelihood

    def log_likelihoods(self, start: int, stop: int, state: State | None) -> tuple[Tensor, State]:
        observations = _between(self.observations, start, stop)
        run = self.particle_filter.run(observations, state, summarize=lambda each: each.log_likelihood)
        return run.summaries, run.state


def _between(observations: Any, start: int, stop: int) -> Any:
    return stop - start if isinstance(observations, int) else at(observations, slice(start, stop))


class Cells:
    """Tensors that a traced program reads, for the coordinates of points `[*lead, size]`.

    They have the filter's dtype, since one float64 value would make the whole program float64.
    """

    def __init__(self, space: Space, points: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self.tensors: Values = {
            name: x.to(device, dtype).clone().contiguous() for name, x in space.split(points).items()
        }
        rows = math.prod(points.shape[:-1])
        flat = [(x.view(rows, -1), space.slices[name]) for name, x in self.tensors.items()]
        self._targets = [(x.numpy() if x.is_cpu else x, part) for x, part in flat]
        self._on_cpu = device.type == "cpu"

    def write(self, points: np.ndarray) -> None:
        """Puts `points` `[rows, size]` in place."""
        source: Any = points if self._on_cpu else torch.from_numpy(points)
        for target, part in self._targets:
            target[...] = source[:, part]


class Changing:
    """The model at `points` `[B, size]`, or at any others that are written in their place.

    Its construction is part of each of its methods, so that a trace of them includes it.
    """

    def __init__(self, problem: Problem, points: Tensor) -> None:
        cells = Cells(problem.space, points[:, None], problem.device, problem.dtype)
        self._cells, self._model = cells, None
        self._build = lambda: problem.build(**problem.space.constrain(cells.tensors, problem.dtype))

    def write(self, points: np.ndarray) -> None:
        """Changes the parameters."""
        self._cells.write(points)
        self._model = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if tracing():
            return getattr(self._build(), name)
        if self._model is None:
            self._model = self._build()
        return getattr(self._model, name)


class Filters:
    """A filter for each of a `Changing` model's points. It is compiled when `bound` is first used."""

    def __init__(self, problem: Problem, points: Tensor, num_particles: int) -> None:
        self.problem, self.count, self.num_particles = problem, len(points), num_particles
        self._model = Changing(problem, points)
        self.write = self._model.write
        self.eager = Eager(
            ParticleFilter(self._model, num_particles, batch_shape=(self.count,)), problem.shared
        )

    @functools.cached_property
    def bound(self) -> Any:
        return self.problem.bind(self._model, self.problem.shared, (self.count, self.num_particles))

    def log_likelihood(self, points: np.ndarray) -> np.ndarray:
        """A fresh estimate at each of `points`."""
        self.write(points)
        return self.bound.log_likelihood().numpy(force=True)
