"""Layers for particle networks.

Most layers read something that all K particles share (the codes of the observation, action and
reward) and something of each particle's own. They are split in two: `share` projects the first
once per environment, for all time steps together, and `forward` adds the second.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import particlerl as prl
from particlerl.config import Count, Settings, setting
from particlerl.nn import fused

RELU_GAIN = math.sqrt(2)
Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d | nn.ConvTranspose2d)


class StateSettings(Settings):
    """The recurrent state"""

    hidden_size: Count = setting(64, "Width of the recurrent state h.")


@contextmanager
def in_float32() -> Iterator[None]:
    """Networks and their states are made in float32, whatever default the caller has given torch."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def orthogonal(layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Linear(nn.Linear):
    """`torch.nn.Linear` that runs large float32 products on a CPU as 1 × 1 convolutions.

    torch gives those to oneDNN, and products to MKL, which is half as fast on AMD's processors.
    """

    LARGE = 2**22  # multiplications, from which that outweighs a convolution's longer set-up
    MANY_ROWS = 192  # and its copy of the weights

    def forward(self, input: Tensor) -> Tensor:
        if (
            input.numel() * self.out_features < self.LARGE
            or input.numel() < self.MANY_ROWS * self.in_features
            or min(self.in_features, self.out_features) < 32
            or not (input.is_cpu and input.dtype == torch.float32 and torch.backends.mkldnn.is_available())
            or torch.is_autocast_enabled("cpu")
        ):
            return F.linear(input, self.weight, self.bias)
        row = input.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
        # A dilation means nothing to one tap, but makes torch choose oneDNN on a single thread too.
        product = F.conv2d(row, self.weight[..., None, None], self.bias, dilation=2)
        return product.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def linear(inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = True) -> nn.Linear:
    return orthogonal(Linear(inputs, outputs, bias), gain)


class BatchNorm(nn.BatchNorm1d):
    """Batch norm of [..., C], over all leading axes."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, -2)).view_as(input)


def activation(size: int, batch_norm: bool) -> list[nn.Module]:
    return [BatchNorm(size), nn.ReLU()] if batch_norm else [nn.ReLU()]


def dense(inputs: int, outputs: int, batch_norm: bool = False) -> list[nn.Module]:
    return [linear(inputs, outputs, RELU_GAIN), *activation(outputs, batch_norm)]


def head(inputs: int, hidden: int, outputs: int, gain: float, layers: int = 1) -> nn.Sequential:
    """That many hidden layers, or none if `hidden` is 0."""
    widths = [inputs, *[hidden] * (layers if hidden else 0)]
    body = [module for pair in pairwise(widths) for module in dense(*pair)]
    return nn.Sequential(*body, linear(widths[-1], outputs, gain))


class OverTime(nn.Sequential):
    """Layers applied to [T, ..., *event], with `event_dims` axes in the event.

    All steps make one batch, but a batch norm that is training gives each step its own statistics,
    as it did when the agent acted.
    """

    def __init__(self, *layers: nn.Module, event_dims: int = 1) -> None:
        super().__init__(*layers)
        self.event_dims = event_dims

    def forward(self, input: Tensor) -> Tensor:
        batch, steps = input.shape[: -self.event_dims], len(input)
        rows = input.flatten(0, len(batch) - 1)
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if not (self.training and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)):
                rows = layer(rows)
            elif layers and isinstance(layers[0], nn.ReLU) and fused.fits_norm(rows, layer, steps):
                rows = fused.norm_relu(rows, layer, steps)
                del layers[0]
            else:
                rows = torch.cat([layer(step) for step in rows.chunk(steps)]) if steps > 1 else layer(rows)
        return rows.unflatten(0, batch)


class SplitLinear(nn.Module):
    """A linear layer on [shared, own]."""

    def __init__(self, shared: int, own: int, outputs: int) -> None:
        super().__init__()
        self.shared = linear(shared, outputs)
        self.own = linear(own, outputs, bias=False)

    def share(self, shared: Tensor) -> Tensor:
        """[..., shared] → [..., 1, outputs]."""
        return self.shared(shared).unsqueeze(-2)

    def forward(self, projected: Tensor, own: Tensor) -> Tensor:
        """The result of `share`, and [..., K, own] → [..., K, outputs]."""
        return self.own(own).add_(projected)


class SplitMLP(nn.Module):
    """A `SplitLinear` layer and the layers that follow it."""

    def __init__(self, first: SplitLinear, rest: nn.Module) -> None:
        super().__init__()
        self.first, self.rest = first, rest

    def share(self, shared: Tensor) -> Tensor:
        return self.first.share(shared)

    def forward(self, projected: Tensor, own: Tensor) -> Tensor:
        return self.rest(self.first(projected, own))

    def for_some(self, projected: Tensor, own: Tensor, chosen: Tensor) -> Tensor:
        """The outputs of the `chosen` particles [..., M] alone. A batch norm still sees all K."""
        hidden, (*layers, last) = self.first(projected, own), self.rest.children()
        for layer in layers:
            hidden = layer(hidden)
        return last(prl.gather(hidden, chosen))


def split_mlp(
    shared: int, own: int, width: int, outputs: int, layers: int = 1, batch_norm: bool = False
) -> SplitMLP:
    """[shared, own] → `layers` ReLU layers → a linear output that starts small."""
    hidden = [layer for _ in range(layers - 1) for layer in dense(width, width)]
    rest = nn.Sequential(*activation(width, batch_norm), *hidden, linear(width, outputs, 0.1))
    return SplitMLP(SplitLinear(shared, own, width), rest)


def gaussian(parameters: Tensor, min_std: float = 1e-3) -> tuple[Tensor, Tensor]:
    """[..., 2D] → a mean and a deviation [..., D], in float32 or wider. The variance is a softplus."""
    if fused.applies(parameters):
        return fused.gaussian(parameters, min_std**2)
    mean, variance = full_precision(parameters).chunk(2, dim=-1)
    return mean, (F.softplus(variance.contiguous()) + min_std**2).sqrt()


def full_precision(values: Tensor) -> Tensor:
    """Undo autocast's bfloat16, and leave float64 alone."""
    return values.float() if values.dtype == torch.bfloat16 else values


def exact_state(device: torch.device) -> AbstractContextManager:
    """Keeps the state of torch's recurrent layers in float32 under autocast, given inputs in float32.

    A CPU narrows only their products. A GPU would round a cell's state, and run cuDNN in float16.
    """
    narrows = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", enabled=False) if narrows else nullcontext()


class GRUCell(nn.Module):
    """`torch.nn.GRUCell` on the input [shared, own], with states [..., K, H]."""

    def __init__(self, shared: int, own: int, size: int) -> None:
        super().__init__()
        self.sizes = (2 * size, size)
        self.shared = linear(shared, 3 * size)
        self.gates = linear(size + own, 2 * size)
        self.recurrent = linear(size, size)
        self.own = linear(own, size, bias=False) if own else None

    def share(self, shared: Tensor) -> Tensor:
        return self.shared(shared).unsqueeze(-2)

    def forward(self, projected: Tensor, state: Tensor, own: Tensor | None = None) -> Tensor:
        """The next state, from the result of `share` for this step."""
        if fused.applies(projected):
            return fused.gru(*self._products(state, own), projected, state)
        return self.blend(*self.propose(projected, state, own), state)

    def propose(self, projected: Tensor, state: Tensor, own: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The candidate state before its tanh, and the update gate."""
        gates, recurrent, from_own = self._products(state, own)
        to_gates, candidate = projected.split(self.sizes, dim=-1)
        reset, update = (gates + to_gates).sigmoid_().chunk(2, dim=-1)
        return torch.addcmul(
            candidate if from_own is None else from_own + candidate, reset, recurrent
        ), update

    def _products(self, state: Tensor, own: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        both = state if own is None else torch.cat([state, own], dim=-1)
        return self.gates(both), self.recurrent(state), None if self.own is None else self.own(own)

    @staticmethod
    def blend(candidate: Tensor, update: Tensor, state: Tensor) -> Tensor:
        return torch.lerp(full_precision(candidate).tanh(), state, full_precision(update))
