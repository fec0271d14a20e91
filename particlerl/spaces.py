"""Gymnasium spaces as plain data, which a checkpoint can hold and a network can be sized from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from particlerl.config import UsageError

MIN_IMAGE_SIDE = 36  # the smallest side that the three convolutions reduce to one pixel
MAX_IMAGE_CHANNELS = 16


@dataclass(frozen=True)
class Part:
    """One Box, Discrete or MultiDiscrete space, found at `path` inside Tuples and Dicts."""

    path: tuple[str | int, ...]
    kind: Literal["real", "categorical", "image"]
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()  # of each categorical entry
    low: tuple[float, ...] = ()  # of each entry: the first class, or an action's lower bound
    high: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        """Width as a flat vector, with categorical entries one-hot."""
        return sum(self.classes) if self.kind == "categorical" else math.prod(self.shape)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each categorical entry starts in the one-hot vector."""
        return np.cumsum((0, *self.classes[:-1]))

    @cached_property
    def lowest(self) -> np.ndarray:
        return np.array(self.low)

    @cached_property
    def stretch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of a real action: the start and the length of what [-1, 1] spans, and the upper bounds."""
        low, high = self.lowest, np.array(self.high)
        bounded = np.isfinite(low) & np.isfinite(high)
        start = np.where(bounded, low, -1)
        return start, np.where(bounded, high, 1) - start, high

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] < self.shape[0]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(channels, height, width)."""
        return (self.shape[2], *self.shape[:2]) if self.channels_last else (1, *self.shape)[-3:]

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def select(self, observations: Any) -> np.ndarray:
        """This part of a batch of observations, [B, *shape]."""
        for key in self.path:
            observations = observations[key]
        values = np.asarray(observations)
        if values.shape[1:] != self.shape:
            raise UsageError(f"{self.name} has shape {values.shape[1:]}, but its space has {self.shape}")
        return values


@dataclass(frozen=True)
class Spaces:
    """What an agent observes and does.

    Inside an agent an action is a flat vector [..., A]: class indices from 0 (int64), or floats in
    which [-1, 1] spans the bounds of the Box. Floats may lie outside, and are clipped on use.
    """

    observation: tuple[Part, ...]
    action: Part

    @classmethod
    def from_gymnasium(cls, observation: gym.Space, action: gym.Space) -> "Spaces":
        parts = tuple(_observation_parts(observation, ()))
        if not parts:
            raise UsageError(f"the observation space {observation} is empty")
        if isinstance(action, gym.Box):
            low, high = (tuple(bound.astype(float).ravel().tolist()) for bound in (action.low, action.high))
            return cls(parts, Part((), "real", action.shape, str(action.dtype), low=low, high=high))
        if isinstance(action, gym.Discrete | gym.MultiDiscrete):
            return cls(parts, _categorical(action, ()))
        raise UsageError(
            f"{type(action).__name__} actions are not supported: use Box, Discrete or MultiDiscrete"
        )

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Spaces":
        """The inverse of `dataclasses.asdict`."""
        return cls(tuple(Part(**part) for part in saved["observation"]), Part(**saved["action"]))

    def parts(self, kind: str) -> list[Part]:
        return [part for part in self.observation if part.kind == kind]

    @cached_property
    def images(self) -> dict[str, Part]:
        """The image parts, by their key in `Inputs.observation`."""
        return {f"image{i}": part for i, part in enumerate(self.parts("image"))}

    @cached_property
    def real_size(self) -> int:
        return sum(part.size for part in self.parts("real"))

    @cached_property
    def vector_size(self) -> int:
        """Width of `Inputs.observation["vector"]`: all real entries, then all one-hot ones."""
        return self.real_size + sum(part.size for part in self.parts("categorical"))

    def zero_action(self, batch: int) -> Tensor:
        dtype = torch.int64 if self.action.kind == "categorical" else torch.float32
        return torch.zeros(batch, math.prod(self.action.shape), dtype=dtype)

    def action_to_env(self, action: np.ndarray) -> np.ndarray:
        """An agent's actions [B, A] as members of the environment's space, [B, *shape]."""
        part, low = self.action, self.action.lowest
        if part.kind == "categorical":
            action = action + low
        else:
            start, length, high = part.stretch
            action = np.minimum(np.maximum(start + (action + 1) / 2 * length, low), high)
            if np.issubdtype(part.dtype, np.integer):
                action = action.round()
        return action.astype(part.dtype).reshape(-1, *part.shape)


def _categorical(space: gym.Discrete | gym.MultiDiscrete, path: tuple[str | int, ...]) -> Part:
    counts = space.n if isinstance(space, gym.Discrete) else space.nvec
    classes, start = (tuple(np.ravel(values).tolist()) for values in (counts, space.start))
    return Part(path, "categorical", np.shape(counts), str(space.dtype), classes=classes, low=start)


def _observation_parts(space: gym.Space, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, child in space.items() if isinstance(space, gym.Dict) else enumerate(space):
            yield from _observation_parts(child, (*path, key))
    elif isinstance(space, gym.Discrete | gym.MultiDiscrete):
        yield _categorical(space, path)
    elif isinstance(space, gym.Box):
        yield Part(path, "image" if _is_image(space) else "real", space.shape, str(space.dtype))
    else:
        raise UsageError(
            f"{type(space).__name__} observations are not supported: "
            "use Box, Discrete or MultiDiscrete, or a Tuple or Dict of them"
        )


def _is_image(space: gym.Box) -> bool:
    """Bytes up to 255 or floats in [0, 1], as [H, W], [C, H, W] or [H, W, C]."""
    if len(space.shape) not in (2, 3):
        return False
    channels, *sides = Part((), "image", space.shape, "").image_shape
    white = 255 if space.dtype == np.uint8 else 1
    in_range = space.low.min() == 0 and space.high.max() == white
    return bool(in_range) and min(sides) >= MIN_IMAGE_SIDE and channels <= MAX_IMAGE_CHANNELS
