"""Watching a run: the callback, periodic evaluation, and the numbers of `info`."""

import random
import shutil

import numpy as np
import pytest
import torch
from rl_tasks import FLAGS, Counter, tiny, weights_of

from particlerl import train as training
from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.envs.stream import derive_seed
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import main, train


class Dice(Counter):
    def step(self, action):
        self.reward = np.random.rand() + random.random() + torch.rand(()).item() + action
        return super().step(action)


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        ("joint", Dice, {"overlap": True}),
        ("dvrl", Dice, {"batch_norm": True}),
        ("drqn", Dice, {}),
        ("dbqn", "particlerl/Tiger-v0", {"episode_limit": 4}),
        ("filter", "particlerl/LightDark-v0", {"episode_limit": 4}),
        ("vrm", "particlerl/MountainHike-v0", {"episode_limit": 4}),
    ],
)
def test_evaluations_and_callbacks_leave_training_as_it_was(agent, env, settings, tmp_path):
    def meddle(metrics, agent):
        metrics.clear(), torch.rand(3), np.random.rand(), random.random()
        evaluate(agent, 1, env=env if callable(env) else None)

    settings = tiny(agent, **settings)
    plain = train(env, out=tmp_path / "a", **settings)
    watched = train(env, out=tmp_path / "b", eval_every=16, eval_episodes=2, callback=meddle, **settings)
    assert weights_of(plain) == weights_of(watched)
    assert all("eval_return" in line for line in RunFolder(watched).read_metrics())


def test_a_callback_sees_each_line_and_false_stops_a_run_that_then_resumes(tmp_path):
    lines = []

    def callback(metrics, agent):
        lines.append(metrics)
        return {16: None, 32: 0, 48: np.False_}[metrics["step"]]

    run = RunFolder(train(out=tmp_path, callback=callback, **tiny("rnn", steps=80, overlap=True)))
    saved = run.read_checkpoint()
    assert lines == run.read_metrics() and saved["step"] == 48
    assert saved["learner"]["optimizers"][0]["state"][0]["step"] == 2 * 3  # no rollout is left unlearned
    train(out=tmp_path, resume=True, progress=False)
    assert [line["step"] for line in run.read_metrics()] == [16, 32, 48, 64, 80]


def failing(metrics, agent):
    return 1 / (32 - metrics["step"])


def test_a_callback_that_raises_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        main([*FLAGS, "--out", str(tmp_path), "--callback", "test_rl_monitor:failing"])
    assert RunFolder(tmp_path).read_checkpoint()["step"] == 32


def test_the_best_checkpoint_is_that_of_the_best_evaluation_even_after_a_resume(tmp_path, monkeypatch):
    scores, seen = iter([1, 5, 2, 5, 3]), {}
    monkeypatch.setattr(training, "periodic_figures", lambda *_: {"return": next(scores)})

    def callback(metrics, agent):
        seen[metrics["step"]] = {name: x.tolist() for name, x in agent.network.state_dict().items()}

    settings = tiny("dqn", log_steps=1000, eval_every=40)
    for steps in 96, 160:
        train(Counter, out=tmp_path, resume=True, callback=callback, **settings | {"steps": steps})
    scored = {line["step"]: line["eval_return"] for line in RunFolder(tmp_path).read_metrics()}
    assert scored == {48: 1, 80: 5, 96: 2, 128: 5, 160: 3}
    assert weights_of(tmp_path, best=True) == seen[80] != weights_of(tmp_path) == seen[160]


def test_the_logged_evaluation_is_what_the_best_checkpoint_scores(tmp_path):
    run = RunFolder(train(out=tmp_path, eval_every=16, eval_episodes=6, episode_limit=5, **tiny("joint")))
    score = evaluate(tmp_path, 6, best=True, seed=derive_seed(0, 6), num_envs=4)["return_mean"]
    assert score == max(line["eval_return"] for line in run.read_metrics())
    assert score != evaluate(tmp_path, 6, best=True, num_envs=4)["return_mean"]


def test_harmless_settings_may_change_on_resume_and_a_copy_is_no_best_checkpoint(hike_runs, tmp_path):
    run = RunFolder(shutil.copytree(hike_runs[2], tmp_path / "run"))
    resume = ["--resume", "--out", str(run.path), "--steps=192", "--no-progress"]
    with pytest.raises(UsageError, match="no best checkpoint: train with --eval-every"):
        load(run.path, best=True)
    for flag in "--eval-episodes", "--workers":
        with pytest.raises(SystemExit, match=f"{flag} would change nothing"):
            main([*resume, flag, "2"])
    shutil.copy(run.checkpoint_file, run.best_file)
    with pytest.raises(SystemExit, match="not written by this run"):
        main([*resume, "--eval-every=999"])
    assert run.best_file.read_bytes() == run.checkpoint_file.read_bytes()
    run.best_file.unlink()
    main([*resume, "--log-steps=32", "--checkpoint-seconds=1", "--eval-every=999", "--eval-episodes=2"])
    assert [(x["step"], "eval_return" in x) for x in run.read_metrics()[-2:]] == [(160, False), (192, True)]


class Reporting(Counter):
    """Every other episode is a success, and only those say anything of it."""

    episodes = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.episodes += result[2]
        info = {"step": self.age, "text": "x", "nan": np.nan, "path": np.ones(2), 3: 4, "z": np.complex64(1)}
        return *result, info | ({"is_success": np.True_, "fuel": np.array(7)} if self.episodes % 2 else {})


def test_the_numbers_of_an_episode_s_last_info_are_logged_and_scored(tmp_path):
    settings = tiny("rnn", stagger=0, discount=0.5, eval_every=48, eval_episodes=8)
    line = RunFolder(train(Reporting, out=tmp_path, **settings)).read_metrics()[-1]
    expected = {"info/is_success": 0.5, "info/fuel": 7, "info/step": 3}
    assert {name: x for name, x in line.items() if name.startswith("info/")} == expected
    assert (line["step"], line["episode_length"], line["discounted_return"]) == (48, 3, 1.75)
    assert line["eval_info/is_success"] == 0.5
    assert evaluate(tmp_path, 3, env=Reporting, num_envs=1)["info/is_success_mean"] == 2 / 3
