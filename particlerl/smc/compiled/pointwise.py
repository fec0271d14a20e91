"""Torch's elementwise operators and draws, in terms of the table's operations.

Each function takes its operator's arguments, with an `Array` for each tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from particlerl.smc.compiled.operations import digamma, sign
from particlerl.smc.compiled.tape import Array

Lowering = Callable[..., Any]


def _apply(name: str, *operands: Any) -> Array:
    """For operands of which any but one may be a number."""
    return next(x for x in operands if isinstance(x, Array)).apply(name, *operands)


def _named(name: str) -> Lowering:
    return lambda *operands: _apply(name, *operands)


def truth(x: Any) -> Any:
    if not isinstance(x, Array):
        return bool(x)
    return x if x.dtype is torch.bool else x.call("ne", 0)


def truncate(x: Array) -> Array:
    return (x < 0).where(-(-x).call("floor"), x.call("floor"))


def cast(x: Array, dtype: torch.dtype | None) -> Array:
    """The values that `x` has in another dtype."""
    if dtype is None or dtype.is_floating_point or x.dtype is torch.bool:
        return x
    if dtype is torch.bool:
        return truth(x)
    return truncate(x) if x.dtype is None or x.dtype.is_floating_point else x


def _bitwise(function: Lowering) -> Lowering:
    def lower(*operands: Any) -> Any:
        booleans = all(x.dtype is torch.bool if isinstance(x, Array) else type(x) is bool for x in operands)
        return function(*operands) if booleans else None

    return lower


def _add(a: Any, b: Any, alpha: float = 1) -> Array:
    return _bitwise(_named("or"))(a, b) or a + (b if alpha == 1 else b * alpha)


def _sub(a: Any, b: Any, alpha: float = 1) -> Array:
    return a - (b if alpha == 1 else b * alpha)


def _remainder(a: Any, b: Any) -> Array:
    rest = a - (a / b).call("floor") * b
    return (rest * b < 0).where(rest + b, rest)  # the quotient can round up to a whole number


def _fmod(a: Any, b: Any) -> Array:
    size = _remainder(abs(a), abs(b))
    return _apply("where", a < 0, -size, size)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return a / b
    return ((a - (_remainder if rounding_mode == "floor" else _fmod)(a, b)) / b).call("round")


def _pow(base: Any, exponent: Any) -> Array:
    if not isinstance(exponent, Array):
        if exponent == 0:
            return base.tape.constant(1)
        if exponent < 0 and -exponent in (0.5, 1, 2, 3, 4):
            return 1 / _pow(base, -exponent)
        if exponent == 0.5:
            return base.call("sqrt")
        if exponent in range(1, 9):
            root = _pow(base, exponent // 2)
            return root * root * base if exponent % 2 else root * root
    result = _apply("pow", base, exponent)
    real = any(
        x.dtype is None or x.dtype.is_floating_point if isinstance(x, Array) else type(x) is float
        for x in (base, exponent)
    )
    # The interpreter's powers are within a few hundred ulp, so only small ones round to the right integer.
    return (
        result
        if real
        else result.call("round").checked(result, 2**18, OverflowError, "an integer power is too large")
    )


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """Unlike `maximum`, this passes the whole gradient at the bound."""
    for bound, is_outside in (min, Array.__lt__), (max, Array.__gt__):
        if bound is not None:
            x = is_outside(x, bound).where(bound, x)
            x = bound.equals(bound).where(x, bound) if isinstance(bound, Array) else x
    return x


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + (-x).call("exp"))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return (x * beta > threshold).where(x, (x * beta).call("exp").call("log1p") / beta)


def _log_sigmoid(x: Array) -> Array:
    return x.call("minimum", 0) - (-abs(x)).call("exp").call("log1p")


def _logaddexp(a: Array, b: Array) -> Array:
    top = a.call("maximum", b)
    return abs(top).equals(math.inf).where(top, top + (-abs(a - b)).call("exp").call("log1p"))


def _xlogy(logarithm: str) -> Lowering:
    def lower(x: Any, y: Any) -> Array:
        y = y if isinstance(y, Array) else x.tape.constant(y)
        return y.equals(y).where(y.apply("times", x, y.call(logarithm)), y)

    return lower


def _logit(x: Array, eps: float | None = None) -> Array:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).call("log")


def _asinh(x: Array) -> Array:
    size = (x < 0).where(-x, x)
    result = (size > 1e9).where(
        size.call("log") + math.log(2), (size + x * x / (1 + (1 + x * x).call("sqrt"))).call("log1p")
    )
    return (x < 0).where(-result, result)


def _ndtr(x: Array) -> Array:
    return (x * -math.sqrt(0.5)).call("erfc") / 2


def _gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "none":
        return x * _ndtr(x)
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _nan_to_num(x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if x.dtype is None or not x.dtype.is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    result = x.equals(math.inf).where(most if posinf is None else posinf, x)
    result = x.equals(-math.inf).where(-most if neginf is None else neginf, result)
    return x.equals(x).where(result, nan or 0)


def _binary_cross_entropy(
    x: Array, target: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    if reduction or weight is not None or pos_weight is not None:
        return None
    return (1 - target) * x - _log_sigmoid(x)


_SAME = (
    "neg abs mul maximum minimum lt le eq ne where floor sqrt exp expm1 log log1p tanh sin cos atan2 "
    "lgamma erf erfc erfinv"
)

POINTWISE: dict[str, Lowering] = {name: _named(name) for name in _SAME.split()} | {
    "add": _add,
    "sub": _sub,
    "rsub": lambda a, b, alpha=1: _sub(b, a, alpha),
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "pow": _pow,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "hypot": lambda a, b: (a * a + b * b).call("sqrt"),
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: x.call("ne", x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "logical_and": lambda a, b: truth(a) & truth(b),
    "logical_or": lambda a, b: truth(a) | truth(b),
    "logical_xor": lambda a, b: truth(a).call("ne", truth(b)),
    "logical_not": lambda x: ~x,
    "bitwise_and": _bitwise(_named("and")),
    "bitwise_or": _bitwise(_named("or")),
    "bitwise_xor": _bitwise(_named("ne")),
    "bitwise_not": _bitwise(Array.__invert__),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "fmax": lambda a, b: (a.call("ne", a) | (a < b)).where(b, a),
    "fmin": lambda a, b: (a.call("ne", a) | (a > b)).where(b, a),
    "sign": sign,
    "sgn": sign,
    "heaviside": lambda x, values: x.equals(0).where(values, x > 0),
    "ceil": lambda x: -(-x).call("floor"),
    "trunc": truncate,
    "frac": lambda x: x - truncate(x),
    "round": lambda x, decimals=0: (x * 10.0**decimals).call("round") / 10.0**decimals,
    "exp2": lambda x: (x * math.log(2)).call("exp"),
    "log2": lambda x: x.call("log") / math.log(2),
    "log10": lambda x: x.call("log") / math.log(10),
    "logaddexp": _logaddexp,
    "xlogy": _xlogy("log"),
    "special_xlog1py": _xlogy("log1p"),
    "logit": _logit,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), None),
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "relu": lambda x: (x <= 0).where(0, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "elu": lambda x, alpha=1, scale=1, inner=1: (x > 0).where(x, alpha * (x * inner).call("expm1")) * scale,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "tan": lambda x: x.call("sin") / x.call("cos"),
    "atan": lambda x: x.call("atan2", 1),
    "asin": lambda x: x.call("atan2", ((1 - x) * (1 + x)).call("sqrt")),
    "acos": lambda x: ((1 - x) * (1 + x)).call("sqrt").call("atan2", x),
    "sinh": lambda x: (x.call("expm1") - (-x).call("expm1")) / 2,
    "cosh": lambda x: (x.call("exp") + (-x).call("exp")) / 2,
    "asinh": _asinh,
    "acosh": lambda x: (x + (x - 1).call("sqrt") * (x + 1).call("sqrt")).call("log"),
    "atanh": lambda x: (x.call("log1p") - (-x).call("log1p")) / 2,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "digamma": digamma,
}

ROUNDS_INTEGERS = frozenset(
    {
        "add",
        "sub",
        "rsub",
        "mul",
        "pow",
        "addcmul",
        "_to_copy",
        "copy",
        "sum",
        "prod",
        "cumsum",
        "cumprod",
        "mm",
        "bmm",
        "mv",
        "dot",
        "addmm",
        "neg",
    }
)
"""The operators whose integer results can be larger than their operands."""


def _normal(draw: Any, *args: Any, mean: Any = 0, std: Any = 1, **_: Any) -> Array:
    mean, std = (*args, *(mean, std)[len(args) :])[:2]
    return mean + draw("normal") * std


def _between(draw: Any, low: float, high: float) -> Array:
    return low + draw("uniform") * (high - low)


def _integers(draw: Any, low: Any, high: Any = None) -> Array | None:
    """Each uniform gives 12 bits, so that no value is favoured by more than 2^-24."""
    low, high = (0, low) if high is None else (low, high)
    if high - low > 2**12 or abs(low) > 2**23:
        return None
    count = high - low
    coarse, fine = (draw("uniform") * 2**12).call("floor"), (draw("uniform") * count).call("floor")
    return low + ((coarse * count + fine.call("minimum", count - 1)) / 2**12).call("floor")


def _categorical(
    draw: Any, weights: Array, samples: int, replacement: bool = False, **_: Any
) -> Array | None:
    """A category of weight 0 is never drawn, since the probe lies strictly between 0 and the total."""
    if samples > 1 and not replacement:
        return None
    sums: list[Array] = []
    for weight in weights.unbind(-1):
        sums.append(weight[..., None] + (sums[-1] if sums else 0))
    probe = draw("uniform") * sums[-1]
    index = sum((total < probe for total in sums[:-1]), probe * 0)
    return index.checked(~(sums[-1] > 0), 1, ValueError, "a categorical draw has no positive probability")


def _dirichlet(draw: Any, concentration: Array, *_: Any, **__: Any) -> Array:
    """In logarithms, since a gamma draw of small concentration underflows."""
    logs = draw("gamma", concentration + 1).call("log") + draw("uniform").call("log") / concentration
    first, *others = logs.unbind(-1)
    for other in others:
        first = first.call("maximum", other)
    shares = (logs - first[..., None]).call("exp")
    limits = torch.finfo(concentration.dtype or torch.float32)
    return _clamp(shares / sum(shares.unbind(-1))[..., None], limits.tiny, 1 - limits.eps / 2)  # type: ignore[index]


def _bernoulli(draw: Any, *args: Any, p: Any = None, **_: Any) -> Array:
    return draw("uniform") < (p if p is not None else args[-1] if args else 0.5)


def _uniform(draw: Any, _: Any, low: float = 0, high: float = 1, **__: Any) -> Array:
    return _between(draw, low, high)


RANDOM: dict[str, Lowering] = {
    **dict.fromkeys(("randn", "randn_like", "noise"), lambda draw, *_, **__: draw("normal")),
    **dict.fromkeys(("rand", "rand_like"), lambda draw, *_, **__: draw("uniform")),
    "normal": _normal,
    "normal_": lambda draw, _, *args, **kwargs: _normal(draw, *args, **kwargs),
    "log_normal_": lambda draw, _, mean=1, std=2, **__: _normal(draw, mean, std).call("exp"),
    "uniform_": _uniform,
    "exponential_": lambda draw, _, rate=1, **__: draw("uniform").call("log") / -rate,
    "cauchy_": lambda draw, _, median=0, sigma=1, **__: (
        median - sigma / POINTWISE["tan"]((draw("uniform") * math.pi).call("minimum", math.pi - 2e-7))
    ),
    "geometric_": lambda draw, _, p, **__: (draw("uniform").call("log") / math.log1p(-p)).call("floor") + 1,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda draw, _, *args, **kwargs: _bernoulli(draw, *args, **kwargs),
    "randint": lambda draw, *args, **_: _integers(draw, *args[:-1]),
    "randint_like": lambda draw, _, *args, **__: _integers(draw, *args),
    "random_": lambda draw, _, *args, **__: _integers(draw, *args) if args and args[-1] is not None else None,
    "multinomial": _categorical,
    "poisson": lambda draw, rate, *_, **__: draw("poisson", rate),
    "binomial": lambda draw, count, probability, *_, **__: draw("binomial", count, probability),
    "_standard_gamma": lambda draw, concentration, *_, **__: draw("gamma", concentration),
    "_sample_dirichlet": _dirichlet,
    "sample": lambda draw, kind, _, parameters: (draw(kind, *parameters),),
}
"""These take `draw(kind, *parameters)` first, which has the result's shape."""
