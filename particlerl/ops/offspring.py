"""Offspring counts, and resampling in place for states that are too large to copy."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from particlerl.ops.backends import choose, reference
from particlerl.ops.backends.pointers import check_memory
from particlerl.ops.checks import (
    check_ancestors,
    check_count,
    check_device,
    flatten,
    leaf_name,
    tensor_leaves,
)
from particlerl.ops.dispatch import is_plain
from particlerl.ops.gather import Particles, gather
from particlerl.ops.private import base_of
from particlerl.ops.require import require


def offspring(ancestors: Tensor, num_particles: int | None = None) -> Tensor:
    """How often each particle occurs in `ancestors` `[..., M]`, as int64 `[..., K]`. K defaults to M."""
    *batch, count = check_ancestors("ancestors", ancestors)
    if num_particles is not None:
        count = check_count("num_particles", num_particles, 0)
    return ancestors.new_zeros(*batch, count).scatter_add(
        -1, ancestors, ancestors.new_ones(()).expand_as(ancestors)
    )


def keep_survivors(ancestors: Tensor) -> Tensor:
    """Reorders `ancestors` `[..., K]` so that every particle with offspring is its own ancestor.

    The further copies fill the slots of the particles without offspring, both in increasing order. This is
    the order that `gather_` needs. Whatever belongs to the slots, such as the unequal weights of soft
    resampling, is not reordered with it.
    """
    counts = offspring(ancestors)
    count, vacant = counts.shape[-1], counts == 0
    # Spare copy r comes from the first particle whose running total of spare copies is above r.
    donors = offspring((counts - 1).clamp(min=0).cumsum(-1), count).cumsum(-1)
    ranks = (vacant.cumsum(-1) - 1).clamp(min=0)
    return gather(donors, ranks).where(vacant, torch.arange(count, device=counts.device))


def gather_(particles: Particles, ancestors: Tensor, *, dim: int | None = None) -> Particles:
    """`gather` in place: writes only to the slots whose particle has no offspring, and returns `particles`.

    `ancestors` `[..., K]` must keep survivors in place, as `keep_survivors` does; any other order is refused
    before anything is written. `dim` is the particle axis of every leaf, with the batch axes directly before
    it: `dim=2` suits a cache `[layers, B, K, ...]` and ancestors `[B, K]`. By default the batch axes lead.

    On a GPU, a leaf that records a gradient is copied whole, since finding those slots would mean a wait.
    """
    shape = check_ancestors("ancestors", ancestors)
    dim = len(shape) - 1 if dim is None else check_count("dim", dim, -64)
    leaves = tensor_leaves(particles, flatten(particles)[0], shape[:-1], shape[-1])
    views = [_particles_first(leaf, ancestors, dim, partial(leaf_name, particles, i)) for i, leaf in leaves]
    require(
        gather(ancestors, ancestors) == ancestors,
        "ancestors would overwrite a particle that has offspring: order them with keep_survivors",
    )
    for view in views:
        lazy = not is_plain((ancestors, view)) or view.is_neg() or view.is_conj()
        if lazy or (view.requires_grad and torch.is_grad_enabled()):
            if view.is_cpu:
                reference.gather_(ancestors, view)
            else:
                view.copy_(gather(view, ancestors))
        elif view.numel():
            choose("gather_", view).gather_(ancestors, view)
            torch.autograd.graph.increment_version(view)
    return particles


def _particles_first(leaf: Tensor, ancestors: Tensor, dim: int, name: Callable[[], str]) -> Tensor:
    """A view `[..., K, *rest]` of a leaf that can be written to."""
    if is_plain((leaf,)):
        check_memory(leaf)
    if leaf.device != ancestors.device:
        check_device(name(), leaf, "ancestors", ancestors)
    stop = (dim if dim >= 0 else dim + leaf.ndim) + 1
    start = stop - ancestors.ndim
    if start < 0 or leaf.shape[start:stop] != ancestors.shape:
        raise ValueError(
            f"{name()} must have axes {list(ancestors.shape)} that end at dim {dim}, not {list(leaf.shape)}"
        )
    strides = leaf.stride()
    if (
        0 in strides
        and leaf.numel()
        and any(n > 1 and not s for n, s in zip(leaf.shape, strides, strict=True))
    ):
        raise ValueError(f"{name()} is expanded, so its elements share memory: clone it first")
    if leaf.requires_grad and torch.is_grad_enabled() and base_of(leaf).is_leaf:
        raise ValueError(f"{name()} is a leaf that requires a gradient: use gather, or torch.no_grad()")
    return leaf.movedim(tuple(range(start, stop)), tuple(range(ancestors.ndim))) if start else leaf
