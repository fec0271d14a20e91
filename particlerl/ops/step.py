"""One filter step: reweight, normalise, resample where needed, gather."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.ops import soft
from particlerl.ops.checks import check_companion, check_count, check_log_weights, check_particles, spread
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors
from particlerl.ops.gather import constant_leaves, leaf_gradients
from particlerl.ops.methods import BAD_THRESHOLD, ORDERED_METHODS
from particlerl.ops.resample import draw


class Step(NamedTuple):
    """The result of `step`."""

    particles: Any
    """The particles after resampling, `[..., M, *event]`."""
    log_weights: Tensor
    """Their normalised log-weights, `[..., M]`: -log M in resampled rows, unless resampling is soft."""
    filtered_log_weights: Tensor
    """The normalised log-weights of the incoming particles, `[..., K]`. Use these for estimates."""
    log_evidence: Tensor
    """log Σ W_k exp(log_increments_k), with W the normalised incoming weights, `[...]`."""
    ess: Tensor
    """The effective sample size before resampling, `[...]`."""
    resampled: Tensor
    """Which rows were resampled, bool `[...]`."""
    ancestors: Tensor
    """int64 `[..., M]`; the identity in the other rows."""


def step(
    particles: Any,
    log_weights: Tensor,
    log_increments: Tensor | None = None,
    *,
    num_samples: int | None = None,
    method: str = "systematic",
    ess_threshold: float | Tensor = 0.5,
    gradient: str = "stop_gradient",
    alpha: float = 0.5,
    generator: torch.Generator | None = None,
    uniforms: Tensor | None = None,
) -> Step:
    """Adds `log_increments` to `log_weights`, both `[..., K]`, and resamples the rows whose ESS is low.

    `particles` is a tensor `[..., K, *event]`, a pytree of them, or None. A row is resampled, as by
    `resample`, if its ESS is below `ess_threshold` · K. The threshold is a number or a tensor `[...]`;
    1 means always and 0 never. If `num_samples`, M, differs from K, every row is resampled.

    With `gradient="stop_gradient"` (Ścibior and Wood, 2021) a new log-weight carries the gradient of its
    ancestor's, so that the gradient of the summed `log_evidence` converges to the true score. `"drop"` has
    the same values and less variance, but stays biased. `"soft"` (Karkus et al., 2018) is biased too. It
    draws from q = `alpha` W + (1 - `alpha`) U, with U uniform over the live particles; the new weights are
    W / q normalised, and the log of their mean is added to `log_evidence`, which keeps it unbiased.

    A log-weight of -inf stays -inf whatever its increment. A row with no mass has `log_evidence` -inf, ESS
    0 and gradient 0; a row with NaN or +inf has NaN. Neither is resampled, and other rows are unaffected.
    """
    shape = tuple(check_log_weights(log_weights))  # a plain tuple is quicker to slice
    batch, count = shape[:-1], shape[-1]
    if log_increments is not None:
        check_companion("log_increments", log_increments, shape, log_weights)
    leaves, rebuild = check_particles(particles, batch, count, "log_weights", log_weights)
    if gradient not in ("stop_gradient", "drop", "soft"):
        raise ValueError(f"gradient must be 'stop_gradient', 'drop' or 'soft', not {gradient!r}")
    if isinstance(ess_threshold, Tensor):
        thresholds, threshold = ess_threshold if ess_threshold.ndim else ess_threshold.expand(batch), 0.0
        check_companion("ess_threshold", thresholds, batch, log_weights)
    else:
        thresholds, threshold = None, check_threshold(ess_threshold)
    num_samples = count if num_samples is None else check_count("num_samples", num_samples, 1)
    if num_samples != count:
        thresholds, threshold = None, 1.0
    uniforms, seeds = draw(log_weights, num_samples, method, generator, uniforms)
    if gradient == "soft":
        options = uniforms, seeds, threshold, method, num_samples, False
        plain = Step(None, *_step(log_weights, log_increments, thresholds, *options))
        log_q, log_ratios = soft.mixture(plain.filtered_log_weights, plain.resampled, alpha)
        ancestors, *gathered = _step(log_q, None, None, uniforms, seeds, 1.0, *options[3:], *leaves)[5:]
        new_log_weights, log_mean = soft.correction(log_ratios, ancestors)
        return plain._replace(
            particles=rebuild(gathered),
            log_weights=new_log_weights.where(plain.resampled[..., None], plain.log_weights),
            log_evidence=plain.log_evidence + log_mean.where(plain.resampled, 0),
            ancestors=ancestors,
        )
    results = _step(
        log_weights,
        log_increments,
        thresholds,
        uniforms,
        seeds,
        threshold,
        method,
        num_samples,
        gradient == "stop_gradient",
        *leaves,
    )
    return Step(rebuild(results[6:]), *results[:6])


def check_threshold(threshold: Any) -> float:
    """Requires a number in [0, 1]."""
    if not isinstance(threshold, (float, Real)):
        raise TypeError(f"ess_threshold must be a number or a tensor, not {type(threshold).__name__}")
    if not 0 <= float(threshold) <= 1:
        raise ValueError(f"{BAD_THRESHOLD}, not {threshold}")
    return float(threshold)


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    log_weights, log_increments, _, _, _, _, method, _, ctx.stop_gradient = args[:9]
    needs = ctx.needs_input_grad
    ctx.ordered = method in ORDERED_METHODS
    ctx.has_increments = log_increments is not None
    ctx.weights_need_grad = needs[0] or needs[1]
    _, filtered, _, ess, resampled, ancestors = results[:6]
    ctx.save_for_backward(
        filtered, ess, resampled, ancestors, log_weights if needs[0] and ctx.has_increments else None
    )
    constants = results[4:6] if ctx.weights_need_grad else results[:6]
    ctx.mark_non_differentiable(*constants, *constant_leaves(needs[9:], results[6:]))


def _backward(ctx: Any, saved: Sequence[Any], grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    filtered, ess, resampled, ancestors, log_weights = saved
    grad_new, grad_filtered, grad_evidence, grad_ess = grads[:4]
    leaf_grads = grads[6:]
    if not ctx.weights_need_grad:
        return *[None] * 9, *leaf_gradients(ancestors, filtered.shape[-1], ctx.ordered, leaf_grads)
    if not ctx.has_increments:
        grad_evidence = None  # the evidence is then the constant 0
    if grad_evidence is None:
        log_weights = None
    results = _step_backward(
        filtered,
        ess,
        resampled,
        ancestors,
        log_weights,
        grad_new,
        grad_filtered,
        grad_evidence,
        grad_ess,
        ctx.stop_gradient,
        ctx.ordered,
        *[grad for grad in leaf_grads if grad is not None],
    )
    last = 0 if log_weights is None else 1
    grad_increments = results[0] if ctx.has_increments else None
    return results[last], grad_increments, *[None] * 7, *spread(results[last + 1 :], leaf_grads)


_step = Op(
    "step",
    "Tensor log_weights, Tensor? log_increments, Tensor? thresholds, Tensor? uniforms, Tensor? seeds, "
    "float threshold, str method, SymInt num_samples, bool stop_gradient, Tensor[] leaves",
    Gradient(_setup, _backward),
)
_step_backward = Op(
    "step_backward",
    "Tensor filtered, Tensor ess, Tensor resampled, Tensor ancestors, Tensor? log_weights, "
    "Tensor? grad_log_weights, Tensor? grad_filtered, Tensor? grad_log_evidence, Tensor? grad_ess, "
    "bool stop_gradient, bool ordered, Tensor[] grads",
    FIRST_ORDER_ONLY,
)
