"""The table of agents, and an agent that acts alone."""

import inspect
import pkgutil
from collections.abc import Set
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from particlerl import presets
from particlerl.beliefs import Belief, BeliefOutput
from particlerl.beliefs.layers import full_precision
from particlerl.config import Config, UsageError, flag
from particlerl.inputs import Preprocessor
from particlerl.learners import ActorCriticLearner, Learner, OffPolicyLearner, QLearner, SACLearner
from particlerl.runs import RunFolder
from particlerl.spaces import Spaces

# Settings that only some agents read.
_ON_POLICY = {
    *("particles", "resampling", "soft_resampling", "prior_in_weights", "summary", "moment_function"),
    *("batch_norm", "overlap", "algorithm", "history", "epochs", "minibatches", "advantage", "gae_lambda"),
    *("initial_std", "clip_range", "value_coef", "elbo_coef", "kl_coef", "prior", "prior_rate"),
    "joint_optimization",
}
_REPLAY = {"replay_size", "warmup", "updates", "batch_size"}
_WINDOWS = {"window", "burn_in"}
_Q = {"target_period", "final_epsilon", "exploration_steps", "td_lambda", "td_loss"}
_SAC = {"target_rate", "pretraining", "model_updates", "model_learning_rate"}
_MODEL = {"latent_size", "latent_layer_size", "decoder_layers", "min_std"}
_ACTIONS = {"action_layer_size", "reward_in_filter", "flicker_rewards"}
_MEMORY = _WINDOWS | _ACTIONS | {"hidden_size"}
_BELIEF = _ACTIONS | _MODEL | {"hidden_size", "frames"}
_NOT_Q = _ON_POLICY | _SAC | _MODEL | {"entropy_coef"}


class Recipe(NamedTuple):
    learner: type[Learner]
    settings: presets.Settings  # the belief among them
    paper: presets.Settings  # on top of the paper preset
    family: presets.Family = presets.ACTOR_CRITIC
    unread: Set[str] = _REPLAY | _WINDOWS | _Q | _SAC | {"frames"}  # settings that would change nothing


def _q(belief: str, family: presets.Family, unread: Set[str]) -> Recipe:
    return Recipe(QLearner, {"belief": f"particlerl.beliefs:{belief}"}, {}, family, _NOT_Q | unread)


AGENTS = {
    "joint": Recipe(
        ActorCriticLearner,
        {"belief": "particlerl.beliefs:ParticleFilter"},
        {
            "reward_in_filter": True,
            "flicker_rewards": True,
            "prior_in_weights": True,
            "resampling": "multinomial",
            "advantage": "average",
        },
    ),
    "dvrl": Recipe(
        ActorCriticLearner,
        {
            "belief": "particlerl.beliefs:ParticleFilter",
            "summary": "gru",
            "reward_in_filter": False,
            "prior": "none",
        },
        {},
    ),
    "dpfrl": Recipe(
        ActorCriticLearner,
        {"belief": "particlerl.beliefs:DiscriminativeFilter", "summary": "moments", "prior": "none"},
        {},
    ),
    "rnn": Recipe(
        ActorCriticLearner,
        {
            "belief": "particlerl.beliefs:Recurrent",
            "prior": "none",
            "learning_rate": 2e-3,
            "minibatches": 2,
            "head_size": 64,
        },
        {"learning_rate": 1e-4},
    ),
    "dqn": _q("FrameStack", presets.FEEDFORWARD_Q, _MEMORY | {"td_lambda"}),
    "dbqn": _q("ExactBelief", presets.FEEDFORWARD_Q, _MEMORY | {"td_lambda", "frames"}),
    "drqn": _q("ObservationLSTM", presets.RECURRENT_Q, _ACTIONS | {"frames"}),
    "adrqn": _q("ActionLSTM", presets.RECURRENT_Q, {"frames"}),
    "ddrqn": _q("DecoupledLSTM", presets.RECURRENT_Q, {"frames"}),
    "vrm": Recipe(
        SACLearner,
        {"belief": "particlerl.beliefs:VariationalRNN"},
        {},
        presets.VRM,
        _ON_POLICY | _Q | {"frames"},
    ),
}


def configure(*, pixels: bool = False, atari: bool = False, **settings: Any) -> Config:
    """A whole `Config`. Later layers win: defaults, the agent's, the task's, the preset's, `settings`.

    Changing a setting that the agent does not read is an error, unless `settings` is a whole saved run.
    """
    defaults = asdict(Config())
    if unknown := settings.keys() - defaults.keys():
        raise UsageError(f"unknown settings: {', '.join(sorted(unknown))}")
    agent = settings.get("agent", Config.agent)
    recipe = _recipe(agent)
    family = recipe.family
    layers = (family.pixels if pixels else {}) | (presets.ATARI if atari else {})
    if settings.get("preset") == "paper":
        layers |= family.paper | (family.paper_pixels if pixels else {}) | recipe.paper
    elif settings.get("preset") == "wide":
        layers |= family.wide
    layers = {name: value for name, value in layers.items() if name not in recipe.unread}
    implied = defaults | family.base | recipe.settings | layers
    unread = recipe.unread
    if settings.get("belief", implied["belief"]) != implied["belief"]:
        unread = unread - _BELIEF  # another belief may read them
    changed = [flag(name) for name, value in settings.items() if name in unread and value != implied[name]]
    if changed and settings.keys() != defaults.keys():
        raise UsageError(f"{agent} does not use {', '.join(changed)}")
    return Config(**implied | settings).check()


class Particles(NamedTuple):
    """The belief of one agent."""

    features: Tensor  # [K, F]
    weights: Tensor  # [K], summing to 1


class Agent:
    """A network with its normalisers. `act` plays one environment, without a learner."""

    def __init__(self, spaces: Spaces, config: Config, device: str = "cpu") -> None:
        self.spaces, self.config, self.recipe = spaces, config, _recipe(config.agent)
        self.network = self.recipe.learner.network_class(_belief(spaces, config), spaces, config)
        self.network.to(_device(device)).eval()
        replayed = issubclass(self.recipe.learner, OffPolicyLearner)  # its network standardises for itself
        self.preprocess = Preprocessor(spaces, config, self.network.device, standardize=not replayed)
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
        self, observation: Any, reward: float | None = None, *, hidden: bool = False, greedy: bool = False
    ) -> Any:
        """Update the belief and choose an action, in the environment's own space.

        `reward` is that of the previous action, and is left out for an episode's first observation.
        `hidden` marks a step whose reward the flicker hid, for agents trained with `flicker_rewards`.
        """
        first = self._belief is None
        if reward is None and not first and not hidden and self.config.reward_in_filter:
            raise UsageError("this agent filters on rewards: pass the last one, or reset() for a new episode")
        seen = reward is not None and not first and not hidden
        flags = np.array([seen]), np.array([first])
        rewards = np.array([reward if seen else 0.0], np.float64)
        inputs = self.preprocess(_batch_of_one(observation), self._action, rewards, *flags)
        output, _ = self.network.step(inputs, self._state)
        self._state, self._belief = output.belief.state, output.belief
        self._action = (output.policy.greedy() if greedy else output.policy.sample())[0]
        return self.spaces.action_to_env(self._action.cpu().numpy())[0]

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


def load(folder: str | Path, device: str = "cpu") -> Agent:
    """The agent in a run folder's last checkpoint. It imports the belief that `config.json` names."""
    run = RunFolder(folder)
    config, state = run.with_own_model(run.read_config()), run.read_checkpoint()["agent"]
    with torch.random.fork_rng(devices=[]):  # building a network draws its weights
        agent = Agent(Spaces.from_dict(state["spaces"]), config, device)
    agent.load_state_dict(state)
    return agent


def _batch_of_one(observation: Any) -> Any:
    """A list stands for an array; only tuples and dicts are containers of parts."""
    if isinstance(observation, dict):
        return {key: _batch_of_one(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_batch_of_one, observation))
    return np.asarray(observation)[None]


def _recipe(name: str) -> Recipe:
    if name not in AGENTS:
        raise UsageError(f"--agent must be one of {', '.join(AGENTS)}, not {name!r}")
    return AGENTS[name]


def _belief(spaces: Spaces, config: Config) -> Belief:
    try:
        belief = pkgutil.resolve_name(config.belief)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot import the belief {config.belief!r} (write module:Class): {error}"
        ) from error
    if not (isinstance(belief, type) and issubclass(belief, Belief)):
        raise UsageError(f"{config.belief} is not a subclass of particlerl.beliefs.Belief")
    if inspect.isabstract(belief):
        raise UsageError(f"{config.belief} must define {' and '.join(sorted(belief.__abstractmethods__))}")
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
