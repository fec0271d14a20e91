"""A name for a function or class that makes environments, the same in every process that defines it."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

DEPTH = 8


def python_name(factory: Any) -> str:
    """Its name and a digest. A class counts by its name; a function by its code and the values it reads."""
    digest = hashlib.sha256(repr(_described(factory, DEPTH, frozenset())).encode()).hexdigest()[:8]
    while isinstance(factory, partial):
        factory = factory.func
    return f"<python {getattr(factory, '__name__', type(factory).__name__).strip('<>')} {digest}>"


def is_from_python(name: str) -> bool:
    return name.startswith("<python")


def _described(value: Any, depth: int, used: frozenset[Any]) -> Any:
    """Plain data. Of a dict or an object, only the entries named in `used` count, if it has any of those.

    So a function that reads `args.noise` stays the same when `args.steps` changes.
    """
    if value is None or isinstance(value, str | bytes | int | float | Enum | PurePath | range):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, type | ModuleType):
        return getattr(value, "__module__", ""), getattr(value, "__qualname__", value.__name__)
    if not depth:
        return None
    below = partial(_described, depth=depth - 1, used=used)
    if isinstance(value, list | tuple | set | frozenset):
        parts = [repr(below(part)) for part in value]
        return parts if isinstance(value, list | tuple) else sorted(parts)
    if isinstance(value, partial):
        return below(value.func), below(value.args), below(value.keywords, used=frozenset())
    if isinstance(value, MethodType):
        return below((value.__func__, value.__self__))
    if isinstance(value, FunctionType):
        return _function(value, depth - 1)
    entries = value if isinstance(value, Mapping) else _attributes(value)
    keys = [key for key in entries if key in used] or entries
    return type(value).__qualname__, sorted(repr(below((key, entries[key]))) for key in keys)


def _attributes(value: Any) -> dict[str, Any]:
    """Without private ones, or those of a logger and the like, which change while the task stays the same."""
    machinery = type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"argparse", "types"}
    return {} if machinery else {key: x for key, x in getattr(value, "__dict__", {}).items() if key[0] != "_"}


def _function(function: FunctionType, depth: int) -> Any:
    if "-packages" in function.__code__.co_filename:  # a library's state and version are no part of the task
        return function.__module__, function.__qualname__, _described(_captured(function), depth, frozenset())
    codes = list(_codes(function.__code__))
    names = [name for code in codes for name in code.co_names]
    constants = [x for code in codes for x in code.co_consts if not isinstance(x, CodeType)]
    read = [*constants, *map(function.__globals__.get, names), *_captured(function)]
    values = [_described(value, depth, frozenset(names + constants)) for value in read]
    return [code.co_code for code in codes], names, values


def _captured(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]  # not if unset
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
