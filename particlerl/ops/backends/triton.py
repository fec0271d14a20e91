"""Hands contiguous tensors to the Triton kernels of `kernels/`, which read every floating dtype directly.

Weighted moments and quantiles have no kernel here, and run in plain torch.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from particlerl.kernels import backward as _backward
from particlerl.kernels import density as _density
from particlerl.kernels import gather as _gather
from particlerl.kernels import sample as _sample
from particlerl.kernels import step as _step
from particlerl.kernels.backward import Gradients
from particlerl.kernels.launch import INTERPRETED, probe  # noqa: F401
from particlerl.kernels.weights import Arrays
from particlerl.ops import outputs
from particlerl.ops.backends.pointers import parts, plain, readable, repeated
from particlerl.ops.backends.reference import gamma_backward, moment, moment_backward, quantile  # noqa: F401
from particlerl.ops.methods import check_gpu_row


def accepts(tensor: Tensor) -> bool:
    """GPU tensors, and with `TRITON_INTERPRET=1` CPU tensors too."""
    return tensor.is_cuda or (INTERPRETED.value and tensor.is_cpu)


def _plain(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else plain(tensor) for tensor in tensors]


def _real(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple([torch.view_as_real(x) if x.is_complex() else x for x in tensors])


def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    results = normalized, log_sum, ess = outputs.normalize(log_weights)
    _step.run(Arrays(plain(log_weights), normalized=normalized, log_sum=log_sum, ess=ess))
    return results


def normalize_backward(
    normalized: Tensor,
    ess: Tensor,
    grad_normalized: Tensor | None,
    grad_log_sum: Tensor | None,
    grad_ess: Tensor | None,
) -> tuple[Tensor, ...]:
    arguments = normalized, ess, grad_normalized, grad_log_sum, grad_ess
    results = outputs.normalize_backward(*arguments)
    _backward.run(Gradients(*_plain(*arguments), *results), normalized.shape[-1])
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
    arrays = Arrays(plain(log_weights), None, None, *_plain(uniforms, seeds))
    _step.run(arrays._replace(ancestors=results[0]), method, check=check)
    return results


def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    results = outputs.gather(ancestors, *leaves)
    if leaves:
        count = leaves[0].shape[ancestors.ndim - 1]
        _gather.forward(plain(ancestors), count, *_gather.copyable(tuple(map(plain, leaves)), results))
    return results


def gather_(ancestors: Tensor, view: Tensor) -> None:
    words = _gather.as_words(*_real([view]))
    _gather.in_place(plain(ancestors), words, *parts(words, ancestors.ndim - 1, 1))


def gather_backward(ancestors: Tensor, count: int, ordered: bool, *grads: Tensor) -> tuple[Tensor, ...]:
    results = outputs.gather_backward(ancestors, count, ordered, *grads)
    _backward.run(None, count, plain(ancestors), ordered, _real(map(plain, grads)), _real(results))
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
    inputs = log_weights, log_increments, thresholds, uniforms, seeds
    results = outputs.step(*inputs, threshold, method, num_samples, stop_gradient, *leaves)
    arrays = Arrays(*_plain(*inputs), *results[:6])
    _step.run(arrays, method, threshold, False, tuple(map(plain, leaves)), results[6:])
    return results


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
    upstream = grad_filtered, grad_log_evidence, grad_ess
    results = outputs.step_backward(*saved, grad_log_weights, *upstream, stop_gradient, ordered, *grads)
    count = filtered.shape[-1]
    weights = Gradients(*_plain(filtered, ess, *upstream), *results[:1])
    if grad_log_weights is not None and stop_gradient:
        weights = weights._replace(of_slots=plain(grad_log_weights))
    elif grad_log_weights is not None and ancestors.shape[-1] == count:
        weights = weights._replace(routed=plain(grad_log_weights), skip=plain(resampled))
    if log_weights is not None:
        weights = weights._replace(old_log_weights=plain(log_weights), old_result=results[1])
    targets = results[len(results) - len(grads) :]
    _backward.run(weights, count, plain(ancestors), ordered, _real(map(plain, grads)), _real(targets))
    return results


def density(kind: str, event_dims: int, *operands: Tensor) -> tuple[Tensor, ...]:
    return _density.run(kind, False, event_dims, readable(operands))


def density_backward(kind: str, needs: int, *operands: Tensor) -> tuple[Tensor, ...]:
    return _density.run(kind, True, needs, readable(operands))


def sample(law: str, seeds: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    results = (draws,) = outputs.sample(law, seeds, *parameters)
    _sample.run(law, plain(seeds), [repeated(parameter, draws.dtype) for parameter in parameters], draws)
    return results
