"""From an id, or a function that makes one environment, to the vector environment of a run."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from particlerl.config import Config, UsageError
from particlerl.envs.atari import Atari
from particlerl.envs.flicker import Flicker
from particlerl.spaces import Spaces

EnvSource = str | Callable[..., gymnasium.Env]
DEFAULT_EPISODE_LIMIT = 2000
UNREGISTERED = "<python>"  # stands in config.json for an environment that was passed as a function


def make_envs(
    env: EnvSource,
    num_envs: int,
    *,
    flicker: float | None = None,
    episode_limit: int | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """`num_envs` copies that reset in the step that ends an episode. `kwargs` go to the environment.

    Every Atari id gives `particlerl.envs.atari.Atari`. `flicker` and `episode_limit` replace the
    environment's own; a task without a limit is truncated after 2,000 steps.
    """
    try:
        spec = _find_spec(env) if isinstance(env, str) else None
        if spec and is_atari(env):
            settings = {**spec.kwargs, **kwargs}
            own_flicker = settings.pop("flicker", None)
            flicker = own_flicker if flicker is None else flicker
            if "frameskip" not in kwargs:
                settings.pop("frameskip", None)
            envs: VectorEnv = Atari(num_envs=num_envs, max_episode_steps=episode_limit, **settings)
        elif spec and spec.namespace == "particlerl" and spec.vector_entry_point:
            limit = episode_limit or spec.max_episode_steps
            envs = gymnasium.make_vec(spec, num_envs, **{"max_episode_steps": limit, **kwargs})
        else:
            make = (
                partial(gymnasium.make, env, max_episode_steps=episode_limit) if isinstance(env, str) else env
            )
            one = partial(_limited, partial(make, **kwargs), episode_limit)
            envs = SyncVectorEnv([one] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot make the environment {env}: {error}") from error
    return Flicker(envs, flicker) if flicker else envs


def envs_for(config: Config, num_envs: int, env: EnvSource | None = None, **changes: Any) -> VectorEnv:
    """The environments of a run. `env` stands in for its id, and `changes` for arguments of `make_envs`."""
    settings = {"flicker": config.flicker, "episode_limit": config.episode_limit, **config.env_kwargs}
    return make_envs(env or config.env, num_envs, **settings | changes)


def spaces_of(envs: VectorEnv) -> Spaces:
    return Spaces.from_gymnasium(envs.single_observation_space, envs.single_action_space)


def is_atari(env: EnvSource) -> bool:
    atari = ("ale_py.env:AtariEnv", "particlerl.envs.atari:flickering_atari")
    return isinstance(env, str) and _find_spec(env).entry_point in atari


def _find_spec(env: str) -> EnvSpec:
    if env == UNREGISTERED:
        raise ValueError("this run was given its environment from Python, so pass it again as env=")
    module, _, name = env.rpartition(":")
    if module or name.startswith("popgym-"):
        importlib.import_module(module or "popgym")
    return gymnasium.spec(name)


def _limited(make: Callable[[], gymnasium.Env], limit: int | None) -> gymnasium.Env:
    env = make()
    if limit is None and env.has_wrapper_attr("_max_episode_steps"):
        return env
    return TimeLimit(env, limit or DEFAULT_EPISODE_LIMIT)
