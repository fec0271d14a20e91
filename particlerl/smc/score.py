"""Terms whose value is 0, and which carry the gradient that autograd would miss, or refuse it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Distribution, Gamma, Normal

from particlerl.ops.require import require
from particlerl.smc.anatomy import factor_of
from particlerl.smc.context import can_read
from particlerl.smc.distributions import log_prob

NO_SCORE = "a Normal with no noise has no score: return its mean, or use gradient='pathwise'"


def score(log_density: Tensor) -> Tensor:
    """log p - sg(log p). A draw that rounding has put outside its own support gets no gradient."""
    return (log_density - log_density.detach()).nan_to_num(0)


def held(distribution: Distribution, x: Tensor, traced: bool) -> tuple[Tensor, Tensor]:
    """A draw from `distribution` as a constant, and its score (Fisher's identity).

    Noise that is lost in the rounding of its mean has no score, so those elements stay reparameterised.
    """
    factor, constant = factor_of(distribution), x.detach()
    if type(factor) is Normal:
        scale = factor.scale.detach()
        faint = scale <= 2 * torch.finfo(x.dtype).eps * factor.loc.detach().abs()
        if not can_read(x):
            require(~faint if traced else scale != 0, NO_SCORE)
        elif faint.any():
            terms = log_prob(distribution, constant.masked_fill(faint, torch.nan), skip_nan=True)
            return x.where(faint, constant), score(terms)
    terms = log_prob(distribution, constant)
    if (clamped := _clamped(factor, constant)) is not None:
        terms = terms + (clamped.flatten(terms.ndim).sum(-1) if clamped.ndim > terms.ndim else clamped)
    return constant, score(terms)


def _clamped(factor: Any, x: Tensor) -> Tensor | None:
    """What turns the log-density of a draw that was clamped to its range into the log of the mass beyond.

    A small concentration c puts much of the mass there. The density goes as x^(c - 1), so that is -log c.
    """
    if isinstance(factor, Beta):
        a, b, limits = factor.concentration1, factor.concentration0, torch.finfo(factor.concentration1.dtype)
        # The last number below 1 stands for all that are up to 1.5 times as far from it.
        top = (b * math.log(1.5) - b.log()).where(x >= 1 - limits.eps / 2, 0)
        return top - a.where(x <= limits.tiny, 1).log()
    if isinstance(factor, (Gamma, Dirichlet)):
        c, least = (
            factor.concentration,
            x * factor.rate.detach().clamp(max=1) if isinstance(factor, Gamma) else x,
        )
        return -c.where(least <= 1.001 * torch.finfo(c.dtype).tiny, 1).log()
    return None


def guide_objective(log_guide: Tensor, log_weights: Tensor) -> Tensor:
    """0 `[*batch]`, with the gradient that trains a guide whose draws are constants.

    The log of a step's evidence is low by half its relative variance, E_q[w²] / 2K, in the mean. Since
    -∇E_q[w²] = E_q[w² ∇log q], it gains from ½ Σ W_k² ∇log q(x_k). That is of order 1 / K, so a parameter
    that the guide shares with the model still gets the true score. E_q[∇log q] = 0 allows the baseline.
    """
    squares = (2 * log_weights.detach()).exp().nan_to_num(0)
    return ((squares - squares.mean(-1, keepdim=True)) * score(log_guide)).sum(-1) / 2


def refusal(sources: Sequence[Tensor], shape: tuple[int, ...], message: str) -> Tensor:
    """Zeros to add to the log-weights, which raise if their gradient is wanted in any of `sources`."""
    return _Refusal.apply(shape, message, *sources)


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(shape: tuple[int, ...], message: str, *sources: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=sources[0].device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.count = inputs[1], len(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        require(grad == 0, ctx.message)
        return (None,) * ctx.count
