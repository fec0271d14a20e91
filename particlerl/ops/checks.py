"""Argument checks that several ops share. Each error names the argument."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_float(name: str, tensor: Any) -> None:
    """Requires a floating-point tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {tensor.dtype}")


def check_log_weights(log_weights: Any) -> torch.Size:
    """Requires floating-point `[..., K]` with K >= 1, and returns that shape."""
    check_float("log_weights", log_weights)
    shape = log_weights.shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"log_weights must have shape [..., K] with K >= 1, not {list(shape)}")
    return shape


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Requires two tensors on one device."""
    if not (tensor.is_cpu and other.is_cpu) and tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")


def check_companion(name: str, tensor: Any, shape: Sequence[int], log_weights: Tensor) -> None:
    """Requires a floating-point tensor of exactly `shape`, on the device of `log_weights`."""
    check_float(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    check_device(name, tensor, "log_weights", log_weights)


def check_count(name: str, count: Any, minimum: int) -> int:
    """Requires an integer of at least `minimum`."""
    if not isinstance(count, (int, torch.SymInt)):
        try:
            count = operator.index(count)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {type(count).__name__}") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {count}")
    return count


def check_particles(
    particles: Any, batch: torch.Size, count: int | None, other_name: str, other: Tensor
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Requires leaves of shape `[*batch, count, *event]` on `other`'s device; None is any common count.

    Returns the tensor leaves, and a function that puts new leaves in their places.
    """
    axis = len(batch)
    if particles is None:
        return [], lambda _: None
    is_tensor = isinstance(particles, Tensor)
    nodes, spec = ([particles], None) if is_tensor else pytree.tree_flatten(particles)
    leaves = []
    for index, leaf in enumerate(nodes):
        if leaf is None:
            continue
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{_leaf_name(particles, index)} must be a tensor, not {type(leaf).__name__}")
        shape = leaf.shape
        if count is None and len(shape) > axis:
            count = shape[axis]
        if len(shape) <= axis or shape[axis] != count or shape[:axis] != batch:
            expected = ", ".join(map(str, [*batch, "K" if count is None else count, "..."]))
            raise ValueError(
                f"{_leaf_name(particles, index)} must have shape [{expected}], not {list(shape)}"
            )
        if not (leaf.is_cpu and other.is_cpu) and leaf.device != other.device:
            check_device(_leaf_name(particles, index), leaf, other_name, other)
        leaves.append(leaf)
    if spec is None:
        return leaves, _first

    def rebuild(new_leaves: Sequence[Tensor]) -> Any:
        remaining = iter(new_leaves)
        return pytree.tree_unflatten([None if node is None else next(remaining) for node in nodes], spec)

    return leaves, rebuild


def _first(leaves: Sequence[Tensor]) -> Tensor:
    return leaves[0]


def _leaf_name(particles: Any, index: int) -> str:
    path, _ = pytree.tree_flatten_with_path(particles)[0][index]
    return f"particles{pytree.keystr(path)}"
