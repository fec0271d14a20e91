"""Looks at a model's torch calls: for draws that a kernel does faster, and for lost gradients."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from particlerl.ops.private import standard_gamma, tangents_enabled
from particlerl.ops.sample import binomial, gamma, poisson

_KERNELS: dict[Any, Any] = {torch.binomial: binomial, torch.poisson: poisson, standard_gamma: gamma}
_DRAWS = frozenset({"normal", "bernoulli", "poisson", "binomial", "multinomial"})
_NOISES = frozenset({"uniform", "exponential", "cauchy", "geometric", "log_normal", "sample_dirichlet"})
_STEPS = frozenset(
    {"floor", "ceil", "round", "trunc", "fix", "floor_divide", "floordiv", "ifloordiv", "rfloordiv"}
    | {"remainder", "mod", "imod", "rmod", "fmod", "frac"}
    | {"sign", "sgn", "copysign", "heaviside", "threshold", "hardshrink"}
)
_RANKINGS = frozenset({"max", "min", "median", "sort", "topk", "kthvalue"})
_IGNORED = frozenset({"get", "isnan", "isinf", "isfinite", "broadcast_tensors", "requires_grad"})


class Watch(TorchFunctionMode):
    """Collects in `lost` the tensors on which a result depends in a way that autograd cannot see.

    That is through a draw that is not reparameterised, and with `jumps` through a comparison or rounding.
    `detach` is taken as meant. With `kernels`, counts are drawn by this package's samplers.
    """

    def __init__(self, gradients: bool, jumps: bool, kernels: bool) -> None:
        super().__init__()
        self.gradients, self.jumps, self.kernels = gradients, jumps, kernels
        self.lost: list[Tensor] = []
        self.drew = self.drew_counts = False
        # Validation compares parameters too, so a comparison counts only once it decides a number.
        self._comparisons: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = _KERNELS.get(func)
        name = getattr(func, "__name__", "").strip("_")
        self.drew_counts |= kernel is not None
        self.drew |= kernel is not None or name in _DRAWS or name in _NOISES or name.startswith("rand")
        if kernel is not None and self.kernels and not kwargs:
            result = kernel(*args).to(args[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        # Tangents are off inside an `autograd.Function`, which answers for its own gradient.
        if self.gradients and tangents_enabled():
            if kwargs and kwargs.get("rounding_mode"):
                name = "round"
            if name in _RANKINGS and isinstance(result, tuple):  # only the indices jump
                if self.jumps and result[0].requires_grad:
                    self._comparisons[id(result[1])] = result[1], [result[0]]
            elif name not in _IGNORED and (isinstance(result, Tensor) or name == "setitem"):
                self._inspect(name, (*args, *kwargs.values()) if kwargs else args, result)
        return result

    def returned(self, results: list[Tensor]) -> None:
        """Counts the comparisons that the method returned as they were."""
        self.lost += self._compared(results)

    def _compared(self, operands: list[Tensor]) -> list[Tensor]:
        return [x for operand in operands for x in self._comparisons.get(id(operand), (None, []))[1]]

    def _inspect(self, name: str, args: Any, result: Tensor | None) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            return
        if name == "detach":
            if args[0].requires_grad and _caller() == binomial.__module__:
                self.lost.append(args[0])
            return
        if name in ("to", "type_as"):  # whose other argument only lends its dtype
            args = args[:1]
        flat = [x for arg in args for x in (arg if isinstance(arg, (tuple, list)) else (arg,))]
        operands = [x for x in flat if isinstance(x, Tensor)]
        learned, compared = [x for x in operands if x.requires_grad], self._compared(operands)
        if result is not None and result.dtype is torch.bool and name != "bernoulli":
            if self.jumps and (compared or (learned and not _caller().startswith("particlerl."))):
                self._comparisons[id(result)] = result, learned + compared
            return
        self.lost += compared
        if learned and result is not None:
            stepwise = name in _STEPS or not (result.is_floating_point() or result.is_complex())
            if name in _DRAWS or not torch.is_grad_enabled() or (self.jumps and stepwise):
                self.lost += learned


def _caller() -> str:
    """The module that made the call under inspection. This package's own comparisons make no jumps."""
    return sys._getframe(3).f_globals.get("__name__", "")
