"""One environment made from a vector environment, so that each task's rules are written once."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

METADATA = {"render_modes": ["rgb_array"], "render_fps": 15}


class Single(gymnasium.Env):
    """The `gymnasium.Env` view of a same-step vector environment of size 1."""

    metadata = METADATA

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.render_mode = envs.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observations, info = self.envs.reset(seed=int(self.np_random.integers(2**30)))
        return observations[0], _first_row(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, info = self.envs.step(np.asarray(action)[None])
        if terminated[0] or truncated[0]:
            observations = info["final_obs"]
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), _first_row(info)

    def render(self) -> Any:
        frames = self.envs.render()
        return frames[0] if frames else None

    def close(self) -> None:
        self.envs.close()


def _first_row(info: dict[str, Any]) -> dict[str, Any]:
    return {key: values[0] for key, values in info.items() if not key.endswith("final_obs")}
