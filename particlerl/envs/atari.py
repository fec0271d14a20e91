"""Atari as DVRL plays it, on ale-py's native vector environment."""

from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from particlerl.envs.flicker import Flicker
from particlerl.envs.single import METADATA, Single


class Atari(VectorWrapper):
    """One 84 × 84 grey frame a step, skip 4, sticky actions, up to 30 no-ops, unclipped rewards.

    An episode is a whole game; `info["life_lost"]` marks the steps that cost a life. Other keyword
    arguments go to `AtariVectorEnv`.
    """

    def __init__(
        self,
        game: str,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        skip = 1 if game == "asteroids" else 4  # its sprites are drawn on alternate frames
        settings = {"stack_num": 1, "frameskip": skip, "repeat_action_probability": 0.25, **kwargs}
        if max_episode_steps is not None:
            settings["max_num_frames_per_episode"] = max_episode_steps * settings["frameskip"]
        env = AtariVectorEnv(
            game, num_envs, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP, **settings
        )
        env.render_mode = render_mode
        super().__init__(env)
        self.metadata = {**METADATA, "autoreset_mode": AutoresetMode.SAME_STEP}  # ale-py shares its own

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._frames, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"].copy()
        return self._frames, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        self._frames, rewards, terminated, truncated, info = self.env.step(np.asarray(actions, np.int64))
        info["life_lost"] = (info["lives"] < self._lives) & ~(terminated | truncated)
        self._lives = info["lives"].copy()
        return self._frames, rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...]:
        """The frames that the agent is given."""
        return tuple(np.repeat(self._frames[:, -1, :, :, None], 3, axis=-1))


def flickering_atari_vector(game: str, flicker: float, num_envs: int = 1, **kwargs: Any) -> VectorEnv:
    return Flicker(Atari(game, num_envs, **kwargs), flicker)


def flickering_atari(**kwargs: Any) -> Single:
    return Single(flickering_atari_vector(**kwargs))
