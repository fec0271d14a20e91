"""A model of a task in plain PyTorch: what it must have, how a run names it, and how it is called."""

import inspect
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution

from particlerl.config import PASSED, UsageError, require_trust
from particlerl.envs.laws import stratified
from particlerl.smc.missing import Move
from particlerl.smc.model import Habits, broadcasts, call, checked, has, place
from particlerl.smc.rules import UNSEEN, Rules
from particlerl.smc.trees import map_leaves, map_tensors

Shape = tuple[int, int]  # (B, K)

_NEEDED = ("initial", "transition", "observation")


class Model(Protocol):
    """Any object with these three methods is a model of a task, a `torch.nn.Module` included.

    States `x` are `[B, K, ...]`, for any B and K, or a pytree of such with fixed shapes. `action` is in the
    environment's own units: int64 `[B, 1]` if it is `Discrete`, and otherwise `[B, 1, *shape]`. It may be
    any action, a masked one too. No method may change its arguments.

    The rest is optional. A result `[B, K]` may also be `[B, 1]`.

    - `reward(x, action)`: the mean reward of taking `action` in `x`, `[B, K]`.
    - `payment(x, action, arrived)`: the distribution of the reward, which makes rewards evidence.
    - `terminal(x, action)`: whether taking `action` in `x` ends the episode, bool `[B, K]`.
    - `first_observation(x)`: the distribution of what a reset shows. Without it, that is ignored.
    - `features(x)`: a pytree `[B, K, ...]` that is summarised for the policy in place of `x`.
    - `classes`: how many consecutive values an integer of the state can take. By default 64, or those of the
      largest `Categorical` in `initial`. Values that are a multiple of it apart share a bin of the summary.

    To be the environment too, it needs `reward` or `payment`, and a Gymnasium `action_space`. It may then
    also have an `observation_space`, a `discount` and `max_episode_steps`.
    """

    def initial(self) -> Any:
        """The first state: a distribution, a constant, or a pytree of them."""

    def transition(self, x: Any, action: Tensor, /) -> Any:
        """The next state: a distribution, the new states, or a pytree that mixes the two."""

    def observation(self, x: Any, action: Tensor, /) -> Any:
        """The distribution of the environment's observation once `action` has led to `x`.

        For a `Dict` or a `Tuple` of observations, a dict or a tuple of distributions.
        """


def model_name(model: Any) -> str:
    """What `config.json` records of a class or function that makes a model, or of its name, module:Class.

    It imports that module, and counts as the caller's word that the model may be run.
    """
    if isinstance(model, type) or inspect.isfunction(model):
        PASSED[name := f"{model.__module__}:{model.__qualname__}"] = model
        return name
    if not isinstance(model, str):
        raise UsageError(
            f"model must be a class or a function that a saved run can call again, not a "
            f"{type(model).__name__} object: give its arguments as model_kwargs"
        )
    if model and model not in PASSED:
        PASSED[model] = _imported(model)
    return model


def find_model(name: str) -> Callable[..., Any]:
    """What makes the model of that name.

    The name may come from a stranger's run folder. So unless `model_name` has seen it, its module must be
    trusted, and since that module may be `subprocess`, it must lead to a class with a model's methods.
    """
    if name in PASSED:
        return PASSED[name]
    require_trust(name.partition(":")[0], "model")
    maker = _imported(name)
    if not (isinstance(maker, type) and all(has(maker, method) for method in _NEEDED)):
        raise UsageError(
            f"the run's --model would call {name}: if you trust it, pass --trust (trust=True in Python), "
            "or give --model again"
        )
    return maker


def make_model(name: str, kwargs: dict[str, Any]) -> Any:
    maker = find_model(name)
    try:
        inspect.signature(maker).bind(**kwargs)
    except TypeError as error:
        raise UsageError(f"the arguments {kwargs} do not fit the model {name}: {error}") from error
    model = maker(**kwargs)
    if lacking := [method for method in _NEEDED if not has(model, method)]:
        raise UsageError(f"the model {name} must have a method {lacking[0]}")
    return model


def _imported(name: str) -> Callable[..., Any]:
    try:
        maker = pkgutil.resolve_name(name) if ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import the model {name!r}: {error}") from error
    if not callable(maker):
        raise UsageError(f"--model must name a class or a function as module:Class, not {name!r}")
    return maker


class Dynamics:
    """Calls a `Model` by the rules of `smc`, which draw, score, check shapes and carry gradients.

    With `wide`, real states are float64. Errors count the steps that this object has made.
    """

    def __init__(self, model: Any, wide: bool = False) -> None:
        self.model, self.wide, self.habits, self.time = model, wide, Habits(), 0

    def has(self, method: str) -> bool:
        return has(self.model, method)

    def start(self, shape: Shape, like: Tensor | None = None) -> Move:
        """First states, on the device of `like`. A row's draws from few classes are stratified."""
        return self._rules(shape, initial=lambda: map_leaves(stratified, self.model.initial())).start(like)

    def move(self, shape: Shape, x: Any, action: Tensor) -> Move:
        """The next states, with the score of their draws if a gradient is being recorded."""
        self.time += 1
        rules = self._rules(shape, transition=lambda _, x: self.model.transition(x, action))
        return rules.propose(self.time, x, UNSEEN)

    def observe(self, shape: Shape, x: Any, action: Tensor | None) -> Any:
        """An observation of each state, after `action` or else at a reset."""
        return self._observer(shape, action).observe(self.time, x)

    def likelihood(self, shape: Shape, x: Any, action: Tensor | None, observation: Any) -> Tensor:
        """log p(`observation` [B, ...] | x), `[B, K]`, after `action` or else at a reset."""
        rules = self._observer(shape, action)
        return rules.log_potential(self.time, x, rules.see(observation, False))

    def payment(self, shape: Shape, x: Any, action: Tensor, arrived: Any) -> Distribution:
        return checked(self.call("payment", x, action, arrived), shape, "payment", self.time)

    def reward(self, shape: Shape, x: Any, action: Tensor) -> Tensor:
        """`[B, K]`, or with axes of size 1."""
        return self._for_each("reward", shape, x, action)

    def terminal(self, shape: Shape, x: Any, action: Tensor) -> Tensor:
        """bool `[B, K]`, or with axes of size 1."""
        if not self.has("terminal"):
            return action.new_zeros((1, 1), dtype=torch.bool)
        return self._for_each("terminal", shape, x, action).bool()

    def call(self, method: str, *args: Any) -> Any:
        return call(self.model, method, self.time, args, self.wide, self.habits, None)

    def _for_each(self, method: str, shape: Shape, x: Any, action: Tensor) -> Tensor:
        result = torch.as_tensor(self.call(method, x, action), device=action.device)
        if result.ndim and not broadcasts(result.shape, shape):
            raise ValueError(
                f"{place(method, self.time)} must have shape {list(shape)}, not {list(result.shape)}"
            )
        return result if result.ndim else result.view(1, 1)

    def _observer(self, shape: Shape, action: Tensor | None) -> Rules:
        if action is None:
            return self._rules(shape, observation=lambda _, x: self.model.first_observation(x))
        return self._rules(shape, observation=lambda _, x: self.model.observation(x, action))

    def _rules(self, shape: Shape, **methods: Callable[..., Any]) -> Rules:
        return Rules(SimpleNamespace(**methods), shape, self.wide, habits=self.habits)


def as_action(actions: Any, device: torch.device | None = None) -> Tensor:
    """The environment's actions `[B, *shape]` as a model takes them."""
    action = torch.tensor(actions, device=device)
    return (action.float() if action.is_floating_point() else action.long()).unsqueeze(1)


def rows_of(tree: Any, rows: Tensor) -> Any:
    """Those rows of each leaf."""
    return map_tensors(lambda leaf: leaf.index_select(0, rows), tree)


def with_rows(tree: Any, rows: Tensor, new: Any) -> Any:
    """A copy of `tree` that has the leaves of `new` in those rows."""
    return map_leaves(lambda leaf, part: leaf.index_copy(0, rows, part.to(leaf.dtype)), tree, new)
