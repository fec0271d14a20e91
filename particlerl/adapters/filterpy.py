"""The functions of `filterpy.monte_carlo`, with their signatures: linear weights in, indices out."""

import numpy as np
from numpy.typing import ArrayLike

from particlerl.adapters.linear import resample_linear


def systematic_resample(weights: ArrayLike) -> np.ndarray:
    """Systematic resampling. After the same `np.random.seed` it gives the same indices as filterpy."""
    return resample_linear("weights", weights, None, "systematic")


def stratified_resample(weights: ArrayLike) -> np.ndarray:
    """Stratified resampling."""
    return resample_linear("weights", weights, None, "stratified")


def multinomial_resample(weights: ArrayLike) -> np.ndarray:
    """Independent draws."""
    return resample_linear("weights", weights, None, "multinomial")


def residual_resample(weights: ArrayLike) -> np.ndarray:
    """Residual resampling."""
    return resample_linear("weights", weights, None, "residual")
