"""The schemes of `particles.resampling`, with their signatures: linear weights `W`, and `M` draws."""

import numpy as np
from numpy.typing import ArrayLike

from particlerl.adapters.linear import resample_linear


def systematic(W: ArrayLike, M: int | None = None) -> np.ndarray:
    """Systematic resampling. After the same `np.random.seed` it gives the same ancestors as `particles`."""
    return resample_linear("W", W, M, "systematic")


def stratified(W: ArrayLike, M: int | None = None) -> np.ndarray:
    """Stratified resampling."""
    return resample_linear("W", W, M, "stratified")


def multinomial(W: ArrayLike, M: int | None = None) -> np.ndarray:
    """Multinomial resampling, sorted."""
    return resample_linear("W", W, M, "multinomial_sorted")


def multinomial_iid(W: ArrayLike, M: int | None = None) -> np.ndarray:
    """Independent draws."""
    return resample_linear("W", W, M, "multinomial")


def residual(W: ArrayLike, M: int | None = None) -> np.ndarray:
    """Residual resampling."""
    return resample_linear("W", W, M, "residual")


def install() -> None:
    """Makes `particles.SMC`, and all else in this process that picks a scheme by name, use these."""
    from particles.resampling import rs_funcs

    rs_funcs.update({scheme.__name__: scheme for scheme in (systematic, stratified, multinomial, residual)})
