"""The one draw from torch that a random op makes."""

from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import generator_option

SEEDS = 2**63 - 1
"""How many there are."""


def draw_seed(device: torch.device, generator: Any = None) -> Tensor:
    """It is drawn outside the op, so that graph capture, the compiler and `vmap` see the randomness."""
    if generator is None:
        return torch.randint(SEEDS, (), device=device)
    return torch.randint(SEEDS, (), device=device, **generator_option(generator))
