"""Particle Gibbs with ancestor sampling (Lindsten, Jordan and Schön, 2014).

Both halves of a sweep are ordinary filters of a model that is built around the user's, so both are compiled.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.resample import resample
from particlerl.smc.context import tracing
from particlerl.smc.inference.chains import finish, first_points, search, warmup_length
from particlerl.smc.inference.problem import OWN_PARAMETERS, Cells, Changing, Filters, Problem
from particlerl.smc.inference.results import Chains
from particlerl.smc.inference.session import numpy_generator, progress_bar, session
from particlerl.smc.inference.space import Prior
from particlerl.smc.missing import may_be_missing
from particlerl.smc.rules import UNSEEN, NoDensity, Rules
from particlerl.smc.trees import at, map_leaves, map_tensors, select, tensors

_CANDIDATES = 32


def particle_gibbs(
    model: Callable[..., Any],
    prior: Mapping[str, Distribution],
    observations: Any,
    num_particles: int = 32,
    num_samples: int = 2000,
    num_chains: int = 4,
    *,
    num_warmup: int | None = None,
    start: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = True,
) -> Chains:
    """Samples the posterior by drawing a path of states and the parameters in turn. Arguments are `pmmh`'s.

    It is exact for any `num_particles` from 2, and a few dozen serve however long the series. The path comes
    from a conditional filter with ancestor sampling, which needs the transition's density and does not use
    the model's proposals. The parameters are chosen among 32 adaptive candidates, with no need of conjugacy.
    Those are scored together, so `model(**parameters)` also gets them as `[num_chains, K, *shape]`.
    """
    space = Prior(prior)
    problem = Problem(model, space, observations, compile)
    num_chains, count = (
        check_count("num_chains", num_chains, 1),
        check_count("num_particles", num_particles, 2),
    )
    draws = np.empty((check_count("num_samples", num_samples, 1), num_chains, space.size))
    num_warmup, done = warmup_length(num_warmup, space.size), 0
    with session(seed, problem.device):
        first = first_points(problem, space, start, num_chains)
        series = _Series(problem, first)
        points = search(space, Filters(problem, first, max(count, 100)), None if start is None else first)
        paths = _Paths(series, points, count)
        parameters = _Parameters(series, space, points)
        with progress_bar("particle_gibbs", num_warmup + len(draws), progress) as bar:
            for sweep in range(num_warmup + len(draws)):
                points = parameters.draw(points, adapt=sweep < num_warmup)
                paths.draw(points)
                if sweep >= num_warmup:
                    draws[done] = points
                    done += 1
                bar.update()
    remedy = (
        "Raise num_samples. If the path all but fixes a parameter, such as the transition's noise, use pmmh"
    )
    return finish(problem, draws[:done], count, remedy)


class _Series:
    """The observations and each chain's path, as tables over time.

    A state before the first observation is part of the path, so time here runs from that.
    """

    def __init__(self, problem: Problem, points: Tensor) -> None:
        self.problem, self.missing = problem, may_be_missing(problem.observations)
        with torch.enable_grad():
            model = problem.model(points[:, None].clone().requires_grad_())
            rules = Rules(model, (len(points), 1), problem.wide)
            if any(leaf.requires_grad for leaf in tensors(rules.call("initial", 0))):
                raise NoDensity(
                    "a constant in model.initial depends on a parameter, which a path would fix. Use pmmh"
                )
        self.offset = int(rules.early)
        self.length = problem.num_steps + self.offset
        given = None if isinstance(problem.shared, int) else problem.shared
        self.y = map_tensors(lambda x: torch.cat([x[: self.offset], x]), given)
        self.steps = torch.zeros(self.length, 1, dtype=problem.dtype, device=problem.device)
        """What the filters here take as observations: it only gives their length and their precision."""
        x = rules.start(self.steps).particles
        moved = rules.propose(1 - self.offset, x, UNSEEN).particles if self.length > 1 else x
        self.path = map_leaves(lambda a, b: torch.stack([a, *[b] * (self.length - 1)]), x, moved)
        try:
            self.onward(rules, 0, x)
            self.potential(rules, 0, x)
        except NoDensity as error:
            raise NoDensity(f"{error}. particle_gibbs needs densities; pmmh does not") from None

    def rules(self, model: Any, x: Any) -> Rules:
        return Rules(model, tuple(tensors(x)[0].shape[:2]), self.problem.wide, traced=tracing())

    def potential(self, rules: Rules, t: Any, x: Any) -> Tensor:
        """log p(y_t | x)."""
        seen = rules.see(at(self.y, t), self.missing)
        if not self.offset:
            return rules.log_potential(t, x, seen)
        terms = rules.log_potential((t - 1) * (t > 0), x, seen)
        return terms.where(torch.as_tensor(t, device=terms.device) > 0, 0)

    def onward(self, rules: Rules, t: Any, x: Any) -> Any:
        """log p(path_{t + 1} | x). At the last step it means nothing."""
        if self.length == 1:
            return 0.0
        following = t + (t < self.length - 1)
        return rules.transition_density(following - self.offset, x)(at(self.path, following))


class _Paths:
    """The conditional filter. Its first particle is the chain's path, and each carries its link to that."""

    def __init__(self, series: _Series, points: np.ndarray, count: int) -> None:
        problem = series.problem
        self.series, self.model = series, Changing(problem, torch.from_numpy(points))
        self.ready, self.pinned = False, torch.zeros((), dtype=torch.int64, device=problem.device)
        """How many particles are the path: none until every chain has one."""
        self.bound = problem.bind(
            self, series.steps, (len(points), count), method="multinomial", ess_threshold=1
        )
        found = torch.zeros(len(points), dtype=torch.bool, device=problem.device)
        for _ in range(100):
            found |= self.draw(points)
            if found.all():
                self.ready = True
                self.pinned.fill_(1)
                return
        raise problem.explain(torch.from_numpy(points), count)

    def initial(self) -> Any:
        return self.model.initial(), 0.0

    def transition(self, t: Any, x: Any) -> Any:
        return self.model.transition(t - self.series.offset, x[0]), x[1]

    def weigh(self, t: Any, x: Any, y: Any) -> Any:
        series, index = self.series, torch.arange(x[1].shape[1], device=y.device)
        states = select(index[None] < self.pinned, at(series.path, t), x[0])
        rules = series.rules(self.model, x)
        links = torch.zeros_like(x[1]) + series.onward(rules, t, states)
        return (states, links), series.potential(rules, t, states)

    def draw(self, points: np.ndarray) -> Tensor:
        """Replaces each chain's path, and says whose filter lived to draw one."""
        self.model.write(points)
        run = self.bound.run(history=True)
        _, (states, links), log_weights, parents = run.history
        alive = run.log_likelihood > -math.inf
        # The path's ancestors change no weight, so all are drawn now. The last row draws the new end.
        if self.ready:
            log_weights[:-1] += links[:-1].nan_to_num_(*[-math.inf] * 3)
        drawn = resample(log_weights, 1, check=False).numpy(force=True)[..., 0]
        ancestors = parents.numpy(force=True)
        if self.ready:
            ancestors[1:, :, 0] = drawn[:-1]
        path = gather(states, _lineage(ancestors, drawn[-1].tolist()).to(parents.device))
        if not alive.all():
            path = select(alive[None, :, None], path, self.series.path)
        map_leaves(Tensor.copy_, self.series.path, path)
        return alive


def _lineage(parents: np.ndarray, ends: list[int]) -> Tensor:
    """The index at each time of the line that ends at `ends`, `[T, chains, 1]`."""
    flat, (length, num_chains, count) = parents.reshape(-1).data, parents.shape
    lines = []
    for chain, index in enumerate(ends):
        rows = range(((length - 1) * num_chains + chain) * count, num_chains * count - 1, -num_chains * count)
        lines.append([index, *[index := flat[row + index] for row in rows]])
    return torch.from_numpy(np.array(lines).T[::-1, :, None].copy())


class _Parameters:
    """Draws the parameters given the path, from a cloud of candidates (Tjelmeland, 2004).

    The current point is one of the cloud, which is drawn about a centre that is drawn about that point. No
    candidate is then special, and choosing one in proportion to its posterior density is exact. They are
    scored as the particles of a filter, each weighed by its own density of the path.
    """

    def __init__(self, series: _Series, prior: Prior, points: np.ndarray) -> None:
        problem, self.generator = series.problem, numpy_generator()
        self.series, self.prior = series, prior
        self.root = np.diag(0.1 * prior.spreads())
        cloud = torch.from_numpy(points)[:, None].repeat(1, _CANDIDATES, 1)
        self.cells = Cells(prior, cloud, problem.device, problem.dtype)
        self.bound = problem.bind(self, series.steps, (len(points), _CANDIDATES), ess_threshold=0)
        self._check(points[:, None] + 10 * (self._cloud(points) - points[:, None]))

    def initial(self) -> Any:
        """A stand-in. A constant cannot differ between particles, so `weigh` brings in the candidates."""
        return 0.0

    def transition(self, t: Any, x: Any) -> Any:
        return x

    def weigh(self, t: Any, x: Any, y: Any) -> Any:
        series, shape, is_first = self.series, tensors(x)[0].shape[:2], isinstance(x, Tensor)
        if is_first:
            coordinates = at(self.cells.tensors, (slice(None), torch.arange(shape[1], device=y.device) + 0))
            x = self.prior.constrain(coordinates, series.problem.dtype)
        rules = series.rules(series.problem.build(**x), x)
        state = map_tensors(lambda leaf: leaf.expand(*shape, *leaf.shape[2:]), at(series.path, t))
        time = torch.as_tensor(t, device=y.device)
        onward = torch.where(time < series.length - 1, series.onward(rules, t, state), 0)
        terms = series.potential(rules, t, state) + onward
        if is_first:
            log_prior = self.prior.log_density(map_tensors(Tensor.cpu, coordinates)).to(y.device)
            terms = terms + rules.transition_density(0, None)(state) + log_prior
        return x, terms.where(terms < math.inf, -math.inf)

    def draw(self, points: np.ndarray, adapt: bool) -> np.ndarray:
        """New points `[chains, size]`."""
        cloud = self._cloud(points)
        heights = self._heights(cloud)
        heights[:, 0] = np.fmax(heights[:, 0], -1e300)  # so that a chain stays if all are impossible
        if adapt:
            # The cloud's weighted covariance is (Q⁻¹ + S⁻¹)⁻¹ for a posterior's S, so Q settles at 1.5 S.
            weights = np.exp(heights - heights.max(1, keepdims=True))[..., None]
            weights /= weights.sum(1, keepdims=True)
            centred = ((cloud - (weights * cloud).sum(1, keepdims=True)) * weights**0.5).reshape(
                -1, self.prior.size
            )
            covariance = 0.85 * self.root @ self.root.T + 0.15 * 2.5 * centred.T @ centred / len(points)
            self.root = np.linalg.cholesky(covariance + np.diag(1e-9 * covariance.diagonal()))
        return cloud[np.arange(len(points)), (heights + self.generator.gumbel(size=heights.shape)).argmax(1)]

    def _cloud(self, points: np.ndarray) -> np.ndarray:
        noise = self.generator.standard_normal((len(points), _CANDIDATES, self.prior.size)) @ self.root.T
        return points[:, None] + (noise - noise[:, :1])

    def _heights(self, cloud: np.ndarray) -> np.ndarray:
        """The log posterior density of each candidate and its chain's path."""
        self.cells.write(cloud.reshape(-1, self.prior.size))
        state = self.bound.run().state
        heights = state.log_weights.numpy(force=True) + state.log_likelihood.numpy(force=True)[:, None]
        return np.fmax(heights, -math.inf)  # which turns NaN into -inf

    def _check(self, cloud: np.ndarray) -> None:
        """Requires that a candidate's density does not depend on its place, as it would with `a[:, 0]`."""
        if not np.allclose(
            self._heights(cloud)[:, ::-1], self._heights(cloud[:, ::-1].copy()), rtol=1e-4, atol=0.01
        ):
            raise ValueError(f"particle_gibbs {OWN_PARAMETERS}")
