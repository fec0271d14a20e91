"""Offspring counts, and resampling in place for states that are too large to copy."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from particlerl.ops.checks import check_ancestors, check_count, check_device
from particlerl.ops.gather import Particles, gather
from particlerl.ops.require import require

# From this size on, one copy per particle beats indexing, which goes through a temporary.
_LARGE_PARTICLE_BYTES = 32 * 1024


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

    The number of copies depends on the values, so on a GPU this waits for the device.
    """
    shape = check_ancestors("ancestors", ancestors)
    dim = len(shape) - 1 if dim is None else check_count("dim", dim, -64)
    views = [
        _particles_first(f"particles{pytree.keystr(path)}", leaf, ancestors, dim)
        for path, leaf in pytree.tree_flatten_with_path(particles)[0]
        if leaf is not None
    ]
    require(
        gather(ancestors, ancestors) == ancestors,
        "ancestors would overwrite a particle that has offspring: order them with keep_survivors",
    )
    targets = (ancestors != torch.arange(shape[-1], device=ancestors.device)).nonzero(as_tuple=True)
    sources = (*targets[:-1], ancestors[targets])
    for view in views:
        if math.prod(view.shape[len(shape) :]) * view.itemsize < _LARGE_PARTICLE_BYTES or view.requires_grad:
            view[targets] = view[sources]
        else:
            for *row, target, source in torch.stack([*targets, sources[-1]], -1).tolist():
                view[*row, target] = view[*row, source]
    return particles


def _particles_first(name: str, leaf: Any, ancestors: Tensor, dim: int) -> Tensor:
    """A view `[..., K, *rest]` of a leaf that can be written to."""
    if not isinstance(leaf, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(leaf).__name__}")
    check_device(name, leaf, "ancestors", ancestors)
    stop = (dim if dim >= 0 else dim + leaf.ndim) + 1
    start = stop - ancestors.ndim
    if start < 0 or leaf.shape[start:stop] != ancestors.shape:
        raise ValueError(
            f"{name} must have axes {list(ancestors.shape)} that end at dim {dim}, not {list(leaf.shape)}"
        )
    if leaf.numel() and any(
        size > 1 and step == 0 for size, step in zip(leaf.shape, leaf.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory: clone it first")
    return leaf.movedim(tuple(range(start, stop)), tuple(range(ancestors.ndim)))
