"""Argument checks that several ops share. Each error names the argument."""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.caches import cache_tensors, is_cache, with_tensors
from particlerl.ops.private import pytree

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_tensor(name: str, tensor: Any) -> None:
    """Requires a tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


def check_float(name: str, tensor: Any) -> None:
    """Requires a floating-point tensor."""
    if not (isinstance(tensor, Tensor) and tensor.dtype in FLOATS):
        check_tensor(name, tensor)
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {tensor.dtype}")


def check_log_weights(log_weights: Any) -> torch.Size:
    """Requires floating-point `[..., K]` with K >= 1, and returns that shape."""
    check_float("log_weights", log_weights)
    shape = log_weights.shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"log_weights must have shape [..., K] with K >= 1, not {list(shape)}")
    return shape


def check_ancestors(name: str, ancestors: Any) -> torch.Size:
    """Requires int64 `[..., M]`, and returns that shape."""
    if not isinstance(ancestors, Tensor) or ancestors.dtype is not torch.int64:
        found = ancestors.dtype if isinstance(ancestors, Tensor) else type(ancestors).__name__
        raise TypeError(f"{name} must be an int64 tensor, not {found}")
    if not ancestors.ndim:
        raise ValueError(f"{name} must have shape [..., M], not []")
    return ancestors.shape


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


def generator_option(generator: Any) -> dict[str, Any]:
    """The keywords that pass `generator` to one of torch's draws, whose compiled forms refuse None."""
    if generator is None:
        return {}
    if not isinstance(generator, torch.Generator):
        kind = type(generator)
        raise TypeError(f"generator must be a torch.Generator, not {kind.__module__}.{kind.__name__}")
    return {"generator": generator}


def as_parameters(
    names: Sequence[str], values: Sequence[Any], shape: Sequence[int] | None
) -> Sequence[Tensor]:
    """Real tensors or numbers as tensors of one shape, which is `shape` if given. See `as_real`."""
    tensors = as_real(names, values)
    try:
        if shape is not None:
            return [x if x.shape == shape else x.expand(shape) for x in tensors]
        if len(tensors) == 1:
            return tensors
        if len(tensors) == 2:  # a small draw would notice the general case
            first, second = tensors
            if first.shape == second.shape:
                return tensors
            if not (first.ndim and second.ndim):
                return (first, second.expand_as(first)) if first.ndim else (first.expand_as(second), second)
        return torch.broadcast_tensors(*tensors)
    except RuntimeError:
        shapes = ", ".join([f"{name} {list(x.shape)}" for name, x in zip(names, tensors, strict=True)])
        target = "together" if shape is None else f"to shape {list(shape)}"
        raise ValueError(f"cannot broadcast {shapes} {target}") from None


def as_real(
    names: Sequence[str], values: Sequence[Any], dtype: torch.dtype = torch.float32
) -> Sequence[Tensor]:
    """Real tensors or numbers as tensors on one device, all of `dtype` or all float64.

    Float64 is for a tensor that has it, and for whole numbers that float32 might round: a tensor of 32-bit or
    64-bit integers, or an `int` beyond 2^24. Numbers alone get torch's default device and dtype.
    """
    first, ready = None, dtype is torch.float32
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            if not isinstance(value, (float, int, Real)):
                raise TypeError(f"{names[index]} must be a tensor or a number, not {type(value).__name__}")
            ready, wide = False, isinstance(value, (int, Integral)) and abs(int(value)) > 2**24
        else:
            if first is None:
                first = index
            else:
                check_device(names[index], value, names[first], values[first])
            if value.dtype is torch.float32:
                continue
            if value.is_complex():
                raise TypeError(f"{names[index]} must be real, not {value.dtype}")
            ready, wide = False, value.dtype.itemsize >= 4
        if wide:
            dtype = torch.float64
    if ready:
        return values
    device = None if first is None else values[first].device
    if first is None:
        dtype = torch.promote_types(dtype, torch.get_default_dtype())
    return [
        (x if x.dtype is dtype else x.to(dtype))
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=dtype, device=device)
        for x in values
    ]


def check_particles(
    particles: Any, batch: tuple[int, ...], count: int | None, other_name: str, other: Tensor
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Requires leaves of shape `[*batch, count, *event]` on `other`'s device; None is any common count.

    Returns the tensors that `tensor_leaves` finds, and a function that puts new leaves in their places.
    """
    axis, on_cpu = len(batch), other.is_cpu
    if isinstance(particles, Tensor) and on_cpu and particles.is_cpu:  # a small op would notice the rest
        shape = tuple(particles.shape)
        if len(shape) > axis and shape[:axis] == batch and (count is None or shape[axis] == count):
            return [particles], _first
    if particles is None:
        return [], lambda _: None
    nodes, unflatten = flatten(particles)
    leaves = []
    leading: tuple[Any, ...] | None = None if count is None else (*batch, count)
    only_tensors = all([isinstance(node, Tensor) for node in nodes])
    size = other.shape[-1] if count is None else count
    for index, leaf in enumerate(nodes) if only_tensors else tensor_leaves(particles, nodes, batch, size):
        shape = tuple(leaf.shape)
        if leading is None:
            leading = (*batch, shape[axis] if len(shape) > axis else "K")
        if shape[: axis + 1] != leading:
            expected = ", ".join(map(str, leading))
            raise ValueError(
                f"{leaf_name(particles, index)} must have shape [{expected}, ...], not {list(shape)}"
            )
        if not (on_cpu and leaf.is_cpu) and leaf.device != other.device:
            check_device(leaf_name(particles, index), leaf, other_name, other)
        leaves.append(leaf)

    def rebuild(new_leaves: Sequence[Tensor]) -> Any:
        rest = iter(new_leaves)
        return unflatten(
            [
                next(rest) if isinstance(x, Tensor) else with_tensors(x, batch, rest) if is_cache(x) else x
                for x in nodes
            ]
        )

    return leaves, unflatten if only_tensors else rebuild


def tensor_leaves(
    particles: Any, nodes: Sequence[Any], batch: tuple[int, ...], size: int
) -> list[tuple[int, Tensor]]:
    """The tensors among the `nodes` of `particles` and in their caches, each with the index of its node.

    None and strings are shared by all particles. A list of strings as long as there are particles or
    ancestors is refused, since it would silently stay in its old order.
    """
    leaves = []
    for index, node in enumerate(nodes):
        if isinstance(node, Tensor):
            leaves.append((index, node))
        elif is_cache(node):
            leaves += [(index, tensor) for tensor in cache_tensors(node, batch)]
        elif node is not None and not isinstance(node, str):
            raise TypeError(f"{leaf_name(particles, index)} must be a tensor, not {type(node).__name__}")
    if any([isinstance(node, str) for node in nodes]):
        sizes = {size, *[leaf.shape[len(batch)] for _, leaf in leaves if leaf.ndim > len(batch)]}
        for path, node in pytree.tree_flatten_with_path(particles, _is_texts)[0]:
            if _is_texts(node) and len(node) in sizes:
                raise TypeError(
                    f"particles{pytree.keystr(path)} holds a string for each particle, but strings "
                    "pass through unchanged: leave them out, and take [texts[i] for i in ancestors.tolist()]"
                )
    return leaves


def _is_texts(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 1 and all([isinstance(item, str) for item in node])


def spread(values: Sequence[Tensor], places: Sequence[Any]) -> list[Tensor | None]:
    """Puts `values`, one for each place that is not None, back among the Nones."""
    remaining = iter(values)
    return [None if place is None else next(remaining) for place in places]


def flatten(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The nodes and their inverse. Flat containers skip torch's pytrees, which cost more than a small op."""
    if isinstance(tree, Tensor):
        return [tree], _first
    kind = type(tree)
    if kind is tuple or kind is list or kind is dict:
        nodes = list(tree.values() if kind is dict else tree)
        if all([isinstance(node, Tensor) for node in nodes]):
            return nodes, (lambda leaves: dict(zip(tree, leaves, strict=True))) if kind is dict else kind
    nodes, spec = pytree.tree_flatten(tree)
    return nodes, lambda leaves: pytree.tree_unflatten(leaves, spec)


def _first(leaves: Sequence[Any]) -> Tensor:
    return leaves[0]


def leaf_name(particles: Any, index: int) -> str:
    """How an error refers to one of the nodes that `flatten` returns."""
    path, _ = pytree.tree_flatten_with_path(particles)[0][index]
    return f"particles{pytree.keystr(path)}"
