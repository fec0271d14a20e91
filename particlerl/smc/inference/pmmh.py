"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010).

The chains' own arithmetic is in NumPy, whose calls on a few numbers cost a fifth of torch's.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.distributions import Distribution

from particlerl.ops.checks import check_count
from particlerl.smc.inference.chains import finish, first_points, search, warmup_length
from particlerl.smc.inference.problem import Filters, Problem
from particlerl.smc.inference.results import Chains
from particlerl.smc.inference.session import numpy_generator, progress_bar, session, warn
from particlerl.smc.inference.space import Prior, spread

_WINDOW = 25
"""Iterations between two updates of the proposal."""
_TOO_NOISY, _BEST_NOISE = 2.0, 1.2
"""Standard deviations of the log-likelihood. The best is about that of Doucet et al. (2015)."""


def pmmh(
    model: Callable[..., Any],
    prior: Mapping[str, Distribution],
    observations: Any,
    num_particles: int = 100,
    num_samples: int = 2000,
    num_chains: int = 4,
    *,
    num_warmup: int | None = None,
    start: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = True,
) -> Chains:
    """Samples the posterior of the parameters, exactly for any `num_particles`, with `num_samples` a chain.

    `model(**parameters)` builds the model from parameters `[num_chains, 1, *shape]`, and `observations` is
    one series `[T, *event]`. The chains start at `start`, or at the likeliest of some draws from `prior`.
    Their random walk adapts during a warm-up, which is discarded, and is then fixed.
    """
    space = Prior(prior)
    problem = Problem(model, space, observations, compile)
    num_chains = check_count("num_chains", num_chains, 1)
    draws = np.empty((check_count("num_samples", num_samples, 1), num_chains, space.size))
    num_warmup, count, noise = warmup_length(num_warmup, space.size), 0, 0.0
    with session(seed, problem.device), np.errstate(invalid="ignore"):
        first = first_points(problem, space, start, num_chains)
        filters = Filters(problem, first, num_particles)
        points = search(
            problem,
            space,
            filters.log_likelihood,
            None if start is None else first,
            num_chains,
            num_particles,
        )
        walk = _Walk(points, filters.log_likelihood, problem.function(space.log_density, first))
        with progress_bar("pmmh", num_warmup + len(draws), progress) as bar:
            root = _WarmUp(walk, num_warmup, bar).run(spread(space.draw(200)).numpy())
            noise = walk.noise()
            while count < len(draws):
                for jump, slack in walk.plan(min(100, len(draws) - count), root):
                    walk.step(jump, slack)
                    draws[count] = walk.points
                    count += 1
                    bar.update()
    remedy = "Raise num_samples and num_warmup; if that does not help, the posterior may have several modes"
    if noise > _TOO_NOISY:
        wanted = num_particles * min(100, (noise / _BEST_NOISE) ** 2)
        remedy = "Raise num_particles first"
        warn(
            f"the log-likelihood is too noisy, so the chains stick: its standard deviation is {noise:.1f}, "
            "and "
            f"should be about {_BEST_NOISE}. Raise num_particles to about {float(f'{wanted:.1g}'):.0f}"
        )
    if walk.num_nan:
        warn(
            f"the likelihood was NaN for {walk.num_nan} proposals, which were rejected. Check the prior's "
            "supports"
        )
    return finish(problem, draws[:count], remedy)


class _Walk:
    """A batch of chains. Each keeps its estimate of the likelihood until it moves, which makes it exact."""

    def __init__(self, points: np.ndarray, log_likelihood: Any, log_prior: Any) -> None:
        self.points, self.log_likelihood, self.log_prior = points, log_likelihood, log_prior
        self.generator, self.num_nan = numpy_generator(), 0
        self.heights = np.full(len(points), -math.inf)
        self.refresh()

    def plan(self, count: int, root: np.ndarray) -> Any:
        """The randomness of `count` steps."""
        jumps = self.generator.standard_normal((count, *self.points.shape)) @ root.T
        return zip(jumps, self.generator.standard_exponential((count, len(self.points))), strict=True)

    def step(self, jump: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Says which chains moved."""
        proposed = self.points + jump
        heights = self.log_likelihood(proposed) + self.log_prior(proposed)
        if not math.isfinite(heights.sum()):
            self.num_nan += int(np.isnan(heights).sum())
            heights[~np.isfinite(heights)] = -math.inf
        accepted = heights + slack > self.heights
        np.copyto(self.points, proposed, where=accepted[:, None])
        np.copyto(self.heights, heights, where=accepted)
        return accepted

    def refresh(self) -> None:
        """Estimates the likelihood again, which frees a chain that a lucky estimate holds."""
        heights = self.log_likelihood(self.points) + self.log_prior(self.points)
        np.copyto(self.heights, heights, where=np.isfinite(heights))

    def noise(self) -> float:
        """The standard deviation of the log-likelihood at a typical chain's point."""
        runs = np.stack([self.log_likelihood(self.points) for _ in range(max(8, 32 // len(self.points)))])
        return float(np.median(np.nan_to_num(runs.std(0, ddof=1), nan=math.inf)))


class _WarmUp:
    """Moves the chains to the posterior, and tunes their random walk.

    Step sizes follow the acceptance rate. Noise alone could keep that low, and they would then shrink for
    ever; so every fourth iteration only refreshes the estimates. That is not exact, and it ends with the
    warm-up.
    """

    def __init__(self, walk: _Walk, length: int, bar: Any) -> None:
        self.walk, self.bar, self.count = walk, bar, 0
        self.draws = np.empty((length, *walk.points.shape))
        self.heights = np.empty((length, len(walk.points)))

    def run(self, spreads: np.ndarray) -> np.ndarray:
        """The root of the covariance for the random walk, from a first guess at each coordinate's spread."""
        length, num_chains, size = self.draws.shape
        covariance, best = np.diag(self._each_coordinate(spreads, length // 3) ** 2), 2.38 / math.sqrt(size)
        scales = np.ones((num_chains, 1))
        while self.count < length:
            root = best * np.linalg.cholesky(covariance)
            for jump, slack in self.walk.plan(min(_WINDOW, length - self.count), root):
                if (accepted := self._iterate(scales * jump, slack)) is not None:
                    scales = np.minimum(scales * np.exp(0.4 * (accepted[:, None] - 0.2)), 3)
            if self.count <= 0.6 * length:
                self._gather_strays()
            # The covariance of the later half of the draws, which leans on the last while they are few.
            recent = self.draws[self.count // 2 : self.count]
            centred, typical = (recent - recent.mean(0)).reshape(-1, size), np.median(scales)
            leaning = 5 * size
            covariance = (centred.T @ centred + leaning * typical**2 * covariance) / (len(centred) + leaning)
            covariance += np.diag(1e-9 * covariance.diagonal())
            scales = np.minimum(scales / typical, 3)
        return best * np.linalg.cholesky(covariance)

    def _each_coordinate(self, spreads: np.ndarray, length: int) -> np.ndarray:
        """Moves one coordinate at a time, which finds spreads that differ by orders of magnitude."""
        logs, axes = np.log(spreads) + np.zeros_like(self.walk.points), np.eye(len(spreads))
        tried, axis = [logs], 0
        for jump, slack in self.walk.plan(length, axes):
            if (accepted := self._iterate(jump * np.exp(logs) * axes[axis], slack)) is not None:
                logs = np.minimum(logs + (accepted[:, None] - 0.3) * axes[axis], np.log(10 * spreads))
                tried, axis = [*tried, logs], (axis + 1) % len(spreads)
        return np.exp(np.median(tried[2 * len(tried) // 3 :], (0, 1))) / 3

    def _iterate(self, jump: np.ndarray, slack: np.ndarray) -> np.ndarray | None:
        """Which chains moved, unless it was the turn to refresh."""
        accepted = None
        if self.count % 4 == 3:
            self.walk.refresh()
        else:
            accepted = self.walk.step(jump, slack)
        self.draws[self.count], self.heights[self.count] = self.walk.points, self.walk.heights
        self.count += 1
        self.bar.update()
        return accepted

    def _gather_strays(self) -> None:
        """A chain that is lost where there is no mass joins the best."""
        typical = np.median(self.heights[max(0, self.count - _WINDOW) : self.count], 0)
        lost, leader = typical < typical.max() - 20 - 2 * self.draws.shape[-1], typical.argmax()
        for array in self.walk.points, self.walk.heights, self.draws.swapaxes(0, 1):
            array[lost] = array[leader]
