"""Hides an op under a `torch.func` transform from Dynamo, which cannot trace its `autograd.Function`.

This is a module of its own because `allow_in_graph` imports the compiler, which takes seconds.
"""

from typing import Any

import torch

from particlerl.ops.dispatch import OPS, Tensors


@torch.compiler.allow_in_graph
def call(name: str, *args: Any) -> Tensors:
    """Calls the op `name`."""
    return OPS[name](*args)
