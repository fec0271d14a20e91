"""Codes of the observation, the previous action and the previous reward."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from particlerl.beliefs.layers import RELU_GAIN, OverTime, activation, dense, linear, orthogonal
from particlerl.config import Config
from particlerl.inputs import Inputs
from particlerl.spaces import Spaces

CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (32, 3, 1))  # channels, kernel, stride


def feature_maps(image_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """(channels, height, width) of an image, and of it after each convolution."""
    shapes = [image_shape]
    for channels, kernel, stride in CONVOLUTIONS:
        shapes.append((channels, *((side - kernel) // stride + 1 for side in shapes[-1][1:])))
    return shapes


def image_activation(channels: int, batch_norm: bool) -> list[nn.Module]:
    return [*([nn.BatchNorm2d(channels)] if batch_norm else []), nn.ReLU(inplace=True)]


def brightness(image: Tensor) -> Tensor:
    """Pixels in [0, 1]."""
    return image / 255 if image.dtype == torch.uint8 else image


class Codes(NamedTuple):
    context: Tensor  # [T, B, size]: observation, action and reward; the last two zero where an episode starts
    action: Tensor  # [T, B, action_layer_size], not zeroed
    keep: Tensor  # [T, B, 1, 1]: 0 where an episode starts and 1 elsewhere, to multiply states [B, K, H] by


class InputEncoder(nn.Module):
    """`Inputs` → `Codes`, for any spaces: DVRL's convolutions on images, and two layers on the rest."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        width, norm = config.layer_size, config.batch_norm
        self.observation = nn.ModuleDict()
        self.size = config.action_layer_size * (2 if config.reward_in_filter else 1)
        for key, part in spaces.images.items():
            self.observation[key] = _image_encoder(part.image_shape, norm)
            self.size += torch.Size(feature_maps(part.image_shape)[-1]).numel()
        if spaces.vector_size:
            layers = [*_input_layer(spaces.vector_size, width, norm), *dense(width, width, norm)]
            self.observation["vector"] = OverTime(*layers)
            self.size += width
        self.action_features = ActionFeatures(spaces)
        self.action = OverTime(*_input_layer(spaces.action.size, config.action_layer_size, norm))
        self.reward = None
        if config.reward_in_filter:
            # torch's own initialisation spreads the kinks over the reward's range; zero biases would not.
            self.reward = nn.Sequential(nn.Linear(1, config.action_layer_size), nn.ReLU())

    def forward(self, inputs: Inputs) -> Codes:
        keep = (~inputs.first).unsqueeze(-1).to(inputs.reward.dtype)
        codes = [encode(brightness(inputs.observation[key])) for key, encode in self.observation.items()]
        action = self.action(self.action_features(inputs.action).to(keep.dtype))
        codes.append(action * keep)
        if self.reward is not None:
            codes.append(self.reward(inputs.reward.unsqueeze(-1)) * (keep * inputs.reward_seen.unsqueeze(-1)))
        return Codes(torch.cat(codes, dim=-1), action, keep.unsqueeze(-1))


class ActionFeatures(nn.Module):
    """An action [..., A] as the environment took it: one-hot, or clipped to its bounds."""

    offsets: Tensor
    limit: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.part = part = spaces.action
        if part.kind == "categorical":
            self.register_buffer("offsets", torch.tensor(part.offsets), persistent=False)
        else:
            bounded = (torch.tensor(part.high) - torch.tensor(part.low)).isfinite()
            self.register_buffer("limit", torch.where(bounded, 1.0, torch.inf), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        if self.part.kind == "categorical":
            return action.new_zeros(*action.shape[:-1], self.part.size).scatter_(-1, action + self.offsets, 1)
        return action.clamp(-self.limit, self.limit)


def _input_layer(inputs: int, outputs: int, batch_norm: bool) -> list[nn.Module]:
    """An orthogonal matrix keeps a vector's length, so widening a few inputs would leave each unit faint."""
    widening = 1.0 if batch_norm else max(1.0, outputs / inputs) ** 0.5
    return [linear(inputs, outputs, RELU_GAIN * widening), *activation(outputs, batch_norm)]


def _image_encoder(shape: tuple[int, ...], batch_norm: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for (inputs, _, _), (outputs, kernel, stride) in zip(feature_maps(shape), CONVOLUTIONS, strict=False):
        convolution = orthogonal(nn.Conv2d(inputs, outputs, kernel, stride), RELU_GAIN)
        layers += [channels_last(convolution), *image_activation(outputs, batch_norm)]
    return OverTime(*layers, nn.Flatten(), event_dims=3)


def channels_last(convolution: nn.Module) -> nn.Module:
    """The layout in which convolutions run fastest, on CPUs and GPUs."""
    return convolution.to(memory_format=torch.channels_last)
