"""The one table of scalar operations: the value, the Triton code and the derivative of each.

`csrc/cpu/program.h` has the same names. Every number is of a floating type, in which truth is 1.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch


class Arithmetic:
    """Python's operators, for anything that can `apply` the table's operations."""

    __slots__ = ()

    def apply(self, name: str, *operands: Any) -> Self:
        """The operation on `operands`, which are like `self` or are numbers."""
        raise NotImplementedError

    def call(self, name: str, *others: Any) -> Self:
        return self.apply(name, self, *others)

    def where(self, chosen: Any, other: Any) -> Self:
        return self.call("where", chosen, other)

    def equals(self, other: Any) -> Self:
        return self.call("eq", other)

    def __add__(self, other: Any) -> Self:
        return self.call("add", other)

    def __sub__(self, other: Any) -> Self:
        return self.call("sub", other)

    def __mul__(self, other: Any) -> Self:
        return self.call("mul", other)

    def __truediv__(self, other: Any) -> Self:
        return self.call("div", other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __neg__(self) -> Self:
        return self.call("neg")

    def __abs__(self) -> Self:
        return self.call("abs")

    def __lt__(self, other: Any) -> Self:
        return self.call("lt", other)

    def __le__(self, other: Any) -> Self:
        return self.call("le", other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("le", other, self)

    def __and__(self, other: Any) -> Self:
        return self.call("and", other)

    def __or__(self, other: Any) -> Self:
        return self.call("or", other)

    def __invert__(self) -> Self:
        return self.equals(0)

    __radd__, __rmul__ = __add__, __mul__


def sign(x: Any) -> Any:
    return (x > 0) - (x < 0)


def digamma(x: Any) -> Any:
    """The asymptotic series at x + 8, after a reflection if x is negative."""
    z, total = (x < 0).where(1 - x, x), 0
    for shift in range(8):
        total = total - 1 / (z + shift)
    inverse, series = 1 / (z + 8), 0
    for coefficient in 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12:
        series = (series + coefficient) * (inverse * inverse)
    angle = (x - x.call("round")) * math.pi
    reflection = (x < 0).where(math.pi * angle.call("cos") / angle.call("sin"), 0)
    return (z + 8).call("log") - inverse / 2 - series + total - reflection


class Operation(NamedTuple):
    """A row of the table."""

    value: Callable[..., Any]
    """Of float64 scalars."""
    triton: str
    """With `{0}`, `{1}` and so on for the operands, which have one dtype. `REAL` is the filter's."""
    partials: Callable[..., tuple[Any, ...]] | None = None
    """From the result and the operands. None stands for a function that is flat almost everywhere."""
    instruction: str | None = None
    """The interpreter's name for it, if that is another."""


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[float], float]:
    return lambda x: function(torch.tensor(x, dtype=torch.float64, device="cpu")).item()


def _library(name: str, value: Callable[..., Any], partials: Any = None, arity: int = 1) -> Operation:
    return Operation(value, f"libdevice.{name}({', '.join(['{0}', '{1}'][:arity])})", partials)


def _comparison(value: Callable[..., Any], symbol: str) -> Operation:
    return Operation(value, f"({{0}} {symbol} {{1}}).to({{0}}.dtype)")


def _shares(wins: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """A tie is split, as in torch."""
    share = wins + a.equals(b) / 2
    return share, 1 - share


_ERF_SLOPE = 2 / math.sqrt(math.pi)

OPERATIONS = {
    "copy": Operation(lambda a: a, "{0}", lambda r, a: (1,)),
    "widen": Operation(lambda a: a, "{0}.to(tl.float64)", lambda r, a: (1,), "copy"),
    "narrow": Operation(lambda a: a, "{0}.to(REAL)", lambda r, a: (1,), "copy"),
    "add": Operation(np.add, "{0} + {1}", lambda r, a, b: (1, 1)),
    "sub": Operation(np.subtract, "{0} - {1}", lambda r, a, b: (1, -1)),
    "mul": Operation(np.multiply, "{0} * {1}", lambda r, a, b: (b, a)),
    "div": Operation(np.divide, "libdevice.div_rn({0}, {1})", lambda r, a, b: (1 / b, -r / b)),
    "neg": Operation(np.negative, "{0} * -1", lambda r, a: (-1,)),
    "abs": Operation(np.abs, "tl.abs({0})", lambda r, a: (sign(a),)),
    "maximum": Operation(
        np.maximum, "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", lambda r, a, b: _shares(a > b, a, b)
    ),
    "minimum": Operation(
        np.minimum, "tl.minimum({0}, {1}, tl.PropagateNan.ALL)", lambda r, a, b: _shares(a < b, a, b)
    ),
    "lt": _comparison(np.less, "<"),
    "le": _comparison(np.less_equal, "<="),
    "eq": _comparison(np.equal, "=="),
    "ne": _comparison(np.not_equal, "!="),
    "and": Operation(np.multiply, "{0} * {1}", instruction="mul"),
    "or": Operation(np.maximum, "tl.maximum({0}, {1})", instruction="maximum"),
    "where": Operation(np.where, "tl.where({0} != 0, {1}, {2})", lambda r, c, a, b: (0, c, 1 - c)),
    "round": _library("rint", np.rint),
    "floor": _library("floor", np.floor),
    "sqrt": Operation(np.sqrt, "libdevice.sqrt_rn({0})", lambda r, a: (0.5 / r,)),
    "exp": _library("exp", np.exp, lambda r, a: (r,)),
    "expm1": _library("expm1", np.expm1, lambda r, a: (r + 1,)),
    "log": _library("log", np.log, lambda r, a: (1 / a,)),
    "log1p": _library("log1p", np.log1p, lambda r, a: (1 / (a + 1),)),
    "pow": _library(
        "pow",
        np.power,
        lambda r, a, b: (b.call("times", a.call("pow", b - 1)), r.call("times", a.call("log"))),
        2,
    ),
    "tanh": _library("tanh", np.tanh, lambda r, a: (1 - r * r,)),
    "sin": _library("sin", np.sin, lambda r, a: (a.call("cos"),)),
    "cos": _library("cos", np.cos, lambda r, a: (-a.call("sin"),)),
    "atan2": _library("atan2", np.arctan2, lambda r, y, x: (x / (x * x + y * y), -y / (x * x + y * y)), 2),
    "lgamma": _library("lgamma", _from_torch(torch.lgamma), lambda r, a: (digamma(a),)),
    "erf": _library("erf", math.erf, lambda r, a: (_ERF_SLOPE * (-a * a).call("exp"),)),
    "erfc": _library("erfc", math.erfc, lambda r, a: (-_ERF_SLOPE * (-a * a).call("exp"),)),
    "erfinv": _library("erfinv", _from_torch(torch.erfinv), lambda r, a: ((r * r).call("exp") / _ERF_SLOPE,)),
    # A product in which a first factor of 0 wins over infinity and NaN.
    "times": Operation(
        lambda a, b: a * b if a else a, "tl.where({0} == 0, {0}, {0} * {1})", lambda r, a, b: (b, a)
    ),
    # Only `fusion.py` writes these.
    "times_add": Operation(
        lambda a, b, c: a * b + c if a else c, "tl.where({0} == 0, {2}, tl.fma({0}, {1}, {2}))"
    ),
    "add_add": Operation(lambda a, b, c: a + b + c, "{0} + {1} + {2}"),
    "dot_add": Operation(
        lambda a, b, c, d, e: a * b + (c * d + e), "tl.fma({0}, {1}, tl.fma({2}, {3}, {4}))"
    ),
    "sub_dot": Operation(
        lambda a, b, c, d, e: e - c * d - a * b, "tl.fma(-{0}, {1}, tl.fma(-{2}, {3}, {4}))"
    ),
    "mul_add": Operation(lambda a, b, c: a * b + c, "tl.fma({0}, {1}, {2})"),
    "mul_sub": Operation(lambda a, b, c: a * b - c, "tl.fma({0}, {1}, -{2})"),
    "sub_mul": Operation(lambda a, b, c: c - a * b, "tl.fma(-{0}, {1}, {2})"),
}

DRAWS = {
    "uniform": "uniform({key}, REAL)",
    "normal": "sample.normal({key}, 0, REAL)",
    "binomial": "sample.binomial({key}, {0}, {1})",
    "poisson": "sample.poisson({key}, {0})",
    "gamma": "sample.gamma({key}, {0})",
}
"""The Triton code of each kind of draw."""
