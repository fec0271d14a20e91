"""From an environment's arrays to the tensors that a belief reads."""

import random
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from particlerl.config import Config, Natural, Settings, UsageError, When, setting
from particlerl.spaces import HUGE, Part, Spaces

MASK = "action_mask"
NUMBERS = "numbers"  # in the last `info` of an episode: the pairs of name and value to log


class InputSettings(Settings):
    """What the agent is given"""

    clip_rewards: bool = setting(
        False, "Learn from the sign of the reward, modelled as one of three classes.", trait="encoder"
    )
    normalize_observations: bool = setting(
        True,
        "Standardise observations by their running mean and deviation.",
        when=When("real-valued observations", lambda config: config.task.real),
        trait="encoder",
    )
    stagger: Natural = setting(
        200, "Restart each environment once within this many steps, so that episodes fall out of phase."
    )


class Inputs(NamedTuple):
    """T steps of B environments: each observation, with the action and reward that led to it.

    Where `first` is set, the action and reward are the last ones of the episode before. A model may
    score that reward on its old state, but must not carry either into the new episode.
    If the environment says which actions may follow, `observation[MASK]` is bool [T, B, Σ classes].
    """

    observation: dict[str, Tensor]  # "vector": [T, B, D]; "image0", ...: [T, B, C, H, W], bytes or in [0, 1]
    action: Tensor  # [T, B, A], as `Spaces` describes
    reward: Tensor  # [T, B]: its sign with `clip_rewards`, otherwise standardised; 0 where not seen
    reward_seen: Tensor  # [T, B] bool
    first: Tensor  # [T, B] bool: the observation starts an episode


class EnvFailure(UsageError):
    """The environment raised an exception, or returned something that it must not."""


class NotFinite(EnvFailure, FloatingPointError):
    """The environment returned NaN or an infinity."""


def guarded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an environment's `method`, and turn what it raises into an `EnvFailure` that names the line."""
    try:
        return method(*args, **kwargs)
    except EnvFailure:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise EnvFailure(
            f"the environment's {method.__name__} raised {error!r} at {place.filename}:{place.lineno}"
        ) from error


def seed_environments(seed: int) -> None:
    """Seed the global generators of Python and NumPy, from which an environment may draw."""
    random.seed(seed)
    np.random.seed(seed)


class Normalizer(RunningMeanStd):
    """Standardises by running moments. It has no absolute epsilon, so the data's units do not matter."""

    LIMIT = 10.0

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(epsilon=0.0, shape=shape)

    @property
    def std(self) -> np.ndarray:
        # The relative term keeps the rounding error of a constant entry from passing for a signal.
        return np.sqrt(self.var) + 1e-12 * np.abs(self.mean) + 1e-100

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((values - self.mean) / self.std, -self.LIMIT), self.LIMIT)

    def update(self, x: np.ndarray) -> None:
        mean = x.sum(0) / len(x)  # on a small batch, `mean` and `var` take three times as long
        self.update_from_moments(mean, np.square(x - mean).sum(0) / len(x), len(x))

    def pool(self, states: list[dict[str, Any]]) -> None:
        """Take the moments of all the processes' data together.

        Each process keeps an equal share of the count, so that the next pooling counts these data once.
        """
        self.mean, self.count = np.zeros_like(self.mean), 0.0
        for state in states:
            if state["count"]:
                self.update_from_moments(np.array(state["mean"]), np.array(state["var"]), state["count"])
        self.count /= len(states)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "var": self.var.tolist(), "count": float(self.count)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean, self.var, self.count = np.array(state["mean"]), np.array(state["var"]), state["count"]


class Preprocessor:
    """Checks, flattens and standardises one step of B environments, in float64 on the host.

    Without `standardize`, observations and rewards keep their own units, and the vector its precision.
    Standardised values are clipped at ±10. A reward beyond ±1e30, or anything not finite, is an error.
    """

    def __init__(
        self, spaces: Spaces, config: Config, device: torch.device, standardize: bool = True
    ) -> None:
        self.spaces, self.config, self.device, self.standardize = spaces, config, device, standardize
        self.settings = config.of(InputSettings)
        self.normalizers = {"observation": Normalizer((spaces.real_size,)), "reward": Normalizer(())}
        self.masked = False  # training has met an illegal action
        self._dtype = np.float32 if standardize else raw_dtype(spaces)

    def __call__(
        self,
        observation: list[np.ndarray],
        action: Tensor,
        reward: np.ndarray,
        reward_seen: np.ndarray,
        first: np.ndarray,
        mask: np.ndarray | None = None,
        *,
        learn: bool = False,
    ) -> Inputs:
        """Inputs with T = 1, from arguments that lead with B. `learn` updates the normalisers first.

        `observation` is the result of `Spaces.split`.
        """
        _require_finite(reward, "reward")
        if self.settings.clip_rewards:
            reward = np.sign(reward)
        elif np.abs(reward).max() > HUGE:
            raise EnvFailure(f"the environment's reward is beyond ±{HUGE:g}, so its sums would overflow")
        elif self.standardize:
            if learn and reward_seen.any():
                self.normalizers["reward"].update(reward[reward_seen])
            reward = self.normalizers["reward"](reward)
        columns: dict[str, list[np.ndarray]] = {kind: [] for kind in _READERS}
        for part, values in zip(self.spaces.observation, observation, strict=True):
            columns[part.kind].append(_READERS[part.kind](part, values))
        parts = dict(zip(self.spaces.images, columns["image"], strict=True))
        if self.spaces.vector_size:
            parts["vector"] = self._vector(columns["real"], columns["categorical"], learn)
        if mask is not None:
            parts[MASK] = mask
            self.masked |= learn and not mask.all()
        return Inputs(
            {key: self._tensor(values) for key, values in parts.items()},
            action[None].to(self.device),
            self._tensor((reward * reward_seen).astype(np.float32)),
            self._tensor(reward_seen),
            self._tensor(first),
        )

    def _vector(self, real: list[np.ndarray], one_hot: list[np.ndarray], learn: bool) -> np.ndarray:
        if real and self.standardize and self.settings.normalize_observations:
            joined = np.concatenate(real, axis=1, dtype=np.float64)
            if learn:
                self.normalizers["observation"].update(joined)
            real = [self.normalizers["observation"](joined)]
        return np.concatenate(real + one_hot, axis=1, dtype=self._dtype)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values[None], self.device)

    def pool(self, states: list[dict[str, Any]]) -> None:
        """Merge the results of `state_dict` in all processes."""
        for name, normalizer in self.normalizers.items():
            normalizer.pool([state[name] for state in states])
        self.masked = any(state["masked"] for state in states)

    def state_dict(self) -> dict[str, Any]:
        return {name: x.state_dict() for name, x in self.normalizers.items()} | {"masked": self.masked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, normalizer in self.normalizers.items():
            normalizer.load_state_dict(state[name])
        self.masked = state["masked"]


def raw_dtype(spaces: Spaces) -> Any:
    """The narrowest type of float that holds the vector before it is standardised."""
    return np.result_type(np.float32, *(part.dtype for part in spaces.parts("real") if part.dtype != "str"))


def empty_entries(mask: np.ndarray, action: Part) -> np.ndarray:
    """Where `mask` [B, Σ classes] leaves an entry of the action no class at all, in the same shape."""
    return np.repeat(~np.logical_or.reduceat(mask, action.offsets, axis=1), action.classes, axis=1)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy, since an environment may write into the same array again. It does not wait for a GPU."""
    tensor = torch.from_numpy(values.copy())
    if device.type == "cuda":  # torch keeps the pinned memory until the transfer is done
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def _require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise NotFinite(f"the environment's {name} is not finite")


def _flat(part: Part, values: np.ndarray) -> np.ndarray:
    _require_finite(values, part.name)
    return values.reshape(len(values), -1)


def _one_hot(part: Part, values: np.ndarray) -> np.ndarray:
    index = _flat(part, values).astype(np.int64) - part.lowest
    if ((index < 0) | (index >= part.classes)).any():
        raise EnvFailure(f"{part.name} lies outside its space")
    one_hot = np.zeros((len(index), part.size), np.float32)
    np.put_along_axis(one_hot, index + part.offsets, 1, axis=1)
    return one_hot


def _image(part: Part, values: np.ndarray) -> np.ndarray:
    if part.dtype != "uint8" and not ((values >= 0) & (values <= 1)).all():
        raise EnvFailure(f"{part.name} has pixels outside [0, 1]")
    values = values.astype(np.uint8 if part.dtype == "uint8" else np.float32, copy=False)
    return np.moveaxis(values, -1, 1) if part.channels_last else values.reshape(-1, *part.image_shape)


_READERS = {"real": _flat, "categorical": _one_hot, "image": _image}
