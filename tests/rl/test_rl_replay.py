"""The replay buffer, against plain lists of episodes, and on the disk."""

import errno
import os
import shutil
from collections import Counter as Tally
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from rl_tasks import Counter, Sampler, assemble, tiny

from particlerl.agents import configure, load
from particlerl.config import Task, UsageError
from particlerl.evaluate import evaluate
from particlerl.learners import QLearner, SACLearner
from particlerl.learners.replay import Replay
from particlerl.run.folder import RunFolder
from particlerl.train import train

CPU = torch.device("cpu")
LAYOUT = {"vector": ((1,), "float32"), "action": ((1,), "int64")}


def rows(labels, first):
    """An observation labelled x is reached by the action x, for the reward -x."""
    labels = np.array(labels)
    outcome = {"action": labels[..., None], "reward": -labels, "reward_seen": labels % 3 > 0}
    return outcome | {"vector": labels[..., None], "first": np.array(first)}


class Script:
    """Random episodes of 3 environments, told to a buffer and kept as lists of labels."""

    def __init__(self, replay, seed):
        self.replay, self.random, self.count = replay, np.random.default_rng(seed), 0
        self.episodes, self.live, self.endings = [], [None] * 3, {}

    def label(self):
        self.count += 1
        return self.count

    def play(self, steps):
        labels, finals = np.zeros((2, steps, 3), int)
        first, truncated = np.zeros((2, steps, 3), bool)
        for t, env in np.ndindex(steps, 3):
            episode, fate = self.live[env], self.random.choice(["on", "end", "cut"], p=[0.7, 0.15, 0.15])
            labels[t, env] = self.label()
            if episode and fate == "end":
                self.endings[episode[-1]] = labels[t, env]
            if episode and fate == "cut":
                truncated[t, env], finals[t, env] = True, self.label()
                episode.append(finals[t, env])
            if not episode or fate != "on":
                first[t, env], self.live[env] = True, []
                self.episodes.append(self.live[env])
            self.live[env].append(labels[t, env])
        self.replay.add(rows(labels, first), truncated, rows(finals, first & False))


@settings(max_examples=40, deadline=None)
@given(
    seed=st.integers(0, 99), capacity=st.integers(48, 200), length=st.integers(1, 6), burn=st.integers(0, 4)
)
def test_a_window_is_a_stretch_of_one_episode_however_the_ring_has_wrapped(seed, capacity, length, burn):
    script = Script(replay := Replay(capacity, LAYOUT), seed)
    for _ in range(15):
        script.play(3)
    held = set(replay.ring.columns["vector"][:, 0])
    windows = replay.sample(60, length, burn, script.random, CPU)
    for n in range(60):
        inputs = windows.inputs
        seen = inputs.observation["vector"][:, n, 0].int().tolist()
        episode = next(episode for episode in script.episodes if seen[burn] in episode)
        at = episode.index(seen[burn])
        before = [episode[max(i, 0)] for i in range(at - burn, at + 1)]
        ending = script.endings.get(episode[-1])
        after = (episode[at + 1 :] + ([ending] if ending else []))[:length]
        real = len(after)
        assert real and seen[: burn + 1 + real] == before + after and held >= set(seen)
        assert inputs.first[:, n].tolist() == [x == episode[0] for x in before] + [False] * length
        assert inputs.reward[:, n].tolist() == [-x * (x % 3 > 0) for x in seen]
        assert windows.valid[:, n].tolist() == [t < real for t in range(length)]
        assert windows.action[:real, n, 0].tolist() == (-windows.reward[:real, n]).tolist() == after
        assert windows.terminated[:real, n].tolist() == [x == ending for x in after]


def test_single_steps_are_drawn_uniformly_from_all_that_the_ring_holds():
    script = Script(replay := Replay(50, LAYOUT), 0)
    for _ in range(10):
        script.play(3)
    held = set(replay.ring.columns["vector"][:, 0])
    sources = {x for episode in script.episodes for x in episode[:-1]} | set(script.endings)
    drawn = Tally(
        replay.sample(40_000, 1, 0, script.random, CPU).inputs.observation["vector"][0, :, 0].tolist()
    )
    assert set(drawn) == sources & held
    assert list(drawn.values()) == pytest.approx([40_000 / len(drawn)] * len(drawn), rel=0.15)


def test_400k_steps_of_atari_take_under_3_gb():
    config = configure(Task(pixels=True, atari=True), agent="dqn")
    _, learner, _ = assemble("ALE/Pong-v5", agent="dqn", frames=config.frames, replay_size=1000)
    step_bytes = sum(column.nbytes for column in learner.replay.ring.columns.values()) / 1000 + 8
    assert (config.frames, config.replay_size) == (4, 400_000) and 400_000 * step_bytes < 3e9
    assert learner.replay.ring.columns["image0"].shape == (1000, 1, 84, 84)


@pytest.mark.parametrize(("size", "message"), [(10**13, "GB of memory: lower"), (30, "at least 40")])
def test_a_buffer_that_cannot_serve_is_refused_before_a_folder_is_made(size, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train("CartPole-v1", out=tmp_path / "run", replay_size=size, **tiny("dqn"))
    assert not list(tmp_path.iterdir())


def pieces(folder):
    return {file.name: file.stat().st_ino for file in (folder / "replay").iterdir()}


def test_checkpoints_write_each_row_once_and_restore_the_ring_as_it_was(tmp_path):
    run, script = RunFolder(tmp_path), Script(replay := Replay(100, LAYOUT), 1)
    written = {}
    for rollouts in (0, 1, 0, 3, 8, 2, 30, 1):
        for _ in range(rollouts):
            script.play(3)
        run.write_checkpoint({"learner": {"replay": replay.ring}})
        assert all(written.setdefault(name, inode) == inode for name, inode in pieces(tmp_path).items())
        assert sum(len(np.load(file)["first"]) for file in run.replay_folder.iterdir()) < 100 * 9 / 8 + 1
        restored = Replay(100, LAYOUT)
        restored.restore(run.read_checkpoint()["learner"]["replay"])
        np.testing.assert_equal(restored.ring.columns, replay.ring.columns)
        if replay.ready:
            a, b = (x.sample(50, 4, 2, np.random.default_rng(0), CPU) for x in (replay, restored))
            torch.testing.assert_close(a, b, rtol=0, atol=0)
    spans = sorted(tuple(map(int, Path(name).stem.split("-")[1:])) for name in written)
    assert all(old[1] <= new[0] for old, new in pairwise(spans))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", ["full disk", "kill"])
@pytest.mark.parametrize("survived", [0, 3, 6])
def test_a_save_that_stops_at_any_file_leaves_a_whole_checkpoint(failure, survived, tmp_path, monkeypatch):
    run, script = RunFolder(tmp_path), Script(replay := Replay(400, LAYOUT), 2)
    for _ in range(45):
        script.play(3)
    run.write_checkpoint({"learner": {"replay": replay.ring}})
    before, old_rows = pieces(tmp_path), replay.ring.columns["vector"].copy()
    for _ in range(25):
        script.play(3)
    assert len(replay.ring.unsaved()) == 6  # and then comes the checkpoint
    real, lives = Path.replace, iter(range(survived))

    def replace(*paths):
        if next(lives, None) is None:
            raise Killed if failure == "kill" else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*paths)

    with monkeypatch.context() as patch, pytest.raises(Killed if failure == "kill" else UsageError) as caught:
        patch.setattr(Path, "replace", replace)
        run.write_checkpoint({"learner": {"replay": replay.ring}})
    if failure == "full disk":
        assert "No space left" in str(caught.value) and pieces(tmp_path) == before
    restored = Replay(400, LAYOUT)
    restored.restore(run.read_checkpoint()["learner"]["replay"])
    np.testing.assert_equal(restored.ring.columns["vector"], old_rows)
    run.write_checkpoint({"learner": {"replay": restored.ring}})
    assert pieces(tmp_path) == before and not list(tmp_path.rglob("*draft"))


@pytest.mark.parametrize(("agent", "env"), [("ddrqn", "CartPole-v1"), ("vrm", "Pendulum-v1")])
def test_resume_keeps_the_buffer_and_the_target_networks(agent, env, tmp_path, monkeypatch):
    states, real = [], RunFolder.write_checkpoint

    def spy(run, state):
        learner = state["learner"]
        states.append(learner | {"replay": (learner["replay"].stop, learner["replay"].columns)})
        real(run, state)

    def stop(*_):
        raise Killed

    monkeypatch.setattr(RunFolder, "write_checkpoint", spy)
    train(env, out=tmp_path, episode_limit=7, replay_size=104, **tiny(agent) | {"steps": 112})
    for learner in QLearner, SACLearner:
        monkeypatch.setattr(learner, "iterate", stop)
    with pytest.raises(Killed):
        train(out=tmp_path, resume=True, steps=200, progress=False)
    fresh, saved, resumed = states
    assert saved["replay"][0] > 112 and saved["target"].keys() == fresh["target"].keys()
    torch.testing.assert_close(resumed, saved, rtol=0, atol=0)


def test_an_episode_that_a_resume_broke_off_is_not_continued(tmp_path):
    for steps in (4, 8, 12, 40):  # the first three add no outcome to the buffer
        small = tiny("dqn") | {"steps": steps, "rollout": 1, "warmup": 0}
        train(lambda: Counter(length=None), out=tmp_path, resume=True, **small)
    replay = Replay(1000, LAYOUT)
    replay.restore(RunFolder(tmp_path).read_checkpoint()["learner"]["replay"])
    before, after = replay.sample(200, 1, 0, np.random.default_rng(0), CPU).inputs.observation["vector"]
    assert torch.equal(after, before + 1) and after.max() == 6


def test_only_a_resume_reads_the_buffer(tmp_path):
    def env():
        return Sampler(Box(0, 255, (36, 36), np.uint8), Discrete(2))

    train(env, out=tmp_path, replay_size=1000, **tiny("drqn", Task(vector=False)))
    piece = next((tmp_path / "replay").iterdir())
    piece.write_bytes(piece.read_bytes().replace(piece.read_bytes()[9000:9016], bytes(16)))
    with pytest.raises(UsageError, match=f"{piece.name}: it is cut short or damaged"):
        train(env, out=tmp_path, resume=True, steps=96)
    shutil.rmtree(tmp_path / "replay")
    with pytest.raises(UsageError, match=f"{piece.name}: No such file"):
        train(env, out=tmp_path, resume=True, steps=96)
    train(env, out=tmp_path, resume=True)
    assert evaluate(load(tmp_path), 2, env=env)["episodes"] == 2


def test_a_folder_of_the_second_format_still_acts_and_resumes(tmp_path):
    """adrqn after 1,600 steps of Recall, whose episodes take 3 steps and end with its only reward."""
    run = RunFolder(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "run"))
    assert evaluate(run.path, 100)["return_mean"] == 1
    train(out=run.path, resume=True, steps=1632, progress=False)
    replay = Replay(240, LAYOUT)
    replay.restore(run.read_checkpoint()["learner"]["replay"])
    windows = replay.sample(200, 1, 0, np.random.default_rng(0), CPU)
    assert replay.ring.stop == 1632 and not windows.reward[~windows.terminated].any()
    assert windows.terminated.float().mean() == pytest.approx(1 / 3, abs=0.1)
    assert windows.reward[windows.terminated].mean() > 0.8 and run.read_metrics()[-1]["value"] > 0.7
