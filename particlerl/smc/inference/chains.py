"""What PMMH and particle Gibbs share: where their chains start, and whether they agree."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.ops.checks import check_count
from particlerl.smc.inference.problem import Filters, Problem
from particlerl.smc.inference.results import Chains
from particlerl.smc.inference.session import warn
from particlerl.smc.inference.space import Prior

_CANDIDATES, _MOST_CANDIDATES = 25, 500


def warmup_length(num_warmup: int | None, size: int) -> int:
    """By default it grows with the number of coordinates, as a random walk's mixing time does."""
    return max(500, 150 * size) if num_warmup is None else check_count("num_warmup", num_warmup, 0)


def first_points(problem: Problem, prior: Prior, start: Mapping[str, Any] | None, num_chains: int) -> Tensor:
    """Points at which the model has been checked: those of `start`, or else the prior's median."""
    points = (
        prior.draw(101).median(0).values.repeat(num_chains, 1)
        if start is None
        else prior.start(start, num_chains)
    )
    problem.check(points)
    return points


def search(prior: Prior, filters: Filters, start: Tensor | None) -> np.ndarray:
    """For each chain `start`, or the best of some random points, with a likelihood above 0.

    Every other point is drawn from the prior. A vague one seldom gives a usable value, so in the rest most
    coordinates are within 2 of 0, as Stan's are.
    """
    count = filters.count
    best, highest = np.empty((count, prior.size)), np.full(count, -math.inf)
    for attempt in range(1, _MOST_CANDIDATES + 1):
        points = prior.draw(count) if start is None else start
        if start is None and attempt % 2 == 0:
            points = points.where(torch.rand_like(points) < 0.25, 4 * torch.rand_like(points) - 2)
        found = filters.log_likelihood(points.numpy()) + prior.at(points).numpy()
        better = found > highest
        best[better], highest[better] = points.numpy()[better], found[better]
        if (highest > -math.inf).all() and (start is not None or attempt >= _CANDIDATES):
            return best
    if not (highest > -math.inf).any():
        raise filters.problem.explain(prior.draw(1) if start is None else start, filters.num_particles)
    best[highest == -math.inf] = best[highest.argmax()]
    return best


def split_r_hat(draws: np.ndarray) -> np.ndarray:
    """For each coordinate of `[draws, chains, size]`, from the two halves of each chain (Gelman et al.)."""
    length = len(draws) // 2
    halves = np.concatenate([draws[:length], draws[length : 2 * length]], 1)
    within, between = halves.var(0, ddof=1).mean(0), halves.mean(0).var(0, ddof=1)
    ratio = np.divide(between, within, out=np.full_like(within, math.inf), where=within > 0)
    return np.sqrt(1 - 1 / length + ratio)


def finish(problem: Problem, draws: np.ndarray, num_particles: int, remedy: str) -> Chains:
    """The result for `draws` `[draws, chains, size]`, with a warning if the chains disagree."""
    space = problem.space
    if len(draws) >= 8:
        r_hat = split_r_hat(draws)
        worst = {name: r_hat[part].max() for name, part in space.slices.items() if r_hat[part].max() > 1.05}
        if worst:
            listed = ", ".join(f"{value:.2f} for {name}" for name, value in worst.items())
            warn(f"the chains disagree: R-hat is {listed}, and should be under 1.05. {remedy}")
    points = torch.from_numpy(draws).transpose(0, 1)
    moved = (points[:, 1:] != points[:, :-1]).any(-1).sum(-1) / max(1, len(draws) - 1)
    samples = {name: x.contiguous() for name, x in space.values(points, problem.dtype).items()}
    return Chains(samples, moved, num_particles, problem=problem)
