"""The time t in a trace: a tensor that passes for one of Python's numbers where it can."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.ops.private import dispatch_modes

_MATH = {
    "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "erf", "lgamma",
}  # fmt: skip


class Number(Tensor):
    """Stands for t, and for what Python would compute from it."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors

    def __hash__(self) -> int:
        return hash(int(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = getattr(torch, ufunc.__name__, None)
        if function is None or method != "__call__" or kwargs or any(np.ndim(x) for x in args):
            int(self)  # raises, and names the line
        return _as_python(function, *args)


for _name in "add", "sub", "mul", "mod", "truediv", "floordiv":  # `t -= 1` makes a new number
    setattr(Number, f"__i{_name}__", getattr(Tensor, f"__{_name}__"))


def _as_python(function: Any, *args: Any) -> Number:
    """A function of numbers, in the precision of Python's."""
    device = next(x.device for x in args if isinstance(x, Tensor))
    reals = [torch.as_tensor(x, dtype=torch.float64, device=device).detach().reshape(()) for x in args]
    return function(*reals).as_subclass(Number)


def _taking_tensors(original: Callable[..., float]) -> Callable[..., Any]:
    name = original.__name__

    @functools.wraps(original)
    def function(*args: Any) -> Any:
        traced = dispatch_modes() and any(isinstance(x, Tensor) for x in args)
        if not traced or len(args) != 1 + (name in ("pow", "atan2")):
            return original(*args)
        return _as_python(getattr(torch, name), *args)

    return function


_FUNCTIONS = {name: _taking_tensors(getattr(math, name)) for name in _MATH}

STAND_INS: dict[int, Any] = {id(getattr(math, name)): function for name, function in _FUNCTIONS.items()}
"""By the identity of `math` or one of its functions, a form that can trace `math.cos(1.2 * t)`.

For plain numbers, and in other threads, it does what the original does.
"""
STAND_INS[id(math)] = SimpleNamespace(**vars(math) | _FUNCTIONS)
