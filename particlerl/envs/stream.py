"""A vector environment as an agent meets it: `Inputs` out, actions in, and a tally of true returns."""

import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from particlerl.envs.atari import Atari
from particlerl.envs.flicker import Flicker
from particlerl.envs.inputs import (
    MASK,
    NUMBERS,
    EnvFailure,
    Inputs,
    Preprocessor,
    empty_entries,
    guarded,
    to_device,
)
from particlerl.envs.make import own_discount
from particlerl.envs.workers import Workers

SUCCESS = "info/is_success"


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
    length: int
    numbers: tuple[tuple[str, float], ...]  # by name, of its last `info`

    def figures(self) -> dict[str, float]:
        """By their names in `metrics.jsonl`."""
        own = {"return": self.total, "discounted_return": self.discounted, "episode_length": self.length}
        return own | {f"info/{name}": value for name, value in self.numbers}


def mean_figures(episodes: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each figure's mean over the episodes that have it. One that reports no success counts as a failure."""
    columns: dict[str, list[float]] = {}
    for figures in (episodes := list(episodes)):
        for name, value in figures.items():
            columns.setdefault(name, []).append(value)
    means = {name: statistics.fmean(values) for name, values in columns.items()}
    return means | ({SUCCESS: sum(columns[SUCCESS]) / len(episodes)} if SUCCESS in columns else {})


class Stream:
    """Steps environments that reset in the step that ends an episode.

    `inputs` is what the agent acts on next, and `episodes` collects finished episodes until its
    reader clears it. With `learn` the normalisers follow the data, and episodes are staggered.
    """

    def __init__(self, envs: VectorEnv, preprocess: Preprocessor, seed: int, *, learn: bool) -> None:
        self.envs, self.preprocess, self.learn = envs, preprocess, learn
        self.spaces, self.settings, own = preprocess.spaces, preprocess.settings, own_discount(envs)
        self._discount = preprocess.config.discount if own is None else own
        self._flicker_rewards = preprocess.config.get("flicker_rewards")
        self.episodes: list[Episode] = []
        self.steps = 0  # of each environment
        batch = envs.num_envs
        self._total, self._discounted, self._weight = np.zeros(batch), np.zeros(batch), np.ones(batch)
        self._began = np.zeros(batch, np.int64)
        # Episodes of one fixed length would otherwise show the learner a single phase at a time.
        self._restart_at = np.arange(batch) * (self.settings.stagger if learn else 0) // batch
        self._last_restart = int(self._restart_at[-1])
        self._sent: np.ndarray | None = None
        observation, info = guarded(envs.reset, seed=seed)
        no, action = np.zeros(batch, bool), self.spaces.zero_action(batch)
        self._observe(observation, action, np.zeros(batch), no, ~no, self._mask(info))

    def send(self, action: Tensor) -> None:
        """Begin `step(action)`, which must follow. Until then Atari's threads, or the workers, run."""
        self._sent = self._fetch(action)
        if isinstance(task := self.envs.unwrapped, Atari | Workers):
            task.send(self._sent)

    def step(self, action: Tensor) -> Transition:
        """Take actions [B, A]."""
        chosen, self._sent = self._fetch(action) if self._sent is None else self._sent, None
        observation, reward, terminated, truncated, info = guarded(self.envs.step, chosen)
        self.steps += 1
        reward = np.asarray(reward, np.float64)
        over = ended = terminated | truncated
        if self.steps <= self._last_restart:
            over = ended | (self._restart_at == self.steps)
        self._tally(reward, ended, over, info)

        if "life_lost" in info:
            terminated = terminated | info["life_lost"]
        truncated = over & ~terminated
        seen = ~info["blank"] if self._flicker_rewards and "blank" in info else np.ones(len(over), bool)
        final, mask = None, self._mask(info)
        if np.count_nonzero(truncated):
            last, last_mask = self._final(observation, mask, info, ended & truncated)
            final = self.preprocess(last, action, reward, seen, terminated, last_mask)
        if np.count_nonzero(restarted := over ^ ended):
            observation, info = guarded(self.envs.reset, options={"reset_mask": restarted})
            mask = _merged(mask, self._mask(info), restarted)
        self._observe(observation, action, reward, seen, terminated | truncated, mask)

        reward = (np.sign(reward) if self.settings.clip_rewards else reward).astype(np.float32)
        device = action.device
        return Transition(
            to_device(reward, device), to_device(terminated, device), to_device(truncated, device), final
        )

    def unhidden(self) -> dict[str, Tensor]:
        """`inputs.observation` as it would be without flicker."""
        if not isinstance(self.envs, Flicker):
            return self.inputs.observation
        arrays, no = self.spaces.split(self.envs.unhidden), np.zeros(self.envs.num_envs, bool)
        return self.preprocess(arrays, self.inputs.action[0], np.zeros(len(no)), no, no).observation

    def render(self) -> Any:
        """A picture of each environment."""
        return guarded(self.envs.render)

    def _fetch(self, action: Tensor) -> np.ndarray:
        """The only wait for the device while acting."""
        chosen = action.cpu().numpy()
        if chosen.dtype.kind == "f" and not np.isfinite(chosen).all():
            raise FloatingPointError("the policy's action is not finite")
        return self.spaces.action_to_env(chosen)

    def _tally(self, reward: np.ndarray, ended: np.ndarray, over: np.ndarray, info: dict[str, Any]) -> None:
        """`over` adds to the episodes that have `ended` those that are cut short, and not reported."""
        self._total += reward
        self._discounted += self._weight * reward
        self._weight *= self._discount
        if np.count_nonzero(over):
            rows, last = np.flatnonzero(ended), info.get("final_info", {})
            numbers = [x or () for x in last[NUMBERS][rows]] if NUMBERS in last else [()] * len(rows)
            columns = rows, self._total[rows], self._discounted[rows], self.steps - self._began[rows]
            self.episodes += map(Episode, *(column.tolist() for column in columns), numbers)
            self._began[over] = self.steps
            self._total[over], self._discounted[over], self._weight[over] = 0, 0, 1

    def _observe(
        self,
        observation: Any,
        action: Tensor,
        reward: np.ndarray,
        seen: np.ndarray,
        first: np.ndarray,
        mask: np.ndarray | None,
    ) -> None:
        if mask is not None and empty_entries(mask, self.spaces.action).any():
            raise EnvFailure("the environment's action mask allows no action, in an episode that goes on")
        arrays = self.spaces.split(observation)
        self.inputs = self.preprocess(arrays, action, reward, seen, first, mask, learn=self.learn)

    def _mask(self, info: dict[str, Any]) -> np.ndarray | None:
        """An environment that gives no mask allows all actions."""
        return info[MASK] | ~info[f"_{MASK}"][:, None] if MASK in info and self.spaces.maskable else None

    def _final(
        self, observation: Any, mask: np.ndarray | None, info: dict[str, Any], replaced: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The observations and masks, with the last ones of its episode in each `replaced` row."""
        arrays = [values.copy() for values in self.spaces.split(observation)]
        for row in np.flatnonzero(replaced):
            for values, last in zip(arrays, self.spaces.split(info["final_obs"][row], False), strict=True):
                values[row] = last[0]
        mask = _merged(mask, self._mask(info.get("final_info", {})), replaced)
        return arrays, None if mask is None else mask | empty_entries(mask, self.spaces.action)


def _merged(mask: np.ndarray | None, other: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """`mask`, with `other` in these rows. None allows everything."""
    if mask is None and other is None:
        return None
    return np.where(rows[:, None], True if other is None else other, True if mask is None else mask)


def derive_seed(*keys: int) -> int:
    """A seed for a vector environment.

    Gymnasium gives environment i the seed + i, so neighbouring seeds would share their streams.
    Thirty bits leave room for that sum in the emulator's int32.
    """
    return int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)
