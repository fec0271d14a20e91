"""Normalised log-weights, their log-sum and the effective sample size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy import ndarray
from torch import Tensor

from particlerl.ops.arrays import from_numpy
from particlerl.ops.checks import check_log_weights
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors


class Normalized(NamedTuple):
    """The result of `normalize`."""

    log_weights: Tensor
    """log W, `[..., K]`."""
    log_sum: Tensor
    """log Σ exp(input), `[...]`."""
    ess: Tensor
    """1 / Σ W², `[...]`."""


def normalize(log_weights: Tensor | ndarray) -> Normalized:
    """Normalises unnormalised log-weights `[..., K]` along the last axis. All results are differentiable.

    A log-weight of -inf stays -inf and gets gradient 0. A row with no mass has `log_sum` -inf and ESS 0;
    a row with NaN or +inf has NaN for both. Results are float32, or float64 for float64 input.
    A NumPy array in gives NumPy arrays out.
    """
    if isinstance(log_weights, ndarray):
        return Normalized._make(x.numpy()[()] for x in normalize(from_numpy("log_weights", log_weights)))
    check_log_weights(log_weights)
    return Normalized(*_normalize(log_weights))


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    ctx.save_for_backward(results[0], results[2])


def _backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Tensors:
    return _normalize_backward(*saved, *grads)


_normalize = Op("normalize", "Tensor log_weights", Gradient(_setup, _backward))
_normalize_backward = Op(
    "normalize_backward",
    "Tensor normalized, Tensor ess, Tensor? grad_normalized, Tensor? grad_log_sum, Tensor? grad_ess",
    FIRST_ORDER_ONLY,
)
