"""Tensors as the back ends that work on pointers need them."""

from collections.abc import Iterable

import torch
from torch import Tensor


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, of `dtype`, and with memory that means what it says. Keep it alive while a kernel runs."""
    # Torch negates and conjugates lazily, and some gradients are zeros with no memory.
    lazy = tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr()
    if tensor.dtype is dtype and tensor.is_contiguous() and not lazy:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def plain(tensor: Tensor) -> Tensor:
    """Like `dense`, in the tensor's own dtype."""
    return dense(tensor, tensor.dtype)


def readable(operands: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """For the densities, which take any strides, but not torch's lazy negations and zeros."""
    return tuple([plain(x) if x.is_neg() or x._is_zerotensor() else x for x in operands])


def optional(tensor: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, int]:
    """The dense tensor, to be kept alive, and its address; None has address 0."""
    if tensor is None:
        return None, 0
    tensor = dense(tensor, dtype)
    return tensor, tensor.data_ptr()
