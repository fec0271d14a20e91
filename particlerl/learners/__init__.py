"""Learners: what acts on a belief, and the losses that train both."""

from particlerl.learners.actor_critic import ActorCriticLearner
from particlerl.learners.base import Learner, Runtime
from particlerl.learners.filtering import FilterLearner
from particlerl.learners.network import ActorCritic
from particlerl.learners.off_policy import OffPolicyLearner
from particlerl.learners.q import QLearner
from particlerl.learners.sac import SACLearner

__all__ = [
    "ActorCritic",
    "ActorCriticLearner",
    "FilterLearner",
    "Learner",
    "OffPolicyLearner",
    "QLearner",
    "Runtime",
    "SACLearner",
]
