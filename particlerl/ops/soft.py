"""Soft resampling (Karkus, Hsu and Lee, 2018): draw from flattened weights, then correct for it."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.gather import gather
from particlerl.ops.normalize import normalize


def mixture(filtered: Tensor, resampled: Tensor, alpha: Any) -> tuple[Tensor, Tensor]:
    """log q and log(W / q), for q = alpha W + (1 - alpha) / (the number of live particles).

    A dead particle has q = 0. So has all of a row that is not `resampled`, which `step` then leaves alone.
    """
    if not isinstance(alpha, (float, Real)):
        raise TypeError(f"alpha must be a number, not {type(alpha).__name__}")
    if not 0 <= float(alpha) <= 1:
        raise ValueError(f"alpha must lie in [0, 1], not {alpha}")
    live = (filtered > -math.inf) & resampled[..., None]
    filtered = filtered.where(live, 0)
    share = (1 - float(alpha)) / live.sum(-1, keepdim=True).clamp(min=1).to(filtered.dtype)
    log_q = torch.logaddexp(filtered + (math.log(alpha) if alpha else -math.inf), share.log())
    return log_q.detach().where(live, -math.inf), filtered - log_q


def correction(log_ratios: Tensor, ancestors: Tensor) -> tuple[Tensor, Tensor]:
    """The ancestors' W / q as normalised log-weights, and the log of their mean."""
    log_weights, log_sum, _ = normalize(gather(log_ratios, ancestors))
    return log_weights, log_sum - math.log(ancestors.shape[-1])
