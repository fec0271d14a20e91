"""The choice of back end. A back end is a module with the functions that `ops/outputs.py` lists."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from torch import Tensor

from particlerl.ops.backends import cpu, reference

MODULES = {
    "cpu": "particlerl.ops.backends.cpu",
    "triton": "particlerl.ops.backends.triton",
    "cuda": "particlerl.ops.backends.cuda",
    "reference": "particlerl.ops.backends.reference",
}

CUDA_SIZES: dict[str, list[range]] = {"normalize": [], "resample": [], "gather": [], "step": []}
"""For each op, the row lengths (K, or M for `gather`) at which a GPU runs `cuda` rather than `triton`.

Add a range only once `bench/gpu_check.py` has passed on a GPU, and shown `cuda` to be faster there.
"""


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


@functools.cache
def _exists(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _for_gpu(op: str, tensor: Tensor) -> ModuleType:
    if not _exists("triton"):
        return reference
    for sizes in CUDA_SIZES.get(op, ()):
        if tensor.shape[-1] in sizes and _exists("particlerl._cuda"):
            return load("cuda")
    return load("triton")


def choose(op: str, tensor: Tensor) -> ModuleType:
    """The back end for the function `op`, whose arguments are all on the device of `tensor`."""
    name = forced()
    if name is None:
        return cpu if tensor.is_cpu else _for_gpu(op, tensor) if tensor.is_cuda else reference
    backend = load(name)
    if not backend.accepts(tensor):
        raise ValueError(f"the {name} back end cannot run on tensors on {tensor.device}")
    return backend
