"""Run folders of earlier releases open, score the same, and resume."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TimeLimit
from rl_tasks import ON_POLICY, RENT, Counter, Sampler, old_runs, tiny

from particlerl import plot
from particlerl.agents import AGENTS, load
from particlerl.config import UsageError
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.run.formats import FORMAT
from particlerl.train import train


@pytest.mark.parametrize(
    ("format", "name"), [*((1, x) for x in ON_POLICY), *((2, x) for x in AGENTS if x != "filter")]
)
def test_each_agent_believes_scores_and_learns_on(format, name, tmp_path):
    run = RunFolder(old_runs(format, tmp_path) / name)
    agent, expected = load(run.path), json.loads((run.path / "expected.json").read_text())
    assert evaluate(agent, 4, greedy=True)["return_mean"] == pytest.approx(expected["return_mean"], rel=1e-4)
    env, reward = gymnasium.make(agent.config.env), None
    observation, _ = env.reset(seed=0)
    torch.manual_seed(0)
    for _ in range(3):
        observation, reward, *_ = env.step(agent.act(observation, reward, greedy=True))
    np.testing.assert_allclose(agent.belief.features.flatten(), expected["features"], atol=1e-4)

    assert plot.curves([run.path], ("grad_norm",)).axes[0].lines[0].get_xdata()[-1] == 96
    train(out=run.path, resume=True, steps=128, progress=False)
    assert (run.read_checkpoint()["format"], run.read_metrics()[-1]["step"]) == (FORMAT, 128)
    before, after = (
        torch.nn.utils.parameters_to_vector(x.network.parameters()) for x in (agent, load(run.path))
    )
    assert 0 < (after - before).norm() < 0.3 * before.norm()


def test_keys_that_were_saved_as_objects_load_and_actions_keep_their_units(tmp_path):
    """It observed {an enum's member: Box, a NumPy string: Discrete}, and acted in Box(2, inf)."""
    env = partial(Sampler, Dict(a=Box(0, 1), b=Discrete(2)), Box(2, np.inf))
    folder = train(env, out=old_runs(2, tmp_path) / "keys", resume=True, steps=112, progress=False)
    agent = load(folder)
    assert agent.config.env.startswith("<python Sampler ")  # it did not say which function it had
    assert [part.path for part in agent.spaces.observation] == [("a",), ("b",)]
    assert agent.spaces.action_to_env(np.float32([[0], [3]])).tolist() == [[2], [3]]


def test_a_run_on_a_file_keeps_the_limit_that_it_had(tmp_path):
    (file := tmp_path / "rent.pomdp").write_text(RENT.replace("0.5", "0.997"))
    folder = train(file, out=tmp_path / "run", **tiny("dbqn"))
    assert evaluate(folder, 1)["return_mean"] == 3 * 2300
    assert evaluate(as_format_2(folder), 1)["return_mean"] == 3 * 2000


def as_format_2(folder, **changes):
    saved = json.loads((file := folder / "config.json").read_text())
    del saved["wrapper"]
    file.write_text(json.dumps(saved | {"format": 2} | changes))
    return folder


def test_a_run_on_an_endless_task_keeps_the_limit_that_it_had(tmp_path):
    endless = partial(Counter, length=None)
    folder = as_format_2(train(endless, out=tmp_path, **tiny("dqn")), env="<python>")
    assert evaluate(folder, 1, env=endless)["return_mean"] == 2000
    assert evaluate(folder, 1, env=lambda: TimeLimit(endless(), 2010))["return_mean"] == 2010
    assert evaluate(folder, 1, env=endless, episode_limit=2020)["return_mean"] == 2020
    train(endless, out=folder, resume=True, **tiny("dqn", steps=64))
    assert evaluate(folder, 1, env=endless)["return_mean"] == 2000


@pytest.mark.parametrize(
    ("env", "cut"),
    [("Recall-v0", True), ("unread:Mine-v0", True), ("CartPole-v1", False), ("ALE/Pong-v5", False)],
)
def test_only_a_task_that_may_lack_a_limit_is_given_one(env, cut, tmp_path):
    folder = as_format_2(train(Counter, out=tmp_path, **tiny("rnn", steps=1)), env=env)
    assert bool(RunFolder(folder).read_config().get("wrapper")) == cut


def test_a_run_on_a_file_that_is_not_utf_8_opens_and_resumes(tmp_path):
    named = RENT.replace("states: 2", "states: café thé").replace("R: * : *", "R: * : thé")
    (file := tmp_path / "rent.pomdp").write_text(named, encoding="utf-8")
    run = RunFolder(train(file, out=tmp_path / "run", **tiny("dbqn")))
    score = evaluate(run.path, 5)
    for copy in file, run.model_file:
        copy.write_text(named, encoding="latin-1")
    with pytest.raises(UsageError, match="not UTF-8"):
        evaluate(run.path, 5)
    assert evaluate(as_format_2(run.path), 5) == score
    train(file, out=run.path, resume=True, **tiny("dbqn", steps=64))
    assert evaluate(run.path, 5) == score and run.model_file.read_bytes() == file.read_bytes()
