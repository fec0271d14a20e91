"""A run harms nothing around it: it runs no stranger's code, loses no file, and leaves its host as it was."""

import ctypes
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
from rl_tasks import RENT, Counter, tiny

from particlerl import evaluate, plot
from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.learners import ActorCriticLearner, ring
from particlerl.run import host
from particlerl.run.folder import RunFolder
from particlerl.train import main, train

STRANGER = """
import gymnasium
from particlerl.beliefs import Recurrent as Own
gymnasium.register("Strange-v0", entry_point="rl_tasks:Counter")
class Wrap(gymnasium.Wrapper): ...
"""
NAMES = {"belief": "stranger:Own", "env": "stranger:Strange-v0", "wrapper": "stranger:Wrap"}


@pytest.fixture(params=NAMES)
def named(request, tmp_path, monkeypatch):
    """The setting of the run in the working directory that names a module there, not yet imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("stranger.py").write_text(STRANGER)
    train(out=".", **tiny("rnn", episode_limit=2, **{request.param: NAMES[request.param]}))
    del sys.modules["stranger"]
    yield request.param
    sys.modules.pop("stranger", None)


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_a_module_that_only_the_folder_names_is_not_imported(named):
    here = Path()
    for command in (
        lambda: evaluate.main(here),
        lambda: plot.main((here,), kind="flicker"),
        lambda: plot.main((here,), kind="paths"),
        lambda: main(["--resume", "--out=.", "--steps=64"]),
        lambda: main(["--init-from=.", "--out=tuned", "--steps=16"]),
    ):
        with pytest.raises(SystemExit, match=rf"--{named} would import the module stranger.*--trust"):
            command()
    assert len(plot.curves([here]).axes[0].lines) == 1
    if named == "env":
        assert load(here).act([0.0]) in (0, 1)
    assert "stranger" not in sys.modules


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_it_is_imported_if_it_is_trusted_or_named_again(named):
    here = Path()
    for command in (
        lambda: evaluate.main(here, 1, trust=True),
        lambda: evaluate.main(here, 1, **{named: NAMES[named]}),
        lambda: evaluate.evaluate(here, 1, trust=True),
        lambda: plot.flicker([here], (0.0,), 1, trust=True),
        lambda: main(["--resume", "--out=.", "--steps=64", "--trust"]),
        lambda: main(["--resume", "--out=.", "--steps=80", f"--{named}", NAMES[named]]),
        lambda: main(["--init-from=.", "--out=trusted", "--steps=16", "--trust"]),
        lambda: main(["--init-from=.", "--out=named", "--steps=16", f"--{named}", NAMES[named]]),
    ):
        command()
        assert sys.modules.pop("stranger")
    assert RunFolder(here).read_checkpoint()["step"] == 80


def test_files_that_the_run_did_not_write_stay(tmp_path):
    names = (
        "replay/steps-expert.npz",
        "replay/steps-0-48.npz.old",
        "config.json.partial",
        ".lock",
        "env-copy.pomdp",
    )
    (tmp_path / "replay").mkdir()
    for name in names:
        (tmp_path / name).write_text("mine")
    train(Counter, out=tmp_path, replay_size=40, checkpoint_seconds=0, **tiny("dqn"))
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)


@pytest.mark.parametrize("name", ["replay/steps-0-8.npz", "env-copy.pomdp", "checkpoint-best.pt"])
def test_a_file_in_a_run_s_way_stops_it_from_starting(name, tmp_path):
    (model := tmp_path / "rent.pomdp").write_text(RENT)
    (tmp_path / "replay").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=f"{name} has a name that a run writes to"):
        train(model, out=tmp_path, resume=True, **tiny("dbqn"))
    assert (tmp_path / name).read_text() == "mine" and not RunFolder(tmp_path).holds_run()


@pytest.mark.parametrize("tail", [b"\0" * 40 + b"\n", b'{"step": 6' + b"\0" * 9 + b"1}\n\0\0"])
def test_a_run_resumes_after_a_power_cut(tail, tmp_path):
    run = RunFolder(train(out=tmp_path, **tiny("rnn")))
    run.metrics_file.write_bytes(run.metrics_file.read_bytes() + tail)
    train(out=tmp_path, resume=True, steps=64, progress=False)
    assert [json.loads(line)["step"] for line in run.metrics_file.read_text().splitlines()] == [
        16,
        32,
        48,
        64,
    ]


@pytest.mark.parametrize("end", ["", "\r\n", "\r", "\n\n  \n", '\n{"step": 3, "los'])
def test_metrics_that_an_editor_has_saved_lose_no_line(end, tmp_path):
    (run := RunFolder(tmp_path)).metrics_file.write_bytes(
        f'\ufeff{{"step": 1}}\r\n{{"step": 2}}{end}'.encode()
    )
    assert run.read_metrics() == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize("line", ['[{"step": 2}]', '{"step": "2"}', '{"loss": 2}', '{"step": 2,}', "```"])
def test_a_line_that_holds_no_metrics_is_named(line, tmp_path):
    (run := RunFolder(tmp_path)).metrics_file.write_text(f'{{"step": 1}}\n{line}')
    with pytest.raises(UsageError, match=r"metrics\.jsonl, line 2"):
        run.read_metrics()


@pytest.mark.parametrize("rollouts", [1, 3])
def test_every_overlapped_rollout_is_learned_from(rollouts, tmp_path, monkeypatch):
    updates, real = [], ActorCriticLearner.update
    monkeypatch.setattr(ActorCriticLearner, "update", lambda *args: updates.append(None) or real(*args))
    run = RunFolder(train(out=tmp_path, **tiny("rnn", overlap=True, steps=16 * rollouts)))
    assert len(updates) == 2 * rollouts and "loss" in run.read_metrics()[-1]
    assert run.read_checkpoint()["learner"]["optimizers"][0]["state"][0]["step"] == 2 * rollouts


def test_training_from_python_leaves_malloc_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: pytest.fail("it reached for the C library"))
    assert RunFolder(train(out=tmp_path, **tiny("rnn"))).read_checkpoint()["step"] == 48


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/not/mounted\n0::/", "memory/memory.limit_in_bytes")],
)
def test_a_buffer_over_a_container_s_limit_is_refused(own, file, tmp_path, monkeypatch):
    for name, text in ("own", own), (file, "2000000\n"), ("jobs/7/memory.max", "max\n"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(ring, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(ring, "GROUPS", tmp_path)
    layout = {"row": ((100,), "uint8")}
    assert ring.Ring(19_000, layout).capacity == 19_000
    with pytest.raises(UsageError, match="lower --replay-size"):
        ring.Ring(21_000, layout)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_threads_outnumber_the_cores_just_while_the_run_waits_for_one(monkeypatch):
    class Schedule:
        waited, rate = 0, 0

        def read_text(self):
            self.waited += self.rate
            return f"0 {self.waited} 0"

    def eventually(count):
        deadline = time.monotonic() + 600
        while threading.active_count() != before + count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(host, "PATIENCE", 0.01)
    schedule, before = Schedule(), threading.active_count()
    with host._in_thread(host._share_cores, schedule, 2):
        for schedule.rate, teams in (10**9, len(os.sched_getaffinity(0))), (0, 0):
            eventually(1 + teams)
    assert threading.active_count() == before
