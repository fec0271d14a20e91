"""Resampling from linear weights with NumPy's global generator, as `particles` and filterpy do."""

import numpy as np
from numpy.typing import ArrayLike

from particlerl.ops.arrays import refuse_masked
from particlerl.ops.backends.cpu import resample_array
from particlerl.ops.checks import check_count


@np.errstate(divide="ignore", invalid="ignore")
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
    ancestors = resample_array(np.log(np.asarray(weights, np.float64)), np.random.rand(), method, num_samples)
    if ancestors is None:
        raise ValueError(f"{name} must be finite, non-negative and not all zero: not log-weights")
    return ancestors
