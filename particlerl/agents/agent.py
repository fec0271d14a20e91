"""An agent that acts alone."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from particlerl.agents.settings import belief_class, belief_name, reopen
from particlerl.agents.table import AGENTS
from particlerl.beliefs import Belief, BeliefOutput, Hypotheses, ModelFilter
from particlerl.config import PASSED, Config, UsageError, require_trust
from particlerl.envs.inputs import Preprocessor, empty_entries
from particlerl.envs.make import env_name, module_of
from particlerl.envs.model import find_model, model_name
from particlerl.envs.wrappers import wrapper_names
from particlerl.nn.layers import full_precision, in_float32
from particlerl.run.folder import RunFolder
from particlerl.smc.trees import at
from particlerl.spaces import Spaces, flat_mask


class Particles(NamedTuple):
    """The belief of one agent."""

    features: Tensor  # [K, F]
    weights: Tensor  # [K], summing to 1


class Agent:
    """A network with its normalisers. `act` plays one environment or a batch, without a learner."""

    def __init__(self, spaces: Spaces, config: Config, device: str = "cpu") -> None:
        self.spaces, self.config, self.recipe = spaces, config, AGENTS[config.agent]
        with in_float32():
            self.network: Any = self.recipe.learner.network_class(_belief(spaces, config), spaces, config)
        self.network.to(_device(device)).eval()
        self.preprocess = Preprocessor(spaces, config, self.network.device, not self.network.raw_inputs)
        self.reset()

    def reset(self, num_envs: int | None = None) -> None:
        """Forget the past. Call it before each new episode, and after a lost life on Atari.

        With `num_envs` the agent plays that many environments at once, until the next `reset`.
        """
        if num_envs is not None and not (isinstance(num_envs, int | np.integer) and num_envs > 0):
            raise UsageError(f"num_envs must be a positive whole number, not {num_envs!r}")
        self._batched = num_envs is not None
        self._state = self.network.initial_state(num_envs or 1)
        self._action = self.spaces.zero_action(num_envs or 1)
        self._belief: BeliefOutput | None = None

    @property
    def belief(self) -> Particles | Hypotheses | None:
        """After the last observation; of a batch, it leads with B. The tensors are the caller's own.

        The `filter` agent gives states of its model. The others give features, which stand for no state.
        """
        if self._belief is None:
            return None
        rows = slice(None) if self._batched else 0
        if isinstance(self.network.belief, ModelFilter):
            return at(self.network.belief.hypotheses(self._state), rows)
        features, log_weights = self._belief.features[0, rows], self._belief.log_weights[0, rows]
        return Particles(full_precision(features).clone(), log_weights.exp())

    @torch.inference_mode()
    def act(
        self,
        observation: Any,
        reward: Any = None,
        *,
        first: Any = None,
        hidden: Any = None,
        greedy: bool = False,
        action_mask: Any = None,
    ) -> Any:
        """Update the belief and choose an action, in the environment's own space.

        After `reset(num_envs)` the arguments and the result lead with B, as a vector environment's do.

        Args:
            observation: As the environment gave it.
            reward: That of the previous action. It is left out for the first observation after `reset`.
            first: Marks an observation that starts a new episode, so that its past is forgotten.
            hidden: Marks a step whose reward the flicker hid, for agents trained with `flicker_rewards`.
            greedy: Take the policy's mean or likeliest action instead of sampling.
            action_mask: Marks the legal actions, and is needed if any was illegal in training.
        """
        starts = self._column("first", first, bool) | (self._belief is None)
        seen = ~(starts | self._column("hidden", hidden, bool))
        needed = self.config.get("reward_in_filter") and self.network.belief.reads_rewards
        if reward is None and seen.any() and needed:
            raise UsageError("this agent filters on rewards: pass the last one, or reset() for a new episode")
        seen &= reward is not None
        rewards = np.where(seen, self._column("reward", reward, np.float64), 0.0)
        arrays = self.spaces.split(observation, self._batched)
        if sizes := {len(array) for array in arrays} - {len(seen)}:
            raise UsageError(f"there are {sizes.pop()} observations, but reset() was given {len(seen)}")
        inputs = self.preprocess(arrays, self._action, rewards, seen, starts, self._mask(action_mask))
        output, _ = self.network.step(inputs, self._state)
        self._state, self._belief = output.belief.state, output.belief
        self._action = (output.policy.greedy() if greedy else output.policy.sample())[0]
        actions = self.spaces.action_to_env(self._action.cpu().numpy())
        return actions if self._batched else actions[0]

    def _column(self, name: str, values: Any, dtype: Any) -> np.ndarray:
        """[B], with zeros for None."""
        count = len(self._action)
        column = np.zeros(count, dtype) if values is None else np.asarray(values, dtype).ravel()
        if len(column) != count:
            raise UsageError(
                f"{name} must hold {count} value(s), one for each environment, not {len(column)}"
            )
        return column

    def _mask(self, mask: Any) -> np.ndarray | None:
        if mask is None:
            if self.preprocess.masked:
                raise UsageError("this agent learned with action masks: pass the present one as action_mask")
            return None
        if not self.spaces.action.classes:
            raise UsageError("action_mask is for discrete actions, and this agent's are a Box")
        legal = np.array(
            [flat_mask(x, self.spaces.action.classes) for x in (mask if self._batched else [mask])]
        )
        if len(legal) != len(self._action):
            raise UsageError(f"action_mask must have {len(self._action)} rows, not {len(legal)}")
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

    def inherit(self, state: dict[str, Any]) -> None:
        """Take the weights and normalisers of another run's agent, with or without its prior policy."""
        own, theirs = self.network.state_dict(), state["network"]
        weights = {
            f"prior.{x.removeprefix('policy.')}": w for x, w in theirs.items() if x.startswith("policy.")
        }
        weights = {x: w for x, w in (weights | theirs).items() if x in own or not x.startswith("prior.")}
        for name in own | weights:
            here, there = (list(x[name].shape) if name in x else "absent" for x in (own, weights))
            if here != there:
                raise UsageError(
                    f"the weights of --init-from do not fit these settings: {name} is {there} there, "
                    f"and {here} here"
                )
        self.load_state_dict(state | {"network": weights})

    def require_spaces(self, spaces: Spaces) -> None:
        if spaces != self.spaces:
            raise UsageError(
                "the environment's observations or actions differ from those that the run trained on"
            )


def load(
    folder: str | Path,
    device: str = "cpu",
    *,
    belief: str | type[Belief] | None = None,
    model: Any = None,
    trust: bool = False,
    best: bool = False,
) -> Agent:
    """The agent in a run folder's last checkpoint, or in the one whose periodic evaluation was `best`.

    A module that the folder names is imported only with `trust`, unless it is particlerl's, ale-py's or
    POPGym's. Instead, you may import it yourself, or give the `belief` or the `model` again.
    """
    run = RunFolder(folder)
    saved = run.read_config() if model is None else run.read_config().replace(model=model_name(model))
    config = run.with_own_model(trusted(saved, belief, trust))
    state = run.read_checkpoint(best)["agent"]
    with torch.random.fork_rng(devices=[]):  # building a network draws its weights
        agent = Agent(Spaces.from_dict(state["spaces"]), config, device)
    agent.load_state_dict(state)
    return agent


def trusted(saved: Config, belief: str | type[Belief] | None, trust: bool) -> Config:
    """A saved run's `Config`, after the imports that the caller has allowed."""
    if belief is not None:
        saved = saved.replace(belief=belief_name(belief))
    elif not (trust or saved.belief in PASSED):
        require_trust(saved.belief.partition(":")[0], "belief")
    if trust and module_of(saved.env):
        env_name(saved.env)
    config = reopen(saved)
    if trust:
        wrapper_names(config.wrapper)
        model_name(config.model)
    elif config.model:
        find_model(config.model)
    return config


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
