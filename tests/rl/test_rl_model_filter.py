"""The agent that filters with a model, held to exact filters."""

import json
import math
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from rl_tasks import RENT, assemble, tiny, weights_of
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal, Uniform

from particlerl import plot
from particlerl.agents import load
from particlerl.beliefs import BayesFilter, RockSampleFilter
from particlerl.config import PASSED, UsageError
from particlerl.envs import POMDP, Integers, Simulation, make_envs
from particlerl.envs.make import MODEL_ENV
from particlerl.envs.model import model_name
from particlerl.envs.single import Single
from particlerl.envs.tabular import TableModel, Tabular
from particlerl.evaluate import evaluate
from particlerl.learners.policy import GaussianMixture
from particlerl.nn.cloud import CloudSummary
from particlerl.run.folder import RunFolder
from particlerl.train import main, train

LIGHT_DARK, HIKE = "particlerl/LightDark-v0", "particlerl/MountainHike-v0"


class Drift(nn.Module):
    """Linear and Gaussian, with a reward that shows where it arrives."""

    action_space, max_episode_steps = Box(2, 4, (1,)), 5

    def __init__(self, decay=0.8, noise=0.7):
        super().__init__()
        self.decay, self.noise = nn.Parameter(torch.tensor(decay)), nn.Parameter(torch.tensor(noise))

    def initial(self):
        return Normal(1.0, 1.0)

    def transition(self, x, action):
        return Normal(self.decay * x + action[..., 0] - 3, 0.5)

    def observation(self, x, action):
        return Normal(x, self.noise)

    def first_observation(self, x):
        return Normal(x, 1.0)

    def payment(self, x, action, arrived):
        return Normal(2 * arrived, 3.0)


class Cliff:
    """A number from 0 to 9 that never moves and is never seen. Action a ends the episode if it is below a."""

    action_space, discount = Discrete(3, start=1), 0.9

    def __init__(self, high=9, sight=0):
        self.high, self.sight = high, sight

    def initial(self):
        return Integers(0, self.high)

    def transition(self, x, action):
        return x

    def observation(self, x, action):
        return Uniform(self.sight * x.float(), self.sight * x + 1.0)

    def reward(self, x, action):
        return (x * action).float()

    def terminal(self, x, action):
        return x < action


def filtering(env=MODEL_ENV, model="", **given):
    agent, learner, stream = assemble(env, agent="filter", model=model_name(model), stagger=0, **given)
    return agent.network.belief, learner, stream


def steps_of(belief, stream, actions):
    """The inputs, the particles, the draws and the evidence, after the reset and after each action."""
    torch.manual_seed(0)
    state = belief.initial_state(stream.envs.num_envs)
    for action in [None, *actions]:
        if action is not None:
            stream.step(action)
        state, draws, evidence = belief.track(stream.inputs, state)
        yield stream.inputs, belief.hypotheses(state), {name: x[0] for name, x in draws.items()}, evidence


def random_actions(count, steps, batch=4):
    return torch.randint(count, (steps, batch, 1), generator=torch.Generator().manual_seed(0))


def sparse_pomdp(seed):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(5), (2, 5)) * np.maximum(rng.integers(2, size=(2, 5, 5)), np.eye(5))
    laws = rng.dirichlet(np.ones(5)), moves / moves.sum(-1, keepdims=True), rng.dirichlet([3] * 3, (2, 5))
    shown = rng.dirichlet([3] * 3, 5) if seed % 2 else None
    return POMDP(
        0.9,
        *laws,
        rng.normal(size=(2, 5, 5, 3)[: 2 + seed % 3] + (1,) * (2 - seed % 3)),
        start_observation=shown,
    )


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**16))
def test_on_any_tables_it_approaches_the_bayes_filter(seed):
    pomdp = sparse_pomdp(seed)
    tables, exact = partial(make_table_env, pomdp), BayesFilter(pomdp)
    belief, _, stream = filtering(tables, lambda: TableModel(pomdp), particles=20_000, episode_limit=3)
    paid = np.einsum(
        "ast,ato,asto->sa", pomdp.transition, pomdp.observation, np.broadcast_to(pomdp.reward, pomdp.shape)
    )
    for inputs, (states, weights), draws, evidence in steps_of(belief, stream, random_actions(2, 5)):
        seen = inputs.observation["vector"][0].argmax(-1)
        if inputs.first.all():
            law = exact.initial(seen)
        else:
            law, log_chance = exact.update(law, inputs.action[0, :, 0], seen)
            np.testing.assert_allclose(evidence, log_chance, atol=0.03)
        np.testing.assert_allclose(torch.zeros(4, 5).scatter_add(1, states, weights), law, atol=0.025)
        np.testing.assert_allclose((draws["summary"][:, :5] / 3) ** 2, law, atol=0.025)
        rewards = draws["summary"][:, -2:].sinh() * belief.reward_scale / 3
        np.testing.assert_allclose(rewards, law.numpy() @ paid, atol=0.05)


def make_table_env(pomdp):
    return Single(Tabular(pomdp))


def test_rocks_that_are_drawn_late_have_the_exact_marginals():
    belief, _, stream = filtering(
        "particlerl/RockSample-v0",
        particles=4000,
        num_envs=8,
        env_kwargs={"size": 5, "rocks": [[0, 2], [1, 2], [0, 3], [4, 4]]},
    )
    exact = RockSampleFilter(stream.envs)
    actions = torch.tensor([0, 1, 3, 4, 5, 6, 7, 8])[random_actions(8, 14, 8)]
    for inputs, (states, weights), _, evidence in steps_of(belief, stream, actions):
        seen = torch.stack([x.argmax(-1) for x in inputs.observation["vector"][0].split([5, 5, 3], -1)], -1)
        if inputs.first.all():
            law = exact.initial(seen)
        else:
            law, log_chance = exact.update(law, inputs.action[0, :, 0], seen)
            np.testing.assert_allclose(evidence.exp(), log_chance.exp(), atol=0.04)
        good = (1 + states["good"].float() - states["bad"].float()) / 2
        np.testing.assert_allclose((weights[..., None] * good).sum(1), law[:, 10:], atol=0.04)
    assert (law[:, 10:] == 0).any() and (law[:, 10:] > 0.9).any()


@pytest.mark.parametrize("rewards", [True, False])
def test_the_belief_the_bound_and_its_gradient_are_the_kalman_filter_s(rewards):
    belief, _, stream = filtering(model=Drift, particles=40_000, reward_in_filter=rewards)
    decay, noise = parameters = belief.model.decay, belief.model.noise
    bound = exact = 0

    def condition(mean, variance, value, gain, deviation):
        spread = gain**2 * variance + deviation**2
        weight, log_density = gain * variance / spread, Normal(gain * mean, spread**0.5).log_prob(value)
        return mean + weight * (value - gain * mean), (1 - weight * gain) * variance, log_density.sum()

    for inputs, (states, weights), _, evidence in steps_of(
        belief, stream, torch.linspace(-2, 2, 28).view(7, 4, 1)
    ):
        seen, term = inputs.observation["vector"][0, :, 0], 0
        if inputs.first.all():
            mean, variance, term = condition(torch.ones(4), torch.ones(4), seen, 1, 1)
        else:
            mean, variance = decay * mean + inputs.action[0, :, 0].clamp(-1, 1), decay**2 * variance + 0.25
            for evident in [(seen, 1, noise), (inputs.reward[0], 2, 3)][: 1 + rewards]:
                mean, variance, more = condition(mean, variance, *evident)
                term = term + more
        bound, exact = bound + evidence.sum(), exact + term
        torch.testing.assert_close((weights * states).sum(-1), mean, atol=0.03, rtol=0)
    assert bound.item() == pytest.approx(exact.item(), abs=0.15)
    ours, theirs = (torch.stack(torch.autograd.grad(x, parameters)) for x in (bound, exact))
    torch.testing.assert_close(ours, theirs, atol=0.4, rtol=0.05)


def test_an_episode_that_goes_on_rules_out_the_states_that_would_have_ended_it():
    belief, _, stream = filtering(model=Cliff, particles=20, num_envs=64)
    *_, (inputs, (states, weights), draws, _) = steps_of(belief, stream, [torch.full((64, 1), 2)])
    first = inputs.first[0]
    shares = torch.zeros(64, 10).scatter_add(1, states, weights)
    assert 5 < first.sum() < 40
    np.testing.assert_allclose(shares[first], 0.1, rtol=1e-5)  # the start is stratified
    np.testing.assert_allclose(shares[~first], np.tile([0] * 3 + [1 / 7] * 7, ((~first).sum(), 1)), rtol=1e-5)
    rewards = draws["summary"][~first, -3:].sinh() * 27 / 3
    np.testing.assert_allclose(rewards, np.tile([6, 12, 18], (len(rewards), 1)), rtol=1e-4)


def test_a_state_that_moves_without_noise_is_never_resampled_away():
    belief, _, stream = filtering(LIGHT_DARK, particles=61, num_envs=256)
    for _, (states, weights), *_ in steps_of(
        belief, stream, torch.tensor([4, 0, 3, 3])[:, None, None].repeat(1, 256, 1)
    ):
        assert ((states == stream.envs.model_state()) * weights).sum(-1).min() > 0


def test_a_filter_whose_particles_all_die_recovers_and_is_counted():
    belief, learner, stream = filtering(model=Cliff, model_kwargs={"sight": 1}, particles=1, num_envs=64)
    *_, (inputs, (states, weights), draws, evidence) = steps_of(belief, stream, [torch.zeros(64, 1).long()])
    going = ~inputs.first[0]
    assert draws["lost"].sum() > 40 and not evidence[draws["lost"]].any() and (weights == 1).all()
    assert (states == stream.envs.model_state())[going].all()
    counts = [learner.iterate(stream, 0)["recoveries"] for _ in range(2)]
    assert 40 < counts[0] < counts[1] == learner.state_dict()["recoveries"]


def test_an_observation_that_no_state_explains_is_ignored():
    belief, _, stream = filtering(
        model=Cliff, model_kwargs={"high": 99}, env_kwargs={"sight": 5}, particles=100
    )
    *_, (_, (states, weights), draws, _) = steps_of(belief, stream, [torch.zeros(4, 1).long()])
    assert draws["lost"].all() and (states.sort().values == torch.arange(100)).all()
    np.testing.assert_allclose(weights, 0.01, rtol=1e-5)


def test_a_blank_observation_is_no_evidence():
    belief, _, stream = filtering(model=Drift, flicker=1.0, particles=4000, reward_in_filter=False)
    *_, (_, (states, weights), _, evidence) = steps_of(belief, stream, [torch.zeros(4, 1)])
    np.testing.assert_allclose((states * weights).sum(-1).detach(), 0.8, atol=0.05)
    np.testing.assert_allclose(evidence.detach(), 0, atol=1e-6)


class Toll(Drift):
    payment = None

    def __init__(self, decay=0.8, noise=0.7, toll=1.0):
        super().__init__(decay, noise)
        self.toll = nn.Parameter(torch.tensor(toll))

    def reward(self, x, action):
        return x - self.toll


def test_wrong_parameters_are_learned_back_and_saved(tmp_path):
    wrong, right = {"decay": 0.3, "noise": 1.5, "toll": 0.0}, {"decay": 0.8, "noise": 0.7, "toll": 1.0}
    sizes = {"steps": 20_000, "num_envs": 64, "rollout": 5, "particles": 48, "model_learning_rate": 0.06}
    train(out=tmp_path, **tiny("filter", model=Toll, model_kwargs=wrong, env_kwargs=right, **sizes))
    model, last = load(tmp_path).network.belief.model, RunFolder(tmp_path).read_metrics()[-1]
    assert {name: x.item() for name, x in model.named_parameters()} == pytest.approx(right, abs=0.1)
    assert last["model/noise"] == model.noise.item() and abs(last["reward_error"]) < 0.2
    before = weights_of(tmp_path)
    train(out=tmp_path, resume=True, steps=21_000, progress=False)
    assert weights_of(tmp_path)["belief.model.noise"] == pytest.approx(before["belief.model.noise"], abs=0.02)


def test_the_learner_is_paid_what_the_filter_expects_and_never_filters_again():
    _, learner, stream = filtering(
        model=Cliff, particles=10, rollout=1, num_envs=64, gae_lambda=0.0, epochs=3
    )
    before = learner.filter.dynamics.time
    rollout = learner.collect(stream)
    np.testing.assert_allclose(rollout.target, 4.5 * (1 + rollout.action[..., 0]), rtol=1e-5)  # V is still 0
    learner.iterate(stream, 0)
    assert learner.filter.dynamics.time - before == 3  # to act once, and twice for the last value


def test_a_truncated_episode_is_bootstrapped_from_its_own_belief():
    sizes = {"particles": 10, "rollout": 2, "num_envs": 64, "episode_limit": 2, "discount": 0.9}
    _, learner, stream = filtering(model=Cliff, model_kwargs={"sight": 1}, **sizes)
    true = stream.envs.model_state()[:, 0]
    learner._value = lambda _, state: torch.mul(*learner.filter.hypotheses(state)).sum(-1)[None]
    rollout = learner.collect(stream)
    before, last = 1 + rollout.action[..., 0]
    expected = true * last + 0.9 * true * (true >= last)
    np.testing.assert_allclose(rollout.target[1, true >= before], expected[true >= before], rtol=1e-5)


def test_a_file_brings_its_model_and_the_run_keeps_it(tmp_path):
    (file := tmp_path / "rent.pomdp").write_text(RENT)
    folder = train(file, out=tmp_path / "run", **tiny("filter", particles=64, overlap=True, eval_every=16))
    file.unlink()
    agent = load(train(out=folder, resume=True, steps=64, progress=False))
    agent.act(2), agent.act(1)
    assert (agent.belief.states == 1).all() and RunFolder(folder).read_metrics()[-1][
        "reward_error"
    ] == pytest.approx(0, abs=1e-5)


def test_it_learns_to_listen_to_the_tiger(tmp_path):
    sizes = {"steps": 60_000, "num_envs": 128, "rollout": 8, "particles": 32, "head_size": 32}
    agent = load(train("particlerl/Tiger-v0", agent="filter", out=tmp_path, progress=False, **sizes))
    assert [agent.act(heard, greedy=True) for heard in (2, 0, 1, 1, 1, 1)][:4] == [0] * 4
    agent.reset()
    assert 1 in [agent.act(heard, greedy=True) for heard in (2, 1, 1, 1)]
    agent.reset(3)
    for heard in [2, 2, 2], [0, 1, 0]:
        agent.act(heard, greedy=True)
    states, weights = agent.belief
    np.testing.assert_allclose((states * weights).sum(-1), [0.15, 0.85, 0.15], atol=1e-5)


def test_the_summary_tells_two_modes_from_one_in_any_units():
    torch.manual_seed(0)
    typical, noise, even = torch.randn(999, 1, 2), torch.randn(1, 64, 2), torch.full((2, 64), -math.log(64))
    clouds = torch.cat([noise, noise.sign()])
    clouds = (clouds - clouds.mean(1, keepdim=True)) / clouds.std(1, keepdim=True)
    results = []
    for scale, shift in (1, 0), (1e4, 3e4):
        torch.manual_seed(0)
        results.append(CloudSummary([typical * scale + shift], 0)([clouds * scale + shift], even))
    difference = (results[0][0] - results[0][1]).abs()
    assert difference[:4].max() < 1e-5 and difference[4:].max() > 0.5
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_the_bounded_entropy_is_near_that_of_the_squashed_law_and_has_a_peak():
    def entropies(mean, std):
        policy = GaussianMixture(torch.zeros(1), torch.tensor([[mean]]), torch.tensor([std]))
        u = Normal(mean, std).icdf(torch.linspace(1e-4, 1 - 1e-4, 9999))
        squashed = policy.entropy() - 2 * u.cosh().log().mean()
        return (policy.entropy() - policy.overshoot(torch.ones(1))).item(), squashed.item()

    for mean, std in (0.0, 0.1), (0.0, 0.8), (1.5, 0.5), (-4.0, 1.0):
        ours, exact = entropies(mean, std)
        assert ours == pytest.approx(exact, abs=0.1)
    assert entropies(0.0, 0.8)[0] > entropies(0.0, 3.0)[0]


class Kitchen:
    """Every kind of leaf, in the state and in the observation."""

    action_space = MultiDiscrete([2, 3])

    def initial(self):
        return {"on": False, "pots": (0, Independent(Normal(torch.zeros(2), 1), 1))}

    def transition(self, x, action):
        count, heat = x["pots"]
        return {
            "pots": (count + action[..., 1] / 2, Independent(Normal(heat, 0.1), 1)),
            "on": action[..., 0] > 0,
        }

    def observation(self, x, action):
        lamp = Categorical(torch.stack([~x["on"], x["on"], x["on"]], -1).float())
        return {"lamp": lamp, "both": (Independent(Normal(x["pots"][1], 1), 1), Bernoulli(0.5))}

    def reward(self, x, action):
        return x["pots"][0]

    def terminal(self, x, action):
        return x["pots"][0] > 2


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_model_of_pytrees_is_an_environment_for_any_agent(tmp_path):
    env = Single(Simulation(Kitchen()))
    env.metadata = {"render_modes": []}
    parts = Tuple([Box(-np.inf, np.inf, (2,)), Discrete(2)])
    assert env.observation_space == Dict([("lamp", Discrete(3)), ("both", parts)])
    check_env(env)
    for name in "rnn", "filter":
        folder = train(out=tmp_path / name, **tiny(name, model=Kitchen, episode_limit=3))
        assert evaluate(folder, 8) == evaluate(folder, 8) != evaluate(folder, 8, seed=1)
    agent = load(folder)
    observation = env.step(action := agent.act(env.reset(seed=0)[0]))[0]
    agent.act(observation)
    assert agent.belief.states["pots"][0].tolist() == [action[1] / 2] * 3
    assert [axes.get_ylabel() for axes in plot.cloud(folder).axes[:4]] == [
        "state['pots'][0]",
        "state['pots'][1][0]",
        "state['pots'][1][1]",
        "state['on']",
    ]


def test_the_hike_s_model_tracks_the_hiker_and_knows_its_own_error():
    belief, _, stream = filtering(HIKE, particles=512, num_envs=64, env_kwargs={"distractors": 1})
    *_, (_, (states, weights), _, _) = steps_of(belief, stream, torch.full((20, 64, 2), 0.8))
    mean = (weights[..., None] * states).sum(1, keepdim=True)
    spread = (weights[..., None] * (states - mean).square()).sum(1).mean().sqrt()
    error = (mean - stream.envs.model_state()).square().mean().sqrt()
    assert error < 0.08 and 0.7 < error / spread < 1.3


def test_light_dark_moves_shows_and_pays_as_defined():
    envs = make_envs(LIGHT_DARK, 30_000)
    observation, info = envs.reset(seed=0)
    start = info["state"]
    assert not observation.any() and np.bincount(start + 30) == pytest.approx([30_000 / 61] * 61, rel=0.2)
    state = start
    for action, move in [(0, -10), (1, -1), (3, 1), *[(4, 10)] * 5, *[(0, -10)] * 4]:
        observation, reward, terminated, _, info = envs.step(np.full(30_000, action))
        state = np.clip(state + move, -60, 60)
        assert (info["state"] == state).all() and (reward == -1).all() and not terminated.any()
        assert ((observation[:, 0] - state) / (np.abs(state - 10) + 1e-4)).std() == pytest.approx(1, abs=0.02)
    _, reward, terminated, *_ = envs.step(np.full(30_000, 2))
    assert terminated.all() and (reward == np.where(state == 0, 100, -100)).all() and envs.discount == 0.95


def test_the_picture_shows_the_weights_and_the_true_state(tmp_path, hike_runs):
    folder = train(LIGHT_DARK, out=tmp_path, **tiny("filter", particles=61))
    axes = plot.cloud(folder).axes[0]
    mesh, true = axes.collections[0], axes.lines[0].get_ydata()
    weights, edges = mesh.get_array(), mesh.get_coordinates()[:, 0, 1]
    np.testing.assert_allclose(weights.sum(0), 1, atol=1e-4)
    assert (weights[np.searchsorted(edges, true) - 1, np.arange(len(true))] > 0).all()
    with pytest.raises(UsageError, match="takes --agent filter"):
        plot.cloud(hike_runs[0])


def test_a_saved_model_runs_only_with_the_user_s_word(tmp_path, monkeypatch):
    (tmp_path / "some_task.py").write_text("from particlerl.envs.light_dark import LightDark as Task")
    monkeypatch.syspath_prepend(tmp_path)
    flags = [
        "--steps=8",
        "--num-envs=4",
        "--particles=3",
        "--no-progress",
        "--out",
        str(run := tmp_path / "run"),
    ]
    main(["--agent=filter", "--model=some_task:Task", *flags])
    for allowed in {"trust": True}, {"model": "some_task:Task"}:
        del sys.modules["some_task"], PASSED["some_task:Task"]
        with pytest.raises(UsageError, match="--model would import the module some_task"):
            load(run)
        assert evaluate(load(run, **allowed), 2)["episodes"] == 2
    saved = json.loads((run / "config.json").read_text())
    other = {"model": "os:mkdir", "model_kwargs": {"path": str(tmp_path / "made")}}
    (run / "config.json").write_text(json.dumps(saved | other))
    with pytest.raises(UsageError, match="would call os:mkdir"):
        load(run)
    assert not (tmp_path / "made").exists()


def changed(**methods):
    return type("Changed", (Cliff,), methods)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "CartPole-v1"}, "brings no model of its own"),
        ({"model": "Cliff"}, "as module:Class"),
        ({"model": "absent:Cliff"}, "cannot import the model"),
        ({"model": Cliff()}, "give its arguments as model_kwargs"),
        ({"model": Cliff, "model_kwargs": {"low": 1}}, "do not fit the model"),
        ({"model": changed(transition=None)}, "must have a method transition"),
        ({"model": changed(action_space=3)}, "needs a Gymnasium action_space"),
        ({"model": changed(reward=None)}, "needs a method reward"),
        ({"model": changed(transition=lambda _, x, a: x.add_(1))}, "must not change x in place"),
        ({"model": changed(reward=lambda _, x, a: x[:, 0])}, r"model.reward at step \d+ must have shape"),
        ({"model": changed(transition=lambda _, x, a: x[..., None]), "env": LIGHT_DARK}, "keep the shapes"),
        ({"model": Cliff, "env": LIGHT_DARK}, "model.observation at step"),
        ({"model": Cliff, "model_learning_rate": 0.1}, "needs a model with parameters"),
        ({"model": Cliff, "reward_in_filter": False}, "needs a model with a method payment"),
        ({"model": Cliff, "agent": "rnn", "env": LIGHT_DARK}, "needs --agent filter, or no --env"),
        ({"belief": "particlerl.beliefs:Recurrent"}, "needs a ModelFilter"),
        ({"belief": "particlerl.beliefs:ModelFilter", "agent": "rnn"}, "only under --agent filter"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(given, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(out=tmp_path, **{"agent": "filter", "steps": 8, "num_envs": 4, "progress": False} | given)
