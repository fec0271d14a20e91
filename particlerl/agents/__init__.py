"""Agents: a belief under a learner, with the settings of both."""

from particlerl.agents.agent import Agent, load
from particlerl.agents.settings import configure
from particlerl.agents.table import AGENTS

__all__ = ["AGENTS", "Agent", "configure", "load"]
