"""From an environment's arrays to the tensors that a belief reads."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from particlerl.config import Config, UsageError
from particlerl.spaces import Part, Spaces


class Inputs(NamedTuple):
    """T steps of B environments: each observation, with the action and reward that led to it.

    Where `first` is set, the action and reward are the last ones of the episode before. A model may
    score that reward on its old state, but must not carry either into the new episode.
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


class Normalizer(RunningMeanStd):
    """Standardises by running moments. It has no absolute epsilon, so the data's units do not matter."""

    LIMIT = 10.0

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(epsilon=0.0, shape=shape)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        # The relative term keeps the rounding error of a constant entry from passing for a signal.
        std = np.sqrt(self.var) + 1e-12 * np.abs(self.mean) + 1e-100
        return np.minimum(np.maximum((values - self.mean) / std, -self.LIMIT), self.LIMIT)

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

    Without `standardize`, observations and rewards keep their own units.
    """

    def __init__(
        self, spaces: Spaces, config: Config, device: torch.device, standardize: bool = True
    ) -> None:
        self.spaces, self.config, self.device, self.standardize = spaces, config, device, standardize
        self._real, self._categorical = spaces.parts("real"), spaces.parts("categorical")
        self.normalizers = {"observation": Normalizer((spaces.real_size,)), "reward": Normalizer(())}

    def __call__(
        self,
        observation: Any,
        action: Tensor,
        reward: np.ndarray,
        reward_seen: np.ndarray,
        first: np.ndarray,
        *,
        learn: bool = False,
    ) -> Inputs:
        """Inputs with T = 1, from arguments that lead with B. `learn` updates the normalisers first."""
        _require_finite(reward, "reward")
        if self.config.clip_rewards:
            reward = np.sign(reward)
        elif self.standardize:
            if learn and reward_seen.any():
                self.normalizers["reward"].update(reward[reward_seen])
            reward = self.normalizers["reward"](reward)
        parts = {key: _image(part, observation) for key, part in self.spaces.images.items()}
        if self.spaces.vector_size:
            parts["vector"] = self._vector(observation, learn)
        return Inputs(
            {key: self._tensor(values) for key, values in parts.items()},
            action[None].to(self.device),
            self._tensor((reward * reward_seen).astype(np.float32)),
            self._tensor(reward_seen),
            self._tensor(first),
        )

    def _vector(self, observation: Any, learn: bool) -> np.ndarray:
        columns = [_flat(part, observation) for part in self._real]
        if columns and self.standardize and self.config.normalize_observations:
            real = np.concatenate(columns, axis=1, dtype=np.float64)
            if learn:
                self.normalizers["observation"].update(real)
            columns = [self.normalizers["observation"](real)]
        columns += [_one_hot(part, observation) for part in self._categorical]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values[None], self.device)

    def pool(self, states: list[dict[str, Any]]) -> None:
        """Merge the results of `state_dict` in all processes."""
        for name, normalizer in self.normalizers.items():
            normalizer.pool([state[name] for state in states])

    def state_dict(self) -> dict[str, Any]:
        return {name: normalizer.state_dict() for name, normalizer in self.normalizers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, normalizer in self.normalizers.items():
            normalizer.load_state_dict(state[name])


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy, since an environment may write into the same array again. It does not wait for a GPU."""
    tensor = torch.from_numpy(values.copy())
    if device.type == "cuda":  # torch keeps the pinned memory until the transfer is done
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def _require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise NotFinite(f"the environment's {name} is not finite")


def _flat(part: Part, observation: Any) -> np.ndarray:
    values = part.select(observation)
    _require_finite(values, part.name)
    return values.reshape(len(values), -1)


def _one_hot(part: Part, observation: Any) -> np.ndarray:
    index = _flat(part, observation).astype(np.int64) - part.lowest
    if ((index < 0) | (index >= part.classes)).any():
        raise EnvFailure(f"{part.name} lies outside its space")
    one_hot = np.zeros((len(index), part.size), np.float32)
    np.put_along_axis(one_hot, index + part.offsets, 1, axis=1)
    return one_hot


def _image(part: Part, observation: Any) -> np.ndarray:
    values = part.select(observation)
    if part.dtype != "uint8" and not ((values >= 0) & (values <= 1)).all():
        raise EnvFailure(f"{part.name} has pixels outside [0, 1]")
    values = values.astype(np.uint8 if part.dtype == "uint8" else np.float32, copy=False)
    return np.moveaxis(values, -1, 1) if part.channels_last else values.reshape(-1, *part.image_shape)
