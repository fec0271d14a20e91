"""Launches the CUDA kernels of `csrc/cuda/`. All else comes from the Triton back end."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from particlerl.ops import outputs
from particlerl.ops.backends.pointers import plain
from particlerl.ops.backends.triton import (  # noqa: F401
    density,
    density_backward,
    gamma_backward,
    gather_,
    gather_backward,
    moment,
    moment_backward,
    normalize_backward,
    sample,
    step_backward,
)
from particlerl.ops.methods import METHODS, check_gpu_row

try:
    _cuda = importlib.import_module("particlerl._cuda")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "particlerl's CUDA extension is not built: run `PARTICLERL_CUDA=1 pip install -e .` (needs nvcc)"
    ) from error

_DTYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
}  # csrc/cuda/kernels.h
_ABSENT = 0, 0


def accepts(tensor: Tensor) -> bool:
    """GPU tensors only."""
    return tensor.is_cuda


def _stream(device: int) -> tuple[int, int]:
    return device, torch._C._cuda_getCurrentRawStream(device)


def probe(device: int) -> None:
    """Raises if the module cannot run on that GPU, as when the driver is older than its toolkit."""
    _cuda.probe(*_stream(device))


def _describe(sources: Sequence[Tensor], targets: Sequence[Tensor], slots: int) -> list[tuple[int, int, int]]:
    """The addresses, and the bytes of a particle, of the leaves that have elements."""
    return [
        (source.data_ptr(), target.data_ptr(), size // slots)
        for source, target in zip(sources, targets, strict=True)
        if (size := target.nbytes)
    ]


def _run(
    floats: Sequence[Tensor | None],
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
    threshold: float,
    results: Sequence[Tensor | None],
    leaves: Sequence[Tensor] = (),
    targets: Sequence[Tensor] = (),
) -> None:
    """`floats` and `results` are as in `step`. Temporaries may be freed once the work is on their stream."""
    like, code = floats[0], METHODS.index(method)
    assert like is not None
    count = like.shape[-1]
    rows = like.numel() // count
    if not rows:
        return
    floats = [x if x is None else plain(x) for x in floats]
    seeds = seeds if seeds is None else plain(seeds)
    leaves = [plain(leaf) for leaf in leaves]
    size = _cuda.workspace_size(rows, count, num_samples, code)
    workspace = like.new_empty(size, dtype=torch.int32) if size else None
    _cuda.step(
        *_stream(like.get_device()), rows, count, num_samples, code, check, threshold,
        *[_ABSENT if x is None else (x.data_ptr(), _DTYPE_CODES[x.dtype]) for x in floats],
        *(_ABSENT if seeds is None else (seeds.data_ptr(), rows // seeds.numel())),
        *[0 if x is None else x.data_ptr() for x in (*results, workspace)],
        _describe(leaves, targets, rows * num_samples) if leaves else (),
    )  # fmt: skip


def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    results = outputs.normalize(log_weights)
    floats, count = (log_weights, None, None, None), log_weights.shape[-1]
    _run(floats, None, "systematic", count, False, 1.0, (None, *results, None, None))
    return results


def resample(
    log_weights: Tensor,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
) -> tuple[Tensor, ...]:
    check_gpu_row(log_weights, num_samples)
    results = outputs.resample(log_weights, uniforms, seeds, method, num_samples, check)
    floats = log_weights, None, None, uniforms
    _run(floats, seeds, method, num_samples, check, 1.0, (None, None, None, None, None, *results))
    return results


def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    results = outputs.gather(ancestors, *leaves)
    if leaves and (slots := ancestors.numel()):
        ancestors, sources = plain(ancestors), [plain(leaf) for leaf in leaves]
        count, num_samples = leaves[0].shape[ancestors.ndim - 1], ancestors.shape[-1]
        sizes = slots // num_samples, count, num_samples
        _cuda.gather(
            *_stream(ancestors.get_device()), *sizes, ancestors.data_ptr(), _describe(sources, results, slots)
        )
    return results


def step(
    log_weights: Tensor,
    log_increments: Tensor | None,
    thresholds: Tensor | None,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    threshold: float,
    method: str,
    num_samples: int,
    stop_gradient: bool,
    *leaves: Tensor,
) -> tuple[Tensor, ...]:
    check_gpu_row(log_weights, num_samples)
    floats = log_weights, log_increments, thresholds, uniforms
    results = outputs.step(*floats, seeds, threshold, method, num_samples, stop_gradient, *leaves)
    _run(floats, seeds, method, num_samples, False, threshold, results[:6], leaves, results[6:])
    return results
