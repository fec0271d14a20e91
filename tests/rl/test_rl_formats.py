"""Run folders of earlier releases open, score the same, and resume."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from rl_tasks import ON_POLICY, RENT, Sampler, old_runs, tiny

from particlerl import plot
from particlerl.agents import AGENTS, load
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.run.formats import FORMAT
from particlerl.train import train


@pytest.mark.parametrize(("format", "name"), [*((1, x) for x in ON_POLICY), *((2, x) for x in AGENTS)])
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
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    assert evaluate(folder, 1)["return_mean"] == 3 * 2000
