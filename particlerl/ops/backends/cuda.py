"""Launches the CUDA kernels of `csrc/cuda/`. All else comes from the Triton back end."""

import importlib
from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import torch
from torch import Tensor

from particlerl.ops import outputs
from particlerl.ops.backends.memory import Maker, maker
from particlerl.ops.backends.pointers import addresses, dense, plain
from particlerl.ops.backends.triton import (  # noqa: F401
    density,
    density_backward,
    gamma_backward,
    gather_,
    gather_backward,
    moment,
    moment_backward,
    normalize_backward,
    quantile,
    sample,
    step_backward,
)
from particlerl.ops.cache import Cache
from particlerl.ops.methods import METHODS, check_gpu_row
from particlerl.ops.private import raw_stream

try:
    _cuda = importlib.import_module("particlerl._cuda")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "particlerl's CUDA extension is not built: run `PARTICLERL_CUDA=1 pip install -e .` (needs nvcc)"
    ) from error

_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16  # `Dtype` in csrc/cuda/kernels.h
_RESULTS = {outputs.normalize: (1, 3), outputs.resample: (5, 5), outputs.step: (0, 5)}
"""Each op's first and last result among those of `step`."""

Plan = tuple[Callable[..., None], list[Maker], int]
"""The launcher, the makers of the results and then of the workspace, and the number of results."""
_plans: Cache[Plan] = Cache()


def accepts(tensor: Tensor) -> bool:
    """GPU tensors only."""
    return tensor.is_cuda


def _stream(device: int) -> tuple[int, int]:
    return device, raw_stream(device)


def probe(device: int) -> None:
    """Raises if the module cannot run on that GPU, as when the driver is older than its toolkit."""
    _cuda.probe(*_stream(device))


def _particle_bytes(leaves: Sequence[Tensor], slots: int) -> list[int]:
    return [leaf.nbytes // max(slots, 1) for leaf in leaves]


def _plan(
    op: Any, args: Sequence[Any], inputs: Sequence[Any], method: str, num_samples: int, check: bool
) -> Plan:
    like, seeds = inputs[0], inputs[4]
    results, (first, last) = op(*args), _RESULTS[op]
    count = like.shape[-1]
    rows = like.numel() // count
    plan = _cuda.Plan(
        rows, count, num_samples, METHODS.index(method), check,
        [0 if x is None else _DTYPES.index(x.dtype) for x in inputs[:4]],
        rows // max(seeds.numel(), 1) if seeds is not None else 0,
        first, last, _particle_bytes(results[last + 1 - first :], rows * num_samples),
    )  # fmt: skip
    workspace = [like.new_empty(size, dtype=torch.int32)] if (size := plan.workspace_size()) else []
    return plan.run, [maker(tensor) for tensor in (*results, *workspace)], len(results)


def _run(
    op: Any,
    args: Sequence[Any],
    inputs: Sequence[Any],
    method: str,
    num_samples: int,
    check: bool = False,
    threshold: float = 1.0,
) -> tuple[Tensor, ...]:
    """`op(*args)`, of `ops/outputs.py`, filled from the five `inputs` of `step` and its leaves.

    Temporaries may be freed once the work is on their stream.
    """
    device, stream = _stream(inputs[0].get_device())
    key: tuple[Any, ...] = op, method, num_samples, check, device
    alive, pointers = [], [0] * len(inputs)
    if op is not outputs.normalize:
        check_gpu_row(inputs[0], num_samples)
    for index, tensor in enumerate(inputs):  # one loop, since each comprehension costs a call
        if tensor is not None:
            key += index, tensor.shape, (dtype := tensor.dtype)
            alive.append(tensor := dense(tensor, dtype))
            pointers[index] = tensor.data_ptr()
    launch, makers, count = _plans.get(key) or _plans.add(
        key, _plan(op, args, inputs, method, num_samples, check)
    )
    made = tuple(map(call, makers))
    pointers += map(Tensor.data_ptr, made)
    launch(device, stream, threshold, pointers)
    return made[:count]


def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    inputs = log_weights, None, None, None, None
    return _run(outputs.normalize, inputs[:1], inputs, "systematic", log_weights.shape[-1])


def resample(
    log_weights: Tensor,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
) -> tuple[Tensor, ...]:
    args = log_weights, uniforms, seeds, method, num_samples, check
    return _run(
        outputs.resample, args, (log_weights, None, None, uniforms, seeds), method, num_samples, check
    )


def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    results = outputs.gather(ancestors, *leaves)
    if leaves and (slots := ancestors.numel()):
        sources = [plain(tensor) for tensor in (ancestors, *leaves)]
        count, num_samples = leaves[0].shape[ancestors.ndim - 1], ancestors.shape[-1]
        sizes = slots // num_samples, count, num_samples, _particle_bytes(results, slots)
        _cuda.gather(*_stream(ancestors.get_device()), *sizes, addresses(*sources, *results))
    return results


def step(*args: Any) -> tuple[Tensor, ...]:
    threshold, method, num_samples = args[5:8]
    return _run(outputs.step, args, args[:5] + args[9:], method, num_samples, False, threshold)
