"""MountainHike (Igl et al., 2018): follow a ridge, knowing your position only through noise."""

from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor
from torch.distributions import Cauchy, Independent, Normal
from torch.linalg import vector_norm

from particlerl.envs.single import METADATA, Single

START, START_STD = -0.85, 0.1
STRIDE, STRIDE_STD = 0.05, 0.025
OBSERVATION_SCALE = 10.0
PICTURE_SIDE = 256
# No particle fits an exact number, so a filter allows for at least this error in a sighting and a reward.
LEAST_NOISE, REWARD_NOISE = 0.1, 0.03

# The three ridges are Gaussian densities: their heights, centres and deviations.
_HEIGHT = np.array([1.0, 0.8, 0.55])
_CENTRE = np.array([[0.5, 0.5], [0.0, 0.2], [-0.375, -0.5]])
_STD = np.array([[0.75, 0.1], [0.1, 0.75], [0.75, 0.1]])
# The logarithm of a third of each, as a linear function of (x, y, x², y²).
_SLOPES = torch.from_numpy(np.hstack([_CENTRE / _STD**2, -0.5 / _STD**2]))
_LEVELS = torch.from_numpy(
    np.log(_HEIGHT / (6 * np.pi * _STD.prod(-1))) - np.square(_CENTRE / _STD).sum(-1) / 2
)


def terrain(position: Tensor) -> Tensor:
    """The reward for standing at [..., 2]: -0.5 - 4 (1 - m)^4 + (x + y) / 4, or -6 off the map [-1, 1]².

    m is a third of the highest ridge.
    """
    points = position.reshape(-1, 2).T.contiguous()  # with the short axes first, every pass is vectorised
    squares = points.square()
    ridges = torch.addmm(_LEVELS.to(points)[:, None], _SLOPES.to(points), torch.cat([points, squares]))
    shortfall = (1 - ridges.amax(0).exp()).square().square()
    height = torch.add(points.sum(0) / 4 - 0.5, shortfall, alpha=-4)
    return height.masked_fill(squares.amax(0) > 1, -6).view(position.shape[:-1])


def destination(position: Tensor, action: Tensor) -> Tensor:
    """Where an action leads, but for the noise."""
    return position.addcdiv(action, vector_norm(action, dim=-1, keepdim=True).clamp_min(1), value=STRIDE)


def wage(action: Tensor, arrived: Tensor) -> Tensor:
    """The reward of a step."""
    return terrain(arrived).sub(vector_norm(action, dim=-1), alpha=0.1 * STRIDE)


@cache
def terrain_map() -> np.ndarray:
    """The terrain on a square grid, with y falling down the rows as in a picture."""
    axis = np.linspace(-1, 1, PICTURE_SIDE)
    return terrain(torch.from_numpy(np.stack(np.meshgrid(axis, axis[::-1]), axis=-1))).numpy()


class Hike:
    """`MountainHike` as a `Model` whose state is the position. Rewards are evidence."""

    def __init__(self, noise: float | Tensor = 3.0, distractors: int = 0) -> None:
        super().__init__()
        self.noise, self.distractors = noise, distractors

    def initial(self) -> Independent:
        return _around(torch.tensor([START, START]), START_STD)

    def transition(self, x: Tensor, action: Tensor) -> Independent:
        return _around(destination(x, action), STRIDE_STD)

    def observation(self, x: Tensor, action: Tensor | None = None) -> Independent:
        seen = OBSERVATION_SCALE * x
        if not self.distractors:
            return _around(seen, self.noise)
        # Any law of the distractors will do, since it is the same for all particles.
        noise = torch.cat([self.noise * x.new_ones(2), x.new_full((self.distractors,), 10 / 3**0.5)])
        return _around(torch.nn.functional.pad(seen, (0, self.distractors)), noise)

    def first_observation(self, x: Tensor) -> Independent:
        return self.observation(x)

    def payment(self, x: Tensor, action: Tensor, arrived: Tensor) -> Cauchy:
        """Under light tails, a cloud on the wrong flank of a ridge would overrule its sightings for good."""
        return Cauchy(wage(action, arrived), REWARD_NOISE, False)


def _around(mean: Tensor, deviation: float | Tensor) -> Independent:
    return Independent(Normal(mean, deviation, False), 1, False)


class MountainHike(VectorEnv):
    """B hikers, stepped as arrays. `info["position"]` is the true position after the move.

    The move is 0.05 · action, cut to length 0.05, plus N(0, 0.025² I). The observation is
    10 · position + N(0, noise² I), and the reward terrain(position) - 0.1 ‖uncut move‖. Each of the
    `distractors` adds an entry drawn from U(-10, 10) to the observation.
    """

    def __init__(
        self,
        num_envs: int = 1,
        noise: float = 3.0,
        distractors: int = 0,
        max_episode_steps: float = 75,
        render_mode: str | None = None,
    ) -> None:
        if not noise >= 0 or distractors < 0:
            raise ValueError(f"noise and distractors must be at least 0, not {noise} and {distractors}")
        self.num_envs, self.noise, self.distractors = num_envs, noise, distractors
        self.max_episode_steps, self.render_mode = max_episode_steps, render_mode
        self.metadata = {**METADATA, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = Box(-np.inf, np.inf, (2 + distractors,), np.float32)
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.position = np.zeros((num_envs, 2))
        self._age = np.zeros(num_envs, np.int64)
        self._observation = np.zeros((num_envs, 2 + distractors), np.float32)

    def own_model(self) -> Hike:
        return Hike(max(self.noise, LEAST_NOISE), self.distractors)

    def model_state(self) -> Tensor:
        """The true positions as that model has them, `[B, 1, 2]`."""
        return torch.tensor(self.position)[:, None]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self._observation.copy(), {"position": self.position.copy()}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        action = torch.from_numpy(np.array(actions, np.float64).reshape(self.num_envs, 2))
        self.position = destination(torch.from_numpy(self.position), action).numpy()
        self.position += self.np_random.normal(0, STRIDE_STD, self.position.shape)
        self._age += 1
        self._observation = self._observe(self.position)
        reward = wage(action, torch.from_numpy(self.position)).numpy()
        truncated = self._age >= self.max_episode_steps
        info: dict[str, Any] = {"position": self.position.copy()}
        if truncated.any():
            info |= {"final_obs": self._observation.copy(), "_final_obs": truncated}
            self._restart(truncated)
        return self._observation.copy(), reward, np.zeros(self.num_envs, bool), truncated, info

    def render(self) -> tuple[Any, ...]:
        """The map in grey, with the hiker in red and the position it observed in blue."""
        grey = np.interp(terrain_map(), (-5, 0), (30, 255)).astype(np.uint8)
        frames = np.tile(grey[None, :, :, None], (self.num_envs, 1, 1, 3))
        observed = self._observation[:, :2] / OBSERVATION_SCALE
        for points, colour in ((observed, (40, 120, 230)), (self.position, (230, 40, 40))):
            pixels = np.clip((points * (1, -1) + 1) / 2 * PICTURE_SIDE, 3, PICTURE_SIDE - 3).astype(int)
            for frame, (column, row) in zip(frames, pixels, strict=True):
                frame[row - 3 : row + 3, column - 3 : column + 3] = colour
        return tuple(frames)

    def _restart(self, rows: np.ndarray) -> None:
        self.position[rows] = self.np_random.normal(START, START_STD, (rows.sum(), 2))
        self._age[rows] = 0
        self._observation[rows] = self._observe(self.position[rows])

    def _observe(self, position: np.ndarray) -> np.ndarray:
        seen = OBSERVATION_SCALE * position + self.np_random.normal(0, self.noise, position.shape)
        clutter = self.np_random.uniform(-10, 10, (len(position), self.distractors))
        return np.concatenate([seen, clutter], axis=1, dtype=np.float32)


def mountain_hike(**kwargs: Any) -> Single:
    """One hiker. `gymnasium.make` adds the time limit."""
    return Single(MountainHike(1, max_episode_steps=np.inf, **kwargs))
