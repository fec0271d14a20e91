"""The choice of back end. A back end is a module with the functions that `ops/outputs.py` lists."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from particlerl.ops.backends import cpu, reference

MODULES = {
    "cpu": "particlerl.ops.backends.cpu",
    "triton": "particlerl.ops.backends.triton",
    "cuda": "particlerl.ops.backends.cuda",
    "reference": "particlerl.ops.backends.reference",
}

CUDA_OPS = frozenset({"normalize", "resample", "gather", "step"})
"""The ops that have CUDA kernels, which take less host time than Triton's, and resample with less work."""


def _checked(name: str | None) -> str | None:
    if name is not None and name not in MODULES:
        raise ValueError(f"the back end must be one of {', '.join(MODULES)}, not {name!r}")
    return name


_DEFAULT = _checked(os.environ.get("PARTICLERL_BACKEND") or None)
_FORCED = ContextVar("particlerl_backend", default=_DEFAULT)
forced = _FORCED.get
"""The name of the back end that the caller has asked for, or None."""


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Runs this thread's ops, and later their backward passes, on the back end `name`.

    None picks the fastest that applies. `PARTICLERL_BACKEND` sets the default for the whole process.
    """
    token = _FORCED.set(_checked(name))
    try:
        yield
    finally:
        _FORCED.reset(token)


@functools.cache
def load(name: str) -> ModuleType:
    """The back end's module, imported on first use."""
    return importlib.import_module(MODULES[name])


class Obstacle(NamedTuple):
    """Why a back end cannot run on a GPU."""

    reason: str
    is_installed: bool


@functools.cache
def obstacle(name: str, device: int) -> Obstacle | None:
    """Tries `triton` or `cuda` on a GPU, once. None means that it works."""
    try:
        load(name).probe(device)
    except ModuleNotFoundError as error:
        return Obstacle(str(error), is_installed=False)
    except Exception as error:  # a missing compiler, an old driver and an old GPU each raise another type
        return Obstacle(f"{type(error).__name__}: {error}", is_installed=True)
    return None


@functools.cache
def _warn(name: str, reason: str) -> None:
    message = f"particlerl's {name} back end cannot run here, so a slower one takes over. {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def gpu_default(op: str, device: int) -> str:
    """The name of the best back end that has `op` and works on a GPU. It warns once of each that fails."""
    for name in ("cuda", "triton") if op in CUDA_OPS else ("triton",):
        found = obstacle(name, device)
        if found is None:
            return name
        if found.is_installed:
            _warn(name, found.reason)
    return "reference"


@functools.cache
def _for_gpu(op: str, device: int) -> ModuleType:
    return load(gpu_default(op, device))


def choose(op: str, tensor: Tensor) -> ModuleType:
    """The back end for the function `op`, whose arguments are all on the device of `tensor`."""
    name = forced()
    if name is None:
        return cpu if tensor.is_cpu else _for_gpu(op, tensor.get_device()) if tensor.is_cuda else reference
    backend = load(name)
    if not backend.accepts(tensor):
        raise ValueError(f"the {name} back end cannot run on tensors on {tensor.device}")
    return backend
