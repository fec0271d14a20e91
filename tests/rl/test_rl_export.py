"""A saved agent acts on a batch, and as a program of plain torch."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from rl_tasks import Counter, Sampler, assemble, pixels, tiny
from torch.utils._pytree import tree_map

from particlerl import export as exporting
from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.envs.make import envs_for
from particlerl.export import export
from particlerl.train import train

NESTED = Dict(
    far=Box(1e6, 1e6 + 9, (2,), np.float64), own=Tuple([MultiDiscrete([2, 3], start=[4, -1]), Discrete(2)])
)
FLOATS = Box(0, 1, (36, 40, 2))


class Masked(Sampler):
    def __init__(self):
        super().__init__(Box(-4, 9, (2,)), Discrete(4, start=2))

    def action_masks(self):
        return np.arange(4) % 2 == self.age % 2


CASES = {
    "joint": (partial(Sampler, NESTED, Box(np.float32([2, -50]), np.float32([3, np.inf]))), {}),
    "dvrl": (pixels, {"batch_norm": True, "clip_rewards": True, "reward_in_filter": True}),
    "dpfrl": (Masked, {"flicker": 0.5, "flicker_rewards": True, "reward_in_filter": True}),
    "rnn": (
        partial(Sampler, FLOATS, Box(-9, 9, (1, 2), np.int32)),
        {"foreground": True, "precision": "bfloat16"},
    ),
    "dqn": (partial(Sampler, NESTED, Discrete(5)), {"frames": 3}),
    "ddrqn": (Masked, {"reward_in_filter": True}),
    "vrm": (partial(Sampler, Box(-4, 9, (2,)), Box(3, 8, (2,))), {}),
}


def stirred(name, env, **settings):
    """An agent with normalisers that have learned, and a policy that depends on what it sees."""
    torch.manual_seed(0)
    agent, learner, stream = assemble(env, agent=name, **settings)
    learner.iterate(stream, 0.0)
    for parameter in agent.network.eval().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return agent


@pytest.mark.parametrize("name", CASES)
def test_the_program_does_what_the_agent_does(name):
    env, settings = CASES[name]
    agent = stirred(name, env, **settings)
    program, envs = export(agent, 3), envs_for(agent.config, 3, env)
    assert "particlerl" not in program.graph_module.code
    policy, state = program.module(), program.example_inputs[0][2]
    (observation, info), reward, done = envs.reset(seed=0), np.full(3, np.nan), np.ones(3, bool)
    agent.reset(3)
    for step in range(6):
        options = {"action_mask": info["action_mask"], "hidden": info.get("blank")} if env is Masked else {}
        options = {key: x for key, x in options.items() if x is not None}
        torch.manual_seed(step)
        expected = agent.act(observation, reward, first=done, **options)
        torch.manual_seed(step)
        arguments, options = tree_map(torch.tensor, ((observation, reward.astype(np.float32)), options))
        action, state = policy(*arguments, state * ~torch.tensor(done)[:, None], **options)
        np.testing.assert_allclose(action, expected, rtol=1e-4, atol=1e-4, strict=True)
        memory = torch.cat([x.flatten(1).float() for x in agent._state.values()], 1)
        tolerance = 0.05 if "precision" in settings else 1e-4
        torch.testing.assert_close(state[:, -memory.shape[1] :].float(), memory, rtol=1e-4, atol=tolerance)
        observation, reward, done, _, info = envs.step(expected)
        done = done | (np.arange(3) == step)
    assert not state.requires_grad


def test_the_command_saves_a_program_that_has_none_of_our_ops(tmp_path):
    torch.manual_seed(0)
    folder = train(out=tmp_path, **tiny(particles=400, steps=16))  # enough for our own generator of noise
    exporting.main(folder, tmp_path / "agent.pt2", greedy=True)
    program = torch.export.load(tmp_path / "agent.pt2")
    assert not [node for node in program.graph.nodes if "particlerl" in str(node.target)]
    observation, reward, state = program.example_inputs[0]
    expected = load(folder).act([-8, -8], greedy=True)
    action = program.module()(observation - 8, reward, state)[0][0]
    np.testing.assert_allclose(action, expected, atol=0.1 * np.abs(expected).max())


def test_a_program_refuses_what_the_agent_refuses():
    program = export(stirred("rnn", partial(Sampler, Tuple([Box(0, 1), Discrete(2)]), Discrete(2))))
    policy, ((real, index), reward, state) = program.module(), program.example_inputs[0]
    with pytest.raises(RuntimeError, match=r"observation\[0\] is not finite"):
        policy((real / 0, index), reward, state)
    with pytest.raises(RuntimeError, match=r"observation\[1\] lies outside its space"):
        policy((real, index + 2), reward, state)


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("dbqn", "particlerl/Tiger-v0", r"cannot trace particlerl\.beliefs:ExactBelief"),
        ("filter", "particlerl/LightDark-v0", r"cannot trace particlerl\.beliefs:ModelFilter"),
        ("rnn", partial(Sampler, Dict(mission=Text(3)), Discrete(2)), r"observation\['mission'\] is text"),
    ],
)
def test_what_cannot_be_exported_is_named(name, env, message):
    with pytest.raises(UsageError, match=message):
        export(assemble(env, agent=name)[0])


@pytest.mark.parametrize("name", ["rnn", "adrqn"])
def test_each_row_of_a_batch_is_an_agent_alone(name):
    agent, draws = stirred(name, Masked, reward_in_filter=True), np.random.default_rng(0)
    observations, rewards = draws.normal(size=(6, 3, 2)), draws.normal(size=(6, 3))
    firsts, masks = draws.random((6, 3)) < 0.3, np.arange(4) != draws.integers(4, size=(6, 3, 1))
    agent.reset(3)
    steps = list(zip(observations, rewards, firsts, masks, strict=True))
    actions = np.array([agent.act(o, r, first=f, action_mask=m, greedy=True) for o, r, f, m in steps])
    features = agent.belief.features
    for row in range(3):
        agent.reset()
        for (o, r, f, m), action in zip(steps, actions, strict=True):
            if f[row]:
                agent.reset()
            assert agent.act(o[row], r[row], action_mask=m[row], greedy=True) == action[row]
        torch.testing.assert_close(agent.belief.features, features[row])


def test_a_batch_is_never_broadcast():
    agent = assemble(Counter)[0]
    agent.reset(2)
    for observations, options, message in (
        ([[0]], {}, r"1 observations, but reset\(\) was given 2"),
        ([[0], [0]], {"reward": 1.0}, "reward must hold 2"),
        ([[0], [0]], {"first": True}, "first must hold 2"),
        ([[0], [0]], {"action_mask": [[1, 1]]}, "must have 2 rows"),
    ):
        with pytest.raises(UsageError, match=message):
            agent.act(observations, **options)
