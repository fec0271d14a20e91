"""From an id, a `.pomdp` file or a function that makes environments, to a run's vector environment."""

import importlib
import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import SyncVectorEnv, VectorEnv

from particlerl.config import (
    Config,
    Count,
    Fraction,
    Natural,
    Settings,
    Task,
    UsageError,
    When,
    require_trust,
    setting,
)
from particlerl.envs.atari import Atari
from particlerl.envs.cassandra import read_pomdp
from particlerl.envs.copies import Factory, copies
from particlerl.envs.fingerprint import is_from_python, python_name
from particlerl.envs.finite import FiniteEnv, default_limit
from particlerl.envs.flicker import Flicker
from particlerl.envs.model import make_model
from particlerl.envs.simulation import Simulation
from particlerl.envs.single import Single
from particlerl.envs.tabular import Tabular
from particlerl.envs.wrappers import Wrap, find_wrapper
from particlerl.spaces import Spaces

EnvSource = str | Path | Factory
MODEL_ENV = "<model>"  # the name of an environment that is the run's own model
_ATARI = ("ale_py.env:AtariEnv", "particlerl.envs.atari:flickering_atari")
_PACKAGES = {"popgym": "popgym", "MiniGrid": "minigrid", "BabyAI": "minigrid"}  # by the start of their ids


class TaskSettings(Settings):
    """The task"""

    env: str = setting(
        "particlerl/MountainHike-v0",
        "Any Gymnasium id, such as ALE/Pong-v5 or my_module:MyEnv-v0, or the path of a .pomdp file.",
    )
    env_kwargs: dict[str, Any] = setting({}, "Keyword arguments of the environment.")
    model: str = setting(
        "",
        "A model of the task, as module:Class, for --agent filter to filter with. Without --env it is the "
        "environment too, for any agent.",
        when=When(
            "--agent filter, or no --env", lambda config: config.agent == "filter" or config.env == MODEL_ENV
        ),
    )
    model_kwargs: dict[str, Any] = setting(
        {},
        "Keyword arguments of the model. Where it is the environment, --env-kwargs are laid over them.",
        when=When("--model", lambda config: config.model),
    )
    wrapper: list[str] = setting(
        [], "Gymnasium wrappers, innermost first, each as module:Class or 'module:Class(arguments)'."
    )
    flicker: Fraction | None = setting(
        None, "Probability that an observation is zeroed. None leaves the environment's own, usually 0."
    )
    episode_limit: Count | None = setting(
        None, "Truncate episodes at this length. None leaves the environment's own limit, if it has one."
    )
    workers: Natural = setting(
        0,
        "Subprocesses that share the stepping of the environments; 0 steps them in this process.",
        when=When("an environment that is not stepped as arrays", lambda config: config.task.copies),
    )

    def check(self, config: Config) -> None:
        if self.workers > config.num_envs:
            raise UsageError(f"each of the {self.workers} --workers needs an environment: raise --num-envs")


def make_envs(
    env: EnvSource,
    num_envs: int,
    kwargs: dict[str, Any] | None = None,
    *,
    flicker: float | None = None,
    episode_limit: int | None = None,
    wrappers: Sequence[Wrap] = (),
    workers: int = 0,
    model: str = "",
) -> VectorEnv:
    """`num_envs` copies that reset in the step that ends an episode. `kwargs` go to the environment.

    Every Atari id gives `particlerl.envs.atari.Atari`. `flicker` and `episode_limit` replace the
    environment's own. A `.pomdp` file is truncated once its discount leaves only 0.1% of the return.
    The `wrappers` go around each copy, inside the flicker. `workers` subprocesses step the copies, except
    those of Atari and the built-in tasks, which without wrappers are stepped together. If `env` is
    `MODEL_ENV`, it is a `Simulation` of the `model` of that name.
    """
    kwargs = kwargs or {}
    limited: dict[str, Any] = kwargs | ({"max_episode_steps": episode_limit} if episode_limit else {})
    each = partial(copies, num_envs=num_envs, limit=episode_limit, wrappers=wrappers, workers=workers)

    def arrays(make: Factory) -> VectorEnv:
        if not wrappers:
            return make(num_envs=num_envs)
        envs: Any = each(lambda: Single(make(num_envs=1)))
        with closing(make(num_envs=1)) as envs.original:
            return envs

    with _blamed(env):
        if is_pomdp_file(env):
            pomdp = read_pomdp(env, limited.pop("errors", "surrogateescape"))
            own: dict[str, Any] = {"max_episode_steps": default_limit(pomdp.discount)}
            envs = arrays(partial(Tabular, pomdp, **own | limited))
        elif env == MODEL_ENV:
            arguments = {name: value for name, value in kwargs.items() if name != "render_mode"}
            envs = arrays(partial(Simulation, make_model(model, arguments), max_episode_steps=episode_limit))
        elif callable(env):
            envs = each(partial(env, **kwargs))
        elif is_atari(spec := _find_spec(str(env))):
            settings = {name: value for name, value in spec.kwargs.items() if name != "frameskip"} | limited
            own_flicker = settings.pop("flicker", None)
            flicker = own_flicker if flicker is None else flicker
            envs = arrays(partial(Atari, **settings))
        elif spec.namespace == "particlerl" and spec.vector_entry_point:
            own = {"max_episode_steps": spec.max_episode_steps}
            envs = arrays(partial(gymnasium.make_vec, spec, **own | limited))
        else:
            envs = each(partial(gymnasium.make, spec.id, **kwargs))
    return Flicker(envs, flicker) if flicker else envs


def envs_for(
    config: Config,
    num_envs: int,
    env: EnvSource | None = None,
    more: dict[str, Any] | None = None,
) -> VectorEnv:
    """The environments of a run, with `more` arguments. `env` replaces the run's own."""
    task = config.of(TaskSettings)
    if env is None:
        require_trust(module_of(task.env), "env")
    kwargs = task.env_kwargs if env is None else inherited_kwargs(task, env)
    return make_envs(
        env or task.env,
        num_envs,
        (task.model_kwargs if (env or task.env) == MODEL_ENV else {}) | kwargs | (more or {}),
        flicker=task.flicker,
        episode_limit=task.episode_limit,
        wrappers=list(map(find_wrapper, task.wrapper)),
        workers=task.workers,
        model=task.model,
    )


def probe(config: Config, env: EnvSource | None) -> Task:
    with closing(envs_for(config.replace(workers=0), 1, env)) as envs:
        spaces = spaces_of(envs)
        return Task(
            pixels=bool(spaces.images),
            atari=isinstance(original(envs), Atari),
            vector=bool(spaces.vector_size),
            real=bool(spaces.real_size),
            continuous=spaces.action.kind == "real",
            flicker=bool(flicker_of(envs)) or callable(env),  # which may blank its own observations
            copies=isinstance(envs.unwrapped, SyncVectorEnv),
            discount=own_discount(envs),
        )


def spaces_of(envs: VectorEnv) -> Spaces:
    return Spaces.from_gymnasium(envs.single_observation_space, envs.single_action_space)


def env_name(env: EnvSource) -> str:
    """What `config.json` records: a file's absolute path, an id with its version, or a fingerprint.

    It imports the module that an id names.
    """
    if is_pomdp_file(env):
        return os.path.abspath(env)  # links stay, since their targets may lack the suffix
    if callable(env):
        return python_name(env)
    if env == MODEL_ENV:
        return MODEL_ENV
    if not isinstance(env, str):
        raise UsageError(
            "env must be an id, a .pomdp file, or a function or class that makes a new environment"
        )
    with _blamed(env):
        return env[: env.rfind(":") + 1] + _find_spec(env).id


def module_of(name: str) -> str:
    """The module that an environment's name imports, or ""."""
    return "" if is_pomdp_file(name) else name.rpartition(":")[0]


def original(envs: VectorEnv) -> VectorEnv:
    """The vector beneath the flicker. If a built-in task has wrappers, a closed one of that task instead."""
    return getattr(envs.unwrapped, "original", envs.unwrapped)


def own_discount(envs: VectorEnv) -> float | None:
    """The discount that is part of the task, if there is one."""
    task = original(envs)
    return task.discount if isinstance(task, FiniteEnv | Simulation) else None


def flicker_of(envs: VectorEnv) -> float:
    return envs.probability if isinstance(envs, Flicker) else 0.0


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point in _ATARI


def is_pomdp_file(env: EnvSource) -> TypeGuard[str | Path]:
    return isinstance(env, str | Path) and str(env).lower().endswith(".pomdp")


def inherited_kwargs(task: TaskSettings, env: EnvSource) -> dict[str, Any]:
    """The run's arguments that `env` gets. None of them may undo what another environment says itself."""
    if not task.env_kwargs or env_name(env).rpartition(":")[2] == task.env.rpartition(":")[2]:
        return task.env_kwargs
    if not (callable(env) and is_from_python(task.env)):
        return {}
    # It may be the run's own function, edited or moved since.
    parameters = inspect.signature(env).parameters.values()
    names = (
        [p.name for p in parameters] if all(p.kind != p.VAR_KEYWORD for p in parameters) else task.env_kwargs
    )
    bound = getattr(env, "keywords", ())
    return {name: value for name, value in task.env_kwargs.items() if name in names and name not in bound}


def _find_spec(env: str) -> EnvSpec:
    if is_from_python(env):
        raise ValueError("this run was given its environment from Python, so pass it again as env=")
    module, _, name = env.rpartition(":")
    if module := module or _PACKAGES.get(name.partition("-")[0], ""):
        importlib.import_module(module)
    namespace, stem, version = parse_env_id(name)
    return gymnasium.spec(
        get_env_id(namespace, stem, find_highest_version(namespace, stem)) if version is None else name
    )


@contextmanager
def _blamed(env: EnvSource) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"cannot make the environment {env}: {type(error).__name__}: {error}") from error
