"""Small tasks with known answers, and helpers that several test files use."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from particlerl.agents import AGENTS, Agent, configure, load
from particlerl.agents.settings import Flags
from particlerl.beliefs import Belief, BeliefOutput
from particlerl.config import Config, Task, flag
from particlerl.envs.make import env_name, envs_for, spaces_of
from particlerl.envs.mountain_hike import Hike
from particlerl.envs.stream import Stream
from particlerl.learners import ActorCriticLearner
from particlerl.run.loop import runtime_for

TINY = {
    "num_envs": 4,
    "rollout": 4,
    "particles": 3,
    "hidden_size": 20,
    "latent_size": 3,
    "latent_layer_size": 6,
    "layer_size": 8,
    "action_layer_size": 5,
    "epochs": 1,
    "minibatches": 2,
    "log_steps": 1,
    "steps": 48,
    "device": "cpu",
    "progress": False,
}
FLAGS = [word for name, value in TINY.items() if name != "progress" for word in (flag(name), str(value))]


RENT = """discount: 0.5  values: reward  states: 2  actions: 2  observations: 2
T: * uniform  O: * identity  R: * : * : * : * 3"""
ON_POLICY = [name for name, recipe in AGENTS.items() if recipe.learner is ActorCriticLearner]
TINY_REPLAY = {
    "warmup": 16,
    "updates": 2,
    "batch_size": 5,
    "window": 3,
    "pretraining": 2,
    "target_period": 32,
}


def tiny(agent="joint", task=Task(), **settings):  # noqa: B008
    """`settings` on top of those of `TINY` that have an effect on this agent."""
    flags = Flags(settings := settings | {"agent": agent})
    small = {name: value for name, value in (TINY | TINY_REPLAY).items() if name in flags.table}
    values = flags.implied(settings.get("preset", "default"), task) | small | settings
    context = Config(**values, task=task, belief_class=flags.belief)
    read = [
        name for name in small if not flags.needs(name) or any(x.holds(context) for x in flags.needs(name))
    ]
    return {name: small[name] for name in read} | {"progress": False} | settings


def assemble(env="particlerl/MountainHike-v0", **settings):
    """A tiny agent in training mode, its learner and its stream."""
    settings = {name: value for name, value in tiny(**settings).items() if name != "progress"}
    return assembled(
        configure(Task(pixels=settings.get("foreground", False)), **settings, env=env_name(env)), env
    )


def assembled(config, env):
    envs = envs_for(config, config.num_envs, env)
    agent = Agent(spaces_of(envs), config, config.device)
    learner = agent.recipe.learner(agent.network.train(), config, runtime_for(agent))
    return agent, learner, Stream(envs, agent.preprocess, seed=0, learn=True)


def trained(iterations=7, **settings):
    """A learner after some iterations of the path that a GPU takes, and all it has learned and logged."""
    torch.manual_seed(0)
    agent, learner, stream = assemble(**settings)
    learner.one_pass = False
    figures = [learner.iterate(stream, i / iterations) for i in range(iterations)]
    return learner, (figures, agent.network.state_dict(), learner.state_dict())


def weights_of(folder, **options):
    return {name: x.tolist() for name, x in load(folder, **options).network.state_dict().items()}


def torchrun(folder, *words, gpus=False):
    """Two processes that meet on the loopback interface, and must succeed."""
    local = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]),
    }
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *words]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | local, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    return result


def old_runs(format, folder):
    """Tiny runs of each agent, written by the release that had this format, and what it computed of them."""
    with tarfile.open(Path(__file__).with_name(f"format-{format}") / "agents.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def pixels():
    return Sampler(Box(0, 255, (1, 36, 36), np.uint8), Discrete(3))


# Settings that a graph could get wrong, and the number of graphs of the update that they need.
GRAPH_CASES = {
    name: ({"rollout": 2, "head_size": 17, "episode_limit": 3} | settings, update_graphs)
    for name, settings, update_graphs in [
        ("joint", {"num_envs": 5, "epochs": 2}, 2),
        ("dvrl", {"agent": "dvrl", "optimizer": "adam"}, 1),
        ("dpfrl", {"agent": "dpfrl", "history": 3}, 1),
        ("bfloat16", {"agent": "rnn", "precision": "bfloat16"}, 1),
        ("overlap", {"env": "particlerl/Tiger-v0", "overlap": True}, 1),
        ("foreground", {"env": pixels, "foreground": True, "flicker": 0.5}, 1),
        (
            "paper on pixels",
            {
                "env": pixels,
                "preset": "paper",
                "history": 2,
                "minibatches": 1,
                "batch_norm": True,
                "clip_rewards": True,
                "flicker": 0.5,
            },
            1,
        ),
    ]
}


class Sampler(gymnasium.Env):
    """Random observations from any space, for 3 steps. It refuses actions outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        return self.observation_space.sample(), self.np_random.normal(), self.age == 3, False, {}


class Counter(gymnasium.Env):
    """Observes its age and pays `reward` a step. It ends after `length` steps, or never if that is None."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=3, truncate=False, reward=1.0):
        self.length, self.truncate, self.reward = length, truncate, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        over = self.age == self.length
        return np.float32([self.age]), self.reward, over and not self.truncate, over and self.truncate, {}


class Recall(gymnasium.Env):
    """A cue, two blank steps, then `prize` for repeating the cue. Without memory the mean is half of it."""

    action_space = Discrete(2)

    def __init__(self, scale=1.0, offset=0.0, prize=1.0):
        self.observation_space = Box(-np.inf, np.inf, (1,), np.float64)
        self.scale, self.offset, self.prize = scale, offset, prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = self.np_random.integers(2), 0
        return np.array([self.offset + self.scale * (2 * self.cue - 1)]), {}

    def step(self, action):
        self.age += 1
        over = self.age == 3
        return np.array([self.offset]), self.prize * float(over and action == self.cue), over, False, {}


class LearnedHike(Hike, torch.nn.Module):
    """MountainHike's model, with the noise of its observations to learn."""

    def __init__(self, noise=1.0):
        super().__init__(torch.tensor(noise))
        self.noise = torch.nn.Parameter(self.noise)


class LastObservation(Belief):
    """No memory at all: the belief is the observation, times `gain`."""

    def __init__(self, spaces, config, gain=1.0):
        super().__init__()
        self.feature_size, self.gain = spaces.vector_size, gain

    def initial_state(self, batch):
        return {}

    def forward(self, inputs, state, draws):
        features = self.gain * inputs.observation["vector"].unsqueeze(2)
        return BeliefOutput(features, torch.zeros(features.shape[:-1]), state)


gymnasium.register("Recall-v0", entry_point=Recall)
