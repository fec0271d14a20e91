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
    ancestors: np.ndarray | None
    rounding = 2.0**-22 if weights.dtype == np.float32 else 2.0**-46
    if method == "residual" and _some_count_is_whole(wide, num_samples, rounding):
        ancestors = _residual(wide / wide.sum() * num_samples, uniform, num_samples, rounding)
    else:
        ancestors = resample_array(np.log(wide), uniform, method, num_samples)
    if ancestors is None:
        raise ValueError(f"{name} must be finite, non-negative and not all zero: not log-weights")
    return ancestors


def _some_count_is_whole(weights: np.ndarray, num_samples: int, rounding: float) -> bool:
    """Whether rounding, of the weights or in the kernel, could change the floor of an expected count."""
    total, margin = float(weights.sum()), rounding + num_samples * 2.0**-50
    if not 0 < total < math.inf:
        return False
    expected = weights * (num_samples * (1 + margin) / total)
    copies = np.floor(expected)
    expected *= 1 - 2 * margin
    return bool((expected < copies).any()) and weights.min() >= 0


def _residual(expected: np.ndarray, uniform: float, num_samples: int, rounding: float) -> np.ndarray:
    """Takes the floors here, since a whole expected count would not survive a logarithm.

    A count that is whole but for a relative `rounding` is whole, within a limit that keeps the total.
    """
    copies = np.floor(expected * (1 + min(rounding, 0.5 / (num_samples + 1))))
    certain, parts = int(copies.sum()), []
    if certain:  # probes at the halves repeat each particle exactly as often as its whole weight says
        parts.append(resample_array(np.log(copies), 0.5, "systematic", certain))
    if certain < num_samples:
        remainders = np.maximum(expected - copies, 0)
        parts.append(resample_array(np.log(remainders), uniform, "multinomial", num_samples - certain))
    return np.concatenate(parts)  # type: ignore[arg-type]
