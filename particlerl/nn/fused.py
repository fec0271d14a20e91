"""The pointwise work of three layers as one C++ kernel each way. `layers.py` has their plain forms."""

import math
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.autograd import Function

from particlerl.ops import backends
from particlerl.ops.backends import cpu
from particlerl.ops.backends.pointers import addresses, dense, plain
from particlerl.ops.dispatch import is_plain

_FLOAT, _NARROW = torch.float32, torch.bfloat16


def applies(activations: Tensor) -> bool:
    """Whether the `cpu` back end is in use for them, and nothing needs to see torch's own operations."""
    return (
        activations.is_cpu
        and activations.dtype in (_FLOAT, _NARROW)
        and is_plain((activations,))
        and backends.forced() in (None, "cpu")
    )


def gru(gates: Tensor, recurrent: Tensor, own: Tensor | None, shared: Tensor, state: Tensor) -> Tensor:
    """The next `state` [..., K, H], from a cell's products with it and its inputs; `shared` has K = 1."""
    return _Gru.apply(gates, recurrent, own, shared.expand(*state.shape[:-2], 1, 3 * state.shape[-1]), state)


def gaussian(outputs: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """[..., 2D] → the first half, and the root of `floor` plus the softplus of the second, in float32."""
    return _Gaussian.apply(outputs, floor)


def norm_relu(rows: Tensor, norm: Any, steps: int) -> Tensor:
    """The ReLU of a training batch `norm`, called on each of `steps` equal parts of `rows` [N, C, ...]."""
    norm.num_batches_tracked.add_(steps)
    return _NormRelu.apply(rows.movedim(1, -1), norm.weight, norm.bias, norm, steps).movedim(-1, 1)


def fits_norm(rows: Tensor, norm: Any, steps: int) -> bool:
    return (
        applies(rows)
        and norm.weight.dtype is _FLOAT
        and rows.shape[1] == len(norm.weight)
        and len(rows) > steps
    )


def _refuse_a_graph() -> None:
    """`once_differentiable` would let `hessian` return zeros."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused layers have no second derivatives: run the network under use_backend('reference')"
        )


class _Gru(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        dtype, state = inputs[0].dtype, dense(inputs[-1], _FLOAT)
        inputs = (*(x if x is None else dense(x, dtype) for x in inputs[:-1]), state)
        ctx.sizes = (dtype is _NARROW, math.prod(state.shape[:-2]), *state.shape[-2:])
        ctx.save_for_backward(*inputs)
        result = torch.empty_like(state)
        cpu.kernels.gru(*ctx.sizes, addresses(*inputs), result.data_ptr(), get_num_threads())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_a_graph()
        inputs, grad = ctx.saved_tensors, dense(grad, _FLOAT)
        grads = tuple(x if x is None else torch.empty_like(x) for x in inputs)
        cpu.kernels.gru_backward(
            *ctx.sizes, addresses(*inputs), grad.data_ptr(), addresses(*grads), get_num_threads()
        )
        return grads


class _Gaussian(Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        outputs = plain(outputs)
        *batch, width = outputs.shape
        ctx.sizes = (outputs.dtype is _NARROW, math.prod(batch), width // 2)
        mean = outputs.new_empty(*batch, width // 2, dtype=_FLOAT)
        std = torch.empty_like(mean)
        cpu.kernels.gaussian(*ctx.sizes, floor, *addresses(outputs, mean, std), get_num_threads())
        ctx.save_for_backward(outputs, std)
        return mean, std

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_std: Tensor) -> tuple[Tensor, None]:
        _refuse_a_graph()
        outputs, std = ctx.saved_tensors
        arrays = outputs, std, dense(grad_mean, _FLOAT), dense(grad_std, _FLOAT), torch.empty_like(outputs)
        cpu.kernels.gaussian_backward(*ctx.sizes, *addresses(*arrays), get_num_threads())
        return arrays[-1], None


class _NormRelu(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, norm: Any, steps: int) -> Tensor:
        values, channels = plain(values), len(weight)
        ctx.sizes = (values.dtype is _NARROW, steps, values.numel() // (steps * channels), channels)
        arrays = values, weight, bias, weight.new_empty(steps, 2, channels)
        ctx.save_for_backward(*arrays)
        result = torch.empty_like(values)
        written = addresses(norm.running_mean, norm.running_var, result)
        cpu.kernels.norm_relu(
            *ctx.sizes, norm.eps, norm.momentum, addresses(*arrays), *written, get_num_threads()
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_a_graph()
        arrays = values, *_, statistics = ctx.saved_tensors
        grads = dense(grad_result, values.dtype), torch.empty_like(values), torch.empty_like(statistics)
        cpu.kernels.norm_relu_backward(*ctx.sizes, addresses(*arrays), *addresses(*grads), get_num_threads())
        return grads[1], *grads[2].sum(0), None, None
