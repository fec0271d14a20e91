"""Pendulum without the angle, a standard memory task (Han, Doya and Tani, 2020)."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.spaces import Box


class VelocityPendulum(PendulumEnv):
    """Observes the angular velocity alone."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.observation_space = Box(-self.max_speed, self.max_speed, (1,), np.float32)

    def _get_obs(self) -> np.ndarray:
        return super()._get_obs()[2:]
