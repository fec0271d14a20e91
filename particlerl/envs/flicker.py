"""Flicker (Hausknecht and Stone, 2015): observations go blank at random."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv, VectorWrapper

from particlerl.config import UsageError


class Flicker(VectorWrapper):
    """Zeroes each Box observation with the given probability, and marks it in `info["blank"]`.

    `unhidden` holds the last observations as they were.
    """

    def __init__(self, env: VectorEnv, probability: float) -> None:
        super().__init__(env)
        if not 0 <= probability <= 1:
            raise UsageError(f"flicker must be between 0 and 1, not {probability}")
        if not isinstance(env.single_observation_space, Box):
            raise UsageError(f"flicker needs Box observations, not {env.single_observation_space}")
        self.probability = probability
        self._coins = np.random.default_rng()
        self._blank = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._coins = np.random.default_rng([seed, 1])  # not the stream of the environment itself
        rows = (options or {}).get("reset_mask", True)
        observations, info = self.env.reset(seed=seed, options=options)
        self._blank = np.where(rows, self._toss(), self._blank)
        return self._hide(observations), {**info, "blank": self._blank}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._blank = self._toss()
        if "final_obs" in info:
            for row in np.flatnonzero(self._blank & (terminated | truncated)):
                info["final_obs"][row] = np.zeros_like(info["final_obs"][row])
        return self._hide(observations), rewards, terminated, truncated, {**info, "blank": self._blank}

    def render(self) -> Any:
        """Blank steps are drawn dim, so that a viewer sees both the task and what the agent missed."""
        frames = self.env.render() or ()
        return tuple(np.asarray(frame) // (3 if self._blank[i] else 1) for i, frame in enumerate(frames))

    def _toss(self) -> np.ndarray:
        return self._coins.random(self.num_envs) < self.probability

    def _hide(self, observations: np.ndarray) -> np.ndarray:
        self.unhidden, observations = observations, observations.copy()
        observations[self._blank] = 0
        return observations
