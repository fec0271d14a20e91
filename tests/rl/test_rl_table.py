import importlib
import json
import re
from functools import partial
from pathlib import Path

import pytest
from rl_tasks import TINY

from particlerl.evaluate import evaluate


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module


def test_a_job_is_trained_and_scored_once(script, tmp_path, monkeypatch):
    sweep = script("sweep")
    job = sweep.Job(tmp_path, TINY | {"episode_limit": 3}, episodes=2)
    assert list(sweep.scores([job], workers=1)) == [expected := evaluate(tmp_path, 2)["return_mean"]]
    monkeypatch.delattr(sweep, "evaluate")
    assert sweep.score(job) == expected


def test_the_table_starts_with_pong_and_outlasts_an_interruption(script, tmp_path, monkeypatch):
    table1, order = script("table1"), []

    def score(job):
        if len(order) == 5:
            raise KeyboardInterrupt
        job.folder.mkdir(parents=True)
        order.append((job.settings["env"], job.settings["agent"], job.settings["clip_rewards"]))
        return len(order)

    monkeypatch.setattr(script("sweep"), "score", score)
    with pytest.raises(KeyboardInterrupt):
        table1.main(tmp_path, games=("Bowling", "Pong"), seeds=(0, 1), clip_rewards=False)
    assert order[:3] == [
        ("ALE/Pong-v5", "joint", False),
        ("ALE/Pong-v5", "dvrl", False),
        ("ALE/Bowling-v5", "joint", False),
    ]
    (text,) = (file.read_text(encoding="utf-8") for file in tmp_path.glob("*/table.md"))
    assert "| Pong | 3.0 ± 2.0 | -4 | 2.0 (1 of 2 seeds) | -10 |" in text
    assert "| Asteroids | not run | 1603 | not run | 1456 |" in text
    assert "**Not reproduced**" in text and "clip_rewards=False" in text


def test_a_baseline_takes_its_best_trial_and_the_record_outlasts_an_interruption(
    script, tmp_path, monkeypatch, capsys
):
    pixels, jobs = script("pixels"), []

    def evaluation(job):
        jobs.append(settings := job.settings)
        if len(jobs) == 3:
            raise KeyboardInterrupt
        job.folder.mkdir()
        lines = [{"step": step, "cpu_seconds": step + 2, "return": step - 15} for step in (4, 5, 9)]
        (job.folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return {"return_mean": settings["seed"] + ("discount" in settings), "return_stderr": 0.5}

    monkeypatch.setattr(pixels, "evaluation", evaluation)
    monkeypatch.setattr(pixels, "EPISODES", 1)
    main = partial(pixels.main, tmp_path, tmp_path / "record.json", (r"^(joint|rnn|random).*Pong",))
    with pytest.raises(KeyboardInterrupt):
        main()
    main()
    assert [job["seed"] for job in jobs] == [0, 1, 2, 2, *[100] * 5, 0, 1, 2]
    assert (jobs[-1]["agent"], jobs[-1]["discount"], jobs[-1]["steps"]) == ("rnn", 0.99, 1_000_000)
    text = capsys.readouterr().out
    assert "| joint | 1.0 ± 0.6 | 0.0, 1.0, 2.0 | 11 | 5 | 7 |" in text and "| dvrl | not run |" in text
    assert re.search(r"\| Pong \| -(19|20|21).0 \| 0.0 ± 0.5 \| -4 \| -10 \|", text)
    assert "| Bowling | not run | not run | 28 | 29 |" in text


def test_processes_that_share_a_record_make_each_run_once(script, tmp_path):
    record, made = script("record"), []
    arguments = tmp_path / "record.json", lambda _: "abc"

    def measure(run, folder):
        made.append(run)
        if run == "a":  # a second process starts meanwhile
            record.complete(*arguments, measure, tmp_path, [""])
        return {"score": ord(run)}

    record.complete(*arguments, measure, tmp_path, [""])
    assert made == ["a", "b", "c"]
    assert record.read(arguments[0]) == {run: {"score": ord(run)} for run in "abc"}
