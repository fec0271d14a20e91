"""Trajectories rebuilt from stored particles and ancestors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import check_ancestors
from particlerl.ops.gather import gather
from particlerl.ops.private import pytree


def trace_paths(particles: Any, ancestors: Tensor | Sequence[Tensor]) -> Any:
    """The path `[T, ..., M, *event]` of each particle that the last of T resamplings returned.

    `particles[t]` went into resampling t, and `ancestors[t]` came out. Pass two lists, in which the number
    of particles may vary, or both stacked: `[T, ..., K, *event]` and `[T, ..., K]`. Particles may be pytrees.
    The paths have the weights that the last resampling returned, and are differentiable in `particles`.
    """
    stacked = isinstance(ancestors, Tensor)
    if not (stacked or isinstance(ancestors, Sequence)):
        raise TypeError(f"ancestors must be a tensor or a list of tensors, not {type(ancestors).__name__}")
    if isinstance(ancestors, Tensor) and ancestors.ndim < 2:
        raise ValueError(f"stacked ancestors must have shape [T, ..., K], not {list(ancestors.shape)}")
    if not len(ancestors):
        raise ValueError("ancestors must hold at least one step")
    if not stacked and len(particles) != len(ancestors):
        raise ValueError(f"particles holds {len(particles)} steps, but ancestors holds {len(ancestors)}")

    lineage: list[Tensor] = []
    for time, parents in reversed(list(enumerate(ancestors))):
        batch = check_ancestors(f"ancestors[{time}]", parents)[:-1]
        if lineage and batch != lineage[-1].shape[:-1]:
            raise ValueError(f"ancestors[{time}] and ancestors[{time + 1}] differ in batch shape")
        lineage.append(gather(parents, lineage[-1]) if lineage else parents)
    lineage.reverse()
    if stacked:
        return gather(particles, torch.stack(lineage))
    return stack_steps([gather(*pair) for pair in zip(particles, lineage, strict=True)])


def stack_steps(steps: Sequence[Any]) -> Any:
    """Stacks like pytrees along a new first axis. None and strings are taken from the last."""
    return pytree.tree_map(
        lambda *x: x[-1] if x[0] is None or isinstance(x[0], str) else torch.stack(x), *steps
    )
