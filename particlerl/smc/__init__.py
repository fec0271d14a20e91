"""A batched, differentiable particle filter and its smoothers, for models written in plain PyTorch."""

from particlerl.smc.compiled import CompileError
from particlerl.smc.counts import EulerMultinomial, NegativeBinomial
from particlerl.smc.distributions import log_prob
from particlerl.smc.filter import ParticleFilter
from particlerl.smc.model import Model
from particlerl.smc.simulation import Paths, forecast, simulate
from particlerl.smc.smooth import backward_sample, genealogy
from particlerl.smc.state import Estimate, History, Run, State

__all__ = [
    "CompileError",
    "Estimate",
    "EulerMultinomial",
    "History",
    "Model",
    "NegativeBinomial",
    "ParticleFilter",
    "Paths",
    "Run",
    "State",
    "backward_sample",
    "forecast",
    "genealogy",
    "log_prob",
    "simulate",
]
