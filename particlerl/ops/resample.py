"""Ancestor indices drawn from log-weights."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from particlerl.ops.arrays import from_numpy
from particlerl.ops.checks import check_companion, check_count, check_log_weights
from particlerl.ops.dispatch import Op
from particlerl.ops.methods import METHODS
from particlerl.ops.seeds import SEEDS, draw_seed

Array = TypeVar("Array", Tensor, ndarray)


def resample(
    log_weights: Array,
    num_samples: int | None = None,
    *,
    method: str = "systematic",
    generator: "torch.Generator | np.random.Generator | None" = None,
    uniforms: Array | None = None,
    check: bool = True,
) -> Array:
    """Draws int64 ancestors `[..., M]` from unnormalised log-weights `[..., K]`. M defaults to K.

    Ancestor j is the first particle whose cumulative weight is strictly above probe j, so a particle of
    weight zero is never chosen. With uniforms u in [0, 1):

    | `method`             | Probe j                                                    | `uniforms` |
    |----------------------|------------------------------------------------------------|------------|
    | `systematic`         | (j + u) / M                                                | `[...]`    |
    | `stratified`         | (j + u_j) / M                                              | `[..., M]` |
    | `multinomial`        | u_j                                                        | `[..., M]` |
    | `multinomial_sorted` | the j-th smallest u                                        | `[..., M]` |
    | `residual`           | floor(M W_k) copies of each k, then u_j on the remainders  | `[..., M]` |

    A row with NaN, +inf or no mass raises `ValueError` on a CPU and fails a device assert on a GPU.
    With `check=False` it gets the identity, min(j, K - 1).

    A NumPy array in gives a NumPy array out, and `generator` may be NumPy's. The default is always torch's.
    """
    if isinstance(log_weights, ndarray):
        tensor = from_numpy("log_weights", log_weights)
        given = None if uniforms is None else from_numpy("uniforms", uniforms)
        return resample(
            tensor, num_samples, method=method, generator=generator, uniforms=given, check=check
        ).numpy()
    shape = check_log_weights(log_weights)
    num_samples = shape[-1] if num_samples is None else check_count("num_samples", num_samples, 0)
    uniforms, seeds = draw(log_weights, num_samples, method, generator, uniforms)
    return _resample(log_weights, uniforms, seeds, method, num_samples, check)[0]


def draw(
    log_weights: Tensor,
    num_samples: int,
    method: str,
    generator: Any,
    uniforms: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The randomness of one call: the caller's uniforms, checked, or else a seed from the generator."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if uniforms is None:
        if generator is not None and isinstance(generator, np.random.Generator):
            return None, torch.tensor(generator.integers(SEEDS), device=log_weights.device)
        return None, draw_seed(log_weights.device, generator)
    if generator is not None:
        raise ValueError("pass generator or uniforms, not both")
    batch = log_weights.shape[:-1]
    check_companion(
        "uniforms", uniforms, batch if method == "systematic" else (*batch, num_samples), log_weights
    )
    return uniforms.detach().sort().values if method == "multinomial_sorted" else uniforms, None


_resample = Op(
    "resample",
    "Tensor log_weights, Tensor? uniforms, Tensor? seeds, str method, SymInt num_samples, bool check",
    gradient=None,
)
