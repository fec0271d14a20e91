"""Checks on arguments that hold particle indices."""

from typing import Any

import torch
from torch import Tensor


def check_ancestors(name: str, ancestors: Any) -> torch.Size:
    """Requires int64 `[..., M]`, and returns that shape."""
    if not isinstance(ancestors, Tensor) or ancestors.dtype is not torch.int64:
        found = ancestors.dtype if isinstance(ancestors, Tensor) else type(ancestors).__name__
        raise TypeError(f"{name} must be an int64 tensor, not {found}")
    if not ancestors.ndim:
        raise ValueError(f"{name} must have shape [..., M], not []")
    return ancestors.shape
