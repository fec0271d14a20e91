"""Allocates the CPU kernels' results, which is most of the time of a small call and can be of a large one."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from particlerl import _cpu  # type: ignore[attr-defined]

Maker = Callable[[], Tensor]

_MOST_KEYS = 4096
_makers: dict[Hashable, list[Maker]] = {}


def _on_block(shape: torch.Size, dtype: torch.dtype, size: int) -> Tensor:
    return torch.frombuffer(_cpu.Block(size), dtype=dtype).resize_(shape)


def maker(like: Tensor) -> Maker:
    """Makes unfilled tensors like a contiguous one; large ones on the blocks of `csrc/cpu/memory.h`."""
    if like.nbytes >= _cpu.Block.large:
        return partial(_on_block, like.shape, like.dtype, like.nbytes)
    return partial(_empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)


def allocate(
    function: Callable[..., Sequence[Tensor]], args: Sequence[Any], *key: Hashable
) -> tuple[Tensor, ...]:
    """`function(*args)`, for a function of `ops/outputs.py`. `key` determines the shapes and dtypes."""
    makers = _makers.get((function, key))
    if makers is None:
        if len(_makers) >= _MOST_KEYS:
            _makers.clear()
        makers = _makers[function, key] = [maker(result) for result in function(*args)]
    return tuple(map(call, makers))
