"""A saved run as the start of another, and on a changed task."""

import json
import sys
from functools import partial

import pytest
import torch
import tyro
from rl_tasks import RENT, Counter, old_runs, tiny, weights_of

from particlerl import evaluate as evaluation
from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.run.loop import Trainer
from particlerl.train import main, train


def started(monkeypatch, *args, **settings):
    """The trainer of a run, before its first step."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(Trainer, "train", lambda trainer, *_: sys.exit(trainer))
        train(*args, **settings)
    return stopped.value.code


@pytest.mark.parametrize("name", ["joint", "drqn", "dbqn", "vrm"])
def test_a_run_starts_from_the_weights_and_scales_of_another(name, tmp_path, monkeypatch):
    parent = old_runs(2, tmp_path) / name
    trainer, saved = started(monkeypatch, init_from=parent, out=tmp_path / "new", seed=3), load(parent)
    same = partial(torch.testing.assert_close, rtol=0, atol=0)
    same(trainer.agent.network.state_dict(), saved.network.state_dict())
    assert trainer.agent.preprocess.state_dict() == saved.preprocess.state_dict() and trainer.step == 0
    if name != "joint":
        learner, state = trainer.learner, RunFolder(parent).read_checkpoint()["learner"]
        assert learner.state_dict()["moments"] == state["moments"] and learner.steps == 0
        assert learner.largest_reward == state["largest_reward"] > 0
        copied = saved.network.critics if name == "vrm" else saved.network
        same(learner.target.state_dict(), copied.state_dict())
    # It was stopped before its first checkpoint, and so must start from the parent again.
    again = started(monkeypatch, out=tmp_path / "new", resume=True)
    same(again.agent.network.state_dict(), saved.network.state_dict())


def test_the_parent_s_settings_are_the_defaults_and_the_same_command_resumes(tmp_path):
    settings = tiny(env_kwargs={"noise": 1, "distractors": 2}, seed=4, eval_every=16, eval_episodes=1)
    parent = RunFolder(train(out=tmp_path / "parent", prior="none", episode_limit=3, **settings))
    changes = ["--env-kwargs", '{"noise": 9}', "--particles=5", "--prior=tracking", "--learning-rate=1e-30"]
    command = ["--init-from", str(parent.best_file), "--out", str(out := tmp_path / "new"), "--resume"]
    main([*command, *changes, "--steps=16"])
    config, best = RunFolder(out).read_config(), weights_of(parent.path, best=True)
    assert config.env_kwargs == {"noise": 9, "distractors": 2}
    assert (config.hidden_size, config.particles, config.seed, config.eval_every) == (20, 5, 0, None)
    assert weights_of(out)["prior.net.0.weight"] == best["policy.net.0.weight"]
    parent.best_file.unlink()
    main([*command, *changes, "--steps=32"])
    assert RunFolder(out).read_checkpoint()["step"] == 32


def test_another_task_brings_its_own_arguments_and_discount(tmp_path):
    for name, discount in ("a", "0.5"), ("b", "0.25"):
        (tmp_path / f"{name}.pomdp").write_text(RENT.replace("0.5", discount))
    parent = train(
        tmp_path / "a.pomdp", out=tmp_path / "a", env_kwargs={"max_episode_steps": 2}, **tiny("dbqn")
    )
    (tmp_path / "a.pomdp").unlink()
    same = train(init_from=parent, out=tmp_path / "same", steps=16, progress=False)
    other = train(tmp_path / "b.pomdp", init_from=parent, out=tmp_path / "b", steps=16, progress=False)
    assert [(load(x).config.discount, evaluate(x, 1)["return_mean"]) for x in (same, other)] == [
        (0.5, 3 * 2),
        (0.25, 3 * 5),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"hidden_size": 21},
            r"do not fit these settings: belief\.\S+ is \[6, 20\] there, and \[6, 21\] here",
        ),
        ({"agent": "rnn"}, "do not fit these settings"),
        ({"env": "CartPole-v1"}, "observations or actions differ"),
        ({"initial_std": 0.1}, "--initial-std would change nothing"),
        ({"init_from": "nowhere"}, "cannot read a run from .*nowhere"),
    ],
)
def test_a_start_that_cannot_be_made_is_refused(settings, message, hike_runs, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(out=tmp_path / "new", **{"init_from": hike_runs[0]} | settings)
    assert not list(tmp_path.iterdir())


def test_an_agent_is_scored_under_other_arguments(hike_runs, tmp_path, capsys):
    folder = train(Counter, out=tmp_path, env_kwargs={"reward": 2, "length": 4}, **tiny("rnn"))
    assert evaluate(folder, 1, env=Counter, env_kwargs={"length": 7})["return_mean"] == 14
    words = [str(hike_runs[0]), "--episodes=2", "--json", "--env-kwargs", '{"noise": 30}']
    tyro.cli(evaluation.main, args=words)
    score = json.loads(capsys.readouterr().out)
    assert score == evaluate(hike_runs[0], 2, env_kwargs={"noise": 30}) != evaluate(hike_runs[0], 2)
