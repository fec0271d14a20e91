"""The back-end interface: each function's arguments, and its results, allocated but not filled.

Native back ends fill these tensors, and `torch.compile` uses the same functions as fakes, so the two cannot
drift apart. Arguments have passed the public checks, but may have any strides and any floating dtype.
`backends/reference.py` specifies the values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OPERANDS = {
    "normal": ("value", "mean", "std"),
    "bernoulli": ("value", "logits"),
    "proposal": ("q_mean", "q_std", "p_mean", "p_std", "noise"),
}
"""The arguments of each kind of density."""

LAWS = {"binomial": ("count", "probability"), "poisson": ("rate",), "gamma": ("concentration",)}
"""The parameters of each law that `sample` draws from."""


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any tensor has it, otherwise float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def _empty(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    # Separate sizes parse fastest, and these calls are most of the time of a small op.
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)


def _with_axis(leaf: Tensor, axis: int, size: int) -> Tensor:
    shape = list(leaf.shape)
    shape[axis] = size
    return leaf.new_empty(*shape)


def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    """`[..., K]` -> normalised log-weights `[..., K]`, log-sum `[...]`, ESS `[...]`."""
    dtype = compute_dtype(log_weights)
    *batch, count = log_weights.shape
    log_sum = _empty(batch, dtype, log_weights)
    return log_sum.new_empty(*batch, count), log_sum, torch.empty_like(log_sum)


def normalize_backward(
    normalized: Tensor,
    ess: Tensor,
    grad_normalized: Tensor | None,
    grad_log_sum: Tensor | None,
    grad_ess: Tensor | None,
) -> tuple[Tensor, ...]:
    """The gradient of the log-weights."""
    return (normalized.new_empty(*normalized.shape),)


def resample(
    log_weights: Tensor,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
) -> tuple[Tensor, ...]:
    """Ancestors `[..., M]`.

    Exactly one of `uniforms` and `seeds` is given. The shape of `seeds` is a prefix of the batch shape,
    usually `[]`; `csrc/common/random.h` defines the stream. Uniforms for `multinomial_sorted` are sorted.
    """
    *batch, _ = log_weights.shape
    return (log_weights.new_empty(*batch, num_samples, dtype=torch.int64),)


def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    """Each leaf `[..., K, *event]` -> `[..., M, *event]`."""
    axis, size = ancestors.ndim - 1, ancestors.shape[-1]
    return tuple([_with_axis(leaf, axis, size) for leaf in leaves])


def gather_backward(ancestors: Tensor, count: int, ordered: bool, *grads: Tensor) -> tuple[Tensor, ...]:
    """Each gradient `[..., M, *event]` -> `[..., count, *event]`. `ordered` vouches for sorted ancestors."""
    axis = ancestors.ndim - 1
    return tuple([_with_axis(grad, axis, count) for grad in grads])


def step(
    log_weights: Tensor,
    log_increments: Tensor | None,
    thresholds: Tensor | None,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    threshold: float,
    method: str,
    num_samples: int,
    stop_gradient: bool,
    *leaves: Tensor,
) -> tuple[Tensor, ...]:
    """New log-weights, filtered log-weights, log-evidence, ESS, resampled, ancestors, then each leaf.

    `thresholds` `[...]`, if given, replaces `threshold`. When M differs from K the threshold is 1.
    """
    dtype = compute_dtype(log_weights, log_increments)
    *batch, count = log_weights.shape
    log_evidence = _empty(batch, dtype, log_weights)
    new_log_weights = log_evidence.new_empty(*batch, num_samples)
    return (
        new_log_weights,
        log_evidence.new_empty(*batch, count),
        log_evidence,
        torch.empty_like(log_evidence),
        torch.empty_like(log_evidence, dtype=torch.bool),
        torch.empty_like(new_log_weights, dtype=torch.int64),
        *[_with_axis(leaf, len(batch), num_samples) for leaf in leaves],
    )


def step_backward(
    filtered: Tensor,
    ess: Tensor,
    resampled: Tensor,
    ancestors: Tensor,
    log_weights: Tensor | None,
    grad_log_weights: Tensor | None,
    grad_filtered: Tensor | None,
    grad_log_evidence: Tensor | None,
    grad_ess: Tensor | None,
    stop_gradient: bool,
    ordered: bool,
    *grads: Tensor,
) -> tuple[Tensor, ...]:
    """The gradients of the increments, of `log_weights` if given, then of each leaf.

    The incoming `log_weights` are given, with `grad_log_evidence`, when their gradient differs from
    that of the increments.
    """
    weights = [filtered.new_empty(*filtered.shape) for _ in range(1 if log_weights is None else 2)]
    return (*weights, *gather_backward(ancestors, filtered.shape[-1], ordered, *grads))


def broadcast_shape(kind: str, operands: Sequence[Tensor]) -> list[Any]:
    """The shape of all the operands together."""
    shape: list[Any] = [1] * max(operand.ndim for operand in operands)
    for name, operand in zip(OPERANDS[kind], operands, strict=False):
        for axis, size in enumerate(operand.shape, len(shape) - operand.ndim):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                shapes = ", ".join(f"{n} {list(x.shape)}" for n, x in zip(OPERANDS[kind], operands))  # noqa: B905
                raise ValueError(f"{name} does not broadcast with the other arguments: {shapes}")
    return shape


def density(kind: str, event_dims: int, *operands: Tensor) -> tuple[Tensor, ...]:
    """The log-density summed over the event axes; for a proposal the log-ratio, then the sample."""
    shape, dtype = broadcast_shape(kind, operands), compute_dtype(*operands)
    summed = _empty(shape[: len(shape) - event_dims], dtype, operands[0])
    return (summed, _empty(shape, dtype, summed)) if kind == "proposal" else (summed,)


def density_backward(kind: str, needs: int, *operands: Tensor) -> tuple[Tensor, ...]:
    """The gradient of operand i, in its shape and dtype, for each bit i set in `needs`.

    The gradients of `density`'s results follow its operands, and broadcast with them.
    """
    return tuple([_empty(x.shape, x.dtype, x) for i, x in enumerate(operands) if needs >> i & 1])


def moment(log_weights: Tensor, values: Tensor, central: bool) -> tuple[Tensor, ...]:
    """The weighted mean `[..., *event]` of `values` `[..., K, *event]`, then if `central` their variance."""
    axis, dtype = log_weights.ndim - 1, compute_dtype(log_weights, values)
    shape = (*values.shape[:axis], *values.shape[axis + 1 :])
    return tuple([_empty(shape, dtype, values) for _ in range(1 + central)])


def moment_backward(
    log_weights: Tensor, values: Tensor, mean: Tensor, variance: Tensor | None, grad: Tensor, of_values: bool
) -> tuple[Tensor, ...]:
    """The gradient of the log-weights, then if asked for of the values. `grad` is that of the last moment."""
    return tuple([mean.new_empty(*x.shape) for x in (log_weights, values)[: 1 + of_values]])


def quantile(log_weights: Tensor, values: Tensor, probes: Tensor) -> tuple[Tensor, ...]:
    """The value that each probe picks from the largest down, and its particle: both `[..., *event, Q]`.

    `probes` is float64, with a prefix of the batch shape, usually `[]`, and then Q. The value is NaN in a bad
    row, and where a live particle's is.
    """
    axis = log_weights.ndim - 1
    shape = (*values.shape[:axis], *values.shape[axis + 1 :], probes.shape[-1])
    return _empty(shape, compute_dtype(log_weights, values), values), _empty(shape, torch.int64, values)


def sample(law: str, seeds: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """A draw for each element of the parameters, which have one shape. That of `seeds` is a prefix of it."""
    return (_empty(parameters[0].shape, compute_dtype(*parameters), parameters[0]),)


def gamma_backward(concentration: Tensor, draws: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """The gradient of the concentration."""
    return (_empty(draws.shape, draws.dtype, draws),)
