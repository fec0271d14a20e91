"""DVRL's convolutions and their transposes. Maps are channels-last, the fastest layout on CPUs and GPUs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from particlerl.nn.layers import RELU_GAIN, orthogonal

Stack = tuple[tuple[int, int, int], ...]  # channels, kernel and stride of each convolution
CONVOLUTIONS: Stack = ((32, 8, 4), (64, 4, 2), (32, 3, 1))
DQN_CONVOLUTIONS: Stack = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


def feature_maps(image_shape: tuple[int, ...], stack: Stack = CONVOLUTIONS) -> list[tuple[int, ...]]:
    """(channels, height, width) of an image, and of it after each convolution."""
    shapes = [image_shape]
    for channels, kernel, stride in stack:
        shapes.append((channels, *((side - kernel) // stride + 1 for side in shapes[-1][1:])))
    return shapes


def convolution_layers(image_shape: tuple[int, ...], batch_norm: bool, stack: Stack) -> list[nn.Module]:
    """Layers from an image to its smallest map."""
    layers: list[nn.Module] = []
    for (inputs, _, _), (outputs, kernel, stride) in zip(
        feature_maps(image_shape, stack), stack, strict=False
    ):
        layers += _block(Convolution(inputs, outputs, kernel, stride), batch_norm)
    return layers


def deconvolution_layers(image_shape: tuple[int, ...], batch_norm: bool) -> list[nn.Module]:
    """Layers from the smallest map back to the image, as `Tiles`."""
    maps = feature_maps(image_shape)
    layers: list[nn.Module] = []
    for depth, (inputs, kernel, stride) in reversed(list(enumerate(CONVOLUTIONS))):
        outputs, *sides = maps[depth]
        dropped: Any = tuple((side - kernel) % stride for side in sides)  # by the encoder's stride
        if depth:
            layers += _block(
                Deconvolution(inputs, outputs, kernel, stride, output_padding=dropped), batch_norm
            )
        else:
            layers.append(orthogonal(Tiles(inputs, outputs, kernel, stride, output_padding=dropped)))
    return layers


class _Biased(nn.Module):
    """A batch norm that follows in training cancels the bias, whose costly gradient is then known to be 0."""

    bias: Any
    normalized = False

    def _bias(self) -> Tensor:
        return self.bias.detach() if self.normalized and self.training else self.bias


class Convolution(nn.Conv2d, _Biased):
    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self._bias(), self.stride)


class Deconvolution(nn.ConvTranspose2d, _Biased):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        input = input.contiguous(memory_format=torch.channels_last)
        bias = self._bias()
        apart = bias.requires_grad and torch.is_grad_enabled()  # oneDNN sums its gradient slowly
        maps = F.conv_transpose2d(
            input, self.weight, None if apart else bias, self.stride, 0, self.output_padding
        )
        return maps.add_(bias.to(maps.dtype)[:, None, None]) if apart else maps


class Tiles(nn.ConvTranspose2d):
    """A transposed convolution whose kernel is a multiple of its stride s, as s × s tiles of its result.

    An image has too few channels to vectorise over, but each tile is a pixel of a plain convolution with
    s² times as many. Tiles are [..., H / s, W / s, s · s · C].
    """

    bias: Any

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        side = self.stride[0]
        taps = self.kernel_size[0] // side
        weight = self.cut(self.weight).flip(1, 2).permute(3, 1, 2, 0).contiguous().permute(0, 3, 1, 2)
        return F.conv2d(input, weight, self.bias.repeat(side * side), padding=taps - 1).permute(0, 2, 3, 1)

    def cut(self, maps: Tensor) -> Tensor:
        """[..., C, H, W] → tiles."""
        side = self.stride[0]
        rows = maps.movedim(-3, -1).unflatten(-2, (-1, side)).unflatten(-4, (-1, side))
        return rows.transpose(-4, -3).flatten(-3)

    def assemble(self, tiles: Tensor) -> Tensor:
        """Tiles → [..., C, H, W], with the output padding."""
        side = self.stride[0]
        rows = tiles.unflatten(-1, (side, side, -1)).transpose(-4, -3)
        maps = rows.flatten(-5, -4).flatten(-3, -2).movedim(-1, -3)
        if not any(self.output_padding):
            return maps
        below, right = self.output_padding
        inside = maps.new_ones(maps.shape[-2:])
        padding = (0, right, 0, below)
        return F.pad(maps, padding) + (1 - F.pad(inside, padding)) * self.bias.to(maps)[:, None, None]


def _block(layer: Convolution | Deconvolution, batch_norm: bool) -> list[nn.Module]:
    layer.normalized = batch_norm
    norm = [nn.BatchNorm2d(layer.out_channels)] if batch_norm else []
    return [orthogonal(layer, RELU_GAIN).to(memory_format=torch.channels_last), *norm, nn.ReLU(inplace=True)]
