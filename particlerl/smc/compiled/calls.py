"""Watches the Python side of a trace: which code runs, and the calls that bypass torch's dispatcher."""

import functools
import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Geometric, constraints
from torch.distributions.utils import lazy_property
from torch.overrides import TorchFunctionMode

from particlerl.ops.private import dispatch_modes
from particlerl.smc.compiled.errors import CompileError, Line, in_model
from particlerl.smc.compiled.tracer import CONSTANT, READS_VALUE, Tracer

_READERS = {
    "item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage", "apply_", "map_", "__array__",
    "__dlpack__", "__repr__", "__format__", "__bool__", "__int__", "__index__", "__float__",
    "__complex__",
}  # fmt: skip
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}  # where their data is
_MATH = {
    "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "erf", "lgamma",
}  # fmt: skip
_LAZY = lazy_property.__get__.__code__, functools.cached_property.__get__.__code__


class Frames:
    """Knows the code that has run, and where in it the model is."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self._root: FrameType | None = None
        self._last: FrameType | None = None
        self._methods: dict[str, FrameType] = {}
        self._cached: list[tuple[dict[str, Any], set[str]]] = []

    def locate(self) -> Line | None:
        """The model's running line, or else the one on which it last returned."""
        frame = (self._root and self._innermost(sys._getframe(1))) or self._last
        return frame and Line.of(frame)

    def end_of(self, *methods: str) -> Line | None:
        """The line on which the first of the model's `methods` that has run last returned."""
        return next((Line.of(self._methods[name]) for name in methods if name in self._methods), None)

    def _innermost(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and frame is not self._root:
            if in_model(frame):
                return frame
            frame = frame.f_back
        return None

    def _called(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        self.codes.add(code)
        if code in _LAZY:
            attributes = getattr(frame.f_locals["instance"], "__dict__", {})
            self._cached.append((attributes, set(attributes)))
        elif (
            in_model(frame)
            and not code.co_flags & inspect.CO_GENERATOR
            and self._innermost(frame.f_back) is None
        ):
            self._last = self._methods[code.co_name] = frame

    @contextmanager
    def watching(self, root: FrameType) -> Iterator[None]:
        """Afterwards, what lazy properties have cached is forgotten: it is the trace's, not the model's."""
        self._root, debugger = root, sys.gettrace()
        if debugger is None or not getattr(debugger, "follows_lines", False):
            sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(debugger)
            self._root = None
            for attributes, before in self._cached:
                for name in attributes.keys() - before:
                    del attributes[name]
            self._cached.clear()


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


@contextmanager
def tensors_in_math() -> Iterator[None]:
    """Lets `math.cos(1.2 * t)` be traced. For plain numbers the functions stay as they are, in any thread."""
    originals = {name: getattr(math, name) for name in _MATH}

    def call(name: str, *args: Any) -> Any:
        traced = dispatch_modes() and any(isinstance(x, Tensor) for x in args)
        if not traced or len(args) != 1 + (name in ("pow", "atan2")):
            return originals[name](*args)
        return _as_python(getattr(torch, name), *args)

    vars(math).update({name: functools.partial(call, name) for name in _MATH})
    try:
        yield
    finally:
        vars(math).update(originals)


class Calls(TorchFunctionMode):
    """Refuses to show Python a traced value, and reroutes the functions that would look at one."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.tracer.is_busy:
            return func(*args, **kwargs)
        if name in _READERS and self.tracer.kind_of(args[0]) != CONSTANT:
            if name == "__bool__" and _in_constraint():
                return True
            raise CompileError(READS_VALUE, self.tracer.locate())
        if name in _CONSTRUCTORS:
            return self._construct(func, name, list(args), kwargs)
        if name in ("__getitem__", "__setitem__"):
            indices = [_stacked(x) for x in (args[1] if isinstance(args[1], tuple) else (args[1],))]
            return (
                self._get(args[0], indices)
                if name == "__getitem__"
                else func(args[0], tuple(indices), args[2])
            )
        if func is torch.nn.functional.one_hot and (classes := (*args, kwargs.get("num_classes", -1))[1]) > 0:
            return torch.eye(classes, dtype=torch.int64, device=args[0].device)[args[0]]
        result = func(*args, **kwargs)
        is_number = type(result) is Tensor and not result.ndim and any(type(x) is Number for x in args)
        if not is_number or kwargs or not all(isinstance(x, (Number, int, float)) for x in args):
            return result
        if result.dtype is torch.float32 and name != "float":
            result = func(*[x.double() if type(x) is Number else x for x in args])
        return result.as_subclass(Number)

    def _construct(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        position = _CONSTRUCTORS[name]
        if position >= len(args):
            args.append(kwargs.pop("obj" if name == "asarray" else "data"))
        data = args[position]
        if type(data) is Number:
            dtype = kwargs.get("dtype") or (args[0].dtype if position else None)
            data = data.to(
                dtype or (torch.get_default_dtype() if data.is_floating_point() else data.dtype), copy=True
            )
        elif not isinstance(data, Tensor) and isinstance(stacked := _stacked(data), Tensor):
            data = stacked.detach()
        if isinstance(data, Tensor) and name in ("tensor", "new_tensor"):
            like = args[0] if position else data
            return data.detach().to(
                kwargs.get("device") or like.device, kwargs.get("dtype") or like.dtype, copy=True
            )
        return func(*args[:position], data, *args[position + 1 :], **kwargs)

    def _get(self, x: Tensor, indices: list[Any]) -> Tensor:
        """Torch would read the value of an index that has no axes."""

        def axes(index: Any) -> int:
            if isinstance(index, Tensor) and index.dtype is torch.bool:
                return index.ndim
            return 0 if index is None or index is Ellipsis or isinstance(index, bool) else 1

        spare = x.ndim - sum(map(axes, indices))
        widths = [spare if index is Ellipsis else axes(index) for index in indices]
        for i, index in reversed(list(enumerate(indices))):
            if (
                isinstance(index, Tensor)
                and not index.ndim
                and widths[i]
                and self.tracer.kind_of(index) != CONSTANT
            ):
                axis = sum(widths[:i])
                x = x[(*[slice(None)] * axis, indices.pop(i).to(x.device)[None])].squeeze(axis)
        return x[tuple(indices)]


def _stacked(data: Any) -> Any:
    """Nested lists that hold a tensor, as one tensor. Anything else is as it was."""
    if not isinstance(data, (list, tuple)):
        return data
    items = [_stacked(item) for item in data]
    like = next((item for item in items if isinstance(item, Tensor)), None)
    if like is None:
        return data
    nested = any(isinstance(item, (list, tuple)) for item in data)
    exact = like.dtype if like.is_floating_point() else None
    items = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=exact, device=like.device) for x in items]
    return torch.stack(items if nested else [item.reshape(()) for item in items])


def _in_constraint() -> bool:
    """Whether the branch is in torch's validation, which goes on if all is well so far."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals is vars(constraints) or frame.f_code is Geometric.__init__.__code__
