"""Resampling from linear weights with NumPy's global generator, as `particles` and filterpy do."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from particlerl.ops.arrays import from_numpy
from particlerl.ops.resample import resample


def resample_linear(name: str, weights: ArrayLike, num_samples: int | None, method: str) -> np.ndarray:
    """int64 ancestors `[M]` from weights `[K]`, which need not sum to 1. `np.random.seed` fixes the draw."""
    weights = np.asanyarray(weights, dtype=np.float64)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"{name} must have shape [N] with N >= 1, not {list(weights.shape)}")
    # Systematic resampling takes the one uniform that both libraries draw, so that seeded runs repeat theirs.
    draw: dict[str, Any] = (
        {"uniforms": np.random.rand()}
        if method == "systematic"
        else {"generator": np.random.Generator(np.random.get_bit_generator())}  # type: ignore[attr-defined]
    )
    try:
        return resample(from_numpy(name, weights).log().numpy(), num_samples, method=method, **draw)
    except ValueError:
        if weights.min() >= 0 and 0 < weights.max() < np.inf:
            raise
        raise ValueError(f"{name} must be finite, non-negative and not all zero: not log-weights") from None
