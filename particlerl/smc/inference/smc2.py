"""SMC² (Chopin, Jacob and Papaspiliopoulos, 2013): a particle filter for each particle of the parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from particlerl.ops.checks import check_count
from particlerl.ops.normalize import normalize
from particlerl.ops.resample import resample
from particlerl.smc.filter import count_steps
from particlerl.smc.inference import noise
from particlerl.smc.inference.chains import first_points
from particlerl.smc.inference.moves import Mover, mixing
from particlerl.smc.inference.problem import Eager, Filters, Problem
from particlerl.smc.inference.results import Population
from particlerl.smc.inference.session import progress_bar, session, warn
from particlerl.smc.inference.space import Prior
from particlerl.smc.state import State
from particlerl.smc.trees import at, map_leaves, select

_MIXED, _MOST_MOVES = 0.5, 12
"""Moves go on until the points have lost this much correlation with their resampled selves, up to so many."""
_MOST_AHEAD = 32
_FEW_STEPS = 10
"""So few new observations take the eager filter less time than a trace takes."""


class _Cloud(NamedTuple):
    points: Tensor
    log_weights: Tensor
    state: State | None
    log_evidences: tuple[float, ...]


@dataclass(repr=False)
class Sequential(Population):
    """The result of `smc2`."""

    log_evidences: Tensor
    """The log evidence after each observation. It is short of T only if the run was interrupted."""
    num_particles: int
    """Of each draw's filter."""
    cloud: _Cloud | None = field(kw_only=True)
    chooses_particles: bool = field(kw_only=True)

    def update(self, observations: Any, *, seed: int | None = None, progress: bool = True) -> "Sequential":
        """The result after `observations` `[T, *event]` that follow those seen so far."""
        if self.problem is None or self.cloud is None:
            raise ValueError("this result has no model: it was saved and loaded")
        count_steps(observations)
        seen = self.problem.observations
        both = seen + observations if isinstance(seen, int) else map_leaves(_followed, seen, observations)
        problem = replace(self.problem, observations=both)
        with session(seed, problem.device):
            return _run(problem, self.cloud, self.num_particles, self.chooses_particles, progress)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cloud": None}


def _followed(seen: Tensor, new: Tensor) -> Tensor:
    if new.shape[1:] != seen.shape[1:]:
        raise ValueError(f"observations of shape {list(new.shape)} cannot follow {list(seen.shape)}")
    return torch.cat([seen, new.to(seen.dtype) if seen.is_floating_point() else new])


def smc2(
    model: Callable[..., Any],
    prior: Mapping[str, Distribution],
    observations: Any,
    num_particles: int | None = None,
    num_samples: int = 1000,
    *,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = True,
) -> Sequential:
    """Follows the posterior of the parameters and the evidence, one observation at a time.

    Each of `num_samples` draws from `prior` has a filter of `num_particles`; the other arguments are those of
    `pmmh`. When half their effective size is lost they are resampled, and moved by Metropolis-Hastings steps
    that filter the series so far again. By default there are 100 particles at first. Whenever noise stops the
    moves, the run begins again with more, up to 5,000. Ctrl-C returns the last observation reached.
    """
    space, count = Prior(prior), check_count("num_samples", num_samples, 2)
    problem, first = Problem(model, space, observations, compile), noise.first_count(num_particles)
    with session(seed, problem.device):
        first_points(problem, space, None, 2)
        return _run(problem, _from_prior(space, count), first, num_particles is None, progress)


def _from_prior(prior: Prior, count: int) -> _Cloud:
    return _Cloud(prior.draw(count), torch.full((count,), -math.log(count), dtype=torch.float64), None, ())


def _run(problem: Problem, cloud: _Cloud, num_particles: int, chooses: bool, progress: bool) -> Sequential:
    prior, count, done = problem.space, len(cloud.points), len(cloud.log_evidences)
    assert isinstance(prior, Prior)
    filters = Filters(problem, cloud.points, num_particles)
    steps = filters.eager if done and problem.num_steps - done <= _FEW_STEPS else filters.bound
    # Noise lowers the acceptance rate whatever the step, so the step may not shrink far.
    mover = Mover(prior.size, min(0.5, 1 / math.sqrt(prior.size)))
    fewest, lowest_rate, num_nan, wanted = (math.inf, 0), 1.0, 0, num_particles
    with progress_bar("smc2", problem.num_steps, progress, initial=done) as bar:
        while (done := len(cloud.log_evidences)) < problem.num_steps and wanted == num_particles:
            ahead = 1 if isinstance(steps, Eager) else min(1 + done // 4, _MOST_AHEAD)
            cloud, ess, failed = _advance(cloud, steps, min(done + ahead, problem.num_steps), problem.device)
            seen, num_nan = len(cloud.log_evidences), num_nan + failed
            if ess == 0:
                raise problem.explain(cloud.points, num_particles)
            if ess < count / 2:
                cloud = _rejuvenate(cloud, prior, filters, mover)
                fewest, lowest_rate = min(fewest, (ess, seen - 1)), min(lowest_rate, mover.acceptance_rate)
                if chooses and mover.acceptance_rate < 0.15:
                    wanted = _particles_wanted(filters, seen)
            bar.update(seen - done)
    if wanted > num_particles:
        return _run(problem, _from_prior(prior, count), wanted, chooses, progress)
    if fewest[0] < min(10, count / 10):
        warn(
            f"observation {fewest[1]} left an effective {fewest[0]:.1f} of the parameters' draws, so the "
            "evidence is unreliable. Raise num_samples, or narrow the prior"
        )
    if lowest_rate < 0.05:
        warn(
            f"as few as {lowest_rate:.1%} of the moves were accepted: the likelihood is too noisy. Raise "
            "num_particles"
        )
    if num_nan:
        warn(f"the likelihood was NaN for {num_nan} draws, which counted as 0. Check the prior's supports")
    seen = len(cloud.log_evidences)
    if 0 < seen < problem.num_steps:
        observations = problem.observations
        problem = replace(
            problem, observations=seen if isinstance(observations, int) else at(observations, slice(seen))
        )
    evidences = torch.tensor((0.0, *cloud.log_evidences), dtype=torch.float64)
    return Sequential(
        prior.values(cloud.points, problem.dtype),
        cloud.log_weights,
        evidences[-1],
        evidences[1:],
        num_particles,
        problem=problem,
        cloud=cloud,
        chooses_particles=chooses,
    )


def _advance(cloud: _Cloud, steps: Any, stop: int, device: torch.device) -> tuple[_Cloud, float, int]:
    """Filters on to `stop`, or until half the effective size is lost. Also gives that size, and the NaNs.

    Pausing a compiled filter costs several steps. So it runs ahead, and if that was too far, runs the first
    of the same steps again.
    """
    start, seed = len(cloud.log_evidences), int(torch.randint(2**62, ()))
    with session(seed, device):
        totals, state = steps.log_likelihoods(start, stop, cloud.state)
    gains = (totals - (0 if cloud.state is None else cloud.state.log_likelihood)).cpu()
    log_weights, log_gains, ess = normalize((cloud.log_weights + gains).nan_to_num(*[-math.inf] * 3))
    last = int(torch.cat([ess[:-1] < len(cloud.points) / 2, torch.tensor([True])]).int().argmax())
    if start + last + 1 < stop:
        with session(seed, device):
            state = steps.log_likelihoods(start, start + last + 1, cloud.state)[1]
    evidences = (log_gains[: last + 1] + (cloud.log_evidences[-1] if start else 0)).tolist()
    num_nan = int((gains[last].isnan() & (cloud.log_weights > -math.inf)).sum())
    advanced = _Cloud(cloud.points, log_weights[last].clone(), state, (*cloud.log_evidences, *evidences))
    return advanced, float(ess[last]), num_nan


def _particles_wanted(filters: Filters, num_steps: int) -> int:
    """At least twice as many if the likelihood so far is noisy, so that beginning again stays rare."""
    count = filters.num_particles
    deviation = noise.noise_of([filters.bound.run(0, num_steps).log_likelihood.cpu() for _ in range(3)])
    if deviation <= noise.BEST:
        return count
    return min(noise.MOST, 2 * noise.enough(count, deviation))


def _rejuvenate(cloud: _Cloud, prior: Prior, filters: Filters, mover: Mover) -> _Cloud:
    """Resamples the parameters with their filters, and moves them."""
    assert cloud.state is not None
    mover.fit(cloud.points, cloud.log_weights)
    picks = resample(cloud.log_weights)
    points, state = (
        cloud.points[picks],
        at(cloud.state._replace(anchor=None), picks.to(cloud.state.ess.device)),
    )
    before, heights = points, prior.at(points) + state.log_likelihood.cpu()
    for _ in range(_MOST_MOVES):
        proposed, correction = mover.propose(points)
        filters.write(proposed.numpy())
        new = filters.bound.run(0, state.time + 1).state._replace(anchor=None)
        new_heights = prior.at(proposed) + new.log_likelihood.cpu()
        accepted = mover.decide(new_heights - heights + correction)
        points, heights = proposed.where(accepted[:, None], points), new_heights.where(accepted, heights)
        state = select(accepted.to(state.ess.device), new, state)
        if accepted.any() and mixing(before, points) >= _MIXED:
            break
    filters.write(points.numpy())
    return _Cloud(
        points, torch.full_like(cloud.log_weights, -math.log(len(points))), state, cloud.log_evidences
    )
