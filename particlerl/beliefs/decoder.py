"""Likelihoods of observations and rewards under each particle.

Each model takes the code of the action [T, B, A] and a particle's features [T, B, K, F], and
`log_prob` returns [T, B, K].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import particlerl as prl
from particlerl.beliefs.encoder import CONVOLUTIONS, brightness, channels_last, feature_maps, image_activation
from particlerl.beliefs.layers import (
    RELU_GAIN,
    OverTime,
    SplitLinear,
    SplitMLP,
    activation,
    full_precision,
    gaussian,
    orthogonal,
    split_mlp,
)
from particlerl.config import Config
from particlerl.spaces import Spaces


class VectorModel(nn.Module):
    """A diagonal Gaussian over `real` entries, and a categorical law for each one-hot block after them."""

    def __init__(self, features: int, real: int, classes: list[int], config: Config) -> None:
        super().__init__()
        self.real, self.classes, self.min_std = real, classes, config.min_std
        outputs = 2 * real + sum(classes)
        self.net = split_mlp(
            config.action_layer_size, features, config.layer_size, outputs, config.decoder_layers
        )

    def log_prob(self, action: Tensor, features: Tensor, value: Tensor) -> Tensor:
        output = full_precision(self.net(self.net.share(action), features))
        moments, *logits = output.split([2 * self.real, *self.classes], dim=-1)
        real, *one_hots = value.unsqueeze(-2).split([self.real, *self.classes], dim=-1)
        terms = [(block.log_softmax(-1) * hot).sum(-1) for block, hot in zip(logits, one_hots, strict=True)]
        if self.real:
            terms.append(prl.normal_log_prob(real, *gaussian(moments, self.min_std), event_dims=1))
        return sum(terms[1:], terms[0])


class RewardModel(VectorModel):
    """Three classes for clipped rewards, and a Gaussian otherwise."""

    def __init__(self, features: int, config: Config) -> None:
        super().__init__(
            features, 0 if config.clip_rewards else 1, [3] if config.clip_rewards else [], config
        )

    def log_prob(self, action: Tensor, features: Tensor, value: Tensor) -> Tensor:
        value = value.unsqueeze(-1)
        if self.classes:
            value = (value == torch.arange(-1, 2, device=value.device)).to(value.dtype)
        return super().log_prob(action, features, value)


class ToPixels(nn.ConvTranspose2d):
    """`ConvTranspose2d` with a square kernel that is a multiple of the stride, and few output channels.

    With one channel there is nothing to vectorise over. The stride² phases of the output are
    therefore computed as the channels of a small convolution, and then interleaved.
    """

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert self.bias is not None
        stride = self.stride[0]
        taps = self.kernel_size[0] // stride
        weight = F.pixel_unshuffle(self.weight, stride).flip(2, 3).transpose(0, 1)
        phases = F.conv2d(input, weight, padding=taps - 1)
        pixels = F.pixel_shuffle(phases, stride)
        if any(self.output_padding):
            pixels = F.pad(pixels, (0, self.output_padding[1], 0, self.output_padding[0]))
        return pixels + self.bias[:, None, None]


class ImageModel(nn.Module):
    """The image encoder in reverse, giving the logits of a Bernoulli law for each pixel."""

    def __init__(self, features: int, shape: tuple[int, ...], config: Config) -> None:
        super().__init__()
        maps = feature_maps(shape)
        width = math.prod(maps[-1])
        layers = [*activation(width, config.batch_norm), nn.Unflatten(1, maps[-1])]
        for depth, (channels, kernel, stride) in reversed(list(enumerate(CONVOLUTIONS))):
            outputs, height, across = maps[depth]
            dropped = ((height - kernel) % stride, (across - kernel) % stride)  # by the encoder's stride
            if depth:
                layer = nn.ConvTranspose2d(channels, outputs, kernel, stride, output_padding=dropped)
                layers += [
                    channels_last(orthogonal(layer, RELU_GAIN)),
                    *image_activation(outputs, config.batch_norm),
                ]
            else:
                layers.append(orthogonal(ToPixels(channels, outputs, kernel, stride, output_padding=dropped)))
        self.net = SplitMLP(SplitLinear(config.action_layer_size, features, width), OverTime(*layers))

    def logits(self, action: Tensor, features: Tensor) -> Tensor:
        """[T, B, K, C, H, W]."""
        return self.net(self.net.share(action), features)

    def log_prob(self, action: Tensor, features: Tensor, value: Tensor) -> Tensor:
        return prl.bernoulli_log_prob(
            brightness(value).unsqueeze(2), self.logits(action, features), event_dims=3
        )


def observation_models(features: int, spaces: Spaces, config: Config) -> dict[str, VectorModel | ImageModel]:
    """A model for each key of `Inputs.observation`."""
    models: dict[str, VectorModel | ImageModel] = {
        key: ImageModel(features, part.image_shape, config) for key, part in spaces.images.items()
    }
    if spaces.vector_size:
        classes = [count for part in spaces.parts("categorical") for count in part.classes]
        models["vector"] = VectorModel(features, spaces.real_size, classes, config)
    return models
