"""Allocates the kernels' results, which is most of the time of a small call and can be of a large one.

On a CPU, the C library hands large freed arrays back to the system, so a loop pays for fresh pages at every
call, which costs several times the op. The storages of the latest large results are therefore remembered, and
one that nothing else refers to any more holds a later result. They are torch's own, so a result is an
ordinary tensor.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from particlerl import _cpu  # type: ignore[attr-defined]
from particlerl.ops.cache import Cache
from particlerl.ops.private import empty_on_cpu, empty_on_gpu, storage_users

Maker = Callable[[], Tensor]

LARGE = 1 << 20
MOST_KEPT = 256 << 20
"""Bytes in all the remembered storages together."""

_makers: Cache[list[Maker]] = Cache()
_kept: dict[tuple[int, int], UntypedStorage] = {}  # by size and identity, the oldest first


def _references(storage: UntypedStorage) -> tuple[int, int]:
    return storage_users(storage), sys.getrefcount(storage)


def _unused() -> tuple[int, int]:
    """The references to a storage that only a container and a variable hold, as in `_storage`."""
    container = [UntypedStorage(0, device="cpu")]
    storage = container[0]
    return _references(storage)


_UNUSED = _unused()


def _storage(size: int) -> UntypedStorage:
    """A storage that is not in `_kept`. Taking one out is atomic, so no two threads get the same."""
    for key in reversed(list(_kept)):  # the newest is the likeliest to be in a cache
        if key[0] == size and (storage := _kept.get(key)) is not None and _references(storage) == _UNUSED:
            # A user may have resized it, lent it to NumPy or moved it to shared memory.
            intact = storage.nbytes() == size and storage.resizable() and not storage.is_shared()
            if _kept.pop(key, None) is not None and intact:
                return storage
    storage, room = None, MOST_KEPT - size
    for key in reversed(list(_kept)):
        if (room := room - key[0]) < 0 and size <= MOST_KEPT:
            _kept.pop(key, None)
    storage = UntypedStorage(size, device="cpu")
    _cpu.prefer_huge_pages(storage.data_ptr(), size)
    return storage


def _large(shape: torch.Size, dtype: torch.dtype, size: int) -> Tensor:
    storage = _storage(size)
    if size <= MOST_KEPT:
        _kept[size, id(storage)] = storage
    return empty_on_cpu((0,), (1,), dtype).set_(storage, 0, shape)


def maker(like: Tensor, device: torch.device | None = None) -> Maker:
    """Makes unfilled tensors like a contiguous one, on its device unless another is given."""
    device, layout = device or like.device, (tuple(like.shape), like.stride(), like.dtype)
    if device.type == "cpu":
        large = like.nbytes >= LARGE
        return (
            partial(_large, like.shape, like.dtype, like.nbytes) if large else partial(empty_on_cpu, *layout)
        )
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return partial(empty_on_gpu, *layout)
    return partial(torch.empty, like.shape, dtype=like.dtype, device=device)


def allocate(
    function: Callable[..., Sequence[Tensor]], args: Sequence[Any], *key: Hashable
) -> tuple[Tensor, ...]:
    """`function(*args)`, for a function of `ops/outputs.py`.

    `key` determines the shapes and dtypes, and the device unless that is the CPU.
    """
    makers = _makers.get((function, key)) or _makers.add((function, key), list(map(maker, function(*args))))
    return tuple(map(call, makers))
