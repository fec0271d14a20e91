"""Checks on the values in a tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from particlerl.ops.private import assert_async, dispatch_modes


def require(valid: Tensor, message: str, error: Callable[[], Exception] | None = None) -> None:
    """Fails unless all of `valid` is true: `ValueError` on a CPU, an assert on a GPU or in compiled code.

    `error` builds a more exact exception for the CPU.
    """
    if not torch.compiler.is_compiling() and not dispatch_modes():
        valid = torch.func.debug_unwrap(valid)  # under `vmap`, all the calls at once
        if valid.is_cpu:
            if not valid.all():
                raise ValueError(message) if error is None else error()
            return
    assert_async(valid.all(), message)
