"""What the filter asks of a state-space model, and how its methods are called."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution

from particlerl.ops.private import validates
from particlerl.smc.anatomy import faults
from particlerl.smc.context import tracing
from particlerl.smc.trees import map_tensors, named_leaves


class Model(Protocol):
    """Any object with these methods is a model, a `torch.nn.Module` included.

    Particles `x` are `[*batch, K, *event]`, for any K, or a pytree of such. An observation `y` is
    `[*batch, 1, *event]`, and a parameter that differs between filters is `[*batch, 1]`, so that both
    broadcast against the particles. Wrap a distribution over vectors of independent elements in
    `Independent`. Besides the two methods below, a model has one of these:

    - `observation(t, x)`, the distribution of y_t given x_t = x, or a pytree of them for a pytree of y.
    - `weigh(t, x, y)`, log-weights `[*batch, K]`, or a pair of new particles and log-weights. It has no
      effect where all of y is NaN, and is shown the NaN of a y that is partly missing. `smc.log_prob` scores
      as the filter does.

    The rest is optional. Where y holds NaN, that filter takes a bootstrap step instead.

    - `proposal(t, x, y)`, the distribution of x_t given x_{t-1} = x and y_t = y, makes the filter guided. For
      a pytree it has None at the leaves that it leaves to the transition.
    - `initial_proposal(y)` does the same for x_0.
    - `look_ahead(t, x, y)`, a tensor `[*batch, K]` that approximates log p(y_t = y | x_{t-1} = x), makes the
      filter auxiliary. It must be finite wherever that density is positive.
    - `initial_time = -1` says that `initial` describes the state one transition before y_0.

    A constant in `initial` is a number or a tensor of the event's shape. In a batch of filters, one whose
    shape starts with `[*batch, 1]` is a parameter that differs between them. A distribution of your own needs
    only the methods that are used: a bootstrap filter samples the transition and scores the observation.

    With float64 observations the particles are float64, and so are the Python numbers in `initial`. A method
    that fails on float64, as a float32 network does, is given float32.

    A particle gets weight 0 if y is outside its support, or if its rate overflows or its scale is 0, with
    torch's validation on or off. Any other invalid parameter of a live particle is torch's error, or without
    validation NaN. What a dead particle computes reaches neither the likelihood nor its gradient. To that end
    the model may be shown another particle in its place, and a method other than `weigh` may be called twice.
    An error names the method and the step.

    Counts and gammas are drawn by this package's kernels, as are a model's own calls of `sample` from 2,048
    particles up. Densities of counts and categories are exact at a mean or a probability of 0, and for large
    counts in float32.
    """

    def initial(self) -> Any:
        """The first state: a distribution of batch shape `[]` or `[*batch, 1]`, a constant, or a pytree."""

    def transition(self, t: int, x: Any, /) -> Any:
        """x_t given x_{t-1} = x: a distribution, the new particles, or a pytree that mixes the two."""


def has(model: Any, method: str) -> bool:
    """Whether the model has that method."""
    return callable(getattr(model, method, None))


def check_model(model: Any) -> None:
    """Requires the methods of a `Model`."""
    if isinstance(model, type):
        raise TypeError(f"model must be an instance, such as {model.__name__}(), not the class")
    for name in "initial", "transition":
        if not has(model, name):
            raise TypeError(f"model must have a method {name}")
    if not (has(model, "observation") or has(model, "weigh")):
        raise TypeError("model must have a method observation or weigh")
    start = getattr(model, "initial_time", 0)
    if start not in (0, -1):
        raise ValueError(f"model.initial_time must be 0 or -1, not {start!r}")
    if start and has(model, "initial_proposal"):
        raise ValueError("model.initial_proposal has no use with initial_time = -1: `proposal` guides x_0")


@dataclass
class Habits:
    """What calling a model has shown about it, which saves finding out again at every step."""

    single_precision: set[str] = field(default_factory=set)
    """The methods that fail on float64, as a float32 network does."""
    drawing_counts: set[str] = field(default_factory=set)
    """The methods that draw counts themselves."""


def place(method: str, time: Any, path: str = "") -> str:
    """How an error refers to a method's result."""
    step = "" if tracing() else f" at step {time}"
    return f"model.{method}{step}" + (f" (leaf {path})" if path else "")


def call(
    model: Any, method: str, time: Any, args: tuple[Any, ...], wide: bool, habits: Habits, live: Tensor | None
) -> Any:
    """`model.method(*args)`, whose errors name the method and the step.

    With `wide`, the method works in float64 if it can. `live` is finite for the particles that count.
    """
    function = getattr(model, method)
    if wide and method in habits.single_precision:
        args = map_tensors(lambda x: x.float() if x.dtype is torch.float64 else x, args)
        wide = False
    if is_compiling():
        return function(*args)
    try:
        # Later steps take their precision from the particles.
        with _default_dtype(torch.float64) if wide and method == "initial" else nullcontext():
            return function(*args)
    except Exception as error:
        if wide and isinstance(error, RuntimeError) and re.search("[Dd]ouble|dtype", str(error)):
            habits.single_precision.add(method)
            return call(model, method, time, args, wide, habits, live)
        if isinstance(error, ValueError) and method in ("transition", "observation", "proposal"):
            result = _excused(function, args, live)
            if result is not None:
                return result
        blame(error, place(method, time))
        raise


def blame(error: Exception, where: str) -> None:
    """Puts `where` at the start of an error's message."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"in {where}")


def _excused(function: Any, args: tuple[Any, ...], live: Tensor | None) -> Any:
    """The result, if torch's validation only refused a dead particle or the edge of a parameter's range."""
    if not validates():
        return None
    try:
        with validation(False):
            result = function(*args)
    except Exception:
        return None
    explained = False
    for _, leaf in named_leaves(result):
        if isinstance(leaf, Distribution):
            edge, beyond = faults(leaf)
            explained |= bool(edge.any() or beyond.any())
            if live is not None and broadcasts(beyond.shape, live.shape):
                beyond = beyond & (live > -math.inf)
            if beyond.any():
                return None
    return result if explained else None


@contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """Sets whether distributions check their arguments by default."""
    before = validates()
    Distribution.set_default_validate_args(enabled)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def checked(distribution: Any, shape: tuple[int, ...], *where: Any) -> Distribution:
    """Requires a distribution of batch shape `shape`, but for axes of size 1. `where` is for `place`."""
    if not isinstance(distribution, Distribution):
        raise TypeError(f"{place(*where)} must return a Distribution, not {type(distribution).__name__}")
    found = distribution.batch_shape
    if found and found != shape and not broadcasts(found, shape):
        raise ValueError(
            f"{place(*where)} must have batch shape {list(shape)}, not {list(found)}. Check the filter's "
            "batch_shape, give batched parameters a last axis of size 1, and wrap event axes in Independent"
        )
    return distribution


def broadcasts(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `found` is `shape`, but for axes of size 1."""
    return len(found) == len(shape) and all(a == b or a == 1 for a, b in zip(found, shape, strict=True))
