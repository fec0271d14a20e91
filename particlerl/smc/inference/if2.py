"""Iterated filtering (Ionides, Nguyen, Atchadé, Stoev and King, 2015)."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint, real

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.normalize import normalize
from particlerl.ops.resample import resample
from particlerl.ops.statistics import weighted_mean
from particlerl.smc.anatomy import elementwise
from particlerl.smc.context import tracing
from particlerl.smc.distributions import draw
from particlerl.smc.filter import average_runs
from particlerl.smc.inference.problem import OWN_PARAMETERS, Filters, Problem
from particlerl.smc.inference.results import Result
from particlerl.smc.inference.session import progress_bar, session, warn
from particlerl.smc.inference.space import Space, Values, domain
from particlerl.smc.missing import may_be_missing
from particlerl.smc.rules import UNSEEN, Rules
from particlerl.smc.state import State, identity
from particlerl.smc.trees import at, map_tensors, select, tensors


@dataclass(repr=False)
class Fit(Result):
    """The result of `if2`. `samples` traces each search, `[chains, iterations, *shape]`."""

    estimate: Values
    """The parameters at which the best search ended."""
    log_likelihood: Tensor
    """Theirs, from filters that had no part in choosing them."""
    standard_error: Tensor
    log_likelihoods: Tensor
    """Those of all the searches' ends, `[chains]`."""

    def weighted(self) -> tuple[Values, Tensor]:
        return {name: x[None] for name, x in self.estimate.items()}, torch.zeros(1)

    def __repr__(self) -> str:
        estimate = {name: x.tolist() for name, x in self.estimate.items()}
        return f"Fit({estimate}, log-likelihood {self.log_likelihood:.2f} ± {self.standard_error:.2f})"


def if2(
    model: Callable[..., Any],
    start: Mapping[str, Any],
    observations: Any,
    num_particles: int = 1000,
    num_iterations: int = 100,
    num_chains: int = 4,
    *,
    constraints: Mapping[str, Any] | None = None,
    step_size: float | Mapping[str, float] | None = None,
    cooling: float = 0.1,
    initial_only: Collection[str] = (),
    seed: int | None = None,
    progress: bool = True,
    compile: bool = True,
) -> Fit:
    """Maximises the likelihood of a model whose transition need only be simulated.

    Each particle carries parameters of its own, which take a shrinking random walk, and resampling selects
    them. The model's proposals are not used. An `InferenceWarning` says what to change if the searches end
    apart or the likelihood there is noisy. Ctrl-C returns the estimate so far.

    Args:
        model: As in `pmmh`, but it also gets the parameters as `[num_chains, K, *shape]`.
        start: A value for each parameter, or a distribution from which each search draws one.
        observations: As in `pmmh`, and so are `seed`, `progress` and `compile`.
        num_particles: K, for each search.
        num_iterations: The passes over the series.
        num_chains: The independent searches, of which the best is returned.
        constraints: For any parameter one of `torch.distributions.constraints`, by default the support of its
            start. The walk is taken on the matching unconstrained scale, such as the log.
        step_size: The walk's first deviation there at each observation: a number, or a dict of them. By
            default it is 0.3 / √T, times the size of the start for an unconstrained parameter.
        cooling: The share of `step_size` that is left at the last iteration.
        initial_only: The parameters that act only in `initial`. They take a pass's whole walk at its start.
    """
    num_chains, count = (
        check_count("num_chains", num_chains, 1),
        check_count("num_particles", num_particles, 2),
    )
    num_iterations = check_count("num_iterations", num_iterations, 1)
    initial_only = [initial_only] if isinstance(initial_only, str) else initial_only
    if not 0 < cooling <= 1:
        raise ValueError(f"cooling must lie in (0, 1], not {cooling}")
    space = _space(
        start, constraints or {}, initial_only, step_size if isinstance(step_size, Mapping) else {}
    )
    problem = Problem(model, space, observations, compile)
    with session(seed, problem.device):
        drawn = {
            k: draw(v, (num_chains, *v.batch_shape)) if isinstance(v, Distribution) else v
            for k, v in start.items()
        }
        points = space.start(drawn, num_chains)
        problem.check(points)
        swarm, trace = (
            _Swarm(problem, points, count, _step_sizes(problem, points, step_size), initial_only),
            [],
        )
        with progress_bar("if2", num_iterations, progress) as bar:
            for iteration in range(num_iterations):
                trace.append(swarm.iterate(cooling ** (iteration / max(1, num_iterations - 1))))
                bar.update()
        # The last tenth of the iterations differ by little more than noise, which their mean lessens.
        ends = torch.stack(trace[-1 - len(trace) // 10 :]).mean(0) if trace else points
        filters = Filters(problem, ends, count)
        values, errors = average_runs(
            torch.stack([filters.bound.log_likelihood() for _ in range(5)], -1).cpu()
        )
        if not (values > -math.inf).any():
            raise problem.explain(ends, count)
        best = ends[values.nan_to_num(-math.inf).argmax()]
        filters.write(best.expand_as(ends).numpy())
        value, error = average_runs(torch.cat([filters.bound.log_likelihood() for _ in range(5)]).cpu())
    if error > 0.5:
        warn(
            f"the log-likelihood at the estimate has a standard error of {error:.2g}. Raise num_particles, "
            "or start nearer the data"
        )
    elif not (values > value - 2 - 3 * errors.nan_to_num(0, 0)).all():
        listed = ", ".join(f"{each:.1f}" for each in values)
        warn(
            f"the searches ended at different log-likelihoods: {listed}. Raise num_iterations or step_size, "
            "or start again from the estimate"
        )
    samples = space.values(torch.stack(trace, 1) if trace else points[:, None][:, :0], problem.dtype)
    return Fit(samples, space.values(best, problem.dtype), value, error, values, problem=problem)


def _space(start: Any, constraints: Mapping[str, Any], *named: Collection[str]) -> Space:
    if not isinstance(start, Mapping) or not start:
        raise TypeError("start must be a dict of values or distributions, with at least one")
    for option, names in zip(
        ("constraints", "initial_only", "step_size"), (constraints, *named), strict=True
    ):
        if unknown := [name for name in names if name not in start]:
            raise ValueError(f"{option} names {unknown[0]!r}, but start has only {', '.join(start)}")
    for name, constraint in constraints.items():
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"constraints[{name!r}] must come from torch.distributions.constraints, not be {constraint!r}"
            )
    supports, shapes = {}, {}
    for name, value in start.items():
        is_law = isinstance(value, Distribution)
        supports[name] = constraints.get(name, domain(value) if is_law else real)
        shapes[name] = (
            (*value.batch_shape, *value.event_shape) if is_law else tuple(torch.as_tensor(value).shape)
        )
    return Space(supports, shapes)


def _step_sizes(problem: Problem, points: Tensor, given: float | Mapping[str, float] | None) -> Values:
    sizes = {}
    for name, x in problem.space.split(points).items():
        size = given.get(name) if isinstance(given, Mapping) else given
        if size is not None and not 0 <= size < math.inf:
            raise ValueError(f"step_size must be a number of at least 0, not {size}")
        unit = x.abs().mean(0)
        if size is not None or elementwise(problem.space.supports[name]) is not real:
            unit = torch.ones_like(unit)
        sizes[name] = unit.where(unit > 0, 1) * (0.3 / math.sqrt(problem.num_steps) if size is None else size)
    return sizes


class _Swarm:
    """A model whose state is a pair: the parameters' coordinates, and the user's state."""

    def __init__(
        self, problem: Problem, points: Tensor, count: int, sizes: Values, initial_only: Collection[str]
    ) -> None:
        self.problem, self.shape = problem, (len(points), count)
        self.missing = may_be_missing(problem.observations)
        like: dict[str, Any] = {"dtype": problem.dtype, "device": problem.device}
        self.origin = {name: x.to(**like) for name, x in problem.space.split(points[:, None]).items()}
        self.initial_time = getattr(self._rules(self.origin).model, "initial_time", 0)
        self.coordinates = {name: x.expand(*self.shape, *x.shape[2:]) for name, x in self.origin.items()}
        self.sizes = {name: size.to(**like) for name, size in sizes.items() if name not in initial_only}
        whole = math.sqrt(problem.num_steps)
        self.first_sizes = {
            name: size.to(**like) * (whole if name in initial_only else 1) for name, size in sizes.items()
        }
        self.heat = torch.ones((), **like)
        self._check()
        self.bound = problem.bind(self, problem.shared, self.shape)

    def initial(self) -> Any:
        """Shows the tracer what a state is like. Each pass really starts from `_first_state`."""
        return self.origin, self._rules(self.origin).model.initial()

    def transition(self, t: Any, x: Any) -> Any:
        coordinates = self._perturbed(x[0], self.sizes)
        return coordinates, self._rules(coordinates).propose(t, x[1], UNSEEN).particles

    def weigh(self, t: Any, x: Any, y: Any) -> Any:
        rules = self._rules(x[0])
        states, terms = rules.weigh(t, x[1], rules.see(at(y, (slice(None), 0)), self.missing))
        return (x[0], states), terms.where(terms == terms, -math.inf)  # a parameter may have left its range

    def iterate(self, heat: float) -> Tensor:
        """Filters the series once, and returns the mean of the parameters `[chains, size]`."""
        self.heat.fill_(heat)
        state = self._first_state()
        if state.time + 1 < self.problem.num_steps:
            state = self.bound.run(state.time + 1, None, state).state
        alive = state.log_likelihood > -math.inf  # a search that dies tries again from where it was
        survivors = gather(state.particles[0], resample(state.log_weights, check=False))
        self.coordinates = select(alive[:, None], survivors, self.coordinates)
        means = weighted_mean(self.coordinates, torch.zeros_like(state.log_weights))
        return self.problem.space.join(means).double().cpu()

    def _check(self) -> None:
        """Requires that the particles do not all use the first one's parameters, as with `a[:, 0]`."""
        if self.initial_time + 1 == self.problem.num_steps:
            return
        x, time, y = self._first_state().particles[1], self.initial_time + 1, self.problem.shared
        y = None if isinstance(y, int) else at(y, (time, slice(None), None))

        def outcome(name: str, first: int) -> Tensor:
            """A step's results for each particle, if those from `first` on have another value of `name`."""
            changed = self.coordinates[name].clone()
            changed[:, first:] += self.first_sizes[name]
            with session(0, self.problem.device):
                moved, terms = self.weigh(
                    time, self.transition(time, (self.coordinates | {name: changed}, x)), y
                )
            results = [leaf.reshape(*self.shape, -1).double() for leaf in (*tensors(moved[1]), terms)]
            return torch.cat(results, -1).nan_to_num()

        for name in self.coordinates:
            none, others, everyone = [outcome(name, first) for first in (self.shape[1], 1, 0)]
            if none.equal(others) and (none != everyone)[:, 1:].any(-1).sum() > 10 * self.shape[0]:
                raise ValueError(f"if2 {OWN_PARAMETERS}: check how it uses {name}")

    def _first_state(self) -> State:
        # `initial` is for filters and not for particles, so each particle is a filter for that one call.
        coordinates = self._perturbed(self.coordinates, self.first_sizes)
        alone = self._rules({name: x.unsqueeze(2) for name, x in coordinates.items()}, 3)
        x = coordinates, map_tensors(lambda leaf: leaf.squeeze(2), alone.start(self.heat).particles)
        terms, y = self.heat.new_zeros(self.shape), self.problem.shared
        if not self.initial_time:
            x, terms = self.weigh(0, x, None if isinstance(y, int) else at(y, (0, slice(None), None)))
        log_weights, log_sum, ess = normalize(terms)
        own = identity(self.shape, terms.device)
        died_at = own.new_full(self.shape[:1], -1)
        return State(
            self.initial_time, log_sum.double(), x, log_weights, x, log_weights, ess, own, own, None, died_at
        )

    def _perturbed(self, coordinates: Values, sizes: Values) -> Values:
        return {
            k: x + self.heat * sizes[k] * torch.randn_like(x) if k in sizes else x
            for k, x in coordinates.items()
        }

    def _rules(self, coordinates: Values, rank: int = 2) -> Rules:
        problem = self.problem
        model = problem.build(**problem.space.constrain(coordinates, problem.dtype))
        return Rules(model, tuple(tensors(coordinates)[0].shape[:rank]), problem.wide, traced=tracing())
