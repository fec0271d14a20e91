"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010).

The chains' own arithmetic is in NumPy, whose calls on a few numbers cost a fifth of torch's.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from particlerl.ops.checks import check_count
from particlerl.smc.inference import noise
from particlerl.smc.inference.chains import finish, first_points, search, warmup_length
from particlerl.smc.inference.moves import Mover
from particlerl.smc.inference.problem import Filters, Problem
from particlerl.smc.inference.results import Chains
from particlerl.smc.inference.session import numpy_generator, progress_bar, session, warn
from particlerl.smc.inference.space import Prior

_WINDOW = 25
"""Iterations between two updates of the random walk, and in a cycle of leaps and steps."""


def pmmh(
    model: Callable[..., Any],
    prior: Mapping[str, Distribution],
    observations: Any,
    num_particles: int | None = None,
    num_samples: int = 2000,
    num_chains: int = 4,
    *,
    num_warmup: int | None = None,
    start: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = True,
) -> Chains:
    """Samples the posterior of the parameters by Metropolis-Hastings on a filter's likelihood.

    Proposals are steps of a Gaussian random walk, and independent draws from a Student's t, both on the
    unconstrained scale. They are fitted during a warm-up, which is discarded, and are then fixed. In it, a
    chain that lies far below the best one joins that, so a mode of negligible density is dropped.

    An `InferenceWarning` says what to change if a split R-hat is above 1.05, if the log-likelihood's standard
    deviation is above 2, or if it was NaN at a proposal, which is rejected. Ctrl-C returns the draws so far.

    Args:
        model: Builds a `Model` from parameters `[num_chains, 1, *shape]`, given by name. Each chain's filter
            may use only its own. They are float64 if the observations are. Torch's validation is off.
        prior: A distribution for each parameter, whose support is its constraint. A batch of distributions
            is one vector parameter.
        observations: One series `[T, *event]`, or a pytree of such, with NaN where it is missing.
        num_particles: Of each filter. Any number is exact, but too few make the chains stick. By default the
            warm-up chooses from 100 to 5,000, for a standard deviation of the log-likelihood of about 1.2.
        num_samples: The draws to keep of each chain.
        num_chains: They run as one batch.
        num_warmup: By default 500 iterations, or 150 for each coordinate if that is more.
        start: A value for each parameter, or one for each chain. By default a chain starts at the best of 25
            random points.
        seed: Repeats the run, and leaves torch's generators alone. Without it `torch.manual_seed` applies.
        progress: Whether to show a progress bar.
        compile: Whether to compile the filter. A model that cannot be compiled runs eagerly, with a warning.
    """
    space = Prior(prior)
    problem = Problem(model, space, observations, compile)
    num_chains, count = check_count("num_chains", num_chains, 1), noise.first_count(num_particles)
    draws = np.empty((check_count("num_samples", num_samples, 1), num_chains, space.size))
    num_warmup, done, deviation = warmup_length(num_warmup, space.size), 0, 0.0
    with session(seed, problem.device), np.errstate(invalid="ignore"):
        first = first_points(problem, space, start, num_chains)
        filters = Filters(problem, first, count)
        walk = _Walk(problem, space, filters, search(space, filters, None if start is None else first))
        with progress_bar("pmmh", num_warmup + len(draws), progress) as bar:
            warm_up = _WarmUp(walk, num_warmup, num_particles is None, bar)
            iterations, deviation = warm_up.run(space.spreads()), warm_up.noise()
            for _ in itertools.islice(iterations, len(draws)):
                draws[done] = walk.points
                done += 1
                bar.update()
    count = walk.filters.num_particles
    remedy = "Raise num_samples and num_warmup; if that does not help, the posterior may have several modes"
    if deviation > noise.TOO_NOISY:
        remedy = "Raise num_particles first"
        warn(
            f"the log-likelihood is too noisy, so the chains stick: its standard deviation is {deviation:.1f}"
            f", and should be about {noise.BEST}. Raise num_particles to {noise.enough(count, deviation)} "
            "or more"
        )
    if walk.num_nan:
        warn(
            f"the likelihood was NaN for {walk.num_nan} proposals, which were rejected. Check the prior's "
            "supports"
        )
    return finish(problem, draws[:done], count, remedy)


class _Walk:
    """A batch of chains. Each keeps its estimate of the likelihood until it moves, which makes it exact."""

    def __init__(self, problem: Problem, prior: Prior, filters: Filters, points: np.ndarray) -> None:
        self.prior, self.filters, self.points = prior, filters, points
        self.log_prior = problem.function(prior.log_density, torch.from_numpy(points))
        self.generator, self.num_nan = numpy_generator(), 0
        self.heights = np.full(len(points), -math.inf)
        self.refresh()

    def plan(self, count: int, root: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The jump and the slack for each of `count` steps of a random walk."""
        jumps = self.generator.standard_normal((count, *self.points.shape)) @ root.T
        return zip(jumps, self.generator.standard_exponential((count, len(self.points))), strict=True)

    def step(self, proposed: np.ndarray, slack: np.ndarray, log_prior: Any = None) -> np.ndarray:
        """Moves the chains whose log-density would fall by less than `slack`, and says which they are."""
        log_prior = self.log_prior(proposed) if log_prior is None else log_prior
        heights = self.filters.log_likelihood(proposed) + log_prior
        if not math.isfinite(sum(heights.tolist())):
            self.num_nan += int((np.isnan(heights) & np.isfinite(log_prior)).sum())
            heights[~np.isfinite(heights)] = -math.inf
        accepted = heights + slack > self.heights
        np.copyto(self.points, proposed, where=accepted[:, None])
        np.copyto(self.heights, heights, where=accepted)
        return accepted

    def cycles(self, root: np.ndarray, fitted: Mover | None, num_leaps: int) -> Iterator[bool]:
        """Iterates for ever, and says of each iteration whether it was a leap: a draw from `fitted`."""
        leaps = self._leaps(fitted)
        while True:
            if fitted is not None:
                here = fitted.log_density(torch.from_numpy(self.points)).numpy()
                for proposed, log_prior, density, slack in itertools.islice(leaps, num_leaps):
                    np.copyto(here, density, where=self.step(proposed, slack + here, log_prior))
                    yield True
            for jump, slack in self.plan(_WINDOW - num_leaps, root):
                self.step(self.points + jump, slack)
                yield False

    def _leaps(self, fitted: Any) -> Iterator[tuple[np.ndarray, ...]]:
        """Proposals, their prior's and their own log-densities, and their slack less the latter."""
        while True:
            points = fitted.draw(200 * len(self.points)).view(200, *self.points.shape)
            densities = fitted.log_density(points).numpy()
            slacks = self.generator.standard_exponential(densities.shape) - densities
            yield from zip(points.numpy(), self.prior.at(points).numpy(), densities, slacks, strict=True)

    def refresh(self) -> None:
        """Estimates the likelihood again, which frees a chain that a lucky estimate holds."""
        heights = self.filters.log_likelihood(self.points) + self.log_prior(self.points)
        np.copyto(self.heights, heights, where=np.isfinite(heights))


class _WarmUp:
    """Moves the chains to the posterior, and tunes their proposals.

    Step sizes follow the acceptance rate. Noise alone could keep that low, and they would then shrink for
    ever; so every fourth iteration only refreshes the estimates. That is not exact, and it ends with the
    warm-up.
    """

    def __init__(self, walk: _Walk, length: int, chooses_particles: bool, bar: Any) -> None:
        self.walk, self.chooses_particles, self.bar, self.count = walk, chooses_particles, bar, 0
        self.draws = np.empty((length, *walk.points.shape))
        self.heights = np.empty((length, len(walk.points)))

    def run(self, spreads: np.ndarray) -> Iterator[bool]:
        """The iterations that follow the warm-up, from a first guess at each coordinate's spread."""
        length, _, size = self.draws.shape
        covariance = np.diag(self._each_coordinate(spreads, int(0.3 * length)) ** 2)
        trial = length // 5 if length >= 10 * _WINDOW else 0
        for stop in int(0.55 * length), length - trial:
            covariance = self._all_coordinates(covariance, stop)
            if self.chooses_particles:
                self._choose_particles()
        root = 2.38 / math.sqrt(size) * np.linalg.cholesky(covariance)
        if not trial:
            return self.walk.cycles(root, None, 0)
        num_leaps = _WINDOW - 5 if self._leaps_go_further(root, trial) else 2
        return self.walk.cycles(root, self._fitted(), num_leaps)

    def noise(self) -> float:
        """The standard deviation of the log-likelihood, over the points where the chains have lately been."""
        recent = self.draws[3 * self.count // 4 : self.count] if self.count else self.walk.points[None]
        some = recent[np.linspace(0, len(recent) - 1, math.ceil(32 / recent.shape[1])).astype(int)]
        estimate = self.walk.filters.log_likelihood
        return noise.noise_of([np.concatenate([estimate(points) for points in some]) for _ in range(3)])

    def _choose_particles(self) -> None:
        walk = self.walk
        while (count := walk.filters.num_particles) < noise.MOST:
            if (deviation := self.noise()) <= noise.TOLERABLE:
                return
            count = min(noise.MOST, noise.enough(count, deviation))
            walk.filters = Filters(walk.filters.problem, torch.from_numpy(walk.points), count)
            walk.refresh()

    def _each_coordinate(self, spreads: np.ndarray, length: int) -> np.ndarray:
        """Moves one coordinate at a time, which finds spreads that differ by orders of magnitude."""
        logs, axes = np.log(spreads) + np.zeros_like(self.walk.points), np.eye(len(spreads))
        tried, axis = [logs], 0
        for jump, slack in self.walk.plan(length, axes):
            if (accepted := self._iterate(jump * np.exp(logs) * axes[axis], slack)) is not None:
                logs = np.minimum(logs + (accepted[:, None] - 0.3) * axes[axis], np.log(10 * spreads))
                tried, axis = [*tried, logs], (axis + 1) % len(spreads)
        return np.exp(np.median(tried[2 * len(tried) // 3 :], (0, 1))) / 3

    def _all_coordinates(self, covariance: np.ndarray, stop: int) -> np.ndarray:
        """Walks on until iteration `stop`, and improves that guess at the posterior's covariance."""
        length, num_chains, size = self.draws.shape
        scales = np.ones((num_chains, 1))
        while self.count < stop:
            root = 2.38 / math.sqrt(size) * np.linalg.cholesky(covariance)
            for jump, slack in self.walk.plan(min(_WINDOW, stop - self.count), root):
                if (accepted := self._iterate(scales * jump, slack)) is not None:
                    scales = np.minimum(scales * np.exp(0.4 * (accepted[:, None] - 0.2)), 3)
            if self.count <= 0.55 * length:
                self._gather_strays()
            # The covariance of the later half of the draws, which leans on the last while they are few.
            recent = self.draws[self.count // 2 : self.count]
            centred, typical = (recent - recent.mean(0)).reshape(-1, size), np.median(scales)
            leaning = 5 * size
            covariance = (centred.T @ centred + leaning * typical**2 * covariance) / (len(centred) + leaning)
            covariance += np.diag(1e-9 * covariance.diagonal())
            scales = np.minimum(scales / typical, 3)
        return covariance

    def _leaps_go_further(self, root: np.ndarray, length: int) -> bool:
        """Tries both kinds of proposal, and compares their mean squared jumps."""
        begin, leapt = self.count, []
        for kind in itertools.islice(self.walk.cycles(root, self._fitted(), _WINDOW // 2), length):
            leapt.append(kind)
            self._record()
        jumps = np.diff(self.draws[begin - 1 : self.count], axis=0) @ np.linalg.inv(root).T
        squares, is_leap = (jumps**2).sum((1, 2)), np.array(leapt)
        return bool(squares[is_leap].mean() > squares[~is_leap].mean())

    def _fitted(self) -> Mover:
        """A Student's t like the later half of the draws."""
        points = torch.from_numpy(self.draws[self.count // 2 : self.count]).flatten(0, 1)
        mover = Mover(points.shape[-1], 1)
        mover.fit(points, torch.zeros_like(points[:, 0]))
        return mover

    def _iterate(self, jump: np.ndarray, slack: np.ndarray) -> np.ndarray | None:
        """Which chains moved, unless it was the turn to refresh."""
        accepted = None
        if self.count % 4 == 3:
            self.walk.refresh()
        else:
            accepted = self.walk.step(self.walk.points + jump, slack)
        self._record()
        return accepted

    def _record(self) -> None:
        self.draws[self.count], self.heights[self.count] = self.walk.points, self.walk.heights
        self.count += 1
        self.bar.update()

    def _gather_strays(self) -> None:
        """A chain that is lost where there is no mass joins the best."""
        typical = np.median(self.heights[max(0, self.count - _WINDOW) : self.count], 0)
        lost, leader = typical < typical.max() - 20 - 2 * self.draws.shape[-1], typical.argmax()
        for array in self.walk.points, self.walk.heights, self.draws.swapaxes(0, 1):
            array[lost] = array[leader]
