"""An agent that acts alone."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from particlerl.agents.settings import belief_class, belief_name, is_known, reopen
from particlerl.agents.table import AGENTS
from particlerl.beliefs import Belief, BeliefOutput
from particlerl.config import Config, UsageError, require_trust
from particlerl.envs.inputs import Preprocessor, empty_entries
from particlerl.envs.make import env_name, module_of
from particlerl.nn.layers import full_precision, in_float32
from particlerl.run.folder import RunFolder
from particlerl.spaces import Spaces, flat_mask


class Particles(NamedTuple):
    """The belief of one agent."""

    features: Tensor  # [K, F]
    weights: Tensor  # [K], summing to 1


class Agent:
    """A network with its normalisers. `act` plays one environment, without a learner."""

    def __init__(self, spaces: Spaces, config: Config, device: str = "cpu") -> None:
        self.spaces, self.config, self.recipe = spaces, config, AGENTS[config.agent]
        with in_float32():
            self.network: Any = self.recipe.learner.network_class(_belief(spaces, config), spaces, config)
        self.network.to(_device(device)).eval()
        self.preprocess = Preprocessor(spaces, config, self.network.device, not self.network.raw_inputs)
        self.reset()

    def reset(self) -> None:
        """Forget the past. Call it before each new episode, and after a lost life on Atari."""
        self._state = self.network.initial_state(1)
        self._action = self.spaces.zero_action(1)
        self._belief: BeliefOutput | None = None

    @property
    def belief(self) -> Particles | None:
        """After the last observation. The tensors are the caller's own."""
        if self._belief is None:
            return None
        features, log_weights = self._belief.features[0, 0], self._belief.log_weights[0, 0]
        return Particles(full_precision(features).clone(), log_weights.exp())

    @torch.inference_mode()
    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        hidden: bool = False,
        greedy: bool = False,
        action_mask: Any = None,
    ) -> Any:
        """Update the belief and choose an action, in the environment's own space.

        `reward` is that of the previous action, and is left out for an episode's first observation.
        `hidden` marks a step whose reward the flicker hid, for agents trained with `flicker_rewards`.
        `action_mask` marks the legal actions, and is needed if any was illegal in training.
        """
        first = self._belief is None
        if reward is None and not first and not hidden and self.config.get("reward_in_filter"):
            raise UsageError("this agent filters on rewards: pass the last one, or reset() for a new episode")
        seen = reward is not None and not first and not hidden
        flags = np.array([seen]), np.array([first])
        rewards = np.array(reward if seen else 0.0, np.float64).reshape(1)
        arrays = self.spaces.split(observation, batched=False)
        inputs = self.preprocess(arrays, self._action, rewards, *flags, self._mask(action_mask))
        output, _ = self.network.step(inputs, self._state)
        self._state, self._belief = output.belief.state, output.belief
        self._action = (output.policy.greedy() if greedy else output.policy.sample())[0]
        return self.spaces.action_to_env(self._action.cpu().numpy())[0]

    def _mask(self, mask: Any) -> np.ndarray | None:
        if mask is None:
            if self.preprocess.masked:
                raise UsageError("this agent learned with action masks: pass the present one as action_mask")
            return None
        if not self.spaces.action.classes:
            raise UsageError("action_mask is for discrete actions, and this agent's are a Box")
        legal = flat_mask(mask, self.spaces.action.classes)[None]
        if empty_entries(legal, self.spaces.action).any():
            raise UsageError("action_mask allows no action")
        return legal

    def state_dict(self) -> dict[str, Any]:
        return {
            "spaces": asdict(self.spaces),
            "network": self.network.state_dict(),
            "normalizers": self.preprocess.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.require_spaces(Spaces.from_dict(state["spaces"]))
        try:
            self.network.load_state_dict(state["network"])
        except RuntimeError as error:
            raise UsageError("checkpoint.pt does not fit the settings in config.json") from error
        self.preprocess.load_state_dict(state["normalizers"])

    def require_spaces(self, spaces: Spaces) -> None:
        if spaces != self.spaces:
            raise UsageError(
                "the environment's observations or actions differ from those that the run trained on"
            )


def load(
    folder: str | Path, device: str = "cpu", *, belief: str | type[Belief] | None = None, trust: bool = False
) -> Agent:
    """The agent in a run folder's last checkpoint.

    A module that the folder names is imported only with `trust`, unless it is particlerl's, ale-py's or
    POPGym's. Instead, you may import it yourself, or give the `belief` again.
    """
    run = RunFolder(folder)
    config = run.with_own_model(trusted(run.read_config(), belief, trust))
    state = run.read_checkpoint()["agent"]
    with torch.random.fork_rng(devices=[]):  # building a network draws its weights
        agent = Agent(Spaces.from_dict(state["spaces"]), config, device)
    agent.load_state_dict(state)
    return agent


def trusted(saved: Config, belief: str | type[Belief] | None, trust: bool) -> Config:
    """A saved run's `Config`, after the imports that the caller has allowed."""
    if belief is not None:
        saved = saved.replace(belief=belief_name(belief))
    elif not (trust or is_known(saved.belief)):
        require_trust(saved.belief.partition(":")[0], "belief")
    if trust and module_of(saved.env):
        env_name(saved.env)
    return reopen(saved)


def _belief(spaces: Spaces, config: Config) -> Belief:
    belief = belief_class(config.belief)
    try:
        inspect.signature(belief).bind(spaces, config, **config.belief_kwargs)
    except TypeError as error:
        raise UsageError(f"--belief-kwargs do not fit {config.belief}: {error}") from error
    return belief(spaces, config, **config.belief_kwargs)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition(". ")[0]  # the rest can run to pages
        raise UsageError(f"cannot use --device {name}: {cause}") from error
