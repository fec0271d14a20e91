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
            root = _warm_up(walk, np.diag(spread(space.draw(200)).numpy() ** 2), num_warmup, bar)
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


def _warm_up(walk: _Walk, covariance: np.ndarray, length: int, bar: Any) -> np.ndarray:
    """Moves the chains to the posterior, and returns the root of the covariance for their random walk.

    The covariance is that of the later half of the draws so far. Each chain scales it to accept a fifth of
    its proposals. Noise alone could keep it below that, and the scale would then shrink for ever; so
    estimates are refreshed. That is not exact, and it ends with the warm-up.
    """
    (num_chains, size), draws = walk.points.shape, np.empty((length, *walk.points.shape))
    scales, best = np.full((num_chains, 1), 0.3), 2.38 / math.sqrt(size)
    for begin in range(0, length, _WINDOW):
        end, heights = min(begin + _WINDOW, length), []
        for index, (jump, slack) in enumerate(
            walk.plan(end - begin, best * np.linalg.cholesky(covariance)), begin
        ):
            if index % 4 == 3:
                walk.refresh()
            else:
                scales *= np.exp(0.4 * (walk.step(scales * jump, slack)[:, None] - 0.2))
                np.minimum(scales, 3, out=scales)
            draws[index] = walk.points
            heights.append(walk.heights.copy())
            bar.update()
        if 0.2 * length < end <= 0.6 * length:  # a chain that is lost where there is no mass joins the best
            typical = np.median(heights, 0)
            lost, leader = typical < typical.max() - 20 - 2 * size, typical.argmax()
            for array in walk.points, walk.heights, scales, draws.swapaxes(0, 1):
                array[lost] = array[leader]
        recent = draws[end // 2 : end]
        centred = (recent - recent.mean(0)).reshape(-1, size)
        tried, weight = covariance * np.median(scales) ** 2, 5 * size
        updated = (centred.T @ centred + weight * tried) / (len(centred) + weight)
        updated += np.diag(1e-9 * updated.diagonal())
        covariance, scales = updated, np.minimum(scales / np.median(scales), 3)
    return best * np.linalg.cholesky(covariance)
