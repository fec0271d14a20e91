"""Promises that a run could break and still learn: schedules, seeds, threads and the disk."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from rl_tasks import TINY, Counter, assemble, tiny

from particlerl.agents import load
from particlerl.evaluate import evaluate
from particlerl.learners import ActorCriticLearner
from particlerl.run.folder import RunFolder
from particlerl.train import train


@pytest.mark.parametrize("anneal", [True, False])
@pytest.mark.parametrize("name", ["rnn", "dqn", "vrm"])
def test_the_learning_rate_falls_to_zero_over_the_run(name, anneal, tmp_path, monkeypatch):
    """Adam moves some weight by about the rate in each step, so the largest move shows the schedule."""
    weights = []

    def record(_, state):
        tensors = state["agent"]["network"].items()
        trained = [x.flatten() for key, x in tensors if "weight" in key and not key.startswith("value")]
        weights.append(torch.cat(trained))

    monkeypatch.setattr(RunFolder, "write_checkpoint", record)
    settings = tiny(name) | {"steps": 320, "optimizer": "adam", "anneal": anneal, "checkpoint_seconds": 0}
    train("Pendulum-v1" if name == "vrm" else "CartPole-v1", out=tmp_path, **settings)
    moves = torch.stack(weights[:-1]).diff(dim=0).abs().amax(1)
    assert (moves[-1] / moves[3] < 0.12) == anneal


def test_other_runs_resumed_stretches_and_evaluations_share_no_seed_of_an_environment(tmp_path):
    seeds = []

    class Seeded(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

    for seed in 0, 1:
        for steps in 16, 32:
            train(Seeded, out=tmp_path / str(seed), resume=True, seed=seed, **TINY | {"steps": steps})
        evaluate(tmp_path / str(seed), 4, env=Seeded, seed=seed)
    assert len(set(seeds)) == len(seeds) == 2 * 3 * 4


def test_a_hidden_reward_does_not_reach_the_belief(hike_runs):
    agent = load(hike_runs[0])

    def belief(reward, hidden):
        torch.manual_seed(0)
        agent.reset()
        agent.act([-8.0, -8.0])
        agent.act([-7.0, -8.0], reward, hidden=hidden)
        return agent.belief.features

    assert belief(-5.0, True).equal(belief(-4.0, True)) and belief(-5.0, True).equal(belief(None, True))
    assert not belief(-5.0, False).equal(belief(-4.0, False))


def test_greedy_actions_are_the_policy_s_mean(hike_runs):
    agent = load(hike_runs[2])

    def first_action(greedy):
        agent.reset()
        return agent.act([-8.0, -8.0], greedy=greedy)

    mean = agent.network.policy.net
    np.testing.assert_allclose(first_action(True), mean(agent.belief.features)[0].detach(), atol=1e-6)
    assert np.std([first_action(False) for _ in range(10)], axis=0).min() > 0.2


def test_each_epoch_deals_the_environments_anew(monkeypatch):
    _, learner, stream = assemble(agent="rnn", num_envs=12, epochs=3)
    batches, real = [], ActorCriticLearner.update

    def update(self, rollout):
        batches.append(frozenset(rollout.log_prob[0].tolist()))
        return real(self, rollout)

    monkeypatch.setattr(ActorCriticLearner, "update", update)
    learner.iterate(stream, 0.0)
    assert len(set(batches)) == 6
    assert [len(a | b) for a, b in zip(batches[::2], batches[1::2], strict=True)] == [12] * 3


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_run_has_the_threads_that_it_asks_for_and_gives_them_back(threads, tmp_path):
    class Watcher(Counter):
        def step(self, action):
            self.reward = torch.get_num_threads()
            return super().step(action)

    before = torch.get_num_threads()
    run = RunFolder(train(Watcher, out=tmp_path, threads=threads, **TINY | {"steps": 16}))
    assert run.read_metrics()[-1]["return"] == 3 * (threads or before) and torch.get_num_threads() == before


def test_a_file_is_on_the_disk_before_it_replaces_the_last(tmp_path, monkeypatch):
    synced, replaced, real = set(), [], Path.replace

    def replace(draft, target):
        assert (draft.stat().st_ino, draft.stat().st_size) in synced
        replaced.append(target.name)
        return real(draft, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, os.fstat(file).st_size)))
    monkeypatch.setattr(Path, "replace", replace)
    train(Counter, out=tmp_path, **tiny("dqn"))
    assert {"config.json", "checkpoint.pt", "steps-0-48.npz"} <= set(replaced)
    assert {tmp_path.stat().st_ino, (tmp_path / "replay").stat().st_ino} <= {inode for inode, _ in synced}
