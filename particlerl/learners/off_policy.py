"""What Q-learning and SAC share: acting into a replay buffer, and standardising what comes out of it."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from particlerl.beliefs import Belief, BeliefOutput, ExactBelief, Tensors
from particlerl.config import Config, Count, Natural, UsageError, setting
from particlerl.envs.inputs import MASK, Inputs, Normalizer, raw_dtype
from particlerl.envs.stream import Stream, Transition
from particlerl.learners.base import Learner, LearnerSettings, Network, Runtime, finite_means
from particlerl.learners.replay import Replay, Windows
from particlerl.learners.ring import Rows
from particlerl.nn.foreground import update_backgrounds
from particlerl.spaces import Spaces


class ReplaySettings(LearnerSettings):
    """Learning from a replay buffer"""

    replay_size: Count = setting(100_000, "Steps that the buffer holds.")
    warmup: Natural = setting(1000, "Steps of random actions before the first update.")
    updates: Count = setting(8, "Optimiser steps after each rollout.")
    batch_size: Count = setting(64, "Windows in each update.")
    window: Count = setting(1, "Consecutive steps of an episode in a window.", trait="recurrence")
    burn_in: Natural = setting(
        0, "Steps before a window that set its first state, without gradients.", trait="recurrence"
    )


def cut(inputs: Inputs, index: slice | tuple[slice, slice]) -> Inputs:
    """Some steps, or some steps of some environments."""
    observation = {name: part[index] for name, part in inputs.observation.items()}
    return Inputs(observation, *(column[index] for column in inputs[1:]))


class Scales(nn.Module):
    """Standardises raw inputs. A buffer of standardised ones would mix the moments of all ages of the run."""

    mean: Tensor  # of the vector's entries, and then of the reward
    std: Tensor

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.real = spaces.real_size if config.normalize_observations else 0
        self.reward = config.get("reward_in_filter") and not config.clip_rewards
        dtype = getattr(torch, raw_dtype(spaces).name)
        self.register_buffer("mean", torch.zeros(spaces.vector_size + 1, dtype=dtype))
        self.register_buffer("std", torch.ones(spaces.vector_size + 1, dtype=dtype))

    def forward(self, inputs: Inputs) -> Inputs:
        if (vector := inputs.observation.get("vector")) is not None:
            vector = self._standardize(vector, slice(-1)) if self.real else vector
            inputs = inputs._replace(observation=inputs.observation | {"vector": vector.float()})
        if self.reward:
            inputs = inputs._replace(reward=self._standardize(inputs.reward, -1) * inputs.reward_seen)
        return inputs

    def follow(self, moments: Normalizer, entries: slice | int) -> None:
        # The floors keep a constant entry at 0. Rewards are stored in float32.
        rounding = 1e-6 if entries == -1 or self.mean.dtype == torch.float32 else 1e-12
        std = np.sqrt(moments.var) + rounding * np.abs(moments.mean) + 1e-30
        self.mean[entries], self.std[entries] = torch.as_tensor(moments.mean), torch.as_tensor(std)

    def _standardize(self, values: Tensor, entries: slice | int) -> Tensor:
        scaled = (values - self.mean[entries]).div_(self.std[entries])
        return scaled.clamp_(-Normalizer.LIMIT, Normalizer.LIMIT)


class Output(NamedTuple):
    policy: Any  # has `sample()` and `greedy()`
    belief: BeliefOutput


class OffPolicyNetwork(Network):
    """A belief that is given raw inputs."""

    raw_inputs = True
    cache_casts = False  # a weight that was cast for a target or a burn-in would get no gradient afterwards

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__(belief, spaces, config)
        self.scales = Scales(spaces, config)
        # An exact belief never changes, so the buffer holds it in place of the history that led to it.
        self.exact = isinstance(belief, ExactBelief)

    @property
    def device(self) -> torch.device:
        return self.scales.mean.device


class OffPolicyLearner(Learner):
    """Acts for a rollout, and then makes `updates` optimiser steps on windows from a replay buffer.

    A window lies within one episode, around a uniformly drawn step, and is padded and masked if the episode
    is shorter. It starts from a blank state, `burn_in` steps earlier.

    The buffer holds each raw observation once, and images as bytes: 400,000 steps of Atari take 2.83 GB. One
    that exceeds the memory of the machine or its container is refused. Inputs are standardised as they are
    replayed. A checkpoint adds only the new steps to `replay/`, which nothing but resuming reads, so delete
    that folder when a run is final. Under torchrun each process holds the whole buffer.
    """

    COUNTERS: tuple[str, ...] = ("steps", "episodes", "total_reward", "largest_reward")

    def __init__(self, network: Any, config: Config, runtime: Runtime) -> None:
        self.network, self.config, self.runtime = network, config, runtime
        self.settings = settings = config.of(ReplaySettings)
        self.burn_in = settings.burn_in + network.belief.lookback
        width = settings.num_envs * runtime.size
        # Any step may add a final observation as well.
        if settings.replay_size < (least := 2 * width * (settings.rollout + self.burn_in + 1)):
            raise UsageError(f"--replay-size must be at least {least}, to hold a rollout and its burn-in")
        self.replay = Replay(settings.replay_size, _layout(network))
        self.moments = {"vector": Normalizer((network.scales.real,)), "reward": Normalizer(())}
        self.steps, self.episodes, self.total_reward, self.largest_reward = 0, 0, 0.0, 0.0
        self.random = self._generator()
        self._state = network.initial_state(settings.num_envs)
        # What led to the stream's present inputs, and the final row of the episodes that it cut off.
        never = torch.zeros(settings.num_envs, dtype=torch.bool, device=network.device)
        self._last = Transition(never.float(), never, never, None)
        legal = never.new_ones(1, settings.num_envs, network.spaces.action.size)
        self._unmasked = {MASK: legal} if network.spaces.maskable else {}
        self._final: Tensors | None = None

    @abstractmethod
    def explore(self, policy: Any) -> Tensor:
        """The actions [B, A] to take in training."""

    @abstractmethod
    def learn(self, progress: float) -> list[Tensors]:
        """The updates that follow a rollout, and the figures of each."""

    @property
    def unit(self) -> float:
        """The reward that counts as 1 in learning: the largest so far."""
        return (self.settings.normalize_returns and self.largest_reward) or 1.0

    @property
    def warm(self) -> bool:
        return self.steps >= self.settings.warmup and self.replay.ready

    @property
    def trained(self) -> bool:
        return self.warm

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        self.collect(stream)
        return finite_means(self.learn(progress)) if self.warm else {}

    def sample(self, count: int) -> Windows:
        """Windows with rewards in `unit`s. The rewards among their inputs stay raw."""
        device = self.network.device
        windows = self.replay.sample(count, self.settings.window, self.burn_in, self.random, device)
        return windows._replace(reward=windows.reward / self.unit)

    def collect(self, stream: Stream) -> None:
        """Act for a rollout. A step is stored once its belief is known, so the last outcome waits."""
        network, steps, finals, cuts = self.network, [], [], []
        update_backgrounds(network.belief, stream.inputs.observation)
        with torch.inference_mode():
            for _ in range(self.settings.rollout):
                output, _ = network.step(stream.inputs, self._state)
                steps.append(self._row(stream.inputs, output.belief))
                finals.append(self._final or steps[-1])
                cuts.append(self._last.truncated)
                self._state = output.belief.state
                self._last, self._final = stream.step(self.explore(output.policy)), None
                if (final := self._last.final) is not None:
                    belief = network.step(final, self._state)[0].belief if network.exact else output.belief
                    self._final = self._row(final, belief)
        truncated = self._joined(torch.stack(cuts))
        rows = self._stacked(steps)
        self.replay.add(rows, truncated, self._stacked(finals) if truncated.any() else None)
        self._measure(rows)
        self.steps += truncated.size

    def _row(self, inputs: Inputs, belief: BeliefOutput) -> Tensors:
        return {
            **self._unmasked,
            **({"belief": belief.features[:, :, 0]} if self.network.exact else inputs.observation),
            "action": inputs.action,
            "reward": self._last.reward[None],
            "reward_seen": inputs.reward_seen,
            "first": inputs.first,
        }

    def _stacked(self, steps: list[Tensors]) -> Rows:
        return {name: self._joined(torch.cat([step[name] for step in steps])) for name in steps[0]}

    def _joined(self, steps: Tensor) -> np.ndarray:
        return self.runtime.join(steps, 1).cpu().numpy()

    def _measure(self, rows: Rows) -> None:
        scales = self.network.scales
        self.episodes += int(np.count_nonzero(rows["first"]))
        self.total_reward += float(rows["reward"].sum())
        self.largest_reward = max(self.largest_reward, float(np.abs(rows["reward"]).max()))
        if scales.real:
            real = rows["vector"][..., : scales.real].reshape(-1, scales.real)
            self.moments["vector"].update(real.astype(np.float64))
            scales.follow(self.moments["vector"], slice(scales.real))
        if scales.reward and rows["reward_seen"].any():
            self.moments["reward"].update(rows["reward"][rows["reward_seen"]].astype(np.float64))
            scales.follow(self.moments["reward"], -1)

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, 2, self.runtime.rank, self.steps])

    def state_dict(self) -> dict[str, Any]:
        return {
            "replay": self.replay.ring,
            "moments": {name: moments.state_dict() for name, moments in self.moments.items()},
            **{name: getattr(self, name) for name in self.COUNTERS},
        }

    def inherit(self, state: dict[str, Any]) -> None:
        self.largest_reward = state["largest_reward"]
        for name, moments in self.moments.items():
            moments.load_state_dict(state["moments"][name])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replay.restore(state["replay"])
        self.inherit(state)
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self.random = self._generator()


def _layout(network: OffPolicyNetwork) -> dict[str, tuple[tuple[int, ...], str]]:
    spaces, action = network.spaces, network.spaces.action
    layout: dict[str, tuple[tuple[int, ...], str]] = {
        "action": ((math.prod(action.shape),), "float32" if action.kind == "real" else "int64")
    }
    if spaces.maskable:
        layout[MASK] = (action.size,), "bool"
    if network.exact:
        return layout | {"belief": ((network.belief.feature_size,), "float32")}
    for name, part in spaces.images.items():
        layout[name] = part.image_shape, "uint8" if part.dtype == "uint8" else "float32"
    if spaces.vector_size:
        layout["vector"] = (spaces.vector_size,), raw_dtype(spaces).name
    return layout
