"""The resampling methods, and the messages with which back ends refuse bad values."""

import numpy as np
from torch import Tensor

METHODS = ("systematic", "stratified", "multinomial_sorted", "multinomial", "residual")
"""In the order of `Method` in `csrc/common/resample.h`."""

ORDERED_METHODS = METHODS[:3]
"""The methods whose ancestors are sorted."""

BAD_UNIFORMS = "uniforms must lie in [0, 1)"
BAD_THRESHOLD = "ess_threshold is a fraction of K, and must lie in [0, 1]"


def check_gpu_row(log_weights: Tensor, num_samples: int) -> None:
    """The GPU kernels count a row's particles and slots in 32 bits."""
    if (log_weights.shape[-1] | num_samples) >> 32:
        sizes = f"{log_weights.shape[-1]} and {num_samples}"
        raise ValueError(f"a GPU resamples rows of fewer than 2^32 particles and samples, not {sizes}")


def bad_row_error(log_weights: Tensor, flat_row: int) -> ValueError:
    """The error for a row that cannot be resampled."""
    index = tuple(int(i) for i in np.unravel_index(flat_row, log_weights.shape[:-1]))
    row = log_weights[index]
    cause = "holds NaN" if row.isnan().any() else "holds +inf" if row.max() > 0 else "has no mass (all -inf)"
    name = f"row {index[0] if len(index) == 1 else index}" if index else "row 0"
    return ValueError(f"cannot resample {name} of log_weights: it {cause}")


def bad_index_error(ancestors: Tensor, count: int) -> RuntimeError:
    """The error for ancestors outside [0, count), of the type that `torch.gather` raises."""
    index = ancestors[(ancestors < 0) | (ancestors >= count)][0]
    return RuntimeError(f"ancestors: index {int(index)} is out of bounds for {count} particles")
