"""What Python may know about a tensor where the filter runs, and which generator it draws from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.compiler import is_compiling

from particlerl.ops.checks import generator_option
from particlerl.ops.private import dispatch_modes, transforms_active


def tracing() -> bool:
    """Whether the operations are being recorded, by the compiled filter or by `torch.compile`."""
    return is_compiling() or dispatch_modes() > 0


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values.

    That waits for a GPU. It is done only to record a gradient, for which the alternative is to move twice.
    """
    if is_compiling() or dispatch_modes() or transforms_active():
        return False
    return tensor.is_cpu or (
        tensor.is_cuda and torch.is_grad_enabled() and not torch.cuda.is_current_stream_capturing()
    )


def surely_finite(tensor: Tensor) -> bool:
    """Whether it holds neither NaN nor an infinity, and that can be read."""
    return can_read(tensor) and math.isfinite((tensor.sum() if tensor.ndim else tensor).item())


def surely_none(flags: Tensor) -> bool:
    """Whether no flag is set, and that can be read."""
    return can_read(flags) and not flags.any()


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Lends the state of `generator` to its device's default one, which is what a model's own code uses."""
    if generator is None:
        yield
        return
    generator_option(generator)
    device = generator.device
    module = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device if device.index is not None else module.current_device(),)
    before = module.get_rng_state(*where)
    module.set_rng_state(generator.get_state(), *where)
    try:
        yield
    finally:
        after = module.get_rng_state(*where)
        module.set_rng_state(before, *where)
        generator.set_state(after)
