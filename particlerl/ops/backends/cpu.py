"""Launches the C++ kernels of `csrc/cpu/`. Python owns all tensors; the kernels see pointers and sizes."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char, c_double
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads

try:
    from particlerl import _cpu  # type: ignore[attr-defined]
except ImportError as error:
    raise ImportError(
        "particlerl's C++ extension is not built: run `pip install -e .` in the checkout (needs GCC or Clang)"
    ) from error

from particlerl.ops import layout, outputs
from particlerl.ops.backends.memory import Maker, allocate, maker
from particlerl.ops.backends.pointers import (
    LOWEST_USUAL_ADDRESS,
    addresses,
    check_memory,
    dense,
    optional,
    parts,
    readable,
    repeated,
)
from particlerl.ops.backends.reference_sample import gamma_backward  # noqa: F401
from particlerl.ops.methods import BAD_THRESHOLD, BAD_UNIFORMS, METHODS, bad_index_error, bad_row_error

INSTRUCTION_SETS: tuple[str, ...] = tuple(_cpu.instruction_sets)
"""Those that this processor can run, the fastest last."""

INSTRUCTION_SET = os.environ.get("PARTICLERL_ISA") or INSTRUCTION_SETS[-1]
if INSTRUCTION_SET not in INSTRUCTION_SETS:
    raise ValueError(f"PARTICLERL_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {INSTRUCTION_SET!r}")

kernels = getattr(_cpu, INSTRUCTION_SET)

_METHOD_CODES = {method: code for code, method in enumerate(METHODS)}
_DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2}  # `Dtype` in csrc/cpu/kernels.h
_KIND_CODES = {kind: code for code, kind in enumerate(outputs.OPERANDS)}  # `Density` there
_LAW_CODES = {law: code for code, law in enumerate(outputs.LAWS)}  # `Law` there
_FLOAT, _DOUBLE = torch.float32, torch.float64
_view: Any = (c_char * 0).from_buffer  # the quickest way to an array's address
_SUMMED_AS = {  # the dtype in which a gradient is summed, and the bytes of a real number in it
    **dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), (torch.float32, 4)),
    **dict.fromkeys((torch.complex64, torch.complex32), (torch.complex64, 4)),
    **{dtype: (dtype, 8) for dtype in (torch.float64, torch.complex128)},
}


def _replayed(launcher: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """Skips `launcher` for calls like an earlier one. `csrc/cpu/replay.h` says what it must not do."""
    types = Tensor, torch.nn.Parameter
    return _cpu.replayed(
        launcher, lambda: (kernels, get_num_threads()), maker, check_memory, LOWEST_USUAL_ADDRESS, types
    )


def accepts(tensor: Tensor) -> bool:
    """CPU tensors only."""
    return tensor.is_cpu


def _draw(rows: int, uniforms: Tensor | None, seeds: Tensor | None) -> tuple[Tensor, tuple[int, bool, int]]:
    """The tensor to keep alive, and the kernels' `Draw`."""
    if uniforms is None:
        assert seeds is not None
        seeds = seeds.contiguous()
        return seeds, (seeds.data_ptr(), False, (rows and rows // seeds.numel()) or 1)
    uniforms = dense(uniforms, outputs.compute_dtype(uniforms))
    draw = (uniforms.data_ptr(), uniforms.dtype is _DOUBLE, 0)
    if not kernels.all_in_unit_interval(*draw[:2], uniforms.numel(), False):
        raise ValueError(BAD_UNIFORMS)
    return uniforms, draw


@_replayed
def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    shape, given = log_weights.shape, log_weights.dtype
    results = normalized, log_sum, ess = allocate(outputs.normalize, (log_weights,), shape, given)
    wide = given is _DOUBLE
    source = dense(log_weights, _DOUBLE if wide else _FLOAT)
    kernels.normalize(
        wide,
        ess.numel(),
        shape[-1],
        source.data_ptr(),
        normalized.data_ptr(),
        log_sum.data_ptr(),
        ess.data_ptr(),
        get_num_threads(),
    )
    return results


def _weights_backward(
    normalized: Tensor,
    ess: Tensor,
    grads: tuple[Tensor | None, ...],
    skip: Tensor | None,
    log_weights: Tensor | None,
    results: tuple[Tensor, ...],
) -> None:
    """`grads` are those of the normalised weights, of the same through resampling, of the log-sum and ESS."""
    dtype = ess.dtype
    inputs = [None if x is None else dense(x, dtype) for x in (normalized, ess, *grads, log_weights)]
    inputs.append(None if skip is None else skip.contiguous())
    kernels.normalize_backward(
        dtype is _DOUBLE,
        ess.numel(),
        normalized.shape[-1],
        *[0 if x is None else x.data_ptr() for x in inputs],
        results[0].data_ptr(),
        0 if log_weights is None else results[1].data_ptr(),
        get_num_threads(),
    )


@_replayed
def normalize_backward(
    normalized: Tensor,
    ess: Tensor,
    grad_normalized: Tensor | None,
    grad_log_sum: Tensor | None,
    grad_ess: Tensor | None,
) -> tuple[Tensor, ...]:
    args = normalized, ess, grad_normalized, grad_log_sum, grad_ess
    results = allocate(outputs.normalize_backward, args, normalized.shape, normalized.dtype)
    _weights_backward(normalized, ess, (grad_normalized, None, grad_log_sum, grad_ess), None, None, results)
    return results


@_replayed
def resample(
    log_weights: Tensor,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
) -> tuple[Tensor, ...]:
    shape, wide = log_weights.shape, log_weights.dtype is _DOUBLE
    args = log_weights, uniforms, seeds, method, num_samples, check
    results = allocate(outputs.resample, args, shape, num_samples)
    source = dense(log_weights, _DOUBLE if wide else _FLOAT)
    count = shape[-1]
    rows = source.numel() // count
    _alive, draw = _draw(rows, uniforms, seeds)
    bad_row = kernels.resample(
        wide,
        rows,
        count,
        num_samples,
        _METHOD_CODES[method],
        draw,
        source.data_ptr(),
        results[0].data_ptr(),
        get_num_threads(),
    )
    if check and bad_row >= 0:
        raise bad_row_error(log_weights, bad_row)
    return results


def resample_array(
    log_weights: np.ndarray, uniform: float, method: str, num_samples: int
) -> np.ndarray | None:
    """`resample` with no tensors, which would cost more than a small row. A bad row gives None.

    `log_weights` is contiguous, writable float64 `[K]`. Systematic resampling uses `uniform` as it is.
    The methods that need several uniforms take its bits as their seed.
    """
    ancestors, given = np.empty(num_samples, np.int64), c_double(uniform)
    draw = addressof(given), True, int(method != "systematic")
    source, target = addressof(_view(log_weights)), addressof(_view(ancestors))
    sizes = 1, log_weights.size, num_samples
    bad_row = kernels.resample(True, *sizes, _METHOD_CODES[method], draw, source, target, get_num_threads())
    return ancestors if bad_row < 0 else None


def _gather_into(results: Sequence[Tensor], ancestors: Tensor, count: int, leaves: Sequence[Tensor]) -> None:
    sources, arrays = [], []
    for index, leaf in enumerate(leaves):
        sources.append(source := dense(leaf, leaf.dtype))
        result = results[index]
        arrays.append((source.data_ptr(), result.data_ptr(), result.nbytes, 1))
    slots, num_samples = ancestors.numel(), ancestors.shape[-1]
    if not kernels.gather(slots, count, num_samples, ancestors.data_ptr(), arrays, get_num_threads()):
        raise bad_index_error(ancestors, count)


@_replayed
def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    shape, kinds = ancestors.shape, [(leaf.shape, leaf.dtype) for leaf in leaves]
    results = allocate(outputs.gather, (ancestors, *leaves), shape, *kinds)
    _gather_into(results, dense(ancestors, torch.int64), kinds[0][0][len(shape) - 1], leaves)
    return results


def gather_(ancestors: Tensor, view: Tensor) -> None:
    ancestors, description = dense(ancestors, torch.int64), parts(view, ancestors.ndim - 1, view.itemsize)
    kernels.gather_in_place(*description, ancestors.data_ptr(), view.data_ptr(), get_num_threads())


def _scatter_into(results: Sequence[Tensor], ancestors: Tensor, count: int, grads: Sequence[Tensor]) -> None:
    sources, arrays, narrow = [], [], []
    for index, grad in enumerate(grads):
        dtype, element_bytes = _SUMMED_AS[grad.dtype]
        sources.append(source := dense(grad, dtype))
        sums = result = results[index]
        if result.dtype is not dtype:
            narrow.append((result, sums := torch.empty_like(result, dtype=dtype)))
        arrays.append((source.data_ptr(), sums.data_ptr(), sums.nbytes, element_bytes))
    ancestors = dense(ancestors, torch.int64)
    *batch, num_samples = ancestors.shape
    rows = math.prod(batch)
    if not kernels.gather_backward(rows, count, num_samples, ancestors.data_ptr(), arrays, get_num_threads()):
        raise bad_index_error(ancestors, count)
    for result, sums in narrow:
        result.copy_(sums)


@_replayed
def gather_backward(ancestors: Tensor, count: int, ordered: bool, *grads: Tensor) -> tuple[Tensor, ...]:
    args, kinds = (ancestors, count, ordered, *grads), [(grad.shape, grad.dtype) for grad in grads]
    results = allocate(outputs.gather_backward, args, ancestors.ndim, count, *kinds)
    _scatter_into(results, ancestors, count, grads)
    return results


@_replayed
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
    shape, dtype = log_weights.shape, outputs.compute_dtype(log_weights, log_increments)
    tensors = log_weights, log_increments, thresholds, uniforms, seeds
    args = *tensors, threshold, method, num_samples, stop_gradient, *leaves
    results = allocate(outputs.step, args, shape, dtype, num_samples, *[(x.shape, x.dtype) for x in leaves])
    new_log_weights, filtered, log_evidence, ess, resampled, ancestors = results[:6]
    rows, count = ess.numel(), shape[-1]
    log_weights = dense(log_weights, dtype)
    log_increments, increments_address = optional(log_increments, dtype)
    thresholds, thresholds_address = optional(thresholds, _DOUBLE)
    if thresholds_address and not kernels.all_in_unit_interval(thresholds_address, True, rows, True):
        raise ValueError(BAD_THRESHOLD)
    _alive, draw = _draw(rows, uniforms, seeds)
    kernels.step(
        dtype is _DOUBLE,
        rows,
        count,
        num_samples,
        _METHOD_CODES[method],
        draw,
        threshold,
        thresholds_address,
        log_weights.data_ptr(),
        increments_address,
        new_log_weights.data_ptr(),
        filtered.data_ptr(),
        log_evidence.data_ptr(),
        ess.data_ptr(),
        resampled.data_ptr(),
        ancestors.data_ptr(),
        get_num_threads(),
    )
    if leaves:
        _gather_into(results[6:], ancestors, count, leaves)
    return results


@_replayed
def step_backward(
    filtered: Tensor,
    ess: Tensor,
    resampled: Tensor,
    ancestors: Tensor,
    log_weights: Tensor | None,
    grad_log_weights: Tensor | None,
    grad_filtered: Tensor | None,
    grad_log_evidence: Tensor | None,
    grad_ess: Tensor | None,
    stop_gradient: bool,
    ordered: bool,
    *grads: Tensor,
) -> tuple[Tensor, ...]:
    saved = filtered, ess, resampled, ancestors, log_weights
    upstream = grad_log_weights, grad_filtered, grad_log_evidence, grad_ess
    shape, args = filtered.shape, (*saved, *upstream, stop_gradient, ordered, *grads)
    kinds = [(grad.shape, grad.dtype) for grad in grads]
    results = allocate(outputs.step_backward, args, shape, filtered.dtype, log_weights is None, *kinds)
    count, routed, skip = shape[-1], None, None
    targets = results[len(results) - len(grads) :]
    if grad_log_weights is not None and stop_gradient:
        routed = results[0]  # the kernel reads each element before it writes it
        targets, grads = (*targets, routed), (*grads, grad_log_weights)
    elif ancestors.shape[-1] == count:
        routed, skip = grad_log_weights, resampled
    if grads:
        _scatter_into(targets, ancestors, count, grads)
    upstream = grad_filtered, routed, grad_log_evidence, grad_ess
    _weights_backward(filtered, ess, upstream, skip, log_weights, results)
    return results


@functools.lru_cache(maxsize=1024)
def _plan(kind: str, backward: bool, option: int, operands: layout.Signature) -> tuple[list[Maker], Any]:
    """A maker of each result, and the compiled loops (None if there are no elements)."""
    dtype, results, loops = layout.density_layout(kind, backward, option, operands)
    positions = list(results)
    arguments = [
        (
            loop.sizes,
            loop.summed,
            [
                (_DTYPE_CODES[operand[2]], strides)
                for operand, strides in zip(operands, loop.operands, strict=True)
            ],
            [(p, positions.index(p), _DTYPE_CODES[results[p].dtype], s) for p, s in loop.results.items()],
        )
        for loop in loops
    ]
    plan = _cpu.DensityPlan(_KIND_CODES[kind], backward, dtype is _DOUBLE, arguments) if loops else None
    return [maker(result, torch.device("cpu")) for result in results.values()], plan


def _density(kind: str, backward: bool, option: int, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    for operand in operands:
        if operand.dtype is torch.float16:
            widened = [x.float() if x.dtype is torch.float16 else x for x in operands]
            targets = (outputs.density_backward if backward else outputs.density)(kind, option, *operands)
            sources = _density(kind, backward, option, widened)
            return tuple([target.copy_(source) for target, source in zip(targets, sources, strict=True)])
    operands = readable(operands)
    makers, plan = _plan(kind, backward, option, layout.signature(operands))
    results = tuple([make() for make in makers])
    if plan is None:
        return tuple([result.zero_() for result in results])
    sources_at = [operand.data_ptr() for operand in operands]
    kernels.density(plan, sources_at, [result.data_ptr() for result in results], get_num_threads())
    return results


@_replayed
def density(kind: str, event_dims: int, *operands: Tensor) -> tuple[Tensor, ...]:
    return _density(kind, False, event_dims, operands)


@_replayed
def density_backward(kind: str, needs: int, *operands: Tensor) -> tuple[Tensor, ...]:
    return _density(kind, True, needs, operands)


def _run_moment(kernel: Any, inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
    """`inputs` start with the log-weights and the values. A second result is optional."""
    dtype = results[0].dtype
    alive: list[Any] = [None if x is None else dense(x, dtype) for x in inputs]
    if size := alive[0].numel():
        count = alive[0].shape[-1]
        arrays = addresses(*alive, *(*results, None)[:2])
        kernel(dtype is _DOUBLE, size // count, count, alive[1].numel() // size, *arrays, get_num_threads())


@_replayed
def moment(log_weights: Tensor, values: Tensor, central: bool) -> tuple[Tensor, ...]:
    key = log_weights.ndim, log_weights.dtype, values.shape, values.dtype, central
    results = allocate(outputs.moment, (log_weights, values, central), *key)
    _run_moment(kernels.moment, (log_weights, values), results)
    return results


@_replayed
def moment_backward(
    log_weights: Tensor, values: Tensor, mean: Tensor, variance: Tensor | None, grad: Tensor, of_values: bool
) -> tuple[Tensor, ...]:
    inputs, key = (log_weights, values, mean, variance, grad), (log_weights.ndim, values.shape, mean.dtype)
    results = allocate(outputs.moment_backward, (*inputs, of_values), *key, of_values)
    _run_moment(kernels.moment_backward, inputs, results)
    return results


@_replayed
def quantile(log_weights: Tensor, values: Tensor, probes: Tensor) -> tuple[Tensor, ...]:
    shape, levels, dtype = log_weights.shape, probes.shape[-1], outputs.compute_dtype(log_weights, values)
    results = allocate(outputs.quantile, (log_weights, values, probes), shape, values.shape, levels, dtype)
    alive = dense(probes, _DOUBLE), dense(log_weights, dtype), dense(values, dtype)
    if results[0].numel():
        rows, width = math.prod(shape[:-1]), math.prod(values.shape[len(shape) :])
        sizes = rows, shape[-1], width, levels, rows * levels // probes.numel()
        kernels.quantile(dtype is _DOUBLE, *sizes, *addresses(*alive, *results), get_num_threads())
    return results


@_replayed
def sample(law: str, seeds: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    dtype = outputs.compute_dtype(*parameters)
    results = (draws,) = allocate(outputs.sample, (law, seeds, *parameters), parameters[0].shape, dtype)
    if size := draws.numel():
        seeds, alive = dense(seeds, torch.int64), [repeated(parameter, dtype) for parameter in parameters]
        kernels.sample(
            dtype is _DOUBLE,
            _LAW_CODES[law],
            size,
            seeds.data_ptr(),
            seeds.numel(),
            [(values.data_ptr(), run) for values, run in alive],
            draws.data_ptr(),
            get_num_threads(),
        )
    return results
