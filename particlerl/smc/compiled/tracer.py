"""Records a model's operators on a tape, while it runs on a few real particles.

The numbers of a tensor's elements are kept by storage, so views and writes in place need no rules.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from particlerl.ops.backends import reference
from particlerl.ops.private import LightDispatchMode
from particlerl.smc.compiled import lookups
from particlerl.smc.compiled.errors import CompileError, Line
from particlerl.smc.compiled.pointwise import POINTWISE, RANDOM, ROUNDS_INTEGERS, cast
from particlerl.smc.compiled.reductions import REDUCTIONS
from particlerl.smc.compiled.sources import (
    Call,
    Constant,
    Input,
    Pattern,
    Result,
    Source,
    View,
    map_arguments,
    whole_storage,
)
from particlerl.smc.compiled.tape import Array, Fault, Tape, TooLong

CONSTANT, SHARED, VARYING = range(3)
"""A storage follows from Python's numbers alone; from the model's tensors too; or from t, x or a draw."""

READS_VALUE = (
    "Python reads a value that a compiled filter does not have while it traces. Use torch.where in place "
    "of a branch or a boolean mask. To look something up by t, index a tensor"
)

_MOVES = {
    "cat", "stack", "clone", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag",
    "lift_fresh_copy", "select_scatter", "slice_scatter", "diagonal_scatter",
}  # fmt: skip
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_LIKE = frozenset("zeros_like ones_like full_like new_zeros new_ones new_full".split())  # noqa: SIM905
_EMPTY = frozenset("empty empty_strided empty_like new_empty new_empty_strided".split())  # noqa: SIM905
_LOOKUPS = frozenset({"index", "gather", "index_select", "embedding"})
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
_REQUIREMENTS = frozenset({"_assert_async", "_is_all_true", "_linalg_check_errors"})
_READS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_NARROW = torch.float16, torch.bfloat16


class Storage:
    """What is known of the memory behind some tensors."""

    def __init__(self, tensor: Tensor, kind: int) -> None:
        self.values, self.kind = whole_storage(tensor), kind
        self.numbers: np.ndarray | None = None
        self.source: Source | None = None
        self.learned = False
        """Whether it follows from something that requires a gradient."""
        self.opaque = False
        """Whether an `autograd.Function` answers for that gradient."""
        self.is_known = kind == CONSTANT
        """Whether `values` are right, and may serve as an index."""
        self.is_input = False
        self.conjuncts: Array | None = None
        """If it is the result of `all`, the operand."""


class Use:
    """A tensor, as an operator is given it."""

    def __init__(self, tensor: Tensor, storage: Storage, flows: bool) -> None:
        self.tensor, self.storage, self.flows = tensor, storage, flows

    def view(self, numbers: np.ndarray) -> np.ndarray:
        """The tensor's part of an array as long as its storage."""
        tensor = self.tensor
        strides = [8 * stride for stride in tensor.stride()]
        return np.ndarray(
            tensor.shape, np.int64, numbers, 8 * tensor.storage_offset() * bool(tensor.numel()), strides
        )


def _tensors(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


class Tracer(LightDispatchMode):
    """The dispatch mode. `locate` gives the line of the model that is running.

    `may_assume` says whether an input's zeros and ones may become constants, which `patterns` then lists.
    """

    def __init__(
        self, shape: tuple[int, ...], locate: Callable[[], Line | None], may_assume: Callable[[Tensor], bool]
    ) -> None:
        super().__init__()
        self.filters, self.particles = math.prod(shape[:-1]), shape[-1]
        self.locate, self.may_assume = locate, may_assume
        self.tape = Tape()
        self.inputs: list[Tensor] = []
        """The tensors that were there before the trace."""
        self.patterns: list[Pattern] = []
        self.has_large_integers = False
        """Whether a constant is beyond those that float32 holds exactly."""
        self.is_busy = False
        self._copies: dict[int, Tensor] = {}
        self._storages: dict[int, tuple[Any, Storage]] = {}

    def kind_of(self, tensor: Tensor) -> int:
        found = self._storages.get(id(tensor.untyped_storage()))
        return SHARED if found is None else found[1].kind

    def declare(self, tensor: Tensor, name: str, detail: Any = None) -> None:
        """Makes a new tensor stand for the step's time, position or particles."""
        storage = self._storages[id(tensor.untyped_storage())][1]
        storage.kind, storage.is_known, storage.learned = VARYING, False, tensor.requires_grad
        storage.is_input = name != "input"
        self.tape.wide = tensor.dtype is torch.float64
        storage.numbers = self.tape.record(name, shape=(tensor.numel(),), detail=detail).numbers

    def read(self, tensor: Tensor) -> Array:
        """What a tensor holds now. No mode may be active."""
        self.tape.wide = tensor.dtype is torch.float64
        return self._array(self._use(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_busy, watcher = True, sys.gettrace()
        sys.settrace(None)  # what watches the model would double the time that this takes
        try:
            return self._dispatch(func, args, kwargs or {})
        finally:
            self.is_busy = False
            sys.settrace(watcher)

    def _register(self, tensor: Tensor, kind: int) -> Storage:
        if tensor.layout is not torch.strided:
            raise CompileError("sparse tensors cannot be compiled", self.locate())
        handle, storage = tensor.untyped_storage(), Storage(tensor, kind)
        self._storages[id(handle)] = handle, storage
        return storage

    def _use(self, tensor: Tensor) -> Use:
        """An input is replaced by a copy, so that the trace cannot rely on which inputs share memory."""
        flows = tensor.requires_grad and torch.is_grad_enabled()
        found = self._storages.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None
        if found is not None:
            found[1].opaque |= isinstance(tensor.grad_fn, BackwardCFunction)
            return Use(tensor, found[1], flows)
        if id(tensor) not in self._copies:
            with torch.no_grad():
                copy = self._copies[id(tensor)] = tensor.detach().clone(memory_format=torch.contiguous_format)
            storage = self._register(copy, SHARED)
            storage.source, storage.is_input = Input(len(self.inputs), tensor), True
            storage.learned = tensor.requires_grad
            if self.may_assume(tensor) and (pattern := Pattern.of(len(self.inputs), tensor)):
                self.patterns.append(pattern)
                known, unknown = self.tape.constant(copy.numpy()), self.tape.unknown(copy.shape, "")
                own = np.where(pattern.mask, known.numbers, unknown.numbers).ravel()
                storage.numbers = self.tape.record(
                    "table", shape=own.shape, detail=(storage.source, own)
                ).numbers
            self.inputs.append(tensor)
        copy = self._copies[id(tensor)]
        return Use(copy, self._storages[id(copy.untyped_storage())][1], flows)

    def _source(self, storage: Storage) -> Source:
        if storage.source is None:
            storage.source = Constant(storage.values)
        return storage.source

    def _numbers(self, storage: Storage) -> np.ndarray:
        if storage.numbers is not None:
            return storage.numbers
        if storage.kind == SHARED:
            storage.numbers = self.tape.record(
                "table", shape=storage.values.shape, detail=(storage.source, None)
            ).numbers
        elif storage.values.is_complex():
            storage.numbers = self.tape.unknown(
                storage.values.shape, "complex numbers cannot be compiled"
            ).numbers
        else:
            values = storage.values.detach().cpu().double().numpy()
            self.has_large_integers |= not storage.values.is_floating_point() and bool(
                (abs(values) >= 2**24).any()
            )
            storage.numbers = self.tape.constant(values).numbers
        return storage.numbers

    def _array(self, use: Use) -> Array:
        storage = use.storage
        array = Array(self.tape, use.view(self._numbers(storage)).copy())
        if use.flows and storage.opaque:
            array = array.call("opaque")
        elif storage.learned and not use.flows:
            array = array.call("detach")
        array.dtype = use.tensor.dtype
        return array

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":
            self._register(args[0], CONSTANT)
            return args[0]
        if func.namespace == "particlerl" and name in ("density", "normalize"):
            with self:
                return list(getattr(reference, name)(*args[:-1], *_tensors(args[-1])))
        uses: list[Use] = []

        def use(tensor: Tensor) -> Use:
            uses.append(self._use(tensor))
            return uses[-1]

        args, kwargs = map_arguments(use, Tensor, (args, kwargs))
        reshapes = torch.Tag.inplace_view in func.tags
        in_place = name.endswith("_") and not name.endswith("__")
        if "out" in kwargs or name in ("set_", "resize_"):
            raise CompileError(f"{func} cannot be compiled", self.locate())
        if in_place and uses[0].storage.is_input:
            raise CompileError("the model writes into a tensor that outlives the step", self.locate())
        if func.is_view or reshapes or name in _UNDECLARED_VIEWS:
            result = _call(func, args, kwargs)
            if any(view.dtype is not uses[0].tensor.dtype for view in _tensors(result)):
                raise CompileError("a view in another dtype cannot be compiled", self.locate())
            return result

        is_random = name in ("sample", "noise") or torch.Tag.nondeterministic_seeded in func.tags
        kind = (
            CONSTANT
            if name in _LIKE or name in _EMPTY
            else max([use.storage.kind for use in uses], default=0)
        )
        if kind == CONSTANT and not is_random:
            return self._constant(
                name, _call(func, args, kwargs), args, uses[0].storage if in_place else None
            )
        self.tape.line = self.locate()
        if name in _REQUIREMENTS:
            return self._require(name, *args)
        masks = name == "index" and any(
            x.tensor.dtype is torch.bool and not x.storage.is_known for x in uses[1:]
        )
        if masks or (name != "index" and any(tag in func.tags for tag in _READS)):
            raise CompileError(READS_VALUE, self.tape.line)
        name = name if is_random or not in_place else name[:-1]
        return self._operate(
            func, name, args, kwargs, uses, VARYING if is_random else kind, is_random, in_place
        )

    def _constant(self, name: str, result: Any, args: Any, written: Storage | None) -> Any:
        if written is not None:
            written.numbers = written.source = None
            return result
        for tensor in _tensors(result):
            if isinstance(tensor, Tensor):
                self._register(tensor.zero_() if name in _EMPTY else tensor, CONSTANT)
        if name == "arange" and self.particles in args and result.tolist() == list(range(self.particles)):
            storage = self._storages[id(result.untyped_storage())][1]
            storage.kind, storage.numbers = VARYING, self.tape.record("particle", shape=result.shape).numbers
        return result

    def _require(self, name: str, condition: Use, message: str = "an assertion failed", *_: Any) -> Any:
        """Torch's validation is kept only where it concerns the parameters, and so costs nothing."""
        tape, optional = self.tape, name == "_is_all_true"
        if name == "_linalg_check_errors":
            message = f"{message}: a matrix is singular or not positive-definite"
            tape.requirements.append((~self._array(condition), Fault(ValueError, message, tape.line), False))
        elif not optional or condition.storage.kind == SHARED:
            message = "a distribution has a parameter that breaks its constraint" if optional else message
            valid = condition.storage.conjuncts or self._array(condition)
            tape.requirements.append((valid, Fault(ValueError, message, tape.line), optional))
        return (
            self._constant(name, condition.tensor.new_ones((), dtype=torch.bool), (), None)
            if optional
            else None
        )

    def _operate(
        self,
        func: Any,
        name: str,
        args: Any,
        kwargs: Any,
        uses: list[Use],
        kind: int,
        is_random: bool,
        in_place: bool,
    ) -> Any:
        tape = self.tape
        if in_place:
            self._numbers(uses[0].storage)
        call = None
        if kind == SHARED:
            views = map_arguments(
                lambda x: View(self._source(x.storage), x.tensor, x.flows), Use, (args, kwargs)
            )
            call = Call(func, views[0], views[1], in_place)
        result = self._run(func, name, args, kwargs, kind, is_random, in_place)
        results = _tensors(result)
        if not all(isinstance(tensor, Tensor) for tensor in results):
            raise CompileError(READS_VALUE, tape.line)
        dtypes = {tensor.dtype for tensor in (*results, *[use.tensor for use in uses])}
        tape.wide = torch.float64 in dtypes and results[0].dtype is not torch.float32

        lowered, reason = None, f"{func} is not among the operators that can be compiled"
        tape.longest = 4096 if kind == VARYING else 32
        if any(x.dtype in _NARROW for x in results) or any(dtype.is_complex for dtype in dtypes):
            reason = "only float32, float64, integers and booleans can be compiled"
        elif kind == VARYING or all(self._is_small(x.tensor) for x in uses):
            try:
                lowered = self._lower(name, args, kwargs, results[0], is_random, torch.float32 in dtypes)
            except TooLong:
                reason = f"{func} runs along the particles, or along more than {tape.longest} elements"

        learned = any(use.flows for use in uses)
        for index, tensor in enumerate(results):
            storage = uses[0].storage if in_place else self._register(tensor, kind)
            array = self._fitted(
                name, _tensors(lowered)[index] if lowered is not None else None, tensor, reason
            )
            if not in_place:
                storage.numbers = np.zeros(storage.values.shape, np.int64)
            assert storage.numbers is not None
            Use(tensor, storage, False).view(storage.numbers)[...] = array.numbers
            storage.kind, storage.is_known, storage.learned = kind, False, storage.learned or learned
            storage.conjuncts = self._array(uses[0]) if name == "all" and not tensor.ndim else None
            if call is not None:
                storage.source = Result(call, index, tensor, storage.learned and torch.is_grad_enabled())
                detail = storage.source, storage.numbers
                storage.numbers = tape.record("table", shape=storage.values.shape, detail=detail).numbers
        return result

    def _is_small(self, tensor: Tensor) -> bool:
        """Whether the program may do the work on a shared tensor. All traces must agree on that."""
        if self.particles in tensor.shape:
            return tensor.numel() <= 256 * self.filters * self.particles
        return tensor.numel() <= max(4096, 512 * self.filters)

    def _run(
        self, func: Any, name: str, args: Any, kwargs: Any, kind: int, is_random: bool, in_place: bool
    ) -> Any:
        """The real operator, for its shapes and its errors. It must not trip on the stand-in values."""
        if kind == SHARED:
            return _call(func, args, kwargs)
        if is_random and in_place:
            return args[0].tensor
        harmless = None
        if is_random or name in _DIVISIONS or name == "binary_cross_entropy":
            harmless = torch.ones_like
        elif name in _LOOKUPS or name.startswith(("scatter", "index_")):
            harmless = torch.zeros_like
        if harmless is not None:
            first = 1 if in_place else 0
            safe = map_arguments(
                lambda x: x if x.storage.kind == CONSTANT else harmless(x.tensor), Use, args[first:]
            )
            args, kwargs = [*args[:first], *safe], {k: v for k, v in kwargs.items() if k != "generator"}
        try:
            return _call(func, args, kwargs)
        except (RuntimeError, IndexError) as error:
            message = f"{func} fails on a trace of {self.particles} particles: {error}"
            raise CompileError(message, self.tape.line) from error

    def _fitted(self, name: str, lowered: Any, tensor: Tensor, reason: str) -> Array:
        """A lowering's result, in the tensor's shape and within the range of its dtype."""
        if lowered is None:
            return self.tape.unknown(tensor.shape, reason)
        array = self.tape.constant(lowered)
        if name in ROUNDS_INTEGERS and not tensor.is_floating_point() and tensor.dtype is not torch.bool:
            array, limits = array.exact(), torch.iinfo(tensor.dtype)
            if tensor.itemsize < 8:
                middle, half = (limits.min + limits.max) / 2, (limits.max - limits.min + 1) / 2
                array = array.checked(
                    array - middle, half, OverflowError, f"a value overflows {tensor.dtype}"
                )
        elif name in ROUNDS_INTEGERS and name not in ("_to_copy", "copy") and tensor.dtype is torch.bool:
            array = array.call("ne", 0)
        return array.moved(
            np.reshape if array.numbers.size == tensor.numel() else np.broadcast_to, tensor.shape
        )

    def _lower(
        self, name: str, args: Any, kwargs: Any, like: Tensor, is_random: bool, is_single: bool
    ) -> Any:
        """The numbers of the operator's results, or None if it has no lowering."""
        tape = self.tape
        if name in _LOOKUPS:
            return self._look_up(name, *args)
        if (
            name == "index_put"
            and all(x is None or x.storage.is_known for x in args[1])
            and not any(args[3:])
        ):
            indices = tuple(slice(None) if x is None else x.tensor.cpu().numpy() for x in args[1])
            result = self._array(args[0])
            result.numbers[indices] = self._array(args[2]).numbers
            return result
        args, kwargs = map_arguments(self._array, Use, (args, kwargs))
        if is_random:
            if name not in RANDOM:
                return None
            return RANDOM[name](
                lambda law, *given: tape.record(law, *given, shape=like.shape), *args, **kwargs
            )
        if name in _MOVES:
            args = map_arguments(lambda x: torch.from_numpy(x.numbers), Array, args)
            return Array(tape, getattr(torch.ops.aten, name)(*args, **kwargs).numpy())
        if name in ("all", "any") and args[0].numbers.size > 64 and like.numel() == 1:
            raise TooLong
        if is_single and not tape.wide and name in POINTWISE:  # a program in float64 must round as torch does
            args = [
                torch.tensor(x, device="cpu", dtype=torch.float32).item() if type(x) is float else x
                for x in args
            ]
        lower = POINTWISE.get(name) or REDUCTIONS.get(name)
        return _write(name, like, *args, **kwargs) if lower is None else _try(lower, args, kwargs)

    def _look_up(self, name: str, source: Use, *args: Any) -> Array:
        def convert(use: Use) -> Any:
            # The particle's own index pairs it with its row, or else is an index like any other.
            pairs = use.storage.is_known and self.particles in source.tensor.shape
            return use.tensor.cpu().numpy() if pairs or use.storage.kind == CONSTANT else self._array(use)

        first, *rest = map_arguments(convert, Use, args)
        rank = source.tensor.ndim
        if name == "index":
            indices = [x for index in first for x in (index.nonzero() if _is_mask(index) else [index])]
        elif name == "gather":
            indices = lookups.along(first, rest[0], rank)
        else:
            indices = [first] if name == "embedding" else [*[None] * (first % rank), rest[0]]
        x, table = self._array(source), None
        if not any(isinstance(index, Array) for index in indices):
            return x[tuple(slice(None) if index is None else index for index in indices)]
        if source.storage.kind != VARYING and not source.storage.opaque:
            offsets = source.view(np.arange(len(source.storage.values)))
            table = lookups.Table(self._source(source.storage), offsets, source.tensor.stride(), source.flows)
        return lookups.index(x, table, indices, name == "index", self.particles)


def _is_mask(index: Any) -> bool:
    return isinstance(index, np.ndarray) and index.dtype == bool


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_arguments(lambda use: use.tensor, Use, (args, kwargs))
    return func(*args, **kwargs)


def _try(lower: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A lowering that does not take the arguments is for another of the operator's overloads."""
    try:
        return lower(*args, **kwargs)
    except TypeError:
        return None


def _write(name: str, like: Tensor, x: Array, *args: Any, **kwargs: Any) -> Any:
    """The operators that copy, or that overwrite some elements."""
    subject: Any = name, *args
    match subject:
        case ("_to_copy",):
            return cast(x, like.dtype)
        case "copy" | "fill", value, *_:
            return cast(x.tape.constant(value), like.dtype)
        case ("zero",):
            return 0
        case "constant_pad_nd", widths, *value:
            padded = torch.constant_pad_nd(
                torch.from_numpy(x.numbers), widths, int(x.tape.constant(sum(value)).numbers)
            )
            return Array(x.tape, padded.numpy())
        case "scatter" | "scatter_add", dim, index, values if not kwargs:
            return lookups.scatter(x, dim, index, values, name == "scatter_add")
        case "index_put", [*skipped, mask], value, *adds if (
            mask.dtype is torch.bool and not any(skipped) and value.numbers.size == 1
        ):
            value = value.moved(np.reshape, ())
            mask = mask[(..., *[None] * (len(x.shape) - len(skipped) - len(mask.shape)))]
            return mask.where(x + value if any(adds) else value, x)
    return None
