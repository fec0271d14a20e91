"""Beliefs: modules that turn a history into weighted features for a policy to read."""

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.dpfrl import DiscriminativeFilter
from particlerl.beliefs.encoder import InputEncoder
from particlerl.beliefs.particle_filter import ParticleFilter
from particlerl.beliefs.rnn import Recurrent
from particlerl.inputs import Inputs

__all__ = [
    "Belief",
    "BeliefOutput",
    "DiscriminativeFilter",
    "InputEncoder",
    "Inputs",
    "ParticleFilter",
    "Recurrent",
    "Tensors",
]
