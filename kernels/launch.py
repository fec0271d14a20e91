"""What all the Triton kernels share: tile sizes, the launch, and loads, stores and checks.

Kernels loop with `while`, since Triton 3.6's interpreter fails on `range` of a run-time value, and convert
half precision at once, since the interpreter cannot compute in bfloat16.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}


@dataclass
class Sizes:
    """How work is divided. Tests shrink these to reach every regime with small inputs."""

    row: int = 4096
    """The longest row that one program holds whole."""
    tile: int = 2048
    """The particles in a tile of a longer row, and the slots in a window."""
    windows: int = 8
    """The most windows that one program fills."""
    chunk: int = 4096
    """The tiles whose sums a program combines at once."""
    block: int = 2048
    """The elements that a gather or a density handles at once."""
    programs: int = 1024
    """About how many programs fill a GPU."""


SIZES = Sizes()


def ceil_div(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def row_block(rows: int, size: int) -> tuple[int, int]:
    """The block of a program that holds whole rows. It packs more of them once there are plenty."""
    columns = max(power_of_two(size), 32)
    return max((512 if rows >= 4 * SIZES.programs else 128) // columns, 1), columns


def launch(kernel: Any, grid: tuple[int, ...], elements: int, like: Tensor, *args: Any) -> None:
    """Runs `kernel` on the current stream of the device of `like`, with a thread for every 8 `elements`."""
    if grid[0]:
        with torch.cuda.device(like.get_device()):
            # Without `debug`, Triton drops device asserts.
            kernel[grid](*args, num_warps=max(elements // 256, 4), debug=True, sanitize_overflow=False)


@triton.jit
def require(valid: tl.tensor, MESSAGE: tl.constexpr) -> None:
    """A device assert. The interpreter ignores those, and gets a plain one."""
    if INTERPRETED:
        assert valid.handle.data.all(), MESSAGE
    else:
        tl.device_assert(valid, MESSAGE)


@triton.jit
def convert(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts between floating types. Half precision goes by way of float32."""
    if values.dtype.primitive_bitwidth < 32 or DTYPE.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values.to(DTYPE)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Loads any floating type as `DTYPE`."""
    return convert(tl.load(pointers, mask, OTHER), DTYPE)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores as the floating type that `pointers` point to."""
    tl.store(pointers, convert(values, pointers.dtype.element_ty), mask)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """On a GPU, `tl.exp` of a float32 loses a bit of accuracy with each doubling of |x|."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)
