"""Wrappers around any task, and workers that step it."""

import multiprocessing
import os
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import TransformReward
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rl_tasks import FLAGS, RENT, Counter, Sampler, tiny, weights_of

from particlerl.agents import load
from particlerl.config import PASSED, Config, UsageError
from particlerl.envs import make_envs
from particlerl.envs.make import envs_for, probe
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import main, train

OURS = "particlerl.envs.wrappers"


class Pay(gymnasium.RewardWrapper):
    def __init__(self, env, times=0, plus=1):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return self.times * reward + self.plus


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "particlerl/MountainHike-v0", "particlerl/Tiger-v0", "a.pomdp"]
)
def test_wrappers_go_around_any_task_innermost_first(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pomdp").write_text(RENT)
    wrappers = ["test_rl_wrappers:Pay", "test_rl_wrappers:Pay(3, plus=-1)"]
    main([*FLAGS, "--env", env, "--out=run", "--episode-limit=4", "--wrapper", *wrappers])
    assert evaluate("run", 3)["return_mean"] == 4 * 2
    assert evaluate("run", 3, wrapper=Pay)["return_mean"] == 4
    assert load("run").config.discount == {"particlerl/Tiger-v0": 0.95, "a.pomdp": 0.5}.get(env, 0.97)


def test_wrapped_atari_keeps_its_defaults_and_its_flicker():
    task = probe(Config(env="particlerl/FlickeringPong-v0", wrapper=["test_rl_wrappers:Pay"]), None)
    assert task.atari and task.flicker and task.copies


def test_a_function_as_a_wrapper_is_passed_again_in_another_process(tmp_path):
    def doubled(env):
        return TransformReward(env, lambda reward: 2 * reward)

    train(Counter, out=tmp_path, wrapper=doubled, **tiny("rnn"))
    del PASSED[load(tmp_path).config.wrapper[0]]
    with pytest.raises(UsageError, match="pass it again as wrapper="):
        evaluate(tmp_path, 1, env=Counter)
    assert evaluate(tmp_path, 1, env=Counter, wrapper=doubled)["return_mean"] == 6


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("Pay", "write --wrapper as module:Class"),
        ("nowhere:Pay", "cannot import the wrapper"),
        ("json:Nothing", "has no attribute 'Nothing'"),
        ("builtins:print", "not a subclass of gymnasium.Wrapper"),
        ("test_rl_wrappers:Pay(print(1))", "Python literals"),
        ("test_rl_wrappers:Pay(1)(2)", "Python literals"),
        ("test_rl_wrappers:Pay(1", "Python literals"),
        ("test_rl_wrappers:Pay(less=1)", "unexpected keyword argument 'less'"),
        (f"{OURS}:HideVelocities", "use KeepEntries"),
        (3, "a class or a function, not 3"),
    ],
)
def test_a_wrong_wrapper_is_explained(wrapper, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train("CartPole-v1", out=tmp_path / "run", wrapper=wrapper)
    assert not list(tmp_path.iterdir())


def test_mujoco_shows_its_positions_alone():
    pytest.importorskip("mujoco")
    envs = envs_for(Config(env="Hopper-v5", wrapper=[f"{OURS}:HideVelocities"]), 1)
    envs.reset(seed=0)
    observation = envs.step(np.ones((1, 3)))[0][0]
    assert observation.tolist() == envs.envs[0].unwrapped.data.qpos[1:].tolist()


@pytest.mark.parametrize(
    ("package", "env"), [("minigrid", "MiniGrid-MemoryS7-v0"), ("popgym", "popgym-RepeatPreviousEasy-v0")]
)
def test_a_benchmark_starts_from_its_id_alone(package, env, tmp_path):
    pytest.importorskip(package)
    main([*FLAGS, "--env", env, "--out", str(tmp_path), "--episode-limit=3"])
    assert RunFolder(tmp_path).read_metrics()[-1]["episode_length"] == 3


class Ragged(Sampler):
    """Nested observations, episodes of random length, and masks and numbers now and then."""

    def __init__(self):
        super().__init__(Dict(a=Tuple([Discrete(3), Text(4)]), b=Box(0, 1, (2,)), c=Text(3)), Discrete(2))

    def step(self, action):
        observation, reward, *_ = super().step(action)
        ends, cut, masked = self.np_random.random(3) < 0.3
        return observation, reward + action, ends, cut, {"action_mask": [0, 1], "x": 2} if masked else {}


@settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.integers(2, 5), st.integers(1, 3), st.integers(0, 999))
def test_workers_give_what_one_process_gives(num_envs, workers, seed):
    traces = []
    for count in 0, workers:
        envs, draws = make_envs(Ragged, num_envs, workers=count), np.random.default_rng(seed)
        trace = [envs.reset(seed=seed)]
        for _ in range(8):
            trace.append(envs.step(draws.integers(2, size=num_envs)))
            trace.append(envs.reset(options={"reset_mask": np.arange(num_envs) == draws.integers(num_envs)}))
        traces.append(tuple(trace))
        envs.close()
    assert data_equivalence(*traces, exact=True)
    assert not multiprocessing.active_children()


def test_workers_train_the_same_agent_even_with_overlap(tmp_path):
    options = tiny("rnn", overlap=True, stagger=4, flicker=0.3, wrapper=f"{OURS}:KeepEntries([0, 2])")
    runs = [train("CartPole-v1", out=tmp_path / str(n), workers=n, **options) for n in (0, 3)]
    assert weights_of(runs[0]) == weights_of(runs[1]) and evaluate(runs[0], 5) == evaluate(runs[1], 5)
    with pytest.raises(UsageError, match="--workers would change nothing"):
        train(workers=2)
    with pytest.raises(UsageError, match="each of the 5 --workers needs an environment"):
        train("CartPole-v1", workers=5, num_envs=4)


class Dice(Counter):
    def __init__(self):
        super().__init__()
        self.bias = np.random.rand()

    def step(self, action):
        return np.float32([self.bias]), np.random.rand(), False, False, {}


def test_each_worker_has_global_generators_of_its_own():
    def draws():
        np.random.seed(0)
        envs = make_envs(Dice, 2, workers=2)
        envs.reset(seed=0)
        observations, rewards, *_ = envs.step(np.zeros(2, int))
        envs.close()
        return [*observations[:, 0], *rewards]

    assert draws() == draws() and len(set(draws())) == 4


class Fragile(Counter):
    def __init__(self, fault):
        super().__init__(length=None)
        self.fault = fault

    def step(self, action):
        if self.age == 9:
            self.fault()
        return super().step(action)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {}["fuel"], r"step raised KeyError\('fuel'\) at .*test_rl_wrappers\.py:\d+"),
        (lambda: os._exit(7), "ended with exit code 7"),
    ],
)
def test_a_worker_s_failure_is_named_and_the_run_is_saved(fault, message, tmp_path):
    with pytest.raises(UsageError, match=f"after step 32, .*{message}.*The run is saved"):
        train(partial(Fragile, fault), out=tmp_path, workers=2, **tiny("rnn"))
    assert not multiprocessing.active_children()


def test_workers_outlast_the_signals_after_which_a_run_saves(tmp_path):
    env = partial(Fragile, lambda: [os.kill(os.getpid(), x) for x in (signal.SIGINT, signal.SIGTERM)])
    assert RunFolder(train(env, out=tmp_path, workers=1, **tiny("rnn"))).read_checkpoint()["step"] == 48
