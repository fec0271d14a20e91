"""Pytrees of particles. A leaf that is no tensor, such as None or a cache, is left to `gather`."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from particlerl.ops.private import pytree


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of the corresponding leaves. A bare leaf skips torch's pytrees, which cost microseconds."""
    if isinstance(tree, (Tensor, Distribution)):
        return function(tree, *others)
    return pytree.tree_map(function, tree, *others)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`function` of each tensor, with the other leaves as they are."""
    if isinstance(tree, Tensor):
        return function(tree)
    return pytree.tree_map_only(Tensor, function, tree)


def tensors(tree: Any) -> list[Tensor]:
    """The leaves that are tensors."""
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def at(tree: Any, index: Any) -> Any:
    """Each tensor, indexed along its first axis."""
    return map_tensors(lambda leaf: leaf[index], tree)


def named_leaves(tree: Any, *others: Any) -> list[tuple[Any, ...]]:
    """For each leaf its path, such as `['S']`, the leaf, and what `others` hold in its place."""
    if isinstance(tree, (Tensor, Distribution)):
        return [("", tree, *others)]
    leaves, spec = pytree.tree_flatten_with_path(tree)
    columns = zip(leaves, *[spec.flatten_up_to(other) for other in others], strict=True)
    return [(pytree.keystr(path), leaf, *rest) for (path, leaf), *rest in columns]


def rebuild(tree: Any, leaves: list[Any]) -> Any:
    """`leaves` in the structure of `tree`."""
    if isinstance(tree, (Tensor, Distribution)):
        return leaves[0]
    return pytree.tree_unflatten(leaves, pytree.tree_structure(tree))


def select(condition: Tensor, chosen: Any, other: Any) -> Any:
    """`torch.where` for particles `[*batch, K, *event]`, with a condition that has no event axes.

    A state may change its shape over time. A leaf whose two sides differ in their event is `other`'s.
    """
    rank = condition.ndim

    def leaf(second: Any, first: Any) -> Any:
        if isinstance(first, Tensor) and isinstance(second, Tensor):  # noqa: SIM102
            if first.shape[rank:] == second.shape[rank:]:
                return first.where(condition[(..., *[None] * (second.ndim - rank))], second)
        return second

    if isinstance(other, Tensor) or pytree.tree_structure(chosen).num_leaves == len(
        pytree.tree_leaves(other)
    ):
        return map_leaves(leaf, other, chosen)
    return other


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    """The sum, in which None stands for 0."""
    present = [term for term in terms if term is not None]
    return reduce(operator.add, present) if present else None
