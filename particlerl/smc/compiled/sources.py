"""Where the tables that a program reads come from on each run.

Most are the model's own tensors. Work on parameters that the program cannot do itself, such as a matrix
exponential or arithmetic on a long table, is done again by torch, and autograd sees it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """An operator's arguments, with `function` of those of one kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [map_arguments(function, kind, item) for item in value]
    if isinstance(value, dict):
        return {name: map_arguments(function, kind, item) for name, item in value.items()}
    return value


def whole_storage(tensor: Tensor) -> Tensor:
    """All the elements of a tensor's storage, in order."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


class Source:
    """Makes a contiguous tensor. Those with equal keys make the same."""

    def __init__(self, key: Hashable, like: Tensor, learned: bool) -> None:
        self.key, self.learned = key, learned
        self.size, self.dtype = like.numel(), like.dtype

    def make(self, inputs: Sequence[Tensor], made: dict["Source", Tensor]) -> Tensor:
        raise NotImplementedError


class Input(Source):
    """A tensor of the model's, or an observation."""

    def __init__(self, index: int, tensor: Tensor) -> None:
        super().__init__(index, tensor, tensor.requires_grad and torch.is_grad_enabled())
        self.index = index

    def make(self, inputs: Sequence[Tensor], made: dict[Source, Tensor]) -> Tensor:
        return inputs[self.index].contiguous()


class Pattern(NamedTuple):
    """The zeros and ones of an input, which a program has taken for granted."""

    input: int
    mask: np.ndarray
    values: bytes

    @classmethod
    def of(cls, index: int, tensor: Tensor) -> "Pattern | None":
        """None unless it is a small matrix that has some, and that no gradient will change."""
        is_matrix = tensor.ndim >= 2 and min(tensor.shape[-2:]) > 1 and tensor.numel() <= 4096
        if (
            not is_matrix
            or tensor.requires_grad
            or tensor.dtype not in (torch.float32, torch.float64)
            or not tensor.is_cpu
        ):
            return None
        values = tensor.numpy(force=True)
        mask = (values == 0) | (values == 1)
        return cls(index, mask, values[mask].tobytes()) if mask.any() else None

    def holds(self, inputs: Sequence[Tensor]) -> bool:
        return inputs[self.input].numpy(force=True)[self.mask].tobytes() == self.values


class Constant(Source):
    """A tensor that the model makes from Python's numbers."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.detach().clone()
        super().__init__((values.dtype, self.values.cpu().view(torch.uint8).numpy().tobytes()), values, False)

    def make(self, inputs: Sequence[Tensor], made: dict[Source, Tensor]) -> Tensor:
        return self.values


class View:
    """A tensor whose storage a source makes. `flows` says whether a gradient passes through it."""

    def __init__(self, source: Source, tensor: Tensor, flows: bool) -> None:
        self.source, self.flows = source, flows
        self.layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()

    def __repr__(self) -> str:
        return repr((hash(self.source.key), self.layout, self.flows))

    def of(self, storage: Tensor) -> Tensor:
        shape, strides, offset = self.layout
        if offset or storage.shape != shape or storage.stride() != strides:
            return storage.as_strided(shape, strides, storage.storage_offset() + offset)
        return storage

    def make(self, inputs: Sequence[Tensor], made: dict[Source, Tensor]) -> Tensor:
        storage = self.source.make(inputs, made)
        return self.of(storage if self.flows or not storage.requires_grad else storage.detach())


class Call(NamedTuple):
    """An operator and its arguments, with a `View` for each tensor. It may write into the first."""

    operator: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    in_place: bool


class Result(Source):
    """The storage of one of a call's results."""

    def __init__(self, call: Call, index: int, like: Tensor, learned: bool) -> None:
        super().__init__((repr(call), index), whole_storage(like), learned)
        self.call, self.index = call, index

    def make(self, inputs: Sequence[Tensor], made: dict[Source, Tensor]) -> Tensor:
        if self not in made:
            operator, views, options, in_place = self.call
            args, kwargs = map_arguments(lambda view: view.make(inputs, made), View, (views, options))
            if in_place:
                result = views[0].source.make(inputs, made).clone()
                operator(views[0].of(result), *args[1:], **kwargs)
            else:
                result = operator(*args, **kwargs)
                result = result if isinstance(result, Tensor) else result[self.index]
            made[self] = result if result.is_contiguous() else whole_storage(result)
        return made[self]
