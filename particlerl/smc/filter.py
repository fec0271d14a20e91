"""The particle filter: bootstrap, guided or auxiliary, as the model's methods allow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from particlerl.ops.checks import check_companion, check_count, check_tensor
from particlerl.ops.paths import stack_steps
from particlerl.ops.statistics import weighted_mean, weighted_quantile, weighted_variance
from particlerl.ops.step import Step, check_threshold, step
from particlerl.smc.distributions import can_read, draw, feasible, log_prob, surely_equal
from particlerl.smc.missing import Gap, Move, find_gap, heaviest, select
from particlerl.smc.model import Model, broadcasts, checked


class State(NamedTuple):
    """A batch of filters after the observation at `time`."""

    time: int
    log_likelihood: Tensor
    """The estimate of log p(y_0, ..., y_t), `[*batch]`. It is float64, since it sums the whole series."""
    particles: Tensor
    """What the next update starts from, `[*batch, K, *event]`: resampled where that was needed."""
    log_weights: Tensor
    """Their normalised log-weights, `[*batch, K]`."""
    filtered_particles: Tensor
    """The particles before resampling, which give better estimates."""
    filtered_log_weights: Tensor
    """Their normalised log-weights."""
    ess: Tensor
    """Their effective sample size, `[*batch]`."""
    ancestors: Tensor
    """For each of `particles`, its index among `filtered_particles`."""
    parents: Tensor
    """For each of `filtered_particles`, the index of its parent among those of the previous state."""
    anchor: Tensor | None = None
    """Across a gap, each filter's heaviest particle at its last observation, `[*batch, 1, *event]`."""

    def mean(self) -> Tensor:
        """The filtered mean of x_t, `[*batch, *event]`."""
        return weighted_mean(self.filtered_particles, self.filtered_log_weights)

    def variance(self) -> Tensor:
        """The filtered variance of each element of x_t, `[*batch, *event]`."""
        return weighted_variance(self.filtered_particles, self.filtered_log_weights)

    def quantile(self, q: float | Sequence[float] | Tensor) -> Tensor:
        """The filtered quantiles of each element of x_t, as in `weighted_quantile`."""
        return weighted_quantile(self.filtered_particles, self.filtered_log_weights, q)


class History(NamedTuple):
    """Every step of a run, for the smoothers."""

    times: range
    particles: Tensor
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


class ParticleFilter:
    """A batch of independent filters for one `Model`, each with `num_particles` particles.

    `batch_shape` counts the filters: one for each series, or for each draw of the parameters. The other
    keywords are those of `step`. Randomness comes from torch's default generator. The estimate of the
    likelihood is unbiased, and its log is differentiable in the model's parameters.
    """

    def __init__(
        self,
        model: Model,
        num_particles: int,
        *,
        batch_shape: Sequence[int] = (),
        method: str = "systematic",
        ess_threshold: float | Tensor = 0.5,
        gradient: str = "stop_gradient",
        alpha: float = 0.5,
    ) -> None:
        for name in "initial", "transition", "observation":
            if not callable(getattr(model, name, None)):
                raise TypeError(f"model must have a method {name}")
        if not isinstance(batch_shape, Sequence):
            raise TypeError(f"batch_shape must be a tuple of integers, not {type(batch_shape).__name__}")
        self.model: Any = model
        self.batch_shape = tuple(check_count("batch_shape", size, 0) for size in batch_shape)
        self.num_particles = check_count("num_particles", num_particles, 1)
        if not isinstance(ess_threshold, Tensor):
            check_threshold(ess_threshold)
        self.method, self.ess_threshold, self.gradient, self.alpha = method, ess_threshold, gradient, alpha

    def run(
        self,
        observations: Tensor,
        state: State | None = None,
        *,
        summarize: Callable[[State], Any] | None = None,
        history: bool = False,
    ) -> Run:
        """Calls `update` on each of `observations` `[T, *batch, *event]`, starting from `state` if given.

        `summarize` maps each state to a pytree of tensors to keep, such as `State.mean`. `history` keeps
        what the smoothers need. Otherwise memory is flat in T, unless a gradient is being recorded.
        """
        check_tensor("observations", observations)
        if not observations.ndim or not len(observations):
            raise ValueError(
                f"observations must have shape [T, ...] with T >= 1, not {list(observations.shape)}"
            )
        summaries, steps = [], []
        for index in range(len(observations)):
            state = self.update(state, observations[index])
            if summarize is not None:
                summaries.append(summarize(state))
            if history:
                steps.append((state.filtered_particles, state.filtered_log_weights, state.parents))
        assert state is not None
        return Run(
            state.log_likelihood,
            state,
            stack_steps(summaries) if summaries else None,
            History(range(state.time + 1 - len(steps), state.time + 1), *stack_steps(steps))
            if steps
            else None,
        )

    def update(self, state: State | None, observation: Tensor) -> State:
        """The state after one more observation `[*batch, *event]`. The first call takes None.

        A batch axis of size 1 shares the observation among filters. NaN means missing: the particles move
        by the transition, and the likelihood is unchanged. An observation whose distribution is `Independent`
        may be partly missing. A filter that meets an impossible observation has log-likelihood -inf from
        then on, and leaves the others alone.
        """
        if state is not None and not isinstance(state, State):
            raise TypeError(f"state must be None or a State, such as run.state, not {type(state).__name__}")
        model, shape = self.model, (*self.batch_shape, self.num_particles)
        time = 0 if state is None else state.time + 1
        y = self._with_particle_axis(observation)
        proposal = getattr(model, "initial_proposal" if state is None else "proposal", None)
        look_ahead = getattr(model, "look_ahead", None)
        gap, threshold, hint = None, self.ess_threshold, y
        if not surely_equal(y, y):
            gap = find_gap(y, len(shape) - 1, _anchor(state, y))
            threshold = gap.pause(threshold, self.batch_shape)
            if proposal is not None or look_ahead is not None:
                hint = self._stand_in(time, state, gap, y).where(gap.nan, y)

        if state is None:
            one = (*self.batch_shape, 1)
            prior = checked("initial", model.initial(), one)
            guide = None if proposal is None else checked("initial_proposal", proposal(hint), one)
            x, log_ratio = _move(prior, guide, gap, shape)
            log_weights = torch.zeros(shape, device=x.device)
            parents = torch.arange(shape[-1], device=x.device).expand(shape).contiguous()
            log_likelihood = log_weights.new_zeros(self.batch_shape, dtype=torch.float64)
        else:
            x, log_weights, parents, log_likelihood = (
                state.particles, state.log_weights, state.ancestors, state.log_likelihood
            )  # fmt: skip
            if log_weights.shape != shape:
                raise ValueError(f"state has weights {list(log_weights.shape)}, but the filter {list(shape)}")
            if look_ahead is not None:
                favour = look_ahead(time, x if gap is None else gap.hide(x, ~gap.whole), hint)
                check_companion("model.look_ahead", favour, shape, log_weights)
                favour = favour if gap is None else favour.where(gap.whole, 0)
                out = self._step((x, favour), log_weights, favour, threshold)
                (x, favour), log_weights, parents = out.particles, out.log_weights, out.ancestors
                log_likelihood = log_likelihood + out.log_evidence

            def move(x: Tensor) -> Move:
                prior = checked("transition", model.transition(time, x), shape)
                if proposal is None:
                    return _move(prior, None, gap, shape)
                guide = proposal(time, x if gap is None else gap.hide(x, ~gap.whole), hint)
                return _move(prior, checked("proposal", guide, shape), gap, shape)

            x, log_ratio = move(x) if gap is None else gap.move(move, x)
            if look_ahead is not None:
                log_ratio = -favour if log_ratio is None else log_ratio - favour

        scored = x if gap is None else gap.hide(x, gap.blind)
        increments = log_prob(self._observation(time, scored, y), y, skip_nan=gap is not None)
        increments = increments if log_ratio is None else increments + log_ratio
        increments = increments if increments.shape == shape else increments.expand(shape)
        # An auxiliary filter resamples only once it has seen the next observation.
        out = self._step(x, log_weights, increments, threshold if look_ahead is None else 0.0)
        return State(
            time,
            log_likelihood + out.log_evidence,
            out.particles,
            out.log_weights,
            x,
            out.filtered_log_weights,
            out.ess,
            out.ancestors,
            parents,
            None if gap is None or gap.anchor is None else heaviest(scored, out.filtered_log_weights),
        )

    def _step(
        self, particles: Any, log_weights: Tensor, increments: Tensor, threshold: float | Tensor
    ) -> Step:
        return step(
            particles,
            log_weights,
            increments,
            method=self.method,
            ess_threshold=threshold,
            gradient=self.gradient,
            alpha=self.alpha,
        )

    def _with_particle_axis(self, observation: Tensor) -> Tensor:
        check_tensor("observation", observation)
        batch = self.batch_shape
        if batch and not broadcasts(observation.shape[: len(batch)], batch):
            raise ValueError(
                f"an observation has shape {list(observation.shape)}, but must start with the filter's "
                f"batch_shape {list(batch)}: add axes of size 1 to share it among filters"
            )
        return observation.unsqueeze(len(batch))

    def _observation(self, time: int, x: Tensor, y: Tensor) -> Distribution:
        rank = len(self.batch_shape) + 1
        distribution = checked("observation", self.model.observation(time, x), x.shape[:rank])
        if distribution.event_shape != y.shape[rank:]:
            raise ValueError(
                f"an observation has shape {list(y.shape[rank:])} after the filter's batch_shape "
                f"{list(self.batch_shape)}, but model.observation has events {list(distribution.event_shape)}"
            )
        return distribution

    def _stand_in(self, time: int, state: State | None, gap: Gap, y: Tensor) -> Tensor:
        """A possible observation, to show the proposal and the look-ahead in place of NaN."""
        one = (*self.batch_shape, 1)
        if state is None:
            x = draw(checked("initial", self.model.initial(), one), one)
        else:
            x = state.particles.narrow(len(one) - 1, 0, 1) if gap.anchor is None else gap.anchor
        return feasible(self._observation(time, x, y), y)


def _anchor(state: State | None, y: Tensor) -> Tensor | None:
    """None where every step is treated as a gap, unless a gradient is at stake: it would slow them all."""
    if state is None or not (can_read(y) or torch.is_grad_enabled()):
        return None
    if state.anchor is not None:
        return state.anchor
    return heaviest(state.filtered_particles, state.filtered_log_weights)


def _move(prior: Distribution, guide: Distribution | None, gap: Gap | None, shape: tuple[int, ...]) -> Move:
    """Draws from the guide, but from the prior if there is none or a filter's observation is not whole.

    A draw that cannot be reparameterised passes its gradient through the weight instead, as p / stop(q).
    """
    has_density = type(prior).log_prob is not Distribution.log_prob
    needs_score = not prior.has_rsample and has_density and torch.is_grad_enabled()
    if guide is None:
        x = draw(prior, shape)
        if not needs_score:
            return x, None
        log_p = log_prob(prior, x)
        return x, log_p - log_p.detach()
    if guide.event_shape != prior.event_shape:
        raise ValueError(
            f"the proposal has event shape {list(guide.event_shape)}, but the state {list(prior.event_shape)}"
        )
    x = draw(guide, shape)
    log_q = log_prob(guide, x)
    log_q = log_q if guide.has_rsample else log_q.detach()
    if gap is None:
        return x, log_prob(prior, x) - log_q
    x = select(gap.whole, x, draw(prior, shape))
    log_p = log_prob(prior, x)
    return x, (log_p - log_q).where(gap.whole, log_p - log_p.detach() if needs_score else 0)
