"""What all the Triton kernels share: tile sizes, the launch, and loads, stores and checks.

Kernels loop with `while`, since Triton 3.6's interpreter fails on `range` of a run-time value, and convert
half precision at once, since the interpreter cannot compute in bfloat16.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.runtime import driver

from particlerl.ops.cache import Cache

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}

# Without `debug`, Triton drops device asserts. Were multiplies fused with the adds of a reduction, the
# threads of a row would round its sums differently, and could disagree on whether to resample it.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
_PROFILER_HOOKS = triton.knobs.runtime.launch_enter_hook


@dataclass
class Sizes:
    """How work is divided. Tests shrink these to reach every regime with small inputs."""

    row: int = 4096
    """The longest row that one program holds whole."""
    tile: int = 2048
    """The particles in a tile of a longer row, and the slots in a window."""
    windows: int = 4
    """The windows in a share of the slots. A program fills at most two shares."""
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
    columns = max(power_of_two(size), 16)
    return max((512 if rows >= 4 * SIZES.programs else 128) // columns, 1), columns


class Launch:
    """A kernel, its grid and its last arguments, with a thread for every 8 `elements`.

    The first call goes through Triton, which compiles. Later ones go straight to the compiled kernel, at a
    fraction of the cost, so their arguments must have the same `signature` and device.
    """

    __slots__ = "compiled", "constants", "grid", "kernel", "warps"

    def __init__(self, kernel: Any, grid: tuple[int, ...], elements: int, *constants: Any) -> None:
        self.kernel, self.grid, self.constants = kernel, (*grid, 1, 1)[:3], constants
        self.warps = max(elements // 256, 4)
        self.compiled: Any = None

    def __call__(self, device: int, *args: Any) -> None:
        """Runs on the device's current stream."""
        compiled = self.compiled
        if compiled is not None and not _PROFILER_HOOKS.calls:
            active = driver.active
            if active.get_current_device() == device or device < 0:
                stream, metadata = active.get_current_stream(device), compiled.packed_metadata
                arguments = self.grid + (stream, compiled.function, metadata, None, None, None) + args  # noqa: RUF005
                return compiled.run(*arguments, *self.constants)
        if self.grid[0]:
            with torch.cuda.device(device):
                self.compiled = self.kernel[self.grid](
                    *args, *self.constants, num_warps=self.warps, **_OPTIONS
                )
        return None


def signature(args: Iterable[Any]) -> tuple[Hashable, ...]:
    """All that decides which variant of a kernel these arguments need."""
    return tuple([
        x if x is None
        else (x.dtype, x.data_ptr() & 15) if isinstance(x, Tensor)
        else signature(x) if isinstance(x, tuple)
        else x
        for x in args
    ])  # fmt: skip


_launches: Cache[Launch] = Cache()


def launch(kernel: Any, grid: tuple[int, ...], elements: int, like: Tensor, *args: Any) -> None:
    """Runs `kernel` as a `Launch` does, on the device of `like`."""
    device = like.get_device()
    key = id(kernel), grid, elements, device, signature(args)
    (_launches.get(key) or _launches.add(key, Launch(kernel, grid, elements)))(device, *args)


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def probe(device: int) -> None:
    """Raises if Triton cannot run on that GPU, as when there is no C compiler to build its launcher."""
    Launch(_nothing, (1,), 0)(device, 0)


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
