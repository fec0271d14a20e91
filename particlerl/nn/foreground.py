"""Light networks on what stands out from an image's background.

A Bernoulli law over grey levels gains less from a small moving object than it costs to encode its place,
so such a model learns the scenery alone. These networks see and predict only how a frame differs from the
usual one. A frame of zeros counts as missing: it has a code of zeros and no likelihood, and costs nothing.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import particlerl as prl
from particlerl.nn import fused
from particlerl.nn.layers import RELU_GAIN, full_precision, linear, orthogonal, split_mlp

WIDTH = 128  # of an image's code, and of the model's hidden layer
TILE = 4  # pixels on a side that the first convolution steps over
CELL = 3  # pixels on a side that the model predicts as one


class Background(nn.Module):
    """Each pixel's running mean and variance, over the frames of the observation `key` that were shown."""

    FLOOR = 1 / 16  # of the deviation, in brightness from 0 to 1
    MEMORY = 500  # updates

    running_mean: Tensor
    running_var: Tensor
    updates: Tensor

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.key = key
        for name, size in (("running_mean", shape), ("running_var", shape), ("updates", ())):
            self.register_buffer(name, torch.zeros(size))

    @torch.no_grad()
    def update(self, frames: Tensor) -> None:
        """From [N, C, H, W]. The first `MEMORY` calls count equally, and then the oldest fade."""
        pixels, shown = frames.to(self.running_mean.dtype) / _white(frames), _shown(frames)
        share = (shown / shown.sum().clamp_min(1)).to(
            pixels.dtype
        )  # to select them, a GPU would have to wait
        rate = shown.any() / self.updates.add_(shown.any()).clamp(1, self.MEMORY)
        before = pixels - self.running_mean
        self.running_mean.add_(rate * torch.tensordot(share, before, 1))
        self.running_var.lerp_(torch.tensordot(share, before * (pixels - self.running_mean), 1), rate)

    def forward(self, frames: Tensor) -> Tensor:
        """(brightness - mean) / sqrt(variance + FLOOR²), of [N, C, H, W]."""
        scale = (self.running_var + self.FLOOR**2).rsqrt()
        return torch.addcmul(-self.running_mean * scale, frames.to(scale.dtype), scale / _white(frames))


def update_backgrounds(module: nn.Module, observation: dict[str, Tensor]) -> None:
    """Show images [T, B, C, H, W] to every `Background` within `module`."""
    for part in module.modules():
        if isinstance(part, Background):
            part.update(observation[part.key].flatten(0, 1))


class ForegroundEncoder(nn.Module):
    """[T, B, C, H, W] → [T, B, WIDTH]: convolutions 16@8/4 and 32@4/2, a linear layer and a layer norm."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.background = Background(key, shape)
        channels, *sides = shape
        # A 2 × 2 convolution of tiles is the 8 × 8 one of pixels, with enough channels to vectorise over.
        first, second = nn.Conv2d(channels * TILE**2, 16, 2), nn.Conv2d(16, 32, 4, 2)
        self.convolutions = nn.Sequential(
            orthogonal(first, RELU_GAIN), nn.ReLU(True), orthogonal(second, RELU_GAIN), nn.ReLU(True)
        ).to(memory_format=torch.channels_last)
        self.linear = linear(32 * math.prod((side // TILE - 5) // 2 + 1 for side in sides), WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, frames: Tensor) -> Tensor:
        return _where_shown(self._encode, frames)

    def _encode(self, frames: Tensor) -> Tensor:
        rows, columns = (side // TILE for side in frames.shape[-2:])
        pixels = self.background(frames)[..., : rows * TILE, : columns * TILE]
        tiles = pixels.unflatten(3, (columns, TILE)).unflatten(2, (rows, TILE)).permute(0, 2, 4, 1, 3, 5)
        maps = self.convolutions(tiles.flatten(3).permute(0, 3, 1, 2))
        return self.norm(full_precision(self.linear(maps.permute(0, 2, 3, 1).flatten(1)))).relu()


class ForegroundModel(nn.Module):
    """For each cell of an image, a Bernoulli law of whether any pixel is over a deviation from its mean."""

    def __init__(self, actions: int, features: int, key: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.background = Background(key, shape)
        self.cells = (shape[0], *(math.ceil(side / CELL) for side in shape[1:]))
        self.net = split_mlp(actions, features, WIDTH, math.prod(self.cells))
        *_, last = self.net.rest.children()
        nn.init.constant_(last.get_parameter("bias"), -4.0)  # most cells are background

    def target(self, frames: Tensor) -> Tensor:
        """[N, C, H, W] → [N, cells], of 0 and 1."""
        departures = self.background(frames).abs_()
        if any(margins := [-side % CELL for side in frames.shape[2:]]):
            departures = F.pad(departures, (0, margins[1], 0, margins[0]))
        rows = departures.unflatten(2, (-1, CELL)).amax(3)  # `max_pool2d` takes several times as long
        return F.max_pool1d(rows.view(len(frames), 1, -1), CELL).gt_(1).squeeze(1)

    def mean(self, action: Tensor, features: Tensor) -> Tensor:
        """[T, B, K, C, H, W]: at each pixel, the probability of its cell."""
        cells = self.net(self.net.share(action), features).sigmoid().unflatten(-1, self.cells)
        height, width = self.background.running_mean.shape[1:]
        return cells.repeat_interleave(CELL, -2).repeat_interleave(CELL, -1)[..., :height, :width]

    def log_prob(self, action: Tensor, features: Tensor, value: Tensor) -> Tensor:
        return _where_shown(self._log_prob, value, action, features)

    def _log_prob(self, frames: Tensor, action: Tensor, features: Tensor) -> Tensor:
        logits = self.net(self.net.share(action), features)
        return prl.bernoulli_log_prob(self.target(frames).unsqueeze(1), logits, event_dims=1)


def _where_shown(function: Callable[..., Tensor], frames: Tensor, *others: Tensor) -> Tensor:
    """`function`, from rows to rows [N, D], on `frames` [T, B, C, H, W] and `others` [T, B, ...].

    Missing frames give 0. On a CPU, where shapes may depend on data, they are left out.
    """
    arguments = [x.flatten(0, 1) for x in (frames, *others)]
    shown = _shown(arguments[0])
    if fused.applies(frames.new_empty(0, dtype=torch.float32)) and not shown.all():
        # oneDNN compiles its kernels anew for each size of batch, so a few missing frames fill it up.
        rows = shown.argsort(descending=True, stable=True)[: 4 * max(1, math.ceil(shown.sum() / 4))]
        some = function(*(x.index_select(0, rows) for x in arguments))
        result = some.new_zeros(len(shown), some.shape[1]).index_copy(0, rows, some)
    else:
        result = function(*arguments)
    return (result * shown[:, None]).unflatten(0, frames.shape[:2])


def _shown(frames: Tensor) -> Tensor:
    return frames.flatten(1).amax(1) > 0


def _white(frames: Tensor) -> int:
    return 255 if frames.dtype == torch.uint8 else 1
