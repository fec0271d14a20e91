"""LightDark (Sunberg and Kochenderfer, 2018): walk to the light to learn where you are, then to the goal."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor
from torch.distributions import Independent, Normal

from particlerl.envs.finite import one
from particlerl.envs.laws import Integers
from particlerl.envs.simulation import Simulation

MOVES = (-10, -1, 0, 1, 10)
STOP, LIGHT, EDGE = MOVES.index(0), 10, 60


class LightDark:
    """The state s is an integer within ±60, and starts uniform on -30 to 30. γ = 0.95.

    Actions 0 to 4 move it by -10, -1, 0, 1 and 10. A move costs 1, and shows N(s, (|s - 10| + 0.0001)²).
    Standing still ends the episode, with 100 at s = 0 and -100 elsewhere. A reset shows 0, whatever s is.
    """

    action_space, observation_space = Discrete(len(MOVES)), Box(-np.inf, np.inf, (1,))
    discount, classes = 0.95, 2 * EDGE + 1

    def initial(self) -> Integers:
        return Integers(-30, 30)

    def transition(self, x: Tensor, action: Tensor) -> Tensor:
        return (x + action.new_tensor(MOVES)[action]).clamp_(-EDGE, EDGE)

    def observation(self, x: Tensor, action: Tensor) -> Independent:
        position = x.float().unsqueeze(-1)
        return Independent(Normal(position, (position - LIGHT).abs() + 1e-4, False), 1, False)

    def reward(self, x: Tensor, action: Tensor) -> Tensor | float:
        stops = self.terminal(x, action)
        # Of the calls that ask for each action's reward, all but one are spared a pass over the particles.
        return torch.where(stops, 100 - 200 * x.bool().float(), -1) if stops.any() else -1.0

    def terminal(self, x: Tensor, action: Tensor) -> Tensor:
        return action == STOP


def light_dark_envs(**kwargs: Any) -> Simulation:
    return Simulation(LightDark(), **kwargs)


light_dark_env = partial(one, light_dark_envs)
