"""One environment made from a vector environment, so that each task's rules are written once."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

METADATA = {"render_modes": ["rgb_array"], "render_fps": 15}


class Single(gymnasium.Env):
    """The `gymnasium.Env` view of a vector environment of size 1."""

    metadata = METADATA

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.render_mode = envs.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observations, info = self.envs.reset(seed=int(self.np_random.integers(2**30)))
        return self._first(observations), _first_row(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, info = self.envs.step(np.asarray(action)[None])
        observation = self._first(observations)
        if (terminated[0] or truncated[0]) and "final_obs" in info:  # it has reset itself
            observation, info = info["final_obs"][0], info.get("final_info", info)
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), _first_row(info)

    def render(self) -> Any:
        frames = self.envs.render()
        return frames[0] if frames else None

    def close(self) -> None:
        self.envs.close()

    def _first(self, observations: Any) -> Any:
        return next(iter(iterate(self.envs.observation_space, observations)))


def _first_row(info: dict[str, Any]) -> dict[str, Any]:
    rows = {key: values for key, values in info.items() if not key.endswith("final_obs")}
    return {key: _first_row(x) if isinstance(x, dict) else x[0] for key, x in rows.items()}
