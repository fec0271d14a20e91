"""All that a trace may have read, so that a change to any of it is seen.

That is whatever can be reached from the model: attributes, the methods of its class, and their globals,
defaults and closures. Of an object's attributes, only those count that some code in the trace has named.
"""

import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.smc.compiled.errors import is_library

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(...)})
_REFLECTIVE = {
    "getattr", "hasattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter", "asdict",
    "astuple", "fields", "replace", "copy", "deepcopy", "eval", "exec", "globals",
}  # fmt: skip
_CACHES = frozenset({"_inv", "_cached_x_y", "_abc_impl"})  # of torch's transforms, and of abstract classes
_OWN_BUSINESS = frozenset({"__init__", "__repr__", "__annotations__"})  # when it is a library that names them


class _Everything(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return name not in _CACHES and (name in set(self) or not str(name).startswith("__"))


def names_in(codes: Iterable[CodeType]) -> frozenset[str]:
    """The attributes that the code may have read or written."""
    names: set[str] = set()
    reflects = False
    for code in codes:
        if is_library(code.co_filename):
            if __package__ in code.co_filename.replace("/", ".") or "numpy" in code.co_filename:
                continue
            ignored = _OWN_BUSINESS
        else:
            reflects, ignored = reflects or not _REFLECTIVE.isdisjoint(code.co_names), frozenset()
        names |= {*code.co_names, code.co_name, *[x for x in code.co_consts if type(x) is str]} - ignored
    return (_Everything if reflects else frozenset)(names - _CACHES - {"__dict__", "__doc__", "__module__"})


@functools.lru_cache(maxsize=4096)
def _outside_names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the imported modules of a function, and of those within it."""
    found: dict[str, dict[str, None]] = {"LOAD_GLOBAL": {}, "IMPORT_NAME": {}}
    for instruction in dis.get_instructions(code):
        found.get(instruction.opname.replace("STORE", "LOAD"), {})[
            instruction.argval if isinstance(instruction.argval, str) else ""
        ] = None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for names, more in zip(found.values(), _outside_names(inner), strict=True):
                names.update(dict.fromkeys(more))
    return tuple(found["LOAD_GLOBAL"]), tuple(found["IMPORT_NAME"])


@functools.cache
def _is_library_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return (
        name in sys.builtin_module_names
        or name.partition(".")[0] == "torch"
        or bool(file and is_library(file))
    )


class Snapshot:
    """`tokens` are equal for two models only if they trace alike. Tensors count by shape and dtype alone."""

    def __init__(self, roots: Iterable[Any], names: frozenset[str]) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self._names = names
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visit_all(roots)

    def is_like(self, other: "Snapshot") -> bool:
        """Whether it has the same tokens, and the very same tensors."""
        return self.tokens == other.tokens and list(map(id, self.tensors)) == list(map(id, other.tensors))

    def _visit_all(self, values: Iterable[Any]) -> None:
        tokens, seen = self.tokens, self._seen
        for value in values:
            kind: Any = type(value)
            if kind in _ATOMS:
                tokens += kind, value
            elif (earlier := seen.get(id(value))) is not None:
                tokens.append(earlier[0])
            else:
                seen[id(value)] = len(seen), value
                tokens.append(kind)
                (_VISITORS.get(kind) or _choose_visitor(kind))(self, value)

    def _attributes(self, attributes: Any) -> None:
        names = self._names
        named = [name for name in attributes if name in names]
        self.tokens.append(named)
        self._visit_all([attributes[name] for name in named])

    def _tensor(self, tensor: Tensor) -> None:
        self.tokens += tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
        self.tensors.append(tensor)

    def _array(self, array: Any) -> None:
        self.tokens += array.shape, array.dtype
        self._visit_all(array.flat if array.dtype == object else [array.tobytes()])

    def _sequence(self, items: Any) -> None:
        self.tokens.append(len(items))
        self._visit_all(items)

    def _mapping(self, items: Any) -> None:
        self.tokens.append(len(items))
        if items:
            self._visit_all([*items, *items.values()])

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        self.tokens.append(code)
        if function.__closure__:
            self._visit_all([_contents(cell) for cell in function.__closure__])
        if not is_library(code.co_filename):
            names, modules = _outside_names(code)
            if names:
                self._visit_all(map(function.__globals__.get, names))
            if modules or function.__defaults__ or function.__kwdefaults__ or function.__dict__:
                self._visit_all(
                    [*map(sys.modules.get, modules), function.__defaults__, function.__kwdefaults__]
                )
                self._attributes(function.__dict__)

    def _module(self, module: ModuleType) -> None:
        self.tokens.append(module)
        if not _is_library_module(module.__name__):
            self._attributes(vars(module))

    def _class(self, kind: type) -> None:
        self.tokens.append(kind)
        for attributes in _namespaces(kind.__mro__):
            self._attributes(attributes)

    def _instance(self, instance: Any) -> None:
        self._attributes(getattr(instance, "__dict__", {}))
        kind: Any = type(instance)
        self._visit_all([kind, *[getattr(instance, slot, None) for slot in _slots(kind)]])

    def _reduced(self, value: Any) -> None:
        """What pickle would keep of it. If that is nothing, the snapshot equals no other."""
        try:
            parts = value.__reduce_ex__(4)
        except (TypeError, ValueError, RuntimeError):
            self.tokens.append(Unwatched())
            return
        if isinstance(parts, str):
            self._attributes(getattr(value, "__dict__", {}))
            self._visit_all([parts, getattr(value, "__wrapped__", None)])
        else:
            count = len(self.tensors)
            self._visit_all([*parts[:3], *[list(items or ()) for items in parts[3:5]]])
            del self.tensors[count:]  # they may be copies. One that the model reads is then not found


class Unwatched:
    """Stands for an object whose state cannot be seen."""


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _namespaces(bases: tuple[type, ...]) -> list[Any]:
    """Live views of the attributes of a user's class, and of those of its bases that are the user's too."""
    if _is_library_module(bases[0].__module__):
        return []
    return [vars(base) for base in bases if not _is_library_module(base.__module__)]


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, x in vars(base).items()
        if type(x).__name__ == "member_descriptor" and not name.startswith("__")
    ]


Visitor = Callable[[Snapshot, Any], Any]


def _through(*attributes: str) -> Visitor:
    return lambda snapshot, value: snapshot._visit_all([getattr(value, name, None) for name in attributes])


def _both(first: Visitor, second: Visitor) -> Visitor:
    return lambda snapshot, value: (first(snapshot, value), second(snapshot, value))


def _identity(snapshot: Snapshot, value: Any) -> None:
    snapshot.tokens.append(value)


_VISITORS: dict[type, Visitor] = {
    **dict.fromkeys((tuple, list, torch.Size), Snapshot._sequence),
    **dict.fromkeys((dict, type(torch.nn.Module()._forward_hooks)), Snapshot._mapping),
    **dict.fromkeys((staticmethod, classmethod), _through("__func__")),
    **dict.fromkeys(
        (type(np.sin), type(str.join), type(int.__add__), type(FunctionType.__code__)), _identity
    ),
    **dict.fromkeys((type(FunctionType.__globals__), torch.Generator), _identity),
    FunctionType: Snapshot._function,
    BuiltinFunctionType: _through("__qualname__", "__self__"),
    MethodType: _through("__func__", "__self__"),
    functools.partial: _through("func", "args", "keywords"),
    functools.cached_property: _through("func"),
    property: _through("fget", "fset"),
    weakref.ref: lambda snapshot, reference: snapshot._visit_all([reference()]),
    SimpleNamespace: Snapshot._instance,
}


@functools.lru_cache(maxsize=1024)
def _choose_visitor(kind: Any) -> Visitor:
    for bases, visitor in (
        (Tensor, Snapshot._tensor),
        ((np.ndarray, np.generic), Snapshot._array),
        (type, Snapshot._class),
        (ModuleType, Snapshot._module),
        ((tuple, list), _both(Snapshot._sequence, Snapshot._instance)),
        (dict, _both(Snapshot._mapping, Snapshot._instance)),
    ):
        if issubclass(kind, bases):
            return visitor
    if kind.__name__ == "_tuplegetter":
        return _identity
    is_plain = all(
        base.__module__ != "builtins" and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )
    return Snapshot._instance if is_plain else Snapshot._reduced
