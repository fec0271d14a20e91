"""How noisy the estimate of the log-likelihood is, and how many particles would do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from particlerl.ops.checks import check_count

BEST, TOLERABLE, TOO_NOISY = 1.2, 1.5, 2.0
"""Standard deviations of the log-likelihood. The best is about that of Doucet et al. (2015)."""
FEWEST, MOST = 100, 5000
"""The numbers of particles between which a method chooses, if it is given none."""


def first_count(num_particles: int | None) -> int:
    """The number of particles to begin with."""
    return FEWEST if num_particles is None else check_count("num_particles", num_particles, 1)


def noise_of(runs: Sequence[Any]) -> float:
    """The root mean variance of a batch of filters that was run several times. No one counts beyond 5²."""
    with np.errstate(invalid="ignore"):
        return float(np.fmin(np.var(runs, 0, ddof=1), 25).mean() ** 0.5)


def enough(num_particles: int, noise: float) -> int:
    """The number, to one digit, that gives the best noise. The variance goes as 1 / K, once it is small."""
    return round(float(f"{num_particles * (noise / BEST) ** 2:.1g}"))
