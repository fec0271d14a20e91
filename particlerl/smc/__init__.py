"""A batched, differentiable particle filter and its smoothers, for models made of `torch.distributions`."""

from particlerl.smc.filter import History, ParticleFilter, Run, State
from particlerl.smc.model import Model
from particlerl.smc.smooth import backward_sample, genealogy

__all__ = ["History", "Model", "ParticleFilter", "Run", "State", "backward_sample", "genealogy"]
