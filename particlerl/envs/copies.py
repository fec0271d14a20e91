"""Any environment written in Python, as a vector of copies that keeps the promises of the built-in ones."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from particlerl.envs.finite import FiniteEnv
from particlerl.envs.inputs import MASK, NUMBERS
from particlerl.envs.mountain_hike import MountainHike
from particlerl.envs.single import Single
from particlerl.envs.workers import Workers
from particlerl.envs.wrappers import Wrap
from particlerl.spaces import Spaces, flat_mask

Factory = Callable[..., Any]
_FLAGS = ("blank", "life_lost")


class Tidy(gymnasium.Wrapper):
    """Gives observations of the caller's own, plain numbers, and of `info` only what a `Stream` reads."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._classes = Spaces.from_gymnasium(env.observation_space, env.action_space).action.classes
        self._masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:  # an environment may draw from its spaces, which `reset` does not seed
            self.observation_space.seed(seed + 2**30)
            self.action_space.seed(seed + 2**31)
        observation, info = self.env.reset(seed=seed, options=options or None)
        return _own(observation), self._read(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, float) else np.asarray(reward, np.float64).item()
        read = self._read(info)
        if (terminated or truncated) and (numbers := _numbers(info)):
            read[NUMBERS] = numbers
        return _own(observation), reward, bool(terminated), bool(truncated), read

    def _read(self, info: dict[str, Any]) -> dict[str, Any]:
        read: dict[str, Any] = {
            key: bool(info[key]) for key in _FLAGS if isinstance(info.get(key), bool | np.bool_)
        }
        if self._classes and (mask := self._masks() if callable(self._masks) else info.get(MASK)) is not None:
            read[MASK] = flat_mask(mask, self._classes)
        return read


def copies(
    make: Factory, num_envs: int, limit: int | None, wrappers: Sequence[Wrap] = (), workers: int = 0
) -> VectorEnv:
    """`num_envs` environments from a function that makes one, or a vector of them.

    The `wrappers` go around each, innermost first, and `limit` then replaces their time limit. With
    `workers` they are made and stepped in that many subprocesses, unless the task is stepped as arrays.
    """
    sized = _takes_num_envs(make)
    first = make(num_envs=num_envs) if sized else make()
    if isinstance(first, FiniteEnv | MountainHike) and first.num_envs == num_envs and not wrappers:
        first.max_episode_steps = limit or first.max_episode_steps
        return first
    if isinstance(first, VectorEnv):
        with closing(first):
            makers = _unpacked(first, partial(make, num_envs=1) if sized else make)
        makers = [makers[i % len(makers)] for i in range(num_envs)]
    elif isinstance(first, gymnasium.Env):
        makers = [partial(make, num_envs=num_envs) if sized else make] * num_envs
        if workers:
            first.close()
        else:
            makers[0] = lambda: first
    else:
        raise TypeError(f"it returned {type(first).__name__}, which is no environment of Gymnasium's")

    def constructor(rows: range) -> VectorEnv:
        members = [makers[row]() for row in rows]
        if len({id(member.unwrapped) for member in members}) < len(rows):
            raise ValueError("it returns the same object each time, and must make a new one")
        for wrap in wrappers:
            members = list(map(wrap, members))
        tidy = [partial(Tidy, _limited(member, limit) if limit else member) for member in members]
        return SyncVectorEnv(tidy, autoreset_mode=AutoresetMode.SAME_STEP)

    return Workers(constructor, num_envs, min(workers, num_envs)) if workers else constructor(range(num_envs))


def _numbers(info: dict[str, Any]) -> tuple[tuple[str, float], ...]:
    """The finite numbers and truth values. Names that begin with an underscore are a vector's masks."""
    return tuple(
        (name, float(value))
        for name, value in info.items()
        if isinstance(name, str) and not name.startswith("_") and name not in _FLAGS
        if isinstance(value, int | float | np.generic | np.ndarray)
        if (array := np.asarray(value)).shape == () and array.dtype.kind in "biuf" and np.isfinite(array)
    )


def _takes_num_envs(make: Factory) -> bool:
    try:
        return "num_envs" in inspect.signature(make).parameters
    except ValueError:  # a class of an extension module may have no signature
        return False


def _unpacked(envs: VectorEnv, make_one: Factory) -> list[Factory]:
    """Functions that make the members of `envs`, so that no mode of autoreset matters."""
    if isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        return list(envs.env_fns)
    if envs is envs.unwrapped and envs.spec and envs.spec.entry_point:  # as `make_vec` returns it
        kwargs = {
            key: x for key, x in envs.spec.kwargs.items() if key not in ("num_envs", "vectorization_mode")
        }
        make = partial(gymnasium.make, envs.spec.id, **kwargs)
        with suppress(TypeError), make() as one:  # an id's vector may be another task, as Atari's is
            if one.observation_space == envs.single_observation_space:
                return [make]

    def single() -> Single:
        if (one := make_one()).num_envs != 1:
            one.close()
            raise ValueError(f"{one} cannot be taken apart: let the function take `num_envs`, and pass it on")
        return Single(one)

    return [single]


def _limited(env: Any, limit: int) -> gymnasium.Env:
    """An inner limit would end an episode before a longer one."""
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, TimeLimit):
            layer._max_episode_steps = limit
        layer = layer.env
    if isinstance(layer, Single) and isinstance(layer.envs, FiniteEnv | MountainHike):
        layer.envs.max_episode_steps = limit
    return TimeLimit(env, limit)


def _own(observation: Any) -> Any:
    """An environment may write into the same array again, even before the vector has read it."""
    return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)
