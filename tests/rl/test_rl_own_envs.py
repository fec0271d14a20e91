"""Environments as people write them give the run that a tidy one gives."""

import logging
import random
from argparse import Namespace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.vector import TransformReward
from rl_tasks import Counter, assemble, tiny

from particlerl import evaluate as evaluation
from particlerl import plot
from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.envs import Tabular, make_envs, tiger
from particlerl.envs.make import env_name
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import train

HIKE = "particlerl/MountainHike-v0"


def weights(env, folder, agent="rnn", **settings):
    return [x.tolist() for x in load(train(env, out=folder, **tiny(agent, **settings))).network.parameters()]


class Untidy(gymnasium.Wrapper):
    """All copies write into one array. Rewards and ends are arrays, and `info` holds anything."""

    shared = np.zeros(1, np.float32)

    def __init__(self, nested=False):
        super().__init__(Counter(truncate=True))
        self.shown = {"age": self.shared} if nested else self.shared
        self.observation_space = Dict(age=self.observation_space) if nested else self.observation_space

    def reset(self, **options):
        self.shared[:] = self.env.reset(**options)[0]
        return self.shown, {"score": 0}

    def step(self, action):
        self.shared[:], reward, *ends, _ = self.env.step(action)
        odd = self.env.age + self.env.np_random.integers(2)
        info = {"score": None if odd % 2 else 1, "path": np.zeros(odd), "blank": "x", "final_obs": 7}
        return self.shown, np.array([reward]), *map(np.atleast_1d, ends), info


@pytest.mark.parametrize("agent", ["rnn", "drqn"])
def test_shared_arrays_and_odd_infos_change_nothing(agent, tmp_path):
    envs = partial(Counter, truncate=True), Untidy, partial(Untidy, nested=True)
    tidy, *others = (weights(env, tmp_path / str(i), agent) for i, env in enumerate(envs))
    assert others == [tidy, tidy]


def test_a_default_of_float64_changes_nothing(tmp_path):
    runs = [
        ("joint", HIKE),
        ("dpfrl", HIKE),
        ("vrm", HIKE),
        ("drqn", "CartPole-v1"),
        ("dbqn", "particlerl/Tiger-v0"),
    ]
    results = []
    try:
        for dtype in torch.float64, torch.float32:
            torch.set_default_dtype(dtype)
            for name, env in runs:
                folder = tmp_path / f"{name}{dtype}"
                results.append((weights(env, folder, name, episode_limit=5), evaluate(folder, 2)))
            assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)
    assert results[: len(runs)] == results[len(runs) :]


class Dice(Counter):
    def __init__(self):
        super().__init__()
        self.bias = np.random.rand() + torch.rand(()).item()

    def step(self, action):
        self.reward = self.bias + np.random.rand() + random.random() + self.action_space.sample()
        return super().step(action)


def test_global_generators_are_seeded_for_the_run_and_given_back(tmp_path):
    def draws():
        return np.random.rand(), random.random(), torch.rand(()).item()

    def seed(number):
        np.random.seed(number), random.seed(number), torch.manual_seed(number)

    results = []
    for number, run_seed in enumerate([0, 0, 1]):
        seed(number)
        expected, folder = draws(), tmp_path / str(number)
        seed(number)
        results.append((weights(Dice, folder, seed=run_seed), evaluate(folder, 3, env=Dice)))
        assert draws() == expected
    assert results[0] == results[1] != results[2]


def test_no_default_cuts_an_episode_and_an_endless_one_is_an_error(tmp_path, monkeypatch, capsys):
    endless = partial(Counter, length=None)
    agent = load(train(endless, out=tmp_path, **tiny("dqn")))
    assert "no episode has ended" in capsys.readouterr().err
    assert evaluate(agent, 1, env=partial(Counter, length=2100))["return_mean"] == 2100
    monkeypatch.setattr(evaluation, "ENDLESS", 20)
    with pytest.raises(UsageError, match="not ended in 20 steps: give it an --episode-limit"):
        evaluate(agent, 1, env=endless)
    assert evaluate(agent, 1, env=endless, episode_limit=30)["return_mean"] == 30


@pytest.mark.parametrize(
    "env",
    [
        "MountainCar-v0",
        lambda: gymnasium.make("MountainCar-v0"),
        lambda: gymnasium.make("particlerl/TMaze-v0"),
        lambda: gymnasium.make_vec("MountainCar-v0", 3),
        lambda: gymnasium.make_vec("particlerl/TMaze-v0", 2),
    ],
)
@pytest.mark.parametrize("limit", [7, 300])
def test_a_limit_replaces_the_environment_s_own_even_if_it_is_longer(env, limit):
    envs = make_envs(env, 2, episode_limit=limit)
    envs.reset(seed=0)
    assert [envs.step(np.ones(2, int))[3][0] for _ in range(limit)] == [False] * (limit - 1) + [True]


def cart():
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize(
    "env",
    [
        "CartPole",
        lambda: gymnasium.make_vec("CartPole-v1", 8),
        lambda: SyncVectorEnv([cart] * 3),
        lambda: AsyncVectorEnv([cart]),
        partial(gymnasium.make_vec, "CartPole-v1", vectorization_mode="sync"),
    ],
)
def test_other_ways_to_name_or_make_a_task_give_the_same_run(env, tmp_path):
    assert weights(env, tmp_path / "a", steps=96) == weights("CartPole-v1", tmp_path / "b", steps=96)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_wrapped_vector_keeps_its_wrapper_and_has_no_false_step(mode):
    def env(num_envs):
        one = partial(Counter, truncate=True)
        return TransformReward(SyncVectorEnv([one] * num_envs, autoreset_mode=mode), lambda x: 5 * x)

    agent, _, stream = assemble(env, stagger=0, normalize_observations=False)
    steps = [stream.step(agent.spaces.zero_action(4)) for _ in range(6)]
    assert [episode.total for episode in stream.episodes] == [15] * 8
    assert steps[2].final.observation["vector"].flatten().tolist() == [3] * 4
    with pytest.raises(UsageError, match="let the function take `num_envs`"):
        make_envs(lambda: env(3), 4)


def test_a_table_of_one_s_own_is_stepped_as_arrays_with_its_discount(tmp_path):
    env = partial(Tabular, tiger())
    assert isinstance(make_envs(env, 3), Tabular)
    assert RunFolder(train(env, out=tmp_path, **tiny("rnn", episode_limit=4))).read_config().discount == 0.95


def test_a_vector_that_is_another_task_than_its_id_is_not_replaced():
    envs = make_envs(partial(gymnasium.make_vec, "ALE/Pong-v5"), 1)
    assert envs.reset(seed=0)[0].shape == (1, 4, 84, 84)


def test_an_environment_of_one_s_own_may_mark_its_blank_steps():
    class Blinking(Counter):
        def step(self, action):
            return *super().step(action)[:-1], {"blank": np.bool_(self.age == 1)}

    agent, _, stream = assemble(Blinking, flicker_rewards=True, stagger=0)
    seen = [stream.step(agent.spaces.zero_action(4)) and stream.inputs.reward_seen[0, 0] for _ in range(2)]
    assert seen == [False, True]


def test_atari_takes_continuous_actions():
    _, learner, stream = assemble("ALE/Pong-v5", agent="rnn", env_kwargs={"continuous": True}, num_envs=2)
    assert learner.collect(stream).action.shape == (4, 2, 3)


def test_rewards_that_float32_cannot_sum_are_refused(tmp_path):
    with pytest.raises(UsageError, match="reward is beyond"):
        train(partial(Counter, reward=1e35), out=tmp_path, **tiny("rnn"))


def test_the_environment_that_is_passed_is_the_one_that_is_scored(tmp_path):
    agent = load(train(out=tmp_path / "id", env_kwargs={"noise": 1.5}, **tiny("rnn")))
    for env, noise in (
        (HIKE, 1.5),
        (partial(gymnasium.make, HIKE, noise=30), 30),
        (lambda: gymnasium.make(HIKE), 3),
    ):
        with evaluation.trial(agent, 1, 0, env) as stream:
            envs = stream.envs
            assert (envs.envs[0].unwrapped.envs if callable(env) else envs).noise == noise
    agent = load(train(Counter, out=tmp_path / "class", env_kwargs={"reward": 2, "length": 4}, **tiny("rnn")))
    envs = Counter, partial(Counter, reward=5), lambda: Counter(reward=5)
    assert [evaluate(agent, 1, env=env)["return_mean"] for env in envs] == [8, 20, 15]


def test_functions_that_make_other_tasks_have_other_names():
    def closure(length):
        return lambda: Counter(length)

    def reader(arguments):
        return lambda: Counter(arguments.length)

    def factories(steps):
        yield from (Counter, Dice, lambda: Counter(4), lambda: Counter(5), partial(Counter, 4), closure(4))
        yield from (partial(Counter, length=5), closure(5), closure(np.ones(2)), closure(np.zeros(2)))
        yield lambda: log.debug("made") or Counter()
        yield from (reader(Namespace(length=length, steps=steps)) for length in (4, 5))

    log = logging.getLogger("tasks")
    names = [env_name(factory) for factory in factories(10)]
    logging.getLogger("tasks.other"), log.debug("between")
    assert len(set(names)) == len(names) and names == [env_name(factory) for factory in factories(20)]


def test_runs_on_other_functions_are_kept_apart(tmp_path):
    envs = lambda: Counter(3), lambda: Counter(4)
    folders = [train(envs[i // 2], out=tmp_path / str(i), **tiny("rnn", seed=i)) for i in range(3)]
    assert ["2 seeds" in line.get_label() for line in plot.curves(folders).axes[0].lines] == [True, False]
    with pytest.raises(UsageError, match="conflicts with the saved run"):
        train(envs[1], out=folders[0], resume=True, steps=96)
