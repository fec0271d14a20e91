"""Particles copied from their ancestors."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from particlerl.ops.checks import check_ancestors, check_particles, spread
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors

Particles = TypeVar("Particles")


def gather(particles: Particles, ancestors: Tensor) -> Particles:
    """result[..., j, :] = particles[..., ancestors[..., j], :].

    `particles` is a tensor `[..., K, *event]` of any dtype, or a pytree of them in which None and strings
    pass through. A `transformers` cache, with a sequence for each particle of each row, gives a new cache.
    A list with a string for each particle is refused, since it would stay in its old order.
    `ancestors` is int64 `[..., M]`, in any order. The gradient is summed in a fixed order.
    """
    shape = tuple(check_ancestors("ancestors", ancestors))
    leaves, rebuild = check_particles(particles, shape[:-1], None, "ancestors", ancestors)
    return rebuild(_gather(ancestors, *leaves) if leaves else ())


def constant_leaves(needs: Sequence[bool], gathered: Tensors) -> list[Tensor]:
    """The gathered leaves whose sources need no gradient."""
    return [leaf for need, leaf in zip(needs, gathered, strict=True) if not need]


def leaf_gradients(
    ancestors: Tensor, count: int, ordered: bool, grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradient of each source leaf, from that of its gathered copy."""
    given = [grad for grad in grads if grad is not None]
    return spread(_gather_backward(ancestors, count, ordered, *given) if given else (), grads)


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    ancestors = args[0]
    ctx.count = args[1].shape[ancestors.ndim - 1]
    ctx.save_for_backward(ancestors)
    ctx.mark_non_differentiable(*constant_leaves(ctx.needs_input_grad[1:], results))


def _backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    return None, *leaf_gradients(saved[0], ctx.count, False, grads)


_gather = Op("gather", "Tensor ancestors, Tensor[] leaves", Gradient(_setup, _backward))
_gather_backward = Op(
    "gather_backward", "Tensor ancestors, SymInt count, bool ordered, Tensor[] grads", FIRST_ORDER_ONLY
)
