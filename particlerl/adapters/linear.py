"""Resampling from linear weights with NumPy's global generator, as `particles` and filterpy do."""

import numpy as np
from numpy.typing import ArrayLike

from particlerl.ops.resample import resample


def resample_linear(name: str, weights: ArrayLike, num_samples: int | None, method: str) -> np.ndarray:
    """int64 ancestors `[M]` from weights `[K]`, which need not sum to 1. `np.random.seed` fixes the draw."""
    weights = np.asanyarray(weights, dtype=np.float64)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"{name} must have shape [N] with N >= 1, not {list(weights.shape)}")
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError(f"{name} must be finite, non-negative and not all zero (they are not log-weights)")
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    if method == "systematic":  # the one uniform that both libraries draw, so that seeded runs repeat theirs
        return resample(log_weights, num_samples, uniforms=np.array(np.random.rand()))
    generator = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
    return resample(log_weights, num_samples, method=method, generator=generator)
