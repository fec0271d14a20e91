"""Atari as DVRL plays it, on ale-py's native vector environment."""

from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from particlerl.envs.flicker import Flicker
from particlerl.envs.single import METADATA, Single


class Atari(AtariVectorEnv):
    """One 84 × 84 grey frame a step, skip 4, sticky actions, up to 30 no-ops, unclipped rewards.

    An episode is a whole game; `info["life_lost"]` marks the steps that cost a life. Other keyword
    arguments go to `AtariVectorEnv`. `send` starts a step early, and `step` then only waits for it.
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
        self.metadata = dict(METADATA)  # ale-py would write its autoreset mode into the class's
        super().__init__(
            game, num_envs, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP, **settings
        )
        self.render_mode, self._sent = render_mode, False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._frames, info = super().reset(seed=seed, options=options)
        self._lives = info["lives"].copy()
        return self._frames, info

    def send(self, actions: Any) -> None:
        super().send(np.asarray(actions, np.float32 if self.continuous else np.int64))
        self._sent = True

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if not self._sent:
            self.send(actions)
        self._sent = False
        self._frames, rewards, terminated, truncated, info = self.recv()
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
