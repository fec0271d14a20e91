"""Codes of the observation, the previous action and the previous reward."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from particlerl.config import Config, Count, Settings, When, setting
from particlerl.envs.inputs import Inputs
from particlerl.nn.convolutions import CONVOLUTIONS, Stack, convolution_layers, feature_maps
from particlerl.nn.foreground import WIDTH, ForegroundEncoder
from particlerl.nn.layers import RELU_GAIN, OverTime, activation, dense, linear
from particlerl.spaces import Spaces


class ObservationSettings(Settings):
    """The encoder of observations"""

    layer_size: Count = setting(
        64,
        "Width of the layers that encode vectors.",
        when=When("observations that are no images", lambda config: config.task.vector),
    )


class ImageSettings(ObservationSettings):
    """The encoder of observations"""

    foreground: bool = setting(
        False,
        "Encode and model how images differ from their running mean, with light networks. Otherwise, their "
        "brightness, with the published ones.",
        when=When("images", lambda config: config.task.pixels),
    )


class EncoderSettings(ImageSettings):
    """The encoder of observations, actions and rewards"""

    action_layer_size: Count = setting(32, "Width of the codes of the action and the reward.")
    reward_in_filter: bool = setting(True, "Feed rewards to the belief, and to its model if it has one.")
    flicker_rewards: bool = setting(
        False,
        "A zeroed observation also hides its reward from the belief. Returns use the true reward.",
        when=When(
            "flicker and --reward-in-filter", lambda config: config.task.flicker and config.reward_in_filter
        ),
    )


def has_batch_norm(config: Config) -> bool:
    """The learner decides, since only one that learns on the batches it acted on can offer it."""
    return config.get("batch_norm", False)


def brightness(image: Tensor) -> Tensor:
    """Pixels in [0, 1]."""
    return image / 255 if image.dtype == torch.uint8 else image


class Codes(NamedTuple):
    context: Tensor  # [T, B, size]: observation, action and reward; the last two zero where an episode starts
    action: Tensor  # [T, B, action_layer_size], not zeroed
    keep: Tensor  # [T, B, 1, 1]: 0 where an episode starts and 1 elsewhere, to multiply states [B, K, H] by


class ObservationEncoder(nn.ModuleDict):
    """Convolutions on each image and two layers on the vector. `frames` observations lie along axis 2."""

    def __init__(
        self, spaces: Spaces, config: Config, convolutions: Stack = CONVOLUTIONS, frames: int = 1
    ) -> None:
        super().__init__()
        width, norm = config.of(ObservationSettings).layer_size, has_batch_norm(config)
        self.size = 0
        for key, part in spaces.images.items():
            if config.of(ImageSettings).foreground and frames == 1:
                self[key] = ForegroundEncoder(key, part.image_shape)
                self.size += WIDTH
                continue
            shape = (frames * part.image_shape[0], *part.image_shape[1:])
            self[key] = OverTime(*convolution_layers(shape, norm, convolutions), nn.Flatten(), event_dims=3)
            self.size += math.prod(feature_maps(shape, convolutions)[-1])
        if spaces.vector_size:
            self["vector"] = OverTime(
                *_input_layer(frames * spaces.vector_size, width, norm), *dense(width, width, norm)
            )
            self.size += width

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        """[T, B, size]."""
        codes = [
            encode(
                observation[key] if isinstance(encode, ForegroundEncoder) else brightness(observation[key])
            )
            for key, encode in self.items()
        ]
        return codes[0] if len(codes) == 1 else torch.cat(codes, dim=-1)


class InputEncoder(nn.Module):
    """`Inputs` → `Codes`, for any spaces."""

    def __init__(self, spaces: Spaces, config: Config, convolutions: Stack = CONVOLUTIONS) -> None:
        super().__init__()
        settings, norm = config.of(EncoderSettings), has_batch_norm(config)
        self.observation = ObservationEncoder(spaces, config, convolutions)
        self.size = self.observation.size + settings.action_layer_size * (
            2 if settings.reward_in_filter else 1
        )
        self.action_features = ActionFeatures(spaces)
        self.action = OverTime(*_input_layer(spaces.action.size, settings.action_layer_size, norm))
        self.reward = None
        if settings.reward_in_filter:
            # torch's own initialisation spreads the kinks over the reward's range; zero biases would not.
            self.reward = nn.Sequential(nn.Linear(1, settings.action_layer_size), nn.ReLU())

    def forward(self, inputs: Inputs) -> Codes:
        keep = (~inputs.first).unsqueeze(-1).to(inputs.reward.dtype)
        codes = [self.observation(inputs.observation)]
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
            limit = torch.where(torch.tensor(part.bounded), 1.0, torch.inf)
            self.register_buffer("limit", limit, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        if self.part.kind == "categorical":
            return action.new_zeros(*action.shape[:-1], self.part.size).scatter_(-1, action + self.offsets, 1)
        return action.clamp(-self.limit, self.limit)


def _input_layer(inputs: int, outputs: int, batch_norm: bool) -> list[nn.Module]:
    """An orthogonal matrix keeps a vector's length, so widening a few inputs would leave each unit faint."""
    widening = 1.0 if batch_norm else max(1.0, outputs / inputs) ** 0.5
    return [linear(inputs, outputs, RELU_GAIN * widening), *activation(outputs, batch_norm)]
