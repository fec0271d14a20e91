"""What a filter returns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.ops.gather import gather
from particlerl.ops.normalize import normalize
from particlerl.ops.statistics import (
    weighted_circular_mean,
    weighted_covariance,
    weighted_mean,
    weighted_quantile,
    weighted_variance,
)


class State(NamedTuple):
    """A batch of filters after the observation at `time`. Particles and estimates may be pytrees.

    A move of your own is `state._replace(particles=...)`, or the same with `log_weights`. The filtered
    particles become the moved ones, so that the estimates follow.
    """

    time: int
    log_likelihood: Tensor
    """The estimate of log p(y_0, ..., y_t), `[*batch]`. It is float64, since it sums the whole series."""
    particles: Any
    """What the next update starts from, `[*batch, K, *event]`: resampled where that was needed."""
    log_weights: Tensor
    """Their normalised log-weights, `[*batch, K]`."""
    filtered_particles: Any
    """The particles before resampling, which give better estimates."""
    filtered_log_weights: Tensor
    """Their normalised log-weights."""
    ess: Tensor
    """Their effective sample size, `[*batch]`."""
    ancestors: Tensor
    """For each of `particles`, its index among `filtered_particles`."""
    parents: Tensor
    """For each of `filtered_particles`, the index of its parent among those of the previous state."""
    anchor: Any = None
    """Across a gap, each filter's heaviest particle at its last observation, `[*batch, 1, *event]`."""
    died_at: Tensor = torch.tensor(-1)
    """The step at which each filter's log-likelihood became -inf or NaN, or else -1; int64 `[*batch]`."""

    def mean(self) -> Any:
        """The filtered mean of x_t, `[*batch, *event]`."""
        return weighted_mean(self.filtered_particles, self.filtered_log_weights)

    def variance(self) -> Any:
        """The filtered variance of each element of x_t, `[*batch, *event]`."""
        return weighted_variance(self.filtered_particles, self.filtered_log_weights)

    def covariance(self) -> Any:
        """The filtered covariance of the elements of each leaf of x_t, `[*batch, *event, *event]`."""
        return weighted_covariance(self.filtered_particles, self.filtered_log_weights)

    def circular_mean(self, period: float = 2 * math.pi) -> Any:
        """The filtered mean of x_t as angles, as in `weighted_circular_mean`."""
        return weighted_circular_mean(self.filtered_particles, self.filtered_log_weights, period=period)

    def quantile(self, q: float | Sequence[float] | Tensor) -> Any:
        """The filtered quantiles of each element of x_t, as in `weighted_quantile`."""
        return weighted_quantile(self.filtered_particles, self.filtered_log_weights, q)


def _replace(state: State, /, **changes: Any) -> State:
    fields = state._asdict() | changes
    if changes.keys() & {"particles", "log_weights"} and not any(
        name.startswith("filtered") for name in changes
    ):
        normalized = normalize(fields["log_weights"])
        ancestors = fields["ancestors"]
        fields |= {
            "filtered_particles": fields["particles"],
            "filtered_log_weights": normalized.log_weights,
            "ess": normalized.ess,
            "parents": gather(fields["parents"], ancestors),
            "ancestors": identity(ancestors.shape, ancestors.device),
            "anchor": None,
        }
    return State(**fields)


State._replace = _replace  # type: ignore[method-assign, assignment]  # a named tuple's body may not define it


def identity(shape: Sequence[int], device: torch.device) -> Tensor:
    """Ancestors that leave every particle in its place."""
    return torch.arange(shape[-1], device=device).expand(shape).contiguous()


class History(NamedTuple):
    """Every step of a run, for the smoothers."""

    times: range
    particles: Any
    """The filtered particles, `[T, *batch, K, *event]`."""
    log_weights: Tensor
    """Their normalised log-weights, `[T, *batch, K]`."""
    parents: Tensor
    """The index of each one's parent in the step before, `[T, *batch, K]`."""


class Run(NamedTuple):
    """The result of `ParticleFilter.run`."""

    log_likelihood: Tensor
    """That of `state`."""
    state: State
    """After the last observation."""
    summaries: Any
    """The results of `summarize`, stacked along a first axis of time, or None."""
    history: History | None


class Estimate(NamedTuple):
    """The result of `ParticleFilter.estimate`. Both are `[*batch]`."""

    log_likelihood: Tensor
    """The log of the mean of the runs' likelihoods."""
    standard_error: Tensor
    """Its jackknife standard error."""
