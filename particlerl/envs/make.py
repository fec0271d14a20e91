"""From an id, a `.pomdp` file or a function that makes one environment, to a run's vector environment."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from particlerl.config import Config, UsageError
from particlerl.envs.atari import Atari
from particlerl.envs.cassandra import read_pomdp
from particlerl.envs.finite import FiniteEnv, horizon
from particlerl.envs.flicker import Flicker
from particlerl.envs.tabular import Tabular
from particlerl.spaces import Spaces

EnvSource = str | Path | Callable[..., gymnasium.Env]
DEFAULT_EPISODE_LIMIT = 2000
UNREGISTERED = "<python>"  # stands in config.json for an environment that was passed as a function


def make_envs(
    env: EnvSource,
    num_envs: int,
    kwargs: dict[str, Any] | None = None,
    *,
    flicker: float | None = None,
    episode_limit: int | None = None,
) -> VectorEnv:
    """`num_envs` copies that reset in the step that ends an episode. `kwargs` go to the environment.

    Every Atari id gives `particlerl.envs.atari.Atari`. `flicker` and `episode_limit` replace the
    environment's own; a task without a limit is truncated after 2,000 steps, and a `.pomdp` file sooner
    if its discount leaves only 0.1% of the return.
    """
    kwargs = kwargs or {}
    envs: VectorEnv
    try:
        spec = _find_spec(env) if isinstance(env, str) and not is_pomdp_file(env) else None
        if is_pomdp_file(env):
            model = read_pomdp(env)
            steps = episode_limit or min(horizon(model.discount), DEFAULT_EPISODE_LIMIT)
            envs = Tabular(model, num_envs, **{"max_episode_steps": steps, **kwargs})
        elif spec and is_atari(env):
            settings = {name: value for name, value in spec.kwargs.items() if name != "frameskip"} | kwargs
            own_flicker = settings.pop("flicker", None)
            flicker = own_flicker if flicker is None else flicker
            envs = Atari(num_envs=num_envs, max_episode_steps=episode_limit, **settings)
        elif spec and spec.namespace == "particlerl" and spec.vector_entry_point:
            limit = episode_limit or spec.max_episode_steps
            envs = gymnasium.make_vec(spec, num_envs, **{"max_episode_steps": limit, **kwargs})
        else:
            envs = _copies(env, num_envs, kwargs, episode_limit)
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"cannot make the environment {env}: {type(error).__name__}: {error}") from error
    return Flicker(envs, flicker) if flicker else envs


def envs_for(
    config: Config,
    num_envs: int,
    env: EnvSource | None = None,
    flicker: float | None = None,
    render: bool = False,
) -> VectorEnv:
    """The environments of a run. `env` and `flicker` replace its own."""
    return make_envs(
        env or config.env,
        num_envs,
        config.env_kwargs | ({"render_mode": "rgb_array"} if render else {}),
        flicker=config.flicker if flicker is None else flicker,
        episode_limit=config.episode_limit,
    )


def spaces_of(envs: VectorEnv) -> Spaces:
    return Spaces.from_gymnasium(envs.single_observation_space, envs.single_action_space)


def env_name(env: EnvSource) -> str:
    """What `config.json` records. A file's path is absolute, so that the run opens from any directory."""
    if is_pomdp_file(env):
        return os.path.abspath(env)  # links stay, since their targets may lack the suffix
    if isinstance(env, str):
        return env
    if not callable(env):
        raise UsageError(
            "env must be an id, a .pomdp file, or a function or class that makes a new environment"
        )
    return UNREGISTERED


def own_discount(envs: VectorEnv) -> float | None:
    """The discount that is part of the task, if there is one."""
    task = envs.unwrapped
    return task.discount if isinstance(task, FiniteEnv) else None


def flicker_of(envs: VectorEnv) -> float:
    return envs.probability if isinstance(envs, Flicker) else 0.0


def is_atari(env: EnvSource) -> bool:
    atari = ("ale_py.env:AtariEnv", "particlerl.envs.atari:flickering_atari")
    return isinstance(env, str) and not is_pomdp_file(env) and _find_spec(env).entry_point in atari


def is_pomdp_file(env: EnvSource) -> TypeGuard[str | Path]:
    return isinstance(env, str | Path) and str(env).lower().endswith(".pomdp")


def _find_spec(env: str) -> EnvSpec:
    if env == UNREGISTERED:
        raise ValueError("this run was given its environment from Python, so pass it again as env=")
    module, _, name = env.rpartition(":")
    if module or name.startswith("popgym-"):
        importlib.import_module(module or "popgym")
    return gymnasium.spec(name)


def _copies(env: EnvSource, num_envs: int, kwargs: dict[str, Any], limit: int | None) -> VectorEnv:
    make = env if callable(env) else partial(gymnasium.make, str(env), max_episode_steps=limit)

    def make_one() -> gymnasium.Env:
        one = make(**kwargs)
        if limit is None and one.has_wrapper_attr("_max_episode_steps"):
            return one
        return TimeLimit(one, limit or DEFAULT_EPISODE_LIMIT)

    envs = SyncVectorEnv([make_one] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    if len({id(one.unwrapped) for one in envs.envs}) < num_envs:
        raise ValueError("it returns the same object each time, and must make a new one")
    return envs
