from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from rl_tasks import RENT, TINY, tiny

from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.evaluate import evaluate, play, record, trial
from particlerl.plot import curves
from particlerl.run.folder import RunFolder
from particlerl.train import train

EXACT = {"agent": "rnn", "belief": "particlerl.beliefs:ExactBelief"}


def test_a_run_on_a_file_resumes_and_is_scored_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "rent.POMDP").write_text(RENT)
    monkeypatch.chdir(tmp_path)
    run = train("rent.POMDP", out=tmp_path / "run", discount=0.9, **TINY)
    train(Path("rent.POMDP"), out=run, resume=True, steps=64, progress=False)
    monkeypatch.chdir(run)
    train(out=".", resume=True, steps=96, progress=False)
    assert RunFolder(run).read_metrics()[-1]["step"] == 96
    score = evaluate(".", 3)
    assert score["return_mean"] == 30  # 10 steps leave 0.1% of the file's discount, not of the learner's
    assert score["discounted_return_mean"] == pytest.approx(3 * (1 - 0.5**10) / 0.5)
    assert set(curves(["."]).axes[0].lines[0].get_ydata()) == {30}
    with pytest.raises(UsageError, match="does not render"):
        record(load("."), "episode.gif")


@pytest.mark.parametrize("copied", [True, False], ids=["new", "from before copies"])
def test_a_run_keeps_its_model_when_the_file_changes_or_goes(tmp_path, copied):
    (file := tmp_path / "rent.pomdp").write_text(RENT)
    run = train(file, out=tmp_path / "run", **tiny("dbqn"))
    if not copied:
        RunFolder(run).model_file.unlink()
        train(out=run, resume=True, steps=64, progress=False)
    file.write_text(RENT.replace("* 3", "* 5"))
    train(file, out=run, resume=True, steps=96, progress=False)
    file.unlink()
    run = run.rename(tmp_path / "moved")
    train(out=run, resume=True, steps=144, progress=False)
    assert RunFolder(run).read_metrics()[-1]["return"] == evaluate(run, 2)["return_mean"] == 30
    assert RunFolder(run).read_config().env == str(file)


@pytest.mark.parametrize("settings", [{}, EXACT | {"preset": "paper"}], ids=["joint", "exact"])
@pytest.mark.parametrize(
    ("name", "discount"), [("Tiger", 0.95), ("TMaze", 0.98), ("HeavenHell", 0.99), ("RockSample", 0.95)]
)
def test_each_task_trains_with_its_own_discount(tmp_path, name, discount, settings):
    run = train(f"particlerl/{name}-v0", out=tmp_path, episode_limit=5, **tiny(**settings))
    assert RunFolder(run).read_config().discount == discount
    assert evaluate(run, 2)["episodes"] == 2


def test_the_exact_belief_follows_the_tiger_and_forgets_it_at_a_reset(tmp_path):
    agent = load(train("particlerl/Tiger-v0", out=tmp_path, episode_limit=6, **tiny(**EXACT)))
    lead = np.zeros(50)  # of the growls on the left
    with trial(agent, 50, 0) as stream:
        for moment in islice(play(agent, stream), 15):
            heard = moment.inputs.observation["vector"][0].numpy() @ [1, -1, 0]
            listened = (moment.inputs.action[0, :, 0] == 0) & ~moment.inputs.first[0]
            lead = (lead + heard) * listened.numpy()
            left = 1 / (1 + (0.15 / 0.85) ** lead)
            np.testing.assert_allclose(moment.belief.features[0, :, 0, 0], left, rtol=1e-6)


def test_the_exact_belief_refuses_a_task_without_a_model(tmp_path):
    with pytest.raises(UsageError, match="needs the task's model"):
        train(out=tmp_path, **tiny(**EXACT))


def test_files_are_labelled_by_their_names_and_versions(tmp_path):
    folders = []
    for number, (name, reward) in enumerate([("a", 3), ("a", 3), ("b", 3), ("b", 4)]):
        (file := tmp_path / f"{name}.pomdp").write_text(RENT.replace("* 3", f"* {reward}"))
        folders.append(train(file, out=tmp_path / str(number), **tiny("dbqn", seed=number)))
    first, *others = (line.get_label() for line in curves(folders).axes[0].lines)
    assert first == "dbqn, env=a.pomdp (2 seeds)" and [x[:19] for x in others] == ["dbqn, env=b.pomdp ("] * 2
