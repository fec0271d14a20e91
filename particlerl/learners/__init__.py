"""Learners: what acts on a belief, and the losses that train both."""

from particlerl.learners.actor_critic import ActorCriticLearner
from particlerl.learners.base import Learner
from particlerl.learners.network import ActorCritic

__all__ = ["ActorCritic", "ActorCriticLearner", "Learner"]
