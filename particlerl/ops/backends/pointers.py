"""Tensors as the back ends that work on pointers need them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from particlerl.ops.private import is_lazy_zero

LOWEST_USUAL_ADDRESS = 2**40


def check_memory(tensor: Tensor) -> bool:
    """Raises for a tensor whose elements are nowhere. Returns False for torch's lazy zeros, which need none.

    With no memory, the address is just the offset into the storage. So only a low address is looked into.
    """
    address = tensor.data_ptr()
    if address >= LOWEST_USUAL_ADDRESS or address > tensor.storage_offset() * tensor.itemsize:
        return True
    if is_lazy_zero(tensor):
        return False
    if tensor.numel() and not tensor.is_meta:
        raise ValueError(
            f"a tensor of shape {list(tensor.shape)} has no memory: its storage was freed, or it was kept "
            "from inside torch.func.functionalize"
        )
    return True


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, of `dtype`, and with memory that means what it says. Keep it alive while a kernel runs."""
    lazy = tensor.data_ptr() < LOWEST_USUAL_ADDRESS and not check_memory(tensor)
    lazy = lazy or tensor.is_neg() or tensor.is_conj()  # torch negates and conjugates lazily too
    if tensor.dtype is dtype and tensor.is_contiguous() and not lazy:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def plain(tensor: Tensor) -> Tensor:
    """Like `dense`, in the tensor's own dtype."""
    return dense(tensor, tensor.dtype)


def readable(operands: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """For the densities, which take any strides, but not torch's lazy negations and zeros."""
    return tuple([plain(x) if not check_memory(x) or x.is_neg() else x for x in operands])


def repeated(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """A tensor whose memory holds each run of equal elements once, and the length of a run.

    The runs are the last axes, as far as the tensor is expanded along them.
    """
    if tensor.is_contiguous():
        return dense(tensor, dtype), 1
    strides = tensor.stride()
    if check_memory(tensor) and not any(strides) and tensor.dtype is dtype and not tensor.is_neg():
        return tensor, tensor.numel()
    shape, axis, run = tensor.shape, tensor.ndim, 1
    while axis and (strides[axis - 1] == 0 or shape[axis - 1] == 1):
        axis -= 1
        run *= shape[axis]
    return dense(tensor.as_strided(shape[:axis], strides[:axis]), dtype), run


def optional(tensor: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, int]:
    """The dense tensor, to be kept alive, and its address; None has address 0."""
    if tensor is None:
        return None, 0
    tensor = dense(tensor, dtype)
    return tensor, tensor.data_ptr()


def addresses(*tensors: Tensor | None) -> list[int]:
    """Of tensors that are already dense; None has address 0."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Parts(NamedTuple):
    """A view `[..., K, *rest]` of any strides, as contiguous parts of particles."""

    axes: list[tuple[int, int]]
    """The size and stride of each batch axis, then of each axis that counts a particle's parts."""
    per_row: int
    """How many parts a particle has."""
    num_particles: int
    stride: int
    """From one particle to the next."""
    width: int
    """The length of a part."""


def parts(view: Tensor, axis: int, unit: int) -> Parts:
    """`axis` is that of the particles, and an element has length `unit`."""
    axes = [(size, stride * unit) for size, stride in zip(view.shape, view.stride(), strict=True)]
    width = unit
    while len(axes) > axis + 1 and (axes[-1][1] == width or axes[-1][0] == 1):
        width *= axes.pop()[0]
    count, stride = axes.pop(axis)
    return Parts(axes, math.prod([size for size, _ in axes[axis:]]), count, stride, width)
