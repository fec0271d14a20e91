"""Beliefs: modules that turn a history into weighted features for a policy to read."""

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.bayes import BayesFilter, BootstrapFilter, RockSampleFilter
from particlerl.beliefs.dpfrl import DiscriminativeFilter
from particlerl.beliefs.exact import ExactBelief
from particlerl.beliefs.frames import FrameStack
from particlerl.beliefs.lstm import ActionLSTM, DecoupledLSTM, ObservationLSTM
from particlerl.beliefs.model_filter import Hypotheses, ModelFilter
from particlerl.beliefs.particle_filter import ParticleFilter
from particlerl.beliefs.rnn import Recurrent
from particlerl.beliefs.vrnn import VariationalRNN
from particlerl.envs.inputs import Inputs
from particlerl.nn.encoder import EncoderSettings, InputEncoder

__all__ = [
    "ActionLSTM",
    "BayesFilter",
    "Belief",
    "BeliefOutput",
    "BootstrapFilter",
    "DecoupledLSTM",
    "DiscriminativeFilter",
    "EncoderSettings",
    "ExactBelief",
    "FrameStack",
    "Hypotheses",
    "InputEncoder",
    "Inputs",
    "ModelFilter",
    "ObservationLSTM",
    "ParticleFilter",
    "Recurrent",
    "RockSampleFilter",
    "Tensors",
    "VariationalRNN",
]
