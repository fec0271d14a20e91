"""Several seeds side by side. Each process takes seconds to start, so few tests start any."""

import os
import signal
import sys
import threading

import gymnasium
import pytest
from rl_tasks import RENT, Counter, tiny, weights_of

from particlerl import seeds
from particlerl.config import Config, UsageError
from particlerl.evaluate import evaluate
from particlerl.run import host
from particlerl.run.folder import RunFolder
from particlerl.train import main, train


@pytest.fixture
def in_this_process(monkeypatch):
    """The seeds train one after another, and those that did are listed."""

    def in_turn(tasks, jobs):
        for seed, task in tasks.items():
            sys.modules["particlerl.train"].train_one(**seeds.pickle.loads(task)[0])
            trained.append(seed)

    trained = []
    monkeypatch.setattr(seeds, "_side_by_side", in_turn)
    return trained


def test_a_seed_is_the_run_that_it_would_be_alone_and_a_signal_leaves_all_to_resume(tmp_path, request):
    class Local(gymnasium.Wrapper): ...

    def interrupt(metrics, agent):
        if metrics["step"] == 32:
            os.kill(parent, signal.SIGTERM)

    parent, root = os.getpid(), RunFolder(tmp_path / "all")
    gymnasium.register("OfThisProcess-v0", entry_point=lambda: Counter(4))
    env, settings = lambda: gymnasium.make("OfThisProcess-v0"), tiny("rnn", wrapper=Local, steps=10**9)
    with pytest.raises(SystemExit, match="143"):
        train(env, out=root.path, seeds=[5, 2], jobs=1, callback=interrupt, **settings)
    step = root.of_seed(5).read_checkpoint()["step"]
    alone = train(env, out=tmp_path / "one", seed=5, callback=lambda x, _: x["step"] < step, **settings)
    assert step >= 32 and weights_of(root.of_seed(5).path) == weights_of(alone)
    assert not root.of_seed(2).checkpoint_file.exists()
    trained = request.getfixturevalue("in_this_process")
    train(env, out=root.path, resume=True, callback=lambda *_: False, progress=False)
    assert trained == [2, 5] and root.of_seed(2).read_checkpoint()["step"] == 16
    with pytest.raises(UsageError, match=r"holds several seeds: name one, such as .*seed-2"):
        evaluate(root.path)


def test_seeds_run_at_once_and_a_failure_spares_the_others(tmp_path, monkeypatch):
    """Each process waits until two have started, and the one of seed 1 then fails."""
    child = f"""
import os, sys, time
os.chdir({str(tmp_path)!r})
open(seed := os.path.basename(sys.argv[1]), "w").close()
deadline = time.monotonic() + 600
while sum(map(str.isdigit, os.listdir())) < 2 and time.monotonic() < deadline:
    time.sleep(0.01)
sys.exit(seed == "1" or time.monotonic() > deadline)
"""
    monkeypatch.setattr(seeds, "_CHILD", child)
    with pytest.raises(UsageError, match=r"failed, and --resume tries them again: \[1\]"):
        train(out=tmp_path, seeds=range(4), jobs=2)
    assert all((tmp_path / seed).exists() for seed in "0123")


def test_a_new_seed_is_like_the_others_and_each_is_tuned_from_its_own(tmp_path, in_this_process, capsys):
    (file := tmp_path / "rent.pomdp").write_text(RENT)
    root = RunFolder(train(file, out=tmp_path / "a", seeds=[0, 1], **tiny("dbqn")))
    file.unlink()
    main(["--out", str(root.path), "--resume", "--seeds", "1", "10"])
    main(["--out", str(root.path), "--resume"])
    assert in_this_process == [0, 1, 10] and "is finished" in capsys.readouterr().err
    assert root.of_seed(10).read_config() == root.of_seed(0).read_config().replace(seed=10)
    tuned = RunFolder(train(init_from=root.path, out=tmp_path / "b", seeds=[1, 10], steps=16, warmup=99))
    assert [weights_of(tuned.of_seed(x).path) == weights_of(root.of_seed(10).path) for x in (1, 10)] == [0, 1]
    for words, message in (
        (["--seeds", "7", "1"], "seed-1 already holds a run"),
        (["--seeds", "7", "--resume", "--discount=0.1"], "--discount 0.1 conflicts"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(["--out", str(root.path), *words])
    assert root.seeds() == [0, 1, 10]


def test_a_seed_s_folder_is_trusted_no_more_than_a_run_s(tmp_path, in_this_process):
    run = RunFolder(train(out=tmp_path, seeds=[0], **tiny("rnn"))).of_seed(0)
    config = run.read_config()
    for change in {"wrapper": ["unread:Wrap"]}, {"env": "unread:Task-v0"}, {"belief": "unread:Belief"}:
        run.write_config(config.replace(**change))
        with pytest.raises(UsageError, match="would import the module unread"):
            train(out=tmp_path, resume=True, steps=99)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": [1, 1]}, "each seed once"),
        ({"seeds": []}, "each seed once"),
        ({"seeds": 3}, "a list of seeds"),
        ({"seeds": [1], "seed": 1}, "the place of --seed"),
        ({"seeds": [-1]}, "--seeds must be at least 0"),
        ({"seeds": [1], "jobs": 0}, "--jobs must be positive"),
        ({"jobs": 2}, "--jobs would change nothing"),
        ({"seeds": [1], "particles": 0}, "--particles must be positive"),
        ({"seeds": [1], "callback": threading.Lock().acquire}, "must send .* to a process"),
    ],
)
def test_wrong_seeds_are_refused_before_any_starts(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("count", "cores", "threads", "jobs"),
    [(3, 2, 1, 3), (4, 2, 1, 2), (3, 16, 1, 3), (3, 2, 2, 1), (9, 8, 2, 5)],
)
def test_the_cores_are_kept_busy(count, cores, threads, jobs, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: cores)
    assert seeds._jobs(count, Config(threads=threads, workers=0)) == jobs
