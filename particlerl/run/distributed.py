"""What the processes of a data-parallel run share. In a single process, each function does nothing.

All processes must make the same calls in the same order.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from particlerl.config import UsageError
from particlerl.run import graphs

Value = TypeVar("Value")

_groups = itertools.count()


class ProcessFailure(UsageError):
    """Another process of the run has failed."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def process_group() -> Iterator[None]:
    """Join the processes that torchrun started, each on a GPU of its own if the machine has any.

    A process that fails leaves its cause in the launcher's store and hangs up. That breaks the next
    exchange of the others, which then raise a `ProcessFailure` with that cause.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    shared, own_rank, size = next(dist.rendezvous("env://"))
    # The store outlives a group: torchrun may restart its workers, and a script may train twice.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"particlerl/{attempt}/{next(_groups)}", shared)
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if gpus else "gloo", store=store, rank=own_rank, world_size=size
    )
    failed = False
    try:
        yield
    except Exception as error:
        failed, lost = True, _is_lost_contact(error)
        cause = f"process {own_rank}: {error}"
        if lost:
            detail = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]  # less its source line
            cause = f"lost contact with another process of the run ({detail})"
        with suppress(dist.DistError):  # the store's machine may be the one that is gone
            cause = store.compare_set("failure", "", cause).decode()
        if lost:
            raise ProcessFailure(cause) from error
        raise
    finally:
        if not (failed and gpus):  # NCCL would wait for exchanges that never come; exiting hangs up too
            dist.destroy_process_group()


def _is_lost_contact(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def require_own_device(device: torch.device) -> None:
    """Refuse what NCCL would answer with a hang or a riddle."""
    gpus = gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
    if any(gpus) and not all(gpus):
        raise UsageError("some processes have a GPU and others have none: give all the same kind of --device")
    for other, gpu in enumerate(gpus):
        if gpu and (first := gpus.index(gpu)) != other:
            raise UsageError(
                f"processes {first} and {other} are on one GPU: start one for each GPU, with --device auto"
            )


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        # Inside a CUDA graph, an exchange with a dead process would never time out.
        graphs.outside(lambda: dist.all_reduce(flat))
        means = flat.div_(world_size()).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    """Overwrite each tensor with the first process's."""
    if world_size() > 1:
        for tensor, first in zip(tensors, from_first([x.detach().cpu() for x in tensors]), strict=True):
            tensor.detach().copy_(first)


def join(tensor: Tensor, dim: int) -> Tensor:
    """The tensors of all processes, which have one shape, concatenated in the order of their ranks."""
    if world_size() == 1:
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, dim)


def gather(value: Value) -> list[Value]:
    """The values of all processes, in the order of their ranks."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(value: Value) -> Value:
    """The first process's value."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def each_from_first(values: Iterable[Value]) -> Iterator[Value]:
    """The first process's values, sent one at a time."""
    remaining = iter(values)
    while piece := from_first(list(itertools.islice(remaining, 1))):
        yield piece[0]
