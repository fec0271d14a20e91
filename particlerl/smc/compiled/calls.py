"""Watches the calls of torch that would look at a value without the dispatcher, where no tracer sees it."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Geometric, constraints
from torch.overrides import TorchFunctionMode

from particlerl.smc.compiled.errors import CompileError
from particlerl.smc.compiled.numbers import Number
from particlerl.smc.compiled.tracer import CONSTANT, READS_VALUE, Tracer

_READERS = {
    "item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage", "apply_", "map_", "__array__",
    "__dlpack__", "__repr__", "__format__", "__bool__", "__int__", "__index__", "__float__",
    "__complex__",
}  # fmt: skip
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}  # where their data is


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
