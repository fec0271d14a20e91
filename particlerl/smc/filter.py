"""The particle filter: bootstrap, guided or auxiliary, as the model's methods allow."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from particlerl.ops.checks import check_count, generator_option
from particlerl.ops.paths import stack_steps
from particlerl.ops.private import sequence_number
from particlerl.ops.step import Step, check_threshold, step
from particlerl.smc import compiled
from particlerl.smc.context import can_read, drawing_from, surely_finite, tracing
from particlerl.smc.missing import heaviest, may_be_missing
from particlerl.smc.model import Habits, Model, check_model
from particlerl.smc.rules import Rules, Seen, without_dead
from particlerl.smc.score import guide_objective
from particlerl.smc.shield import shield
from particlerl.smc.state import Estimate, History, Run, State, identity
from particlerl.smc.trees import at, named_leaves, select, tensors, total

# What each choice of gradient asks of resampling.
_GRADIENTS = {
    "score": "stop_gradient",
    "stop_gradient": "stop_gradient",
    "pathwise": "stop_gradient",
    "drop": "drop",
    "soft": "soft",
}


class _Parents(NamedTuple):
    """What a step moves on from. Before the first step there are no particles."""

    particles: Any = None
    log_weights: Tensor | None = None
    indices: Tensor | None = None
    log_ratio: Tensor | None = None
    """What the new weights owe to the way that these were chosen."""
    log_likelihood: Tensor | None = None


class ParticleFilter:
    """A batch of independent filters for one `Model`, each with `num_particles` particles.

    The estimate of the likelihood is unbiased, and its log is differentiable in the model's parameters.

    Under `gradient="score"`, a draw is a constant that contributes the gradient of its log-density (Fisher's
    identity), and a resampled weight carries its ancestor's gradient (Ścibior and Wood, 2021). These parts
    are differentiated along their paths instead: a tensor that the model computes or draws with `rsample`, a
    distribution with no density, a transition whose support moves with a parameter, and a `Normal` whose
    noise is 0 or lost in the rounding of its mean. A proposal's own parameters get the gradient that lessens
    the weights' variance. It is of order 1 / K, so use an optimiser such as Adam.

    The backward pass raises `ValueError` for a parameter that acts through a draw that is not
    reparameterised, and under `"score"` through a jump or through an observation's bound at which the density
    does not fade. Draws and jumps are found by watching the model's torch calls. That does not happen under
    `torch.compile`, takes `detach` and `item` as meant, and takes `atan2` as continuous.

    An eager step costs tens of microseconds of Python at any size, so compile or batch small filters. Torch's
    validation reads every particle. Unless under `torch.no_grad()`, each step waits for a GPU to learn
    whether its observation is missing, and where it cannot ask (under `torch.compile`, `torch.func` or a CUDA
    graph) it calls `transition` and `observation` twice. `update` and `run` work with `torch.compile`, which
    unrolls the series.

    Args:
        model: See `Model`.
        num_particles: K, for each filter.
        batch_shape: Counts the filters: one for each series, or for each draw of the parameters.
        method: The resampling scheme. It is as in `step`, and so are `ess_threshold` and `alpha`.
        gradient: `"score"`, of which `"stop_gradient"` is another name, converges to the true score.
            `"pathwise"` differentiates through the draws, and so do `"drop"` and `"soft"`, as in `step`.
        generator: The source of every draw, the model's own included. Its state is lent to torch's default
            generator meanwhile, so other threads must not draw at the same time.
        compile: Makes `run` trace the model once and filter the whole series in one native call. A model that
            cannot be compiled raises `CompileError`, which names its line.
    """

    def __init__(
        self,
        model: Model,
        num_particles: int,
        *,
        batch_shape: Sequence[int] = (),
        method: str = "systematic",
        ess_threshold: float | Tensor = 0.5,
        gradient: str = "score",
        alpha: float = 0.5,
        generator: torch.Generator | None = None,
        compile: bool = False,
    ) -> None:
        check_model(model)
        self.model: Any = model
        self.batch_shape = check_batch_shape(batch_shape)
        self.num_particles = check_count("num_particles", num_particles, 1)
        if not isinstance(ess_threshold, Tensor):
            check_threshold(ess_threshold)
        if gradient not in _GRADIENTS:
            raise ValueError(f"gradient must be 'score', 'pathwise', 'drop' or 'soft', not {gradient!r}")
        generator_option(generator)
        self.method, self.ess_threshold, self.gradient, self.alpha = method, ess_threshold, gradient, alpha
        self.generator, self.compile = generator, compile
        self._habits = Habits()

    def run(
        self,
        observations: Any,
        state: State | None = None,
        *,
        summarize: Callable[[State], Any] | None = None,
        history: bool = False,
    ) -> Run:
        """Calls `update` on each of `observations` `[T, *batch, *event]`, starting from `state` if given.

        `observations` may be a pytree, or the number of steps for a model that weighs without any.
        `summarize` maps each state to a pytree of tensors to keep, such as `State.mean`. `history` keeps
        what the smoothers need. Otherwise memory is flat in T, unless a gradient is being recorded.
        """
        count_steps(observations)
        check_state(state)
        if self.compile:
            return compiled.run(self, observations, state, summarize, history)
        return self.run_eagerly(observations, state, summarize, history)

    def run_eagerly(
        self, observations: Any, state: State | None, summarize: Callable[[State], Any] | None, history: bool
    ) -> Run:
        """`run`, as a loop in Python."""
        summaries, steps = [], []
        for index in range(count_steps(observations)):
            state = self.update(state, observation_at(observations, index))
            if summarize is not None:
                summaries.append(summarize(state))
            if history:
                steps.append((state.filtered_particles, state.filtered_log_weights, state.parents))
        assert state is not None
        times = range(state.time + 1 - len(steps), state.time + 1)
        return Run(
            state.log_likelihood,
            state,
            stack_steps(summaries) if summaries else None,
            History(times, *stack_steps(steps)) if steps else None,
        )

    def estimate(self, observations: Any, num_runs: int = 10) -> Estimate:
        """The log-likelihood from `num_runs` independent runs, with its standard error and no gradient."""
        num_runs = check_count("num_runs", num_runs, 2)
        with torch.no_grad():
            return average_runs(torch.stack([self.run(observations)[0] for _ in range(num_runs)], -1))

    def update(self, state: State | None, observation: Any) -> State:
        """The state after one more observation `[*batch, *event]`. The first call takes None.

        A batch axis of size 1 shares the observation among filters. NaN means missing: the particles move by
        the transition, are not resampled, and the likelihood is unchanged. So the last state of a series that
        is padded with NaN is a forecast. Particles that overflow meanwhile stop, and affect no likelihood or
        gradient. An observation may be partly missing under `Independent`, but not under a joint distribution
        such as `MultivariateNormal`.

        A filter that meets an impossible observation has log-likelihood -inf from then on, with the step in
        `State.died_at`, and leaves the others alone.
        """
        check_state(state)
        if observation is not None:
            _check_leaves("observation", observation)
        if self.generator is None:
            return self._update(state, observation)
        with drawing_from(self.generator):
            return self._update(state, observation)

    def rules(self, observation: Any, traced: bool = False) -> Rules:
        """The model's part in a step, at the precision of `observation`."""
        wide = any([leaf.dtype is torch.float64 for leaf in tensors(observation)])
        shape = (*self.batch_shape, self.num_particles)
        return Rules(self.model, shape, wide, self.gradient, self._habits, traced)

    def _update(self, state: State | None, observation: Any) -> State:
        time, rules = 0 if state is None else state.time + 1, self.rules(observation)
        since = 0 if tracing() else sequence_number()
        seen, threshold = self._see(rules, state, observation)
        parents = self._choose_parents(rules, time, state, seen, threshold)
        move = rules.propose(time, parents.particles, seen)
        x, increments = rules.weigh(time, move.particles, seen, total([move.log_ratio, parents.log_ratio]))
        # An auxiliary filter resamples only once it has seen the next observation.
        out = self._resample(x, parents.log_weights, increments, 0.0 if rules.auxiliary else threshold)
        evidence = _evidence(out, seen, move.log_guide)
        recorded = [result for result in (evidence, *tensors(x)) if result.requires_grad]
        if recorded and can_read(evidence):  # noqa: SIM102
            if not (rules.smooth and seen.gap is None and surely_finite(increments)):
                shield(recorded, since)
        return _next_state(time, state, parents, seen, x, out, evidence)

    def _see(self, rules: Rules, state: State | None, observation: Any) -> tuple[Seen, float | Tensor]:
        """The observation with its gaps, and the threshold for resampling."""
        if not may_be_missing(observation):
            return rules.see(observation, False), self.ess_threshold
        anchor = None
        # Where every step is treated as a gap, an anchor would slow them all: only a gradient is worth it.
        if state is not None and (can_read(state.log_weights) or torch.is_grad_enabled()):
            anchor = state.anchor
            if anchor is None:
                anchor = heaviest(state.filtered_particles, state.filtered_log_weights)
        seen = rules.see(observation, True, anchor)
        assert seen.gap is not None
        return seen, seen.gap.pause(self.ess_threshold, self.batch_shape)

    def _choose_parents(
        self, rules: Rules, time: int, state: State | None, seen: Seen, threshold: float | Tensor
    ) -> _Parents:
        """The last step's particles, which an auxiliary filter resamples in view of the observation."""
        if state is not None:
            if state.log_weights.shape != rules.shape:
                raise ValueError(
                    f"state has weights {list(state.log_weights.shape)}, but the filter {list(rules.shape)}"
                )
            rules.recording = time == 1 or _learns(self.model, state)
            x = without_dead(state.particles, state.log_weights)
            parents = _Parents(x, state.log_weights, state.ancestors, None, state.log_likelihood)
        elif rules.early:
            start = rules.start(seen.y)
            parents = _Parents(start.particles, log_ratio=start.log_ratio)
        else:
            return _Parents()
        rules.live = parents.log_weights
        if not rules.auxiliary:
            return parents
        favour = rules.look_ahead(time, parents.particles, seen)
        increments = favour if parents.log_ratio is None else favour + parents.log_ratio
        out = self._resample((parents.particles, favour), parents.log_weights, increments, threshold)
        (x, favour), rules.live = out.particles, out.log_weights
        log_likelihood = total([parents.log_likelihood, out.log_evidence.double()])
        return _Parents(x, out.log_weights, None if state is None else out.ancestors, -favour, log_likelihood)

    def _resample(
        self, particles: Any, log_weights: Tensor | None, increments: Tensor, threshold: float | Tensor
    ) -> Step:
        return step(
            particles,
            torch.zeros(increments.shape, device=increments.device) if log_weights is None else log_weights,
            increments,
            method=self.method,
            ess_threshold=threshold,
            gradient=_GRADIENTS[self.gradient],
            alpha=self.alpha,
        )


def _learns(model: Any, state: State) -> bool:
    """Whether a gradient is being recorded, or the model holds a parameter that may come into play later."""
    if state.log_likelihood.requires_grad or any([x.requires_grad for x in tensors(state.particles)]):
        return True
    if is_compiling() or not torch.is_grad_enabled():
        return False
    held = model.parameters() if isinstance(model, nn.Module) else getattr(model, "__dict__", {}).values()
    return any(isinstance(x, Tensor) and x.requires_grad for x in held)


def _evidence(out: Step, seen: Seen, log_guide: Tensor | None) -> Tensor:
    """The step's share of the log-likelihood, with the gradient that is due to it."""
    evidence = out.log_evidence
    if seen.gap is not None and evidence.requires_grad:
        # Without an observation it is the mean score of the draws, which is pure noise.
        evidence = evidence.detach().where(seen.gap.blind[..., 0], evidence)
    return evidence if log_guide is None else evidence + guide_objective(log_guide, out.filtered_log_weights)


def _next_state(
    time: int, state: State | None, parents: _Parents, seen: Seen, x: Any, out: Step, evidence: Tensor
) -> State:
    gap, particles, ancestors = seen.gap, out.particles, out.ancestors
    log_likelihood = (
        evidence.double() if parents.log_likelihood is None else parents.log_likelihood + evidence
    )
    died_at = ancestors.new_full(ancestors.shape[:-1], -1) if state is None else state.died_at
    if not surely_finite(log_likelihood):
        dead = ~(log_likelihood > -math.inf)
        died_at = died_at.to(dead.device).masked_fill(dead & (died_at < 0), time)
        if parents.particles is not None and can_read(dead):  # it stops, so that it cannot run away
            particles = select(dead[..., None], parents.particles, particles)
    anchored = gap is not None and gap.anchor is not None
    return State(
        time,
        log_likelihood,
        particles,
        out.log_weights,
        x,
        out.filtered_log_weights,
        out.ess,
        ancestors,
        identity(ancestors.shape, ancestors.device) if parents.indices is None else parents.indices,
        heaviest(gap.hide(x, gap.blind), out.filtered_log_weights) if gap is not None and anchored else None,
        died_at,
    )


def average_runs(runs: Tensor) -> Estimate:
    """From the log-likelihoods of independent runs, along the last axis."""
    count = runs.shape[-1]
    own = torch.eye(count, dtype=torch.bool, device=runs.device)
    without_each = runs[..., None, :].masked_fill(own, -math.inf).logsumexp(-1)
    error = ((without_each - without_each.mean(-1, keepdim=True)).square().mean(-1) * (count - 1)).sqrt()
    error = error.masked_fill((without_each == -math.inf).any(-1), math.inf)
    return Estimate(runs.logsumexp(-1) - math.log(count), error)


def check_batch_shape(batch_shape: Any) -> tuple[int, ...]:
    """Requires a sequence of sizes."""
    if not isinstance(batch_shape, Sequence):
        raise TypeError(f"batch_shape must be a tuple of integers, not {type(batch_shape).__name__}")
    return tuple(check_count("batch_shape", size, 0) for size in batch_shape)


def check_state(state: Any) -> None:
    """Requires None or a `State`."""
    if state is not None and not isinstance(state, State):
        raise TypeError(f"state must be None or a State, such as run.state, not {type(state).__name__}")


def count_steps(observations: Any) -> int:
    """Requires a pytree of tensors `[T, ...]`, or T itself, and returns T."""
    if isinstance(observations, int):
        return check_count("observations", observations, 1)
    _check_leaves("observations", observations)
    shapes = [list(leaf.shape) for leaf in tensors(observations)]
    if not shapes or any([not shape or not shape[0] or shape[0] != shapes[0][0] for shape in shapes]):
        found = shapes[0] if len(shapes) == 1 else shapes
        raise ValueError(f"observations must have shape [T, ...] with one T >= 1, not {found}")
    return shapes[0][0]


def observation_at(observations: Any, index: int) -> Any:
    """One step of what `run` takes."""
    return None if isinstance(observations, int) else at(observations, index)


def _check_leaves(name: str, tree: Any) -> None:
    for path, leaf in named_leaves(tree):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name}{path} must be a tensor, not {type(leaf).__name__}")
