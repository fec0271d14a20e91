"""The agents by name. A new one is a belief, and a row here."""

from typing import NamedTuple

from particlerl.agents.presets import ACTOR_CRITIC, FEEDFORWARD_Q, FILTER, RECURRENT_Q, VRM, Family, Layer
from particlerl.learners import ActorCriticLearner, FilterLearner, Learner, QLearner, SACLearner


class Recipe(NamedTuple):
    belief: str  # a class of `particlerl.beliefs`
    learner: type[Learner]
    family: Family
    own: Layer = {}  # on top of its family's base  # noqa: RUF012
    paper: Layer = {}  # on top of its family's paper preset  # noqa: RUF012


_JOINT: Layer = {"particles": 1}  # each reads every observation, so more of them add no return
_JOINT_PAPER: Layer = {
    "reward_in_filter": True,
    "flicker_rewards": True,
    "prior_in_weights": True,
    "resampling": "multinomial",
    "advantage": "average",
}
_DVRL: Layer = {"summary": "gru", "reward_in_filter": False, "prior": "none"}
_DPFRL: Layer = {"summary": "moments", "prior": "none"}

AGENTS = {
    "joint": Recipe("ParticleFilter", ActorCriticLearner, ACTOR_CRITIC, _JOINT, _JOINT_PAPER),
    "dvrl": Recipe("ParticleFilter", ActorCriticLearner, ACTOR_CRITIC, _DVRL),
    "dpfrl": Recipe("DiscriminativeFilter", ActorCriticLearner, ACTOR_CRITIC, _DPFRL),
    "rnn": Recipe("Recurrent", ActorCriticLearner, ACTOR_CRITIC, {"prior": "none"}, {"learning_rate": 1e-4}),
    "filter": Recipe("ModelFilter", FilterLearner, FILTER),
    "dqn": Recipe("FrameStack", QLearner, FEEDFORWARD_Q),
    "dbqn": Recipe("ExactBelief", QLearner, FEEDFORWARD_Q),
    "drqn": Recipe("ObservationLSTM", QLearner, RECURRENT_Q),
    "adrqn": Recipe("ActionLSTM", QLearner, RECURRENT_Q),
    "ddrqn": Recipe("DecoupledLSTM", QLearner, RECURRENT_Q),
    "vrm": Recipe("VariationalRNN", SACLearner, VRM),
}
