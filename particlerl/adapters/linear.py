"""Resampling from linear weights with NumPy's global generator, as `particles` and filterpy do."""

import math

import numpy as np
from numpy.typing import ArrayLike

from particlerl.ops.arrays import refuse_masked
from particlerl.ops.backends.cpu import resample_array
from particlerl.ops.checks import check_count


@np.errstate(all="ignore")
def resample_linear(name: str, weights: ArrayLike, num_samples: int | None, method: str) -> np.ndarray:
    """int64 ancestors `[M]` from weights `[K]`, which need not sum to 1. `np.random.seed` fixes the draw."""
    refuse_masked(name, weights)
    weights = np.asarray(weights)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"{name} must have shape [N] with N >= 1, not {list(weights.shape)}")
    if weights.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {weights.dtype}")
    num_samples = weights.size if num_samples is None else check_count("M", num_samples, 0)
    # Both libraries draw this one uniform for systematic resampling, so seeded runs repeat theirs.
    wide, uniform = np.asarray(weights, np.float64), np.random.rand()
    if method == "residual" and num_samples and 0 < (total := wide.sum()) < math.inf:
        rounding = 2.0**-22 if weights.dtype == np.float32 else 2.0**-46
        ancestors = _residual(wide / total * num_samples, uniform, num_samples, rounding)
    else:
        ancestors = resample_array(np.log(wide), uniform, method, num_samples)
    if ancestors is None:
        raise ValueError(f"{name} must be finite, non-negative and not all zero: not log-weights")
    return ancestors


def _residual(expected: np.ndarray, uniform: float, num_samples: int, rounding: float) -> np.ndarray | None:
    """Takes the floors here, since a whole expected count would not survive a logarithm.

    A count that is whole but for a relative `rounding` is whole, within a limit that keeps the total.
    """
    copies = np.floor(expected * (1 + min(rounding, 0.5 / (num_samples + 1))))
    certain = max(int(copies.sum()), 0)
    if certain:  # probes at the halves repeat each particle exactly as often as its whole weight says
        first = resample_array(np.log(copies), 0.5, "systematic", certain)
        if first is None or certain == num_samples:
            return first
        expected = np.maximum(expected - copies, 0)
    rest = resample_array(np.log(expected), uniform, "multinomial", num_samples - certain)
    return np.concatenate([first, rest]) if certain and rest is not None else rest
