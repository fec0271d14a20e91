"""What the methods return."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.paths import stack_steps
from particlerl.ops.resample import resample
from particlerl.ops.statistics import weighted_mean, weighted_quantile, weighted_variance
from particlerl.smc.inference.problem import Filters, Problem
from particlerl.smc.inference.session import session
from particlerl.smc.inference.space import Values
from particlerl.smc.model import has
from particlerl.smc.rules import Rules
from particlerl.smc.simulation import Paths, forecast
from particlerl.smc.state import Run
from particlerl.smc.trees import at, map_leaves, map_tensors

_PARTICLES_AT_ONCE = 2**22


@dataclass(repr=False)
class Result:
    """Draws of the parameters. A pickled result keeps its numbers, but not its model."""

    samples: Values
    problem: Problem | None = field(kw_only=True)

    def weighted(self) -> tuple[Values, Tensor]:
        """The draws along one axis, and their log-weights."""
        raise NotImplementedError

    def mean(self) -> Values:
        """The mean of each parameter."""
        return weighted_mean(*self.weighted())

    def std(self) -> Values:
        """The standard deviation of each parameter."""
        return map_tensors(torch.sqrt, weighted_variance(*self.weighted()))

    def quantile(self, q: Any) -> Values:
        """The quantiles of each parameter, as in `weighted_quantile`."""
        return weighted_quantile(*self.weighted(), q)

    def paths(self, num_paths: int = 200, *, num_particles: int = 1000, seed: int | None = None) -> Paths:
        """State paths given all the observations, and new observations of them, `[T, num_paths, *event]`.

        Each is one line of descent in a filter of `num_particles`, for a draw of the parameters of its own.
        """
        return self._draw(None, num_paths, num_particles, seed)

    def forecast(
        self, num_steps: int, num_paths: int = 200, *, num_particles: int = 1000, seed: int | None = None
    ) -> Paths:
        """The steps after the last observation, `[num_steps, num_paths, *event]`, drawn as in `paths`."""
        return self._draw(check_count("num_steps", num_steps, 1), num_paths, num_particles, seed)

    def to_arviz(self) -> Any:
        """The draws in ArviZ's own container, for its diagnostics and plots."""
        try:
            import arviz
        except ImportError:
            raise ImportError("to_arviz needs ArviZ: pip install 'particlerl[arviz]'") from None
        groups = map_tensors(lambda x: x.numpy(force=True), self._groups())
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def __getstate__(self) -> dict[str, Any]:
        """A model need not pickle, so a saved result keeps its numbers alone."""
        return vars(self) | {"problem": None}

    def __repr__(self) -> str:
        if not len(self.weighted()[1]):
            return f"{type(self).__name__}(no draws)"
        std = self.std()
        rows = [f"{name}: {_text(mean)} ± {_text(std[name])}" for name, mean in self.mean().items()]
        return f"{type(self).__name__}({', '.join(rows)})"

    def _groups(self) -> dict[str, Values]:
        return {"posterior": self.samples}

    def _draw(self, num_steps: int | None, num_paths: int, num_particles: int, seed: int | None) -> Paths:
        problem, (values, log_weights) = self.problem, self.weighted()
        if problem is None:
            raise ValueError(
                "this result has no model of states: it is from temper, or it was saved and loaded"
            )
        if not len(log_weights):
            raise ValueError("this result has no draws")
        kept = check_count("num_particles", num_particles, 1) * (
            problem.num_steps if num_steps is None else 1
        )
        size = min(check_count("num_paths", num_paths, 1), max(1, _PARTICLES_AT_ONCE // kept))
        points, parts, found, failures = problem.space.points(values), [], 0, 0
        with session(seed, problem.device):
            filters = Filters(problem, points[:1].expand(size, -1), num_particles)
            while found < num_paths:
                chosen = points[resample(log_weights, size, method="multinomial")]
                filters.write(chosen.numpy())
                run = filters.bound.run(history=num_steps is None)
                alive = (run.log_likelihood > -math.inf).nonzero()[: num_paths - found, 0]
                failures = 0 if len(alive) else failures + 1
                if failures == 10:
                    raise problem.explain(chosen, num_particles)
                if len(alive):
                    model = problem.model(chosen[alive.cpu(), None])
                    parts.append(
                        _past(model, run, alive)
                        if num_steps is None
                        else _future(model, run, alive, num_steps)
                    )
                    found += len(alive)
        return map_leaves(lambda *x: None if x[0] is None else torch.cat(x, 1).squeeze(2), *parts)


def _past(model: Any, run: Run, alive: Tensor) -> Paths:
    assert run.history is not None
    times, particles, log_weights, parents = run.history
    lineage = [resample(log_weights[-1], 1, check=False)]
    for step in parents[1:].flip(0):
        lineage.append(step.gather(-1, lineage[-1]))
    states = at(gather(particles, torch.stack(lineage[::-1])), (slice(None), alive))
    if not has(model, "observation"):
        return Paths(states, None)
    rules = Rules(model, (len(alive), 1), log_weights.dtype is torch.float64)
    return Paths(states, stack_steps([rules.observe(t, at(states, t)) for t in times]))


def _future(model: Any, run: Run, alive: Tensor, num_steps: int) -> Paths:
    return forecast(model, at(run.state, alive), num_steps, 1)


def _text(x: Tensor) -> str:
    return f"{x.item():.4g}" if not x.ndim else f"[{', '.join(map(_text, x))}]"


@dataclass(repr=False)
class Chains(Result):
    """Markov chains after their warm-up. Each of `samples` is `[chains, draws, *shape]`."""

    acceptance_rate: Tensor
    """How often each chain's parameters changed."""
    num_particles: int
    """Of each chain's filter."""

    def weighted(self) -> tuple[Values, Tensor]:
        flat = {name: x.flatten(0, 1) for name, x in self.samples.items()}
        return flat, torch.zeros(len(next(iter(flat.values()))))


@dataclass(repr=False)
class Population(Result):
    """Weighted draws. Each of `samples` is `[N, *shape]`."""

    log_weights: Tensor
    """Normalised, `[N]`."""
    log_evidence: Tensor
    """The estimate of the log marginal likelihood."""

    def weighted(self) -> tuple[Values, Tensor]:
        return self.samples, self.log_weights

    def _groups(self) -> dict[str, Values]:
        """ArviZ knows no weights, so it gets one chain of resampled draws."""
        picks = resample(self.log_weights, uniforms=self.log_weights.new_tensor(0.5))
        return {"posterior": {name: x[picks][None] for name, x in self.samples.items()}}
