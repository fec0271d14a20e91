"""Gymnasium spaces as plain data, which a checkpoint can hold and a network can be sized from."""

import math
import numbers
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from particlerl.config import UsageError

MIN_IMAGE_SIDE = 36  # the smallest side that the three convolutions reduce to one pixel
MAX_IMAGE_CHANNELS = 16
TEXT_SIZE = 64
HUGE = 1e30  # a bound this far out stands for none

Categorical = gym.Discrete | gym.MultiDiscrete | gym.MultiBinary


@dataclass(frozen=True)
class Part:
    """A space that holds no others, found at `path` inside Tuples and Dicts. Text counts as real."""

    path: tuple[str | int, ...]
    kind: Literal["real", "categorical", "image"]
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()  # of each categorical entry
    low: tuple[float, ...] = ()  # of each entry: the first class, or an action's lower bound
    high: tuple[float, ...] = ()
    # Of each entry of a real action: what -1 and 1 stand for. A saved agent keeps those that it learned with.
    start: tuple[float, ...] = field(default=(), compare=False)
    stop: tuple[float, ...] = field(default=(), compare=False)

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
        return np.array(self.start), np.subtract(self.stop, self.start), np.array(self.high)

    @property
    def bounded(self) -> np.ndarray:
        """Which entries of a real action end at -1 and 1."""
        return np.equal(self.start, self.low) & np.equal(self.stop, self.high)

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

    def select(self, observation: Any, batched: bool) -> np.ndarray:
        """This part of a batch of observations, or of one, as [B, *shape]."""
        try:
            for key in self.path:
                if isinstance(observation, dict) and key not in observation:
                    observation = {plain_key(name): child for name, child in observation.items()}
                observation = observation[key]
        except (LookupError, TypeError):
            raise UsageError(f"{self.name} is missing") from None
        rows = observation if batched else [observation]
        values = np.asarray([_word_counts(text) for text in rows] if self.dtype == "str" else rows)
        if values.shape[1:] != self.shape:
            raise UsageError(f"{self.name} has shape {values.shape[1:]}, but its space has {self.shape}")
        return values


@dataclass(frozen=True)
class Spaces:
    """What an agent observes and does.

    Inside an agent an action is a flat vector [..., A]: class indices from 0 (int64), or floats in
    which [-1, 1] spans the bounds of the Box. Floats may lie outside, and are clipped on use.
    An action mask is [..., Σ classes], with the classes of each entry side by side.

    A bound beyond ±1e30, or at the limit of a float or of an integer of 32 bits or more, counts as none. An
    entry that lacks one keeps its own units if 0 lies inside it; otherwise [-1, 1] goes from its bound b to
    a distance of 2 max(1, |b|). Actions may go further on an open side.

    A Box is an image if it is [H, W], [C, H, W] or [H, W, C], with sides of at least 36 and at most 16
    channels, and holds bytes up to 255 or floats in [0, 1]. Text becomes 64 counts of hashed words and pairs.
    """

    observation: tuple[Part, ...]
    action: Part
    maskable: bool = field(default=False, compare=False)  # the agent heeds action masks

    @classmethod
    def from_gymnasium(cls, observation: gym.Space, action: gym.Space) -> "Spaces":
        parts = tuple(_observation_parts(observation, ()))
        if not parts:
            raise UsageError(f"the observation space {observation} is empty")
        if isinstance(action, gym.Box):
            return cls(parts, _real_action(action))
        if isinstance(action, Categorical):
            return cls(parts, _categorical(action, ()), maskable=True)
        raise UsageError(
            f"{type(action).__name__} actions are not supported: "
            "use Box, Discrete, MultiDiscrete or MultiBinary"
        )

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Spaces":
        """The inverse of `dataclasses.asdict`."""
        return cls(tuple(Part(**x) for x in saved["observation"]), Part(**saved["action"]), saved["maskable"])

    def split(self, observation: Any, batched: bool = True) -> list[np.ndarray]:
        """An array [B, ...] for each part."""
        return [part.select(observation, batched) for part in self.observation]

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


def plain_key(key: Any) -> str | int:
    """A Dict's key as a type that any checkpoint can hold. Enums and NumPy's scalars are not."""
    if isinstance(key, str):
        return str.__str__(key)
    return int(key) if isinstance(key, numbers.Integral) else repr(key)


def flat_mask(mask: Any, classes: tuple[int, ...]) -> np.ndarray:
    """One environment's action mask, given flat or as one array for each entry, as bool [Σ classes]."""
    nested = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
    flat = np.concatenate([np.ravel(entry) for entry in mask]) if nested else np.ravel(mask)
    if len(flat) != sum(classes):
        raise UsageError(f"the action mask has {len(flat)} entries, but the actions have {sum(classes)}")
    return flat.astype(bool)


@lru_cache(maxsize=4096)
def _word_counts(text: str) -> np.ndarray:
    """Words, and pairs of neighbours for their order, hashed into `TEXT_SIZE` counts."""
    words = re.findall(r"\w+|\S", text)
    bins = [zlib.crc32(word.encode()) % TEXT_SIZE for word in (*words, *map(" ".join, pairwise(words)))]
    return np.bincount(np.array(bins, np.int64), minlength=TEXT_SIZE).astype(np.float32)


def _real_action(space: gym.Box) -> Part:
    """With the ranges that `Spaces` describes."""
    low, high = (bound.astype(float).ravel() for bound in (space.low, space.high))
    dtype: Any = space.dtype
    largest = (
        np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max if dtype.itemsize > 2 else HUGE
    )
    endless = min(0.99 * float(largest), HUGE)
    below, above = (
        space.bounded_below.ravel() & (low > -endless),
        space.bounded_above.ravel() & (high < endless),
    )
    near = np.where(below, low, np.where(above, high, 0))
    reach = 2 * np.maximum(1, np.abs(near))
    cases = [below & above, below & (low >= 0), above & (high <= 0)]
    start, stop = (
        np.select(cases, [low, low, near - reach], -1),
        np.select(cases, [high, near + reach, high], 1),
    )
    return Part(
        (), "real", space.shape, str(dtype), (), *(tuple(x.tolist()) for x in (low, high, start, stop))
    )


def _categorical(space: Categorical, path: tuple[str | int, ...]) -> Part:
    if isinstance(space, gym.MultiBinary):
        space = gym.MultiDiscrete(np.full(space.shape, 2), np.int8)  # type: ignore[arg-type]
    counts = space.n if isinstance(space, gym.Discrete) else space.nvec
    classes, start = (tuple(np.ravel(values).tolist()) for values in (counts, space.start))
    return Part(path, "categorical", np.shape(counts), str(space.dtype), classes=classes, low=start)


def _observation_parts(space: gym.Space, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, child in space.items() if isinstance(space, gym.Dict) else enumerate(space):
            yield from _observation_parts(child, (*path, plain_key(key)))
    elif isinstance(space, Categorical):
        yield _categorical(space, path)
    elif isinstance(space, gym.Box):
        yield Part(path, "image" if _is_image(space) else "real", space.shape, str(space.dtype))
    elif space.dtype is not None and space.dtype.kind == "U":  # `Text`, and MiniGrid's missions
        yield Part(path, "real", (TEXT_SIZE,), "str")
    else:
        raise UsageError(
            f"{type(space).__name__} observations are not supported: "
            "use Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Tuple or Dict of them"
        )


def _is_image(space: gym.Box) -> bool:
    """Bytes up to 255 or floats in [0, 1], as [H, W], [C, H, W] or [H, W, C]."""
    if len(space.shape) not in (2, 3):
        return False
    channels, *sides = Part((), "image", space.shape, "").image_shape
    white = 255 if space.dtype == np.uint8 else 1
    in_range = space.low.min() == 0 and space.high.max() == white
    return bool(in_range) and min(sides) >= MIN_IMAGE_SIDE and channels <= MAX_IMAGE_CHANNELS
