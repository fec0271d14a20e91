"""A vector environment as an agent meets it: `Inputs` out, actions in, and a tally of true returns."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from torch import Tensor

from particlerl.envs.make import own_discount
from particlerl.inputs import Inputs, Preprocessor


class Transition(NamedTuple):
    """What one action led to, in B environments. A lost life counts as a termination."""

    reward: Tensor  # [B], to learn from: its sign with `clip_rewards`
    terminated: Tensor  # [B] bool
    truncated: Tensor  # [B] bool, never set with `terminated`
    final: Inputs | None  # if a row was truncated: what would have come next in its episode


class Episode(NamedTuple):
    """A whole episode (in Atari, a whole game), scored by its unclipped rewards."""

    env: int
    total: float
    discounted: float  # by the task's own discount, or else the run's


class Stream:
    """Steps environments that reset in the step that ends an episode.

    `inputs` is what the agent acts on next, and `episodes` collects finished episodes until its
    reader clears it. With `learn` the normalisers follow the data, and episodes are staggered.
    """

    def __init__(self, envs: VectorEnv, preprocess: Preprocessor, seed: int, *, learn: bool) -> None:
        self.envs, self.preprocess, self.learn = envs, preprocess, learn
        self.config = preprocess.config
        own = own_discount(envs)
        self._discount = self.config.discount if own is None else own
        self.episodes: list[Episode] = []
        self.steps = 0  # of each environment
        batch = envs.num_envs
        self._total, self._discounted, self._length = np.zeros((3, batch))
        # Episodes of one fixed length would otherwise show the learner a single phase at a time.
        self._restart_at = np.arange(batch) * (self.config.stagger if learn else 0) // batch
        observation, _ = envs.reset(seed=seed)
        no, action = np.zeros(batch, bool), preprocess.spaces.zero_action(batch)
        self.inputs = preprocess(observation, action, np.zeros(batch), no, ~no, learn=learn)

    def step(self, action: Tensor) -> Transition:
        """Take actions [B, A]."""
        chosen = action.cpu().numpy()
        if not np.isfinite(chosen).all():
            raise FloatingPointError("the policy's action is not finite")
        observation, reward, terminated, truncated, info = self.envs.step(
            self.preprocess.spaces.action_to_env(chosen)
        )
        self.steps += 1
        reward = np.asarray(reward, np.float64)
        ended = terminated | truncated
        restarted = (self._restart_at == self.steps) & ~ended
        self._tally(reward, ended, restarted)

        terminated = terminated | info.get("life_lost", False)
        truncated = (truncated | restarted) & ~terminated
        seen = ~info["blank"] if self.config.flicker_rewards and "blank" in info else np.ones_like(ended)
        final = None
        if truncated.any():
            last = self._with_final(observation, info, ended & truncated)
            final = self.preprocess(last, action, reward, seen, np.zeros_like(ended))
        if restarted.any():
            observation, _ = self.envs.reset(options={"reset_mask": restarted})
        self.inputs = self.preprocess(
            observation, action, reward, seen, terminated | truncated, learn=self.learn
        )

        reward = (np.sign(reward) if self.config.clip_rewards else reward).astype(np.float32)
        tensors = [torch.from_numpy(array).to(action.device) for array in (reward, terminated, truncated)]
        return Transition(tensors[0], tensors[1], tensors[2], final)

    def _tally(self, reward: np.ndarray, ended: np.ndarray, restarted: np.ndarray) -> None:
        self._total += reward
        self._discounted += self._discount**self._length * reward
        self._length += 1
        for row in np.flatnonzero(ended).tolist():
            self.episodes.append(Episode(row, float(self._total[row]), float(self._discounted[row])))
        over = ended | restarted
        self._total[over] = self._discounted[over] = self._length[over] = 0

    def _with_final(self, observation: Any, info: dict[str, Any], replaced: np.ndarray) -> Any:
        """The batch of observations, with the last one of its episode in each `replaced` row."""
        rows = iterate(self.envs.observation_space, observation)
        last = [info["final_obs"][i] if replaced[i] else row for i, row in enumerate(rows)]
        space = self.envs.single_observation_space
        batch: Any = create_empty_array(space, len(last))
        return concatenate(space, last, batch)


def derive_seed(*keys: int) -> int:
    """A seed for a vector environment.

    Gymnasium gives environment i the seed + i, so neighbouring seeds would share their streams.
    Thirty bits leave room for that sum in the emulator's int32.
    """
    return int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)
