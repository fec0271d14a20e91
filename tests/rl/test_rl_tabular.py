from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import example, given
from hypothesis import strategies as st

from particlerl.beliefs import BayesFilter, BootstrapFilter, RockSampleFilter
from particlerl.config import UsageError
from particlerl.envs import POMDP, Tabular, heaven_hell, make_envs, t_maze, tiger
from particlerl.envs.finite import horizon

ROCKS = "particlerl/RockSample-v0"
NORTH, SOUTH, EAST, WEST, SAMPLE = range(5)


def random_model(seed, reward_shape=(2, 3, 3, 2)):
    rng = np.random.default_rng(seed)
    laws = (rng.dirichlet(np.ones(size), rows) for size, rows in ((3, ()), (3, (2, 3)), (2, (2, 3))))
    return POMDP(0.9, *laws, rng.choice([-0.04, 0.1], reward_shape))


def history(envs, steps, seed=0):
    """The first observation, and (action, observation, reward) of each step of random play."""
    first, _ = envs.reset(seed=seed)
    envs.action_space.seed(seed)
    actions = [envs.action_space.sample() for _ in range(steps)]
    return first, [(action, *envs.step(action)[:2]) for action in actions]


def optimal_value(model):
    """Value iteration on the beliefs that the filter can reach, which are few in these tasks."""
    bayes, (actions, _, _, observations) = BayesFilter(model), model.shape
    shown = model.start @ model.first_observation()
    beliefs, numbers = [], {}

    def number(belief):
        key = belief.round(decimals=9).numpy().tobytes()
        if key not in numbers:
            numbers[key] = len(beliefs)
            beliefs.append(belief)
        return numbers[key]

    roots = [number(belief) for belief in bayes.initial(np.arange(len(shown)))]
    pairs, chances, successors = np.indices((actions, observations)).reshape(2, -1), [], []
    for belief in beliefs:
        after, log_chance = bayes.update(belief.expand(actions * observations, -1), *pairs)
        chances.append(log_chance.exp().numpy())
        successors.append([number(row) for row in after])
    paid = torch.stack(beliefs).numpy() @ np.broadcast_to(model.reward, model.shape)[:, :, 0, 0].T
    chances, successors, value = np.array(chances), np.array(successors), np.zeros(len(beliefs))
    for _ in range(2000):
        future = (chances * value[successors]).reshape(-1, actions, observations).sum(-1)
        value = (paid + model.discount * future).max(-1)
    return shown @ value[roots]


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (tiger(), 19.371368),
        (replace(tiger(), discount=0.75), 1.933439),
        (heaven_hell(), 0.99**10 / (1 - 0.99**11)),
        (t_maze(), 4 * 0.98**11),
        (t_maze(0), 4 * 0.98),
    ],
)
def test_the_classics_have_their_optimal_values(model, value):
    assert optimal_value(model) == pytest.approx(value, abs=1e-6)


def test_the_t_maze_shows_its_cue_at_reset_and_ends_at_the_turn():
    envs = make_envs("particlerl/TMaze-v0", 1000, {"length": 3})
    cue, _ = envs.reset(seed=0)
    for shown in (2, 2, 2, 3):
        observation, reward, terminated, *_ = envs.step(np.full(1000, EAST))
        assert (observation == shown).all() and not reward.any() and not terminated.any()
    observation, reward, terminated, truncated, info = envs.step(np.full(1000, NORTH))
    np.testing.assert_array_equal(reward, np.where(cue == 0, 4, -0.1))
    assert terminated.all() and not truncated.any() and (info["final_obs"] == 4).all()
    assert cue.mean() == pytest.approx(0.5, abs=0.05) and (observation == cue).mean() < 0.6


def test_an_environment_draws_from_its_model_and_pays_what_it_drew():
    model, count = random_model(0), 100_000
    envs = Tabular(model, count)
    first, before = envs.reset(seed=0)
    action = np.arange(count) % 2
    observation, reward, _, _, after = envs.step(action)
    drawn = action, before["state"], after["state"], observation
    shares = np.zeros(model.shape)
    np.add.at(shares, drawn, 2 / count)
    law = np.einsum("s,ast,ato->asto", model.start, model.transition, model.observation)
    np.testing.assert_allclose(shares, law, atol=0.006)
    np.testing.assert_array_equal(reward, model.reward[drawn])
    assert (first == 2).all()


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("name", ["Tiger", "TMaze", "HeavenHell", "RockSample"])
def test_each_task_passes_gymnasiums_checker_and_has_a_step_limit(name):
    env, envs = gymnasium.make(f"particlerl/{name}-v0"), gymnasium.make_vec(f"particlerl/{name}-v0", 2)
    check_env(env.unwrapped)
    limit = 240 if name == "TMaze" else horizon(envs.discount)
    for task, action in (env, 0), (envs, [0, 0]):
        task.reset(seed=0)
        assert [np.all(task.step(action)[3]) for _ in range(limit)] == [False] * (limit - 1) + [True]


def test_a_masked_reset_leaves_the_other_rows():
    envs = make_envs(ROCKS, 2)
    envs.reset(seed=0)
    envs.step([EAST, EAST])
    assert envs.reset(options={"reset_mask": np.array([True, False])})[0].tolist() == [[0, 3, 0], [1, 3, 0]]


def test_rock_sample_checks_samples_and_exits_as_defined():
    count = 20_000
    envs = make_envs(ROCKS, count)
    good = envs.reset(seed=0)[1]["state"][:, 2:]
    assert good.mean() == pytest.approx(0.5, abs=0.01)

    def act(*actions):
        return [envs.step(np.full(count, action)) for action in actions][-1]

    right = (act(5 + 6)[0][:, 2] == 1) == good[:, 6]  # rock 6 lies at (5, 5)
    assert right.mean() == pytest.approx((1 + 2 ** (-(29**0.5) / 20)) / 2, abs=0.006)
    assert not act(SAMPLE)[1].any()
    np.testing.assert_array_equal(act(WEST, SOUTH, SOUTH, 5 + 1)[0][:, 2], 2 - good[:, 1])  # on rock 1
    np.testing.assert_array_equal(act(SAMPLE)[1], 20 * good[:, 1] - 10)
    assert (act(SAMPLE)[1] == -10).all() and not act(*[EAST] * 6)[2].any()
    observation, reward, terminated, *_ = act(EAST)
    assert (reward == 10).all() and terminated.all() and (observation == [0, 3, 0]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(tiger(), start=[0.5, 0.6]), "start sums to 1.1"),
        (lambda: replace(tiger(), start=[1.5, -0.5]), "negative"),
        (lambda: replace(tiger(), transition=np.full((3, 2, 2), np.nan)), r"transition\[0, 0\] sums to nan"),
        (lambda: replace(tiger(), transition=np.eye(2)), "transition must have shape"),
        (lambda: replace(tiger(), reward=np.eye(2)), "reward must have 4 axes"),
        (lambda: make_envs("particlerl/Tiger-v0", 1).step([-1]), "from 0 to 2"),
        (lambda: BayesFilter(tiger()).update(torch.ones(1, 2) / 2, [0], [2]), "from 0 to 1"),
        (lambda: BayesFilter(tiger()).update(torch.ones(2, 2) / 2, [0], [0]), r"shape \[2\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("particlerl/TMaze-v0", {"length": 10**9}, "limit"),
        ("particlerl/TMaze-v0", {"length": 2.5}, "whole number"),
        (ROCKS, {"size": 2}, "from 1 to 4"),
        (ROCKS, {"rocks": [[1, 1], [1, 1]]}, "distinct cells"),
        ("absent.pomdp", {}, "No such file"),
    ],
)
def test_a_bad_task_is_refused(env, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, 1, kwargs)


@example(0, (2, 3, 1, 2), True)
@example(0, (2, 1, 3, 2), True)
@example(0, (2, 3, 3, 1), True)
@example(0, (2, 3, 3, 2), True)
@given(st.integers(0, 2**16), st.tuples(*(st.sampled_from([1, n]) for n in (2, 3, 3, 2))), st.booleans())
def test_the_bayes_filter_matches_a_sum_over_all_paths(seed, reward_shape, rewards):
    model = random_model(seed, reward_shape)
    first, steps = history(Tabular(model, 8), 3, seed)
    bayes, table = BayesFilter(model), np.broadcast_to(model.reward, model.shape)
    belief, log_evidence = bayes.initial(first), 0
    for action, observation, reward in steps:
        belief, term = bayes.update(belief, action, observation, np.float32(reward) if rewards else None)
        log_evidence += term
    for row in range(8):
        joint = np.zeros(3)
        for path in np.ndindex(3, 3, 3, 3):
            chance = model.start[path[0]]
            for s, t, step in zip(path[:-1], path[1:], steps, strict=True):
                a, o, r = (values[row] for values in step)
                chance *= model.transition[a, s, t] * model.observation[a, t, o]
                chance *= not rewards or table[a, s, t, o] == r
            joint[path[-1]] += chance
        np.testing.assert_allclose(belief[row] * log_evidence[row].exp(), joint, rtol=1e-12)


def test_impossible_evidence_empties_only_its_row():
    exact, particles = BayesFilter(tiger()), BootstrapFilter(tiger(), 1000)
    for kind, read in (exact, torch.clone), (particles, particles.histogram):
        belief, log_evidence = kind.update(kind.initial([2, 2]), [0, 0], [0, 0], [-1, 10])
        np.testing.assert_allclose(read(belief), [[0.85, 0.15], [0, 0]])
        np.testing.assert_allclose(log_evidence, [np.log(0.5), -np.inf])


@pytest.mark.parametrize("rewards", [False, True])
def test_the_particle_filter_converges_as_one_over_root_k(rewards):
    model = random_model(1)
    first, steps = history(Tabular(model, 200), 4)

    def run(kind):
        belief = kind.initial(first)
        for action, observation, reward in steps:
            belief, _ = kind.update(belief, action, observation, reward if rewards else None)
        return belief

    exact, counts = run(BayesFilter(model)), [64, 256, 1024, 4096]
    filters = [BootstrapFilter(model, count) for count in counts]
    errors = [(kind.histogram(run(kind)) - exact).abs().sum(-1).mean() for kind in filters]
    assert np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.08)


@pytest.mark.parametrize("rewards", [False, True])
def test_the_factored_filter_matches_a_filter_over_all_rocks(rewards):
    cells = np.array([[0, 2], [1, 2], [0, 4]])
    envs = make_envs(ROCKS, 32, {"size": 5, "rocks": cells.tolist()})
    bayes, worlds = RockSampleFilter(envs), np.array(list(np.ndindex(2, 2, 2)))
    belief, joint = bayes.initial(envs.reset(seed=0)[0]), np.full((32, 8), 1 / 8)
    for action in np.random.default_rng(0).choice([0, 1, 3, 4, 4, 5, 6, 7], (12, 32)):
        observation, reward, *_ = envs.step(action)
        belief, log_evidence = bayes.update(belief, action, observation, reward if rewards else None)
        for row, (*position, reading) in enumerate(observation):
            distances = np.linalg.norm(cells - position, axis=1)
            if (rock := action[row] - 5) >= 0:
                right = (1 + 2 ** (-distances[rock] / 20)) / 2
                joint[row] *= np.where(worlds[:, rock] == (reading == 1), right, 1 - right)
            elif action[row] == SAMPLE and not distances.all():
                rock = distances.argmin()
                kept = joint[row] * (worlds[:, rock] == (reward[row] > 0) if rewards else 1)
                joint[row] = np.bincount(np.arange(8) & ~(4 >> rock), kept, 8)
        np.testing.assert_allclose(log_evidence.exp(), joint.sum(-1))
        joint /= joint.sum(-1, keepdims=True)
        expected = np.hstack([*np.eye(5)[observation[:, :2].T], joint @ worlds])
        np.testing.assert_allclose(belief, expected, atol=1e-12)
