"""The Q-learning agents, against step-by-step transcriptions."""

import copy
import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from rl_tasks import Counter, Sampler, assemble, tiny

from particlerl import plot
from particlerl.agents import Agent, configure, load
from particlerl.config import Task, UsageError
from particlerl.envs.make import make_envs, spaces_of
from particlerl.evaluate import evaluate, play, trial
from particlerl.learners.off_policy import cut
from particlerl.run.folder import RunFolder
from particlerl.train import train

RECURRENT = ["drqn", "adrqn", "ddrqn"]
MIXED = Dict(camera=Box(0, 255, (36, 38, 2), np.uint8), speed=Box(-5, 9, (2,)), gear=Discrete(3))


def mixed():
    return Sampler(MIXED, Discrete(3, start=1))


def filled(env, rollouts=6, **settings):
    """A learner whose target network differs from its own, with some steps in its buffer."""
    torch.manual_seed(0)
    agent, learner, stream = assemble(env, replay_size=1000, **settings)
    with torch.no_grad():
        for parameter in [*agent.network.parameters(), *learner.target.parameters()]:
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim < 4 else 0.01)
    for _ in range(rollouts):
        learner.collect(stream)
    learner.target.scales.load_state_dict(agent.network.scales.state_dict())
    return agent.network, learner, stream


def acted_values(network, inputs, n):
    """Q at each step of window n, as the agent would compute it while acting."""
    state, values = network.initial_state(1), []
    for t in range(len(inputs.first)):
        step = cut(inputs, (slice(t, t + 1), slice(n, n + 1)))
        if network.exact:
            values.append(network.head(step.observation["belief"])[0, 0])
        else:
            output, _ = network.step(step, state)
            state = output.belief.state
            values.append(output.policy.values[0, 0])
    return values


@pytest.mark.parametrize("td_loss", ["squared", "huber"])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"agent": "dqn", "head_size": 7}),
        (mixed, {"agent": "dqn", "frames": 3}),
        ("particlerl/Tiger-v0", {"agent": "dbqn", "normalize_returns": False}),
        ("CartPole-v1", {"agent": "drqn", "td_lambda": 0.0, "window": 5}),
        ("CartPole-v1", {"agent": "adrqn", "td_lambda": 0.6, "window": 5}),
        (mixed, {"agent": "ddrqn", "td_lambda": 1.0, "reward_in_filter": True}),
        ("CartPole-v1", {"agent": "ddrqn", "burn_in": 3}),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_td_errors(env, settings, td_loss):
    common = {"episode_limit": 14, "updates": 1, "batch_size": 12, "discount": 0.9, "max_grad_norm": 1e9}
    network, learner, _ = filled(env, td_loss=td_loss, target_period=10**6, **common, **settings)
    twin, config, skip = copy.deepcopy(network), learner.settings, learner.burn_in
    old_twin = copy.deepcopy(learner.target)
    windows = learner.replay.sample(12, config.window, skip, copy.deepcopy(learner.random), network.device)
    unit, share, errors = learner.unit, learner.q.td_lambda, []
    for n in range(12):
        own, old = (acted_values(net, windows.inputs, n)[skip:] for net in (twin, old_twin))
        target = None
        for t in reversed(range(int(windows.valid[:, n].sum()))):
            best = 0 if windows.terminated[t, n] else old[t + 1].max()
            later = best if target is None else (1 - share) * best + share * target
            target = windows.reward[t, n] / unit + 0.9 * later
            errors.append(own[t][windows.action[t, n, 0]] - target)
    expected = torch.stack(
        [x**2 / 2 if td_loss == "squared" or abs(x) < 1 else abs(x) - 0.5 for x in errors]
    ).mean()
    expected.backward()
    (record,) = learner.learn(0.0)
    torch.testing.assert_close(record["loss"], expected.detach(), rtol=1e-4, atol=1e-6)
    assert config.window == 1 or not windows.valid.all()
    compared = (network.head, twin.head) if config.burn_in else (network, twin)  # a burn-in has no gradient
    for own, other in zip(*(net.parameters() for net in compared), strict=True):
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("truncate", "value"), [(False, [1.5, 1.0]), (True, [2.0, 2.0])])
def test_values_go_on_past_a_truncation_and_stop_at_a_termination(truncate, value, tmp_path):
    """The last observation is the first again. So a truncated task is worth 1 / (1 - γ) everywhere."""

    class Loop(Counter):
        def step(self, action):
            _, *rest = super().step(action)
            return np.float32([self.age % 2]), *rest

    quick = {"steps": 800, "updates": 4, "batch_size": 16, "learning_rate": 0.02, "discount": 0.5}
    agent = load(train(lambda: Loop(2, truncate), out=tmp_path, **tiny("dqn") | quick))
    with trial(agent, 1, 0, lambda: Loop(2, truncate)) as stream:
        moments = islice(play(agent, stream), 2)
        values = [agent.network.step(x.inputs, x.state)[0].policy.values.max().item() for x in moments]
    # The unit of Q is the value of the mean reward, 1, if an episode ends after each second step.
    assert [x / (1 - 0.5 * 0.5) for x in values] == pytest.approx(value, abs=0.02)


def test_each_update_of_a_shared_sample_takes_a_batch_of_its_own():
    network, learner, _ = filled("CartPole-v1", agent="dqn", updates=3, batch_size=7)
    batches = []
    network.register_forward_pre_hook(lambda _, args: batches.append(args[0].observation["vector"][0]))
    assert len(learner.learn(0.0)) == 3
    assert [len(batch) for batch in batches] == [7] * 3 and not batches[0].equal(batches[1])


def test_frame_stacks_hold_zeros_from_before_an_episode_when_acting_and_when_replayed():
    network, learner, stream = filled(
        lambda: Counter(4), 0, agent="dqn", frames=3, normalize_observations=False
    )
    seen = []
    network.belief.encoder.register_forward_pre_hook(
        lambda _, args: seen.append(args[0]["vector"][0].tolist())
    )
    for _ in range(3):
        learner.collect(stream)
    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert [rows[0] for rows in seen] == stacks * 3
    network(cut(learner.sample(100).inputs, slice(-1)), 2)
    assert sorted(set(map(tuple, seen[-1]))) == list(map(tuple, stacks))


@pytest.mark.parametrize("name", RECURRENT)
def test_a_memory_restarts_with_each_episode_and_only_two_read_actions(name):
    network, _, stream = filled("CartPole-v1", 0, agent=name, episode_limit=3)
    steps = [stream.step(torch.randint(2, (4, 1))) and stream.inputs for _ in range(7)]
    inputs = torch.utils._pytree.tree_map(lambda *parts: torch.cat(parts), *steps)
    whole = network(inputs, 0)
    torch.testing.assert_close(whole[:, 1], torch.stack(acted_values(network, inputs, 1)))
    torch.testing.assert_close(whole[2:], network(cut(inputs, slice(2, None)), 0))
    other = network(inputs._replace(action=1 - inputs.action), 0)
    assert torch.equal(other[2], whole[2]) and torch.equal(other[3], whole[3]) == (name == "drqn")


def test_old_steps_are_standardised_by_the_present_moments():
    network, learner, _ = filled(lambda: Counter(None, reward=1e-9), 10, agent="adrqn", reward_in_filter=True)
    raw = learner.sample(50).inputs
    ages, scaled = np.arange(40), network.scales(raw)
    torch.testing.assert_close(
        scaled.observation["vector"],
        (raw.observation["vector"] - ages.mean()) / ages.std(),
        atol=1e-4,
        rtol=0,
    )
    assert set(raw.observation["vector"].flatten().tolist()) <= set(ages) and not scaled.reward.any()


def test_the_buffer_of_dbqn_holds_the_exact_belief_even_at_a_truncation():
    _, learner, _ = filled("particlerl/Tiger-v0", 40, agent="dbqn", episode_limit=2, final_epsilon=1.0)
    windows = learner.sample(300)
    before, after = windows.inputs.observation["belief"][..., 0].logit()
    listened = windows.action[0, :, 0] == 0
    torch.testing.assert_close(
        (after - before)[listened].abs().mean().item(), np.log(0.85 / 0.15), atol=1e-4, rtol=0
    )
    assert not after[~listened].any() and not windows.terminated.any() and after.abs().max() > 3


def test_exploration_falls_to_its_floor_and_is_uniform():
    settings = {"num_envs": 4000, "rollout": 1, "exploration_steps": 16_000, "final_epsilon": 0.2}
    _, learner, stream = assemble("particlerl/TMaze-v0", agent="dqn", learning_rate=1e-9, **settings)
    torch.nn.init.constant_(learner.network.head[-1].bias[2], 100)
    assert [learner.iterate(stream, 0.0)["epsilon"] for _ in range(5)] == pytest.approx(
        [1, 0.6, 0.4, 0.2, 0.2]
    )
    shares = stream.inputs.action.flatten().bincount() / 4000
    assert shares.tolist() == pytest.approx([0.05, 0.05, 0.85, 0.05], abs=0.02)


def test_the_target_is_copied_once_a_period():
    _, learner, stream = assemble("CartPole-v1", agent="dqn", target_period=48)
    copied = []
    for _ in range(7):
        before = learner.network.head[-1].weight.clone(), learner.target.head[-1].weight.clone()
        learner.iterate(stream, 0.0)
        copied.append(not torch.equal(learner.target.head[-1].weight, before[1]))
        assert torch.equal(learner.target.head[-1].weight, before[0 if copied[-1] else 1])
    assert copied == [False, False, True, False, False, True, False]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, {}) for name in RECURRENT),
        ("dqn", {}),
        ("drqn", {"scale": 1e-8, "prize": 1e8}),
        ("dqn", {"scale": 1e3, "offset": 1e7, "prize": 1e-8}),
        ("drqn", {"offset": 1e9, "prize": 1e20}),
    ],
)
def test_each_agent_learns_to_remember_in_any_units(name, task, tmp_path):
    quick = {"steps": 1600, "num_envs": 8, "batch_size": 16, "learning_rate": 0.01, "env_kwargs": task}
    folder = train("Recall-v0", out=tmp_path, **tiny(name) | quick | ({"frames": 3} if name == "dqn" else {}))
    assert evaluate(folder, 100)["return_mean"] == pytest.approx(task.get("prize", 1))


@pytest.mark.parametrize("preset", ["default", "paper", "wide"])
@pytest.mark.parametrize("name", ["dqn", *RECURRENT])
def test_each_agent_trains_on_pixels_with_a_vector_and_acts_alone(name, preset, tmp_path):
    agent = load(train(mixed, out=tmp_path, preset=preset, replay_size=100, **tiny(name)))
    assert RunFolder(tmp_path).read_metrics()[-1]["grad_norm"] > 0
    assert all(agent.act(MIXED.sample()) in mixed().action_space for _ in range(3))
    assert agent.belief.weights.tolist() == [1]


@pytest.mark.parametrize(("name", "env"), [("adrqn", "CartPole-v1"), ("vrm", "Pendulum-v1")])
def test_bfloat16_gives_every_parameter_nearly_the_gradient_of_float32(name, env):
    gradients = []
    for precision in "float32", "bfloat16":
        torch.manual_seed(0)
        _, learner, stream = assemble(env, agent=name, precision=precision, burn_in=2, warmup=999)
        for _ in range(3):
            learner.collect(stream)
        learner.learn(1.0)  # where the learning rate has fallen to 0
        gradients.append([p.grad for p in learner.network.parameters() if p.requires_grad])
    errors = [(low - full).norm() / full.norm() for full, low in zip(*gradients, strict=True)]
    assert 0 < max(errors) < 0.3


def test_the_same_seed_gives_the_same_run_and_agents_share_a_plot(tmp_path):
    runs = [("dbqn", 0), ("dbqn", 0), ("dbqn", 1), ("drqn", 0)]
    folders = [
        train("particlerl/Tiger-v0", out=tmp_path / str(i), seed=seed, episode_limit=3, **tiny(name))
        for i, (name, seed) in enumerate(runs)
    ]
    a, b, c = (RunFolder(folder).read_metrics()[-1]["loss"] for folder in folders[:3])
    assert a == b != c
    labels = [line.get_label() for line in plot.curves(folders[1:]).axes[0].lines]
    assert labels == ["dbqn (2 seeds)", "drqn"]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        # Convolutions, then a layer of 512 or LSTMs of 512 with two biases, then 6 actions.
        ("dqn", 77_984 + 3137 * 512 + 513 * 6),
        ("drqn", 71_840 + 4 * 512 * (3136 + 514) + 513 * 6),
        ("adrqn", 71_840 + 7 * 512 + 4 * 512 * (3136 + 512 + 514) + 513 * 6),
        ("ddrqn", 71_840 + 7 * 512 + 4 * 512 * (3136 + 512 + 2 * 514) + 1025 * 6),
    ],
)
def test_the_paper_preset_has_the_published_layers(name, count):
    config = configure(Task(pixels=True, atari=True), agent=name, preset="paper")
    with torch.device("meta"):
        agent = Agent(spaces_of(make_envs("ALE/Pong-v5", 1)), config, "meta")
    assert sum(p.numel() for p in agent.network.parameters()) == count
    assert (config.get("window", 1), config.batch_size, config.get("td_lambda", 0)) == (
        1 if name == "dqn" else 10,
        32,
        0,
    )


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"agent": "dqn"}, "needs Discrete ones, not Box"),
        (lambda: Sampler(Discrete(2), MultiDiscrete([2, 2])), {"agent": "drqn"}, "not MultiDiscrete"),
        ("CartPole-v1", {"agent": "dbqn"}, "needs the task's model"),
        ("CartPole-v1", {"agent": "vrm"}, "finite bounds, not discrete"),
        (lambda: Sampler(Discrete(2), Box(0, np.inf)), {"agent": "vrm"}, "not an unbounded Box"),
        ("CartPole-v1", {"agent": "drqn", "belief": "particlerl.beliefs:ParticleFilter"}, "random draws"),
        (
            "CartPole-v1",
            {"agent": "dqn", "particles": 4, "window": 2},
            "dqn does not use --particles, --window",
        ),
        ("CartPole-v1", {"agent": "drqn", "reward_in_filter": True}, "does not use --reward-in-filter"),
        ("CartPole-v1", {"replay_size": 5000}, "joint does not use --replay-size"),
    ],
)
def test_an_agent_that_does_not_fit_says_why(env, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(env, out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_the_generalisation_benchmark_trains_both_ways_and_draws_one_picture(tmp_path, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "generalization.py"))
    script["main"](episode_limit=5, agents=("dqn",), steps=1100, seeds=1, episodes=2, out=tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        f"dqn, trained with flicker {trained}: 5 at 0, 5 at 0.5" for trained in (0, 0.5)
    ]
    assert (tmp_path / "flicker.png").stat().st_size > 5000
