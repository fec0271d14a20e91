"""Makes Triton's interpreter quick enough for the whole suite."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from particlerl.kernels.launch import SIZES


def _doubling_scan(self, inputs):
    """Combines whole arrays in a tree, as a GPU does, where the interpreter would visit each element."""
    distance = 1
    while distance < inputs[0].handle.data.shape[self.axis]:
        earlier = [self.to_tensor(np.roll(x.handle.data, distance, self.axis), x.dtype) for x in inputs]
        combined = self.combine_fn.fn(*earlier, *inputs)
        head = (slice(None),) * self.axis + (slice(distance),)
        arrays = [x.handle.data.copy() for x in (combined if len(inputs) > 1 else [combined])]
        for array, x in zip(arrays, inputs, strict=True):
            array[head] = x.handle.data[head]
        inputs = [self.to_tensor(array, x.dtype) for array, x in zip(arrays, inputs, strict=True)]
        distance *= 2
    return inputs


def _call(self, *args, **kwargs):
    """The interpreter patches all of `triton.language` again on each call of a device function."""
    if not hasattr(self, "patched"):
        self.patched = self.rewrite()
        if tl.core in self.fn.__globals__.values():
            interpreter._patch_lang(self.fn)
    return self.patched(*args, **kwargs)


@contextlib.contextmanager
def small_and_quick():
    """Also shrinks the tiles, so that small inputs reach every loop."""
    builder = interpreter.interpreter_builder
    with (
        mock.patch.multiple(SIZES, row=256, tile=256, windows=2, chunk=4, block=2048, programs=8),
        mock.patch.object(interpreter.ScanOps, "generic_scan", _doubling_scan),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", _call),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # NumPy's, about NaN
    ):
        yield
