"""Fast, correct particle-filter kernels for PyTorch."""

from particlerl import smc
from particlerl.ops.backends import use_backend
from particlerl.ops.conditional import conditional_resample
from particlerl.ops.counts import binomial_log_prob, negative_binomial_log_prob, poisson_log_prob
from particlerl.ops.density import bernoulli_log_prob, normal_log_prob, sample_proposal
from particlerl.ops.gather import gather
from particlerl.ops.methods import METHODS
from particlerl.ops.normalize import Normalized, normalize
from particlerl.ops.offspring import gather_, keep_survivors, offspring
from particlerl.ops.paths import trace_paths
from particlerl.ops.resample import resample
from particlerl.ops.sample import binomial, gamma, poisson
from particlerl.ops.statistics import (
    weighted_circular_mean,
    weighted_covariance,
    weighted_mean,
    weighted_quantile,
    weighted_variance,
)
from particlerl.ops.step import Step, step
from particlerl.ops.transport import Transported, transport

__all__ = [
    "METHODS",
    "Normalized",
    "Step",
    "Transported",
    "bernoulli_log_prob",
    "binomial",
    "binomial_log_prob",
    "conditional_resample",
    "gamma",
    "gather",
    "gather_",
    "keep_survivors",
    "negative_binomial_log_prob",
    "normal_log_prob",
    "normalize",
    "offspring",
    "poisson",
    "poisson_log_prob",
    "resample",
    "sample_proposal",
    "smc",
    "step",
    "trace_paths",
    "transport",
    "use_backend",
    "weighted_circular_mean",
    "weighted_covariance",
    "weighted_mean",
    "weighted_quantile",
    "weighted_variance",
]
