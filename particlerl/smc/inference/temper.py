"""Adaptive, waste-free tempering (Dau and Chopin, 2022), for a likelihood that can be computed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from particlerl.ops.checks import check_count, check_float
from particlerl.ops.normalize import normalize
from particlerl.ops.resample import resample
from particlerl.smc.inference.moves import Mover, largest_power, mixing
from particlerl.smc.inference.results import Population
from particlerl.smc.inference.session import mixes, progress_bar, session, warn
from particlerl.smc.inference.space import Prior

_CHAIN_LENGTH, _MOST_ROUNDS = 8, 12
_MIXED, _MOST_MOVES = 0.4, 30
"""A chain's state is kept once it has lost this much correlation with the last, or after so many moves."""
_EASY = 0.5
"""If this share of independent proposals is accepted, the target is nearly Gaussian and easy to follow."""


@dataclass(repr=False)
class Tempered(Population):
    """The result of `temper`."""

    temperatures: list[float]
    """The powers of the likelihood that it went through. The last is 1 unless it was interrupted."""


class _Cloud(NamedTuple):
    points: Tensor
    log_prior: Tensor
    log_likelihood: Tensor

    def where(self, chosen: Tensor, other: "_Cloud") -> "_Cloud":
        """As `Tensor.where`. Going through a pytree would take a fifth of a move's time."""
        return _Cloud(
            self.points.where(chosen[:, None], other.points),
            self.log_prior.where(chosen, other.log_prior),
            self.log_likelihood.where(chosen, other.log_likelihood),
        )

    def features(self) -> Tensor:
        """What a chain must forget. The likelihood is a slow direction where the coordinates show none."""
        return torch.cat([self.points, self.log_likelihood[:, None]], -1)


def temper(
    log_likelihood: Callable[..., Tensor],
    prior: Mapping[str, Distribution],
    num_particles: int = 2000,
    *,
    seed: int | None = None,
    progress: bool = True,
) -> Tempered:
    """Samples a posterior and estimates its evidence, by raising the likelihood to a growing power.

    Each power is the largest that keeps half the effective sample size, or an eighth while the target is
    nearly Gaussian. The particles are then replaced by all the states of short Markov chains that start from
    an eighth as many. Their proposals are fitted to the particles, and range from independent draws to a
    random walk as the acceptance rate demands. Chains that still drift are run again at the same power. The
    evidence comes from bridge sampling between the last proposal and the posterior where the two overlap
    well, and otherwise from the stages' mean weights.

    It suits up to a few dozen coordinates. Beyond that, or in a funnel, raise `num_particles` until the
    evidence stops changing. Ctrl-C returns the last power reached.

    Args:
        log_likelihood: Takes each parameter by name as `[N, *shape]`, for any N, in the prior's dtype and on
            its device, and returns `[N]`. It needs no gradient. It may be -inf, and NaN counts as that.
        prior: As in `pmmh`, and so are `seed` and `progress`.
        num_particles: The number of draws, at least 16.
    """
    space, count = Prior(prior), check_count("num_particles", num_particles, 2 * _CHAIN_LENGTH)
    with torch.random.fork_rng([]):
        example = next(iter(space.draw_values(1).values()))
    target, mover = _Target(log_likelihood, space, example.dtype), Mover(space.size, 1e-6)
    with session(seed, example.device):
        cloud = target.in_pieces(space.draw(count))
        if not (cloud.log_likelihood > -math.inf).any():
            raise ValueError("log_likelihood is -inf or NaN at every draw from the prior")
        probe, likeliest = replace(target), cloud.points[cloud.log_likelihood.topk(2).indices]
        if mixes(lambda points: probe(points).log_likelihood, likeliest[0], likeliest[1], example.device):
            raise ValueError(
                "log_likelihood mixes the particles. Each parameter is [N, *shape]: reduce and index only "
                "its last axes, as in w.sum(-1) and w[:, 0]"
            )
        temperatures, log_evidence, variance, trusted, kept = [0.0], 0.0, 0.0, True, 1 / 2
        with progress_bar("temper", 1, progress, bar_format="{l_bar}{bar}| {elapsed}") as bar:
            while temperatures[-1] < 1:
                left, possible = 1 - temperatures[-1], float((cloud.log_likelihood > -math.inf).sum())
                rise = largest_power(cloud.log_likelihood, possible * kept, left)
                log_weights, log_sum, ess = normalize(rise * cloud.log_likelihood)
                temperature = 1.0 if rise == left else temperatures[-1] + rise
                cloud, settled = _rejuvenate(cloud, log_weights, temperature, target, mover)
                log_evidence, trusted = log_evidence + float(log_sum) - math.log(count), trusted and settled
                temperatures.append(temperature)
                variance += count / float(ess) - 1
                kept = 1 / _CHAIN_LENGTH if mover.step == 1 and mover.acceptance_rate > _EASY else 1 / 2
                bar.update(rise)
            log_evidence = _bridged(log_evidence, variance, cloud, target, mover)
    if target.num_nan:
        warn(f"log_likelihood was NaN {target.num_nan} times, which counted as a likelihood of 0")
    if not trusted:
        warn(
            "the particles mixed poorly at some temperature: the posterior may have separate modes or a "
            "narrow ridge. Raise num_particles, and compare the evidence between seeds"
        )
    log_weights = cloud.log_prior.new_full((count,), -math.log(count))
    samples = space.values(cloud.points, example.dtype)
    return Tempered(samples, log_weights, log_weights.new_tensor(log_evidence), temperatures, problem=None)


@dataclass
class _Target:
    function: Callable[..., Tensor]
    prior: Prior
    dtype: torch.dtype
    num_nan: int = 0

    def __call__(self, points: Tensor) -> _Cloud:
        log_prior, found = self.prior.at(points), self.function(**self.prior.values(points, self.dtype))
        check_float("the result of log_likelihood", found)
        if found.shape != log_prior.shape:
            raise ValueError(
                f"log_likelihood must return one value for each particle, {list(log_prior.shape)}, "
                f"not {list(found.shape)}: sum over the data"
            )
        found = found.to(log_prior)
        if not found.max() < math.inf:
            found = found.where(log_prior > -math.inf, -math.inf)
            if (found == math.inf).any():
                raise ValueError("log_likelihood returned +inf")
            self.num_nan += int(found.isnan().sum())
            found = found.where(found == found, -math.inf)
        return _Cloud(points, log_prior, found)

    def in_pieces(self, points: Tensor) -> _Cloud:
        """So that no call is larger than those of the chains."""
        return _joined([self(piece) for piece in points.chunk(_CHAIN_LENGTH)])


def _rejuvenate(
    cloud: _Cloud, log_weights: Tensor, temperature: float, target: _Target, mover: Mover
) -> tuple[_Cloud, bool]:
    """As many equally weighted particles, and whether they can be trusted.

    Chains that start in their target law have no drift. Where they do, the particles have fallen behind the
    temperature, and are moved again.
    """
    count = len(log_weights)
    for _ in range(_MOST_ROUNDS):
        mover.fit(cloud.points, log_weights)
        picks = resample(log_weights, math.ceil(count / _CHAIN_LENGTH))
        links, mixed = [_Cloud(*[x[picks] for x in cloud])], 0.0
        for _ in range(_CHAIN_LENGTH):
            link, mixed = _next_link(links[-1], temperature, target, mover)
            links.append(link)
        cloud, log_weights = _Cloud(*[x[-count:] for x in _joined(links[1:])]), torch.zeros_like(log_weights)
        drift = links[-1].features() - links[0].features()
        if not (drift.mean(0).abs() > 3.5 * drift.std(0) / math.sqrt(len(drift))).any():
            return cloud, mixed > _MIXED / 10
    return cloud, False


def _next_link(current: _Cloud, temperature: float, target: _Target, mover: Mover) -> tuple[_Cloud, float]:
    """The next states of the chains that are worth keeping, and their `mixing` with the last."""
    before = current.features()
    for _ in range(_MOST_MOVES):
        points, correction = mover.propose(current.points)
        new = target(points)
        gain = temperature * (new.log_likelihood - current.log_likelihood)
        accepted = mover.decide(gain + new.log_prior - current.log_prior + correction)
        current = new.where(accepted, current)
        if (mixed := mixing(before, current.features())) >= _MIXED:
            break
    return current, mixed


def _bridged(log_evidence: float, variance: float, cloud: _Cloud, target: _Target, mover: Mover) -> float:
    """The evidence by bridge sampling (Meng and Wong, 1996) from the last proposal, if that is more precise.

    The stages' estimate has a relative variance of at least `variance` / N. The bridge's is about
    2 (1 / overlap - 1) / N, which is far less for a posterior that the proposal resembles.
    """
    posterior, fitted = [
        each.log_prior + each.log_likelihood - mover.log_density(each.points)
        for each in (cloud, target.in_pieces(mover.draw(len(cloud.points))))
    ]
    bridged = log_evidence
    for _ in range(30):
        overlap = 2 * float((fitted - bridged).sigmoid().mean())
        reverse = 2 * float((bridged - posterior).sigmoid().mean())
        if not overlap * reverse > 0:
            return log_evidence
        bridged += math.log(overlap / reverse)
    return bridged if 2 * (1 / overlap - 1) < max(1, variance) else log_evidence


def _joined(clouds: list[_Cloud]) -> _Cloud:
    return _Cloud(*map(torch.cat, zip(*clouds, strict=True)))
