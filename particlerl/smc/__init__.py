"""A batched, differentiable particle filter, its smoothers and inference, for models in plain PyTorch."""

from particlerl.smc.compiled import CompileError
from particlerl.smc.counts import EulerMultinomial, NegativeBinomial
from particlerl.smc.distributions import log_prob
from particlerl.smc.filter import ParticleFilter
from particlerl.smc.inference.gibbs import particle_gibbs
from particlerl.smc.inference.if2 import Fit, if2
from particlerl.smc.inference.pmmh import pmmh
from particlerl.smc.inference.results import Chains, Population
from particlerl.smc.inference.session import InferenceWarning
from particlerl.smc.inference.smc2 import Sequential, smc2
from particlerl.smc.inference.temper import Tempered, temper
from particlerl.smc.model import Model
from particlerl.smc.simulation import Paths, forecast, simulate
from particlerl.smc.smooth import backward_sample, genealogy
from particlerl.smc.state import Estimate, History, Run, State

__all__ = [
    "Chains",
    "CompileError",
    "Estimate",
    "EulerMultinomial",
    "Fit",
    "History",
    "InferenceWarning",
    "Model",
    "NegativeBinomial",
    "ParticleFilter",
    "Paths",
    "Population",
    "Run",
    "Sequential",
    "State",
    "Tempered",
    "backward_sample",
    "forecast",
    "genealogy",
    "if2",
    "log_prob",
    "particle_gibbs",
    "pmmh",
    "simulate",
    "smc2",
    "temper",
]
