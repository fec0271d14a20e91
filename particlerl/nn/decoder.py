"""Likelihoods of observations and rewards under each particle.

Each model takes the code of the action [T, B, A] and a particle's features [T, B, K, F], and
`log_prob` returns [T, B, K].
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import particlerl as prl
from particlerl.config import Config, Count, Positive, When, setting
from particlerl.nn.convolutions import deconvolution_layers, feature_maps
from particlerl.nn.encoder import EncoderSettings, brightness, has_batch_norm
from particlerl.nn.foreground import ForegroundModel
from particlerl.nn.layers import (
    OverTime,
    SplitLinear,
    SplitMLP,
    StateSettings,
    activation,
    full_precision,
    gaussian,
    split_mlp,
)
from particlerl.spaces import Spaces

_VECTORS = When(
    "observations that are no images, or --reward-in-filter",
    lambda config: config.task.vector or config.reward_in_filter,
)


class ModelSettings(StateSettings, EncoderSettings):
    """The latent model"""

    latent_size: Count = setting(4, "Width of the stochastic state z.")
    latent_layer_size: Count = setting(16, "Width of the hidden layers of the proposal and the transition.")
    layer_size: Count = setting(64, "Width of the layers that encode and decode vectors.", when=_VECTORS)
    decoder_layers: Count = setting(1, "Hidden layers in the models of vectors and rewards.", when=_VECTORS)
    min_std: Positive = setting(
        0.1,
        "Floor on the deviation of the Gaussian models of observations and (standardised) rewards.",
        when=When(
            "real-valued observations, or unclipped rewards in the filter",
            lambda config: config.task.real or (config.reward_in_filter and not config.clip_rewards),
        ),
    )


class VectorModel(nn.Module):
    """A diagonal Gaussian over `real` entries, and a categorical law for each one-hot block after them."""

    def __init__(self, features: int, real: int, classes: list[int], config: Config) -> None:
        super().__init__()
        settings = config.of(ModelSettings)
        self.real, self.classes, self.min_std = real, classes, settings.min_std
        outputs = 2 * real + sum(classes)
        self.net = split_mlp(
            settings.action_layer_size, features, settings.layer_size, outputs, settings.decoder_layers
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


class ImageModel(nn.Module):
    """The image encoder in reverse, giving the logits of a Bernoulli law for each pixel."""

    def __init__(self, features: int, shape: tuple[int, ...], config: Config) -> None:
        super().__init__()
        smallest = feature_maps(shape)[-1]
        width, norm = math.prod(smallest), has_batch_norm(config)
        layers = [*activation(width, norm), nn.Unflatten(1, smallest)]
        layers += deconvolution_layers(shape, norm)
        first = SplitLinear(config.of(ModelSettings).action_layer_size, features, width)
        self.net: Any = SplitMLP(first, OverTime(*layers))

    def logits(self, action: Tensor, features: Tensor) -> Tensor:
        """[T, B, K, C, H, W]."""
        return self.net.rest[-1].assemble(self.net(self.net.share(action), features))

    def mean(self, action: Tensor, features: Tensor) -> Tensor:
        return self.logits(action, features).sigmoid()

    def log_prob(self, action: Tensor, features: Tensor, value: Tensor) -> Tensor:
        last, value = self.net.rest[-1], value.unsqueeze(2)
        if any(last.output_padding):
            logits = self.logits(action, features)
        else:  # it is cheaper to cut one image into tiles than to assemble K
            logits, value = self.net(self.net.share(action), features), last.cut(value)
        return prl.bernoulli_log_prob(brightness(value), logits, event_dims=3)


def observation_models(features: int, spaces: Spaces, config: Config) -> dict[str, nn.Module]:
    """A model for each key of `Inputs.observation`."""
    settings = config.of(ModelSettings)
    models: dict[str, nn.Module] = {
        key: ForegroundModel(settings.action_layer_size, features, key, part.image_shape)
        if settings.foreground
        else ImageModel(features, part.image_shape, config)
        for key, part in spaces.images.items()
    }
    if spaces.vector_size:
        classes = [count for part in spaces.parts("categorical") for count in part.classes]
        models["vector"] = VectorModel(features, spaces.real_size, classes, config)
    return models
