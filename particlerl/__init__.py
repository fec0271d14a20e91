"""Fast, correct particle-filter kernels for PyTorch."""

from particlerl.ops.backends import use_backend
from particlerl.ops.density import bernoulli_log_prob, normal_log_prob, sample_proposal
from particlerl.ops.gather import gather
from particlerl.ops.methods import METHODS
from particlerl.ops.normalize import Normalized, normalize
from particlerl.ops.resample import resample
from particlerl.ops.step import Step, step

__all__ = [
    "METHODS",
    "Normalized",
    "Step",
    "bernoulli_log_prob",
    "gather",
    "normal_log_prob",
    "normalize",
    "resample",
    "sample_proposal",
    "step",
    "use_backend",
]
