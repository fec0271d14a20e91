"""A model of a task as a vector environment."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch import Tensor
from torch.distributions import constraints

from particlerl.config import UsageError
from particlerl.envs.finite import default_limit
from particlerl.envs.model import Dynamics, as_action, with_rows
from particlerl.smc.anatomy import support_of
from particlerl.smc.context import drawing_from
from particlerl.smc.distributions import draw
from particlerl.smc.trees import map_tensors


class Simulation(VectorEnv):
    """B copies of the task that a `Model` describes. `info["state"]` is the true state after the move.

    A step pays a draw from the model's `payment`, or else its `reward`. A reset shows its
    `first_observation`, or else always the same thing: zeros, if the space holds them. Unless the model has
    an `observation_space`, each distribution over classes is a `Discrete`, and any other an unbounded `Box`.
    Episodes are truncated at `max_episode_steps`, the model's own, or else as those of a `.pomdp` file.
    """

    def __init__(
        self,
        model: Any,
        num_envs: int = 1,
        max_episode_steps: float | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.model, self.num_envs, self.render_mode = model, num_envs, render_mode
        self._dynamics, self._generator = Dynamics(model), torch.Generator()
        if not isinstance(getattr(model, "action_space", None), spaces.Space):
            raise UsageError("to be the environment, a model needs a Gymnasium action_space: or give --env")
        if not (self._dynamics.has("reward") or self._dynamics.has("payment")):
            raise UsageError("to be the environment, a model needs a method reward: or give --env")
        self.discount: float | None = getattr(model, "discount", None)
        if self.discount is not None and not 0 <= self.discount <= 1:
            raise UsageError(f"the model's discount must be between 0 and 1, not {self.discount}")
        own_limit = getattr(model, "max_episode_steps", None) or default_limit(self.discount)
        self.max_episode_steps = max_episode_steps or own_limit
        self.metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_action_space = deepcopy(model.action_space)
        self.action_space = batch_space(self.single_action_space, num_envs)

        # One move shows the types of the state, which those of its first value may not hold.
        shape, action = (num_envs, 1), as_action(_constant(self.single_action_space, num_envs))
        with torch.no_grad(), drawing_from(self._generator):
            self._state = self._dynamics.move(shape, self._dynamics.start(shape).particles, action).particles
            shown = self._dynamics.call("observation", self._state, action)
            self._observation = self._dynamics.observe(shape, self._state, action)
        given = getattr(model, "observation_space", None)
        self.single_observation_space = _space_of(shown) if given is None else deepcopy(given)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._nothing = _tensors(_constant(self.single_observation_space, 1), self._observation)
        self._age = np.zeros(num_envs, np.int64)
        self._generator.seed()

    def own_model(self) -> Any:
        return self.model

    def model_state(self) -> Any:
        """The true states as the model has them, `[B, 1, ...]`."""
        return self._state

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            # With the same seed as torch's own generator, a filter's particles would be the true states.
            self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self._shown(), {"state": _arrays(self._state)}

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        dynamics, shape, before = self._dynamics, (self.num_envs, 1), self._state
        action = as_action(self._checked(actions))
        with drawing_from(self._generator):
            ends = dynamics.terminal(shape, before, action)
            reward = None if dynamics.has("payment") else dynamics.reward(shape, before, action).clone()
            self._state = dynamics.move(shape, before, action).particles
            self._observation = dynamics.observe(shape, self._state, action)
            if reward is None:
                reward = draw(dynamics.payment(shape, before, action, self._state), shape)
        self._age += 1
        terminated = _arrays(ends.expand(shape))
        truncated = (self._age >= self.max_episode_steps) & ~terminated
        info = {"state": _arrays(self._state)}
        if (ended := terminated | truncated).any():
            final = self._shown()
            final = final if isinstance(final, np.ndarray) else list(iterate(self.observation_space, final))
            info |= {"final_obs": final, "_final_obs": ended}
            self._restart(ended)
        return self._shown(), _arrays(reward.double().expand(shape)), terminated, truncated, info

    def render(self) -> None:
        """There is no picture."""

    def _checked(self, actions: Any) -> np.ndarray:
        space = self.single_action_space
        actions = np.asarray(actions).reshape(self.num_envs, *space.shape or ())
        if isinstance(space, spaces.Box):
            return actions.astype(space.dtype)
        if actions.dtype.kind not in "iub" or actions.astype(space.dtype) not in self.action_space:
            raise ValueError(f"actions must be integers in {space}, not {actions}")
        return actions

    def _restart(self, chosen: np.ndarray) -> None:
        rows = torch.from_numpy(np.flatnonzero(chosen))
        shape = (len(rows), 1)
        with drawing_from(self._generator):
            state = self._dynamics.start(shape).particles
            if self._dynamics.has("first_observation"):
                shown = self._dynamics.observe(shape, state, None)
            else:
                shown = map_tensors(lambda leaf: leaf.expand(*shape, *leaf.shape[1:]), self._nothing)
        self._state = with_rows(self._state, rows, state)
        self._observation = with_rows(self._observation, rows, shown)
        self._age[chosen] = 0

    def _shown(self) -> Any:
        return _typed(self.single_observation_space, _arrays(self._observation))


def _arrays(tree: Any) -> Any:
    """Copies of leaves `[B, 1, ...]`, without that axis of particles."""
    return map_tensors(lambda leaf: leaf.numpy(force=True)[:, 0].copy(), tree)


def _space_of(shown: Any) -> spaces.Space:
    if isinstance(shown, dict):
        return spaces.Dict([(key, _space_of(part)) for key, part in shown.items()])
    if isinstance(shown, tuple | list):
        return spaces.Tuple(map(_space_of, shown))
    support = support_of(shown)
    if support is constraints.boolean:
        return spaces.Discrete(2)
    if (
        support.is_discrete
        and not shown.event_shape
        and isinstance(getattr(support, "upper_bound", 0.0), int)
    ):
        return spaces.Discrete(support.upper_bound - support.lower_bound + 1, start=support.lower_bound)
    return spaces.Box(-math.inf, math.inf, shown.event_shape)


def _constant(space: spaces.Space, count: int) -> Any:
    """`count` times one member of the space."""
    zeros: Any = create_empty_array(space, count)
    if zeros in batch_space(space, count):
        return zeros
    (seeded := deepcopy(space)).seed(0)
    return concatenate(space, [seeded.sample()] * count, zeros)


def _tensors(arrays: Any, like: Any) -> Any:
    """A space's arrays in the structure of the model's observation."""
    if isinstance(like, Tensor):
        return torch.tensor(arrays)
    if isinstance(like, dict):
        return {key: _tensors(arrays[key], part) for key, part in like.items()}
    return tuple(map(_tensors, arrays, like))


def _typed(space: Any, arrays: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _typed(part, arrays[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_typed, space, arrays))
    return arrays.astype(space.dtype, copy=False)
