"""Standard normal draws. On a CPU, `torch.randn` is serial, and would take most of a filter's time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.backends import cpu, memory
from particlerl.ops.checks import generator_option
from particlerl.ops.dispatch import is_plain
from particlerl.ops.seeds import draw_seed

# Below this many draws, `torch.randn` is done before the kernel has its seed.
_FEW = 1024


def randn(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """As `torch.randn`, from another stream. The same seed gives the same bits on any number of threads."""
    if device.type != "cpu" or dtype.itemsize < 4 or math.prod(shape) < _FEW:
        return torch.randn(shape, dtype=dtype, device=device, **generator_option(generator))
    seed = draw_seed(device, generator)
    return (_fill if is_plain((seed,)) else _noise)(seed, shape, dtype)


def _outputs(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor]:
    return (seed.new_empty(*shape, dtype=dtype),)


def _fill(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    (draws,) = memory.allocate(_outputs, (seed, shape, dtype), *shape, dtype)
    cpu.kernels.noise(
        dtype is torch.float64, draws.numel(), seed.item(), draws.data_ptr(), torch.get_num_threads()
    )
    return draws


def _vmap(
    info: Any, in_dims: Any, seeds: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, int]:
    return _noise(seeds.select(in_dims[0], 0), (info.batch_size, *shape), dtype), 0


_LIBRARY = torch.library.Library("particlerl", "FRAGMENT")
_LIBRARY.define(
    "noise(Tensor seed, SymInt[] shape, ScalarType dtype) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
_noise = torch.ops.particlerl.noise.default
_LIBRARY.impl("noise", _fill, "CPU")
torch.library.register_fake(_noise, lambda *args: _outputs(*args)[0], lib=_LIBRARY)
torch.library.register_vmap(_noise, _vmap, lib=_LIBRARY)
