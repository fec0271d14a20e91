import importlib
import re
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


def test_the_pixel_runs_start_with_three_seeds_and_their_table_outlasts_an_interruption(
    script, tmp_path, monkeypatch, capsys
):
    pixels, sweep, order = script("pixels"), script("sweep"), []

    def score(job):
        order.append((job.settings["agent"], job.settings["seed"]))
        if len(order) in (3, 6):
            raise KeyboardInterrupt
        job.folder.mkdir()
        (job.folder / "metrics.jsonl").write_text('{"step": 9, "cpu_seconds": 11}\n')
        return 1 + job.settings["seed"]

    monkeypatch.setattr(sweep, "score", score)
    monkeypatch.setattr(pixels, "EPISODES", 1)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pixels.main(tmp_path, tmp_path / "record.json", steps=9)
    assert order == [("joint", 0), ("joint", 1), ("joint", 2), ("joint", 2), ("rnn", 0), ("dvrl", 0)]
    pixels.main(tmp_path, tmp_path / "record.json", steps=9, table_only=True)
    text = capsys.readouterr().out
    assert "| `joint` | 9 | 2.0 ± 0.6 | 1.0, 2.0, 3.0 | 11 |" in text and "| `dvrl` | 9 | not run |" in text
    assert re.search(r"\| Pong \| -(19|20|21).0 \| 1.0 \| -4 \| -10 \|", text)
    assert "| Bowling | not run | not run | 28 | 29 |" in text
