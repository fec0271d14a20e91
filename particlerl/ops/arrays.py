"""NumPy arrays as arguments of the ops."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def refuse_masked(name: str, array: Any) -> None:
    """Conversion would drop the mask."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array: say what its masked entries mean with .filled()")


def from_numpy(name: str, array: Any) -> Tensor:
    """A floating-point array as a tensor that must only be read. It shares memory if the layout allows."""
    refuse_masked(name, array)
    array = np.asarray(array)
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise TypeError(f"{name} must be float16, float32 or float64, not {array.dtype}")
    whole_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (whole_strides and array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # torch has no read-only tensors, and would warn
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)
