"""Wrappers for `--wrapper`, and the names by which a run's settings hold any wrapper."""

import ast
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from particlerl.config import PASSED, UsageError, require_trust
from particlerl.envs.fingerprint import is_from_python, python_name

Wrap = Callable[[gymnasium.Env], gymnasium.Env]
Wrappers = str | Wrap | Sequence[str | Wrap]


class KeepEntries(gymnasium.ObservationWrapper):
    """Shows only the given `entries` of a flat Box: [0, 2] hides the velocities of CartPole."""

    def __init__(self, env: gymnasium.Env, entries: Sequence[int]) -> None:
        super().__init__(env)
        space, self.entries = env.observation_space, list(entries)
        if not isinstance(space, Box) or len(space.shape) != 1:
            raise ValueError(f"entries can be kept of a flat Box, not of {space}")
        self.observation_space = Box(space.low[self.entries], space.high[self.entries], dtype=space.dtype)

    def observation(self, observation: Any) -> np.ndarray:
        return np.asarray(observation)[self.entries]


class HideVelocities(KeepEntries):
    """Shows only the positions of a MuJoCo task, without its velocities and forces.

    It reads the task's `observation_structure`, which the v5 walkers, swimmer and inverted pendulum have.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        if not env.has_wrapper_attr("observation_structure"):
            raise ValueError("it does not say which entries are positions: use KeepEntries([...]) instead")
        super().__init__(env, range(env.get_wrapper_attr("observation_structure")["qpos"]))


class DefaultLimit(TimeLimit):
    """Truncates episodes after `steps`, unless the task has a time limit of its own."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env, sys.maxsize if env.has_wrapper_attr("_max_episode_steps") else steps)


def wrapper_names(wrappers: Wrappers | None) -> list[str]:
    """What `config.json` records of one wrapper or several. It imports the modules that they name."""
    given: Any = wrappers if isinstance(wrappers, list | tuple) else [wrappers] if wrappers else []
    names = []
    for wrapper in given:
        if callable(wrapper):
            is_class = isinstance(wrapper, type)
            name = f"{wrapper.__module__}:{wrapper.__qualname__}" if is_class else python_name(wrapper)
            PASSED[name] = wrapper
        elif not isinstance(name := wrapper, str):
            raise UsageError(f"--wrapper must be module:Class, a class or a function, not {wrapper!r}")
        elif name not in PASSED and ":" in name:
            try:
                importlib.import_module(name.partition(":")[0])
            except (ImportError, ValueError, TypeError) as error:
                raise UsageError(f"cannot import the wrapper {name!r}: {error}") from error
        names.append(name)
    return names


def find_wrapper(name: str) -> Wrap:
    """The wrapper `module:Class` or `module:Class(arguments)`, whose arguments are Python literals.

    The name may come from a stranger's run folder. So its module must be trusted, and since that module
    may be `subprocess`, it must lead to a subclass of `gymnasium.Wrapper`.
    """
    if name in PASSED:
        return PASSED[name]
    if is_from_python(name):
        raise UsageError("this run was given a wrapper from Python, so pass it again as wrapper=")
    path, bracket, rest = name.partition("(")
    if ":" not in path:
        raise UsageError(f"write --wrapper as module:Class, not {name!r}")
    require_trust(path.partition(":")[0], "wrapper")
    try:
        wrapper = pkgutil.resolve_name(path.strip())
        call: Any = ast.parse(f"_({rest if bracket else ')'}", mode="eval").body
        if ast.unparse(call.func) != "_":
            raise ValueError("it is not one call")
        args = list(map(ast.literal_eval, call.args))
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise UsageError(
            f"cannot read the wrapper {name!r} as module:Class(Python literals): {error}"
        ) from error
    if not (isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)):
        raise UsageError(f"{path} is not a subclass of gymnasium.Wrapper")
    return lambda env: wrapper(env, *args, **kwargs)
