"""Connects a back-end function to autograd, `torch.func` and `torch.compile`.

An `Op` takes the cheapest route that is right for the call:

| Situation                                 | Route                                  |
|-------------------------------------------|----------------------------------------|
| plain tensors, no gradient                | straight to the back end               |
| plain tensors, gradient                   | a plain `autograd.Function`            |
| compiler, dispatch mode, tensor subclass  | `torch.ops.particlerl.<name>`          |
| `torch.func` transform                    | a `setup_context` `autograd.Function`  |
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import is_tracing

from particlerl.ops import backends, outputs
from particlerl.ops.backends import choose
from particlerl.ops.private import (
    any_requires_grad,
    below_autograd,
    dispatch_modes,
    in_dual_level,
    tangents_enabled,
    transforms_active,
    unwrap_if_dead,
)

Tensors = Sequence[Tensor]

OPS: dict[str, "Op"] = {}

_LIBRARY = torch.library.Library("particlerl", "DEF")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str})


def is_plain(args: Sequence[Any]) -> bool:
    """Whether only autograd needs to see a call with `args`, so that a kernel can take their memory."""
    return not (
        is_compiling() or transforms_active() or dispatch_modes() or is_tracing() or in_dual_level()
    ) and _PLAIN_TYPES.issuperset(map(type, args))


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors if tensor is not None]


class Gradient(NamedTuple):
    """How to differentiate an op."""

    setup: Callable[[Any, tuple[Any, ...], Tensors], None]
    """`setup(ctx, args, results)` saves what `backward` needs."""
    backward: Callable[[Any, Sequence[Any], Sequence[Any]], Sequence[Tensor | None]]
    """`backward(ctx, saved, grads)` returns a gradient or None for each argument. Unused grads are None."""


def _refuse(*_: Any) -> Sequence[None]:
    raise RuntimeError("particlerl's ops have no second derivatives")


FIRST_ORDER_ONLY = Gradient(lambda *_: None, _refuse)
"""The gradient of a backward op. `once_differentiable` would let `hessian` return zeros instead."""


class Op:
    """The back-end function `name`, callable with its arguments and returning a tuple of tensors.

    `outputs.<name>` is its fake. A final `Tensor[]` parameter is variadic in Python. All tensors share
    their leading batch axes, or with `broadcasts` are aligned on the right, which is all that `vmap` needs.
    """

    def __init__(
        self, name: str, parameters: str, gradient: Gradient | None, broadcasts: bool = False
    ) -> None:
        OPS[name] = self
        self.name = name
        self.differentiable = gradient is not None
        self.broadcasts = broadcasts
        self.lead = 0 if parameters.startswith("Tensor ") else -1  # an argument that is always a tensor
        *fixed, last = parameters.split(",")
        self.list_position = len(fixed) if "Tensor[]" in last else None

        _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.particlerl, name).default
        _LIBRARY.impl(name, self._taking_list(self._run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._taking_list(getattr(outputs, name)), lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._vmap_taking_list, lib=_LIBRARY)
        if gradient is not None:
            self._eager_apply, self.function = self._functions(gradient)
            _LIBRARY.impl(name, self._taking_list(self._autograd), "Autograd")

    def __call__(self, *args: Any) -> Tensors:
        if is_plain(args):
            if self.differentiable and is_grad_enabled() and any_requires_grad(*args):
                return self._eager_apply(*args)
            return getattr(choose(self.name, args[self.lead]), self.name)(*args)  # `_run`, less a call
        if not transforms_active():
            return self._dispatch(*args)
        if is_dynamo_compiling():
            from particlerl.ops import opaque

            return opaque.call(self.name, *args)
        return self.function.apply(*args) if self.differentiable else self._dispatch(*args)

    def _run(self, *args: Any) -> Tensors:
        return getattr(choose(self.name, args[self.lead]), self.name)(*args)

    def _dispatch(self, *args: Any) -> Tensors:
        if self.list_position is not None:
            args = (*args[: self.list_position], list(args[self.list_position :]))
        return tuple(self.overload(*args))

    def _autograd(self, *args: Any) -> Tensors:
        # Forward-mode tangents go to the Function, which refuses them rather than dropping them.
        has_tangents = in_dual_level() and tangents_enabled()
        if has_tangents or (is_grad_enabled() and any_requires_grad(*args)):
            return self.function.apply(*args)
        with below_autograd():
            return self._dispatch(*args)

    def _flatten(self, args: Sequence[Any]) -> Sequence[Any]:
        return args if self.list_position is None else (*args[:-1], *args[-1])

    def _taking_list(self, function: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
        return lambda *args: list(function(*self._flatten(args)))

    def _vmap(self, info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Tensors, int]:
        batched = [
            arg if not isinstance(arg, Tensor)
            else arg.expand(info.batch_size, *arg.shape) if dim is None
            else arg.movedim(dim, 0)
            for arg, dim in zip(args, in_dims, strict=True)
        ]  # fmt: skip
        if self.broadcasts:
            operands = batched[self.list_position :]
            rank = max(operand.ndim for operand in operands)
            batched[self.list_position :] = [x[(slice(None), *[None] * (rank - x.ndim))] for x in operands]
        return tuple(self(*batched)), 0

    def _vmap_taking_list(self, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Tensors, int]:
        results, dim = self._vmap(info, self._flatten(in_dims), *self._flatten(args))
        return list(results), dim

    def _functions(self, gradient: Gradient) -> tuple[Callable[..., Tensors], type[Function]]:
        """The `apply` of a plain Function that calls the back end, and the Function for all other routes."""

        def setup_context(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend = backends.forced()
            gradient.setup(ctx, args, results)

        def forward(ctx: Any, *args: Any) -> Tensors:
            results = tuple(self._run(*args))
            setup_context(ctx, args, results)
            ctx.shapes = _shapes(ctx.to_save or ())
            return results

        def differentiate(ctx: Any, saved: Sequence[Any], grads: Sequence[Any]) -> tuple[Any, ...]:
            if ctx.backend is None:
                return tuple(gradient.backward(ctx, saved, grads))
            with backends.use_backend(ctx.backend):  # backward may run later, or on another thread
                return tuple(gradient.backward(ctx, saved, grads))

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            saved = ctx.saved_tensors
            if _shapes(saved) != ctx.shapes:  # autograd does not notice an assignment to `.data`
                raise RuntimeError(f"a tensor that {self.name} saved for its gradient has changed its shape")
            return differentiate(ctx, saved, grads)

        def backward_after_transform(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            # `torch.func.vjp` runs backward after its level has ended, on wrappers that have no storage.
            saved = [None if tensor is None else unwrap_if_dead(tensor) for tensor in ctx.saved_tensors]
            return differentiate(ctx, saved, grads)

        def subclass(**methods: Callable[..., Any]) -> Any:
            name = self.name.title().replace("_", "")
            return type(name, (Function,), {key: staticmethod(method) for key, method in methods.items()})

        eager = subclass(forward=forward, backward=backward)
        general = subclass(
            forward=self._dispatch,
            setup_context=setup_context,
            backward=backward_after_transform,
            vmap=self._vmap,
        )
        # `Function.apply` only adds the handling of transforms, which `__call__` has already ruled out.
        return super(Function, eager).apply, general  # type: ignore[misc]
