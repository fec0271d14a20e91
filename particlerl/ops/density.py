"""Log-densities that broadcast without copies and sum over their event axes in the same pass."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import check_count, check_device, check_float
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors
from particlerl.ops.noise import randn
from particlerl.ops.outputs import OPERANDS, broadcast_shape, compute_dtype

Operand = Tensor | float


def normal_log_prob(value: Operand, mean: Operand, std: Operand, *, event_dims: int) -> Tensor:
    """log N(value; mean, std²), summed over the last `event_dims` axes.

    Arguments broadcast, but each has either the full rank or at most `event_dims` axes, so that a batch
    axis is never silently matched with the particle axis. The result is NaN where `std` is not positive.
    Where the result's gradient is 0 the arguments get 0, even if they are infinite or NaN.
    """
    event_dims = check_count("event_dims", event_dims, 0)
    return _density("normal", event_dims, *_check_operands("normal", event_dims, value, mean, std))[0]


def bernoulli_log_prob(value: Operand, logits: Operand, *, event_dims: int) -> Tensor:
    """value · log σ(logits) + (1 - value) · log σ(-logits), summed over the last `event_dims` axes.

    Arguments broadcast as in `normal_log_prob`. The result is NaN where `value` lies outside [0, 1].
    Logits may be infinite.
    """
    event_dims = check_count("event_dims", event_dims, 0)
    return _density("bernoulli", event_dims, *_check_operands("bernoulli", event_dims, value, logits))[0]


def sample_proposal(
    q_mean: Operand,
    q_std: Operand,
    p_mean: Operand,
    p_std: Operand,
    *,
    generator: torch.Generator | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws z = q_mean + q_std · noise, and returns z with log p(z) - log q(z), for diagonal Gaussians.

    Arguments are `[..., K, D]` and broadcast as in `normal_log_prob`; the log-ratio is summed over D.
    `noise` is standard normal, at the shape of all four together. Both results are differentiable.
    """
    operands = _check_operands("proposal", 1, q_mean, q_std, p_mean, p_std)
    shape = broadcast_shape("proposal", operands)
    if noise is None:
        noise = randn(shape, compute_dtype(*operands), operands[0].device, generator)
    elif generator is not None:
        raise ValueError("pass generator or noise, not both")
    else:
        check_float("noise", noise)
        check_device("noise", noise, "q_mean", operands[0])
        if list(noise.shape) != shape:
            raise ValueError(f"noise must have shape {shape}, not {list(noise.shape)}")
    log_ratio, sample = _density("proposal", 1, *operands, noise)
    return sample, log_ratio


def _check_operands(kind: str, event_dims: int, *operands: Any) -> Tensors:
    """Checks dtypes, devices and ranks, and turns numbers into tensors."""
    names = OPERANDS[kind]
    first, rank, has_numbers = None, 0, False
    for index, operand in enumerate(operands):
        if not isinstance(operand, Tensor) and isinstance(operand, (float, Real)):
            has_numbers = True
            continue
        check_float(names[index], operand)
        if first is None:
            first = index
        else:
            check_device(names[index], operand, names[first], operands[first])
        if operand.ndim > rank:
            rank = operand.ndim
    if first is None:
        raise TypeError(f"at least one of {', '.join(names[: len(operands)])} must be a tensor")
    if event_dims > rank:
        raise ValueError(f"event_dims is {event_dims}, but no argument has more than {rank} axes")
    if has_numbers:
        dtype = compute_dtype(*[x for x in operands if isinstance(x, Tensor)])
        like = operands[first]
        operands = tuple(
            [x if isinstance(x, Tensor) else like.new_full((), x, dtype=dtype) for x in operands]
        )
    for index, operand in enumerate(operands):
        if event_dims < operand.ndim < rank:
            raise ValueError(
                f"{names[index]} has shape {list(operand.shape)}, but needs either {rank} axes like the "
                f"other arguments or at most the {event_dims} of the event: add axes of size 1"
            )
    return operands


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    ctx.kind, ctx.event_dims = args[:2]
    ctx.save_for_backward(*args[2:])


def _backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    needs = ctx.needs_input_grad[2:]
    summed, *others = [saved[0].new_zeros(()) if grad is None else grad for grad in grads]
    for _ in range(ctx.event_dims):
        summed = summed.unsqueeze(-1)
    mask = sum([need << index for index, need in enumerate(needs)])
    results = iter(_density_backward(ctx.kind, mask, *saved, summed, *others))
    return None, None, *[next(results) if need else None for need in needs]


_density = Op(
    "density", "str kind, int event_dims, Tensor[] operands", Gradient(_setup, _backward), broadcasts=True
)
_density_backward = Op(
    "density_backward", "str kind, int needs, Tensor[] operands", FIRST_ORDER_ONLY, broadcasts=True
)
