import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from rl_tasks import FLAGS, TINY, Counter, assemble, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.evaluate import evaluate
from particlerl.learners import actor_critic
from particlerl.run.folder import RunFolder
from particlerl.run.formats import FORMAT
from particlerl.train import main, train


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def timeless(folder):
    return [
        {k: v for k, v in line.items() if "seconds" not in k} for line in RunFolder(folder).read_metrics()
    ]


def contents(folder):
    return {
        file: file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.name != ".particlerl-lock"
    }


def test_the_command_shows_progress_and_writes_a_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        main([*FLAGS, "--episode-limit=5", "--env-kwargs", '{"noise": 0}', "--no-anneal"])
    out, err = capsys.readouterr()
    first, second = (Path(line) for line in out.splitlines())
    assert first != second and "100%" in err and "return=" in err
    config = json.loads((first / "config.json").read_text())
    assert (config["format"], config["env_kwargs"], config["anneal"]) == (FORMAT, {"noise": 0}, False)
    lines = RunFolder(first).read_metrics()
    assert [line["step"] for line in lines] == [16, 32, 48]
    assert "return" not in lines[0] and -30 <= lines[-1]["return"] < -15 and lines[-1]["seconds"] > 0
    board = EventAccumulator(str(first / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("bound")] == pytest.approx(
        [line["bound"] for line in lines]
    )


def test_a_flag_overrides_the_preset_even_with_the_default_value(tmp_path):
    main([*FLAGS, "--preset", "paper", "--algorithm", "ppo", "--no-prior-in-weights", "--out", str(tmp_path)])
    config = RunFolder(tmp_path).read_config()
    assert (config.algorithm, config.prior_in_weights, config.optimizer) == ("ppo", False, "rmsprop")


def test_the_same_seed_gives_the_same_run(tmp_path):
    a, b, c = (
        train(out=tmp_path / name, seed=seed, flicker=0.3, **TINY)
        for name, seed in zip("abc", (5, 5, 6), strict=True)
    )
    assert timeless(a) == timeless(b) != timeless(c)
    torch.testing.assert_close(
        checkpoint(a)["agent"]["network"], checkpoint(b)["agent"]["network"], rtol=0, atol=0
    )


def test_resume_restores_all_training_state(tmp_path, monkeypatch):
    train(out=tmp_path, episode_limit=5, **TINY)
    before = checkpoint(tmp_path)
    monkeypatch.setattr(actor_critic.ActorCriticLearner, "iterate", lambda *_: sys.exit())
    with pytest.raises(SystemExit):  # after it has loaded the checkpoint and saved it again
        train(out=tmp_path, resume=True, steps=96, progress=False)
    after = checkpoint(tmp_path)
    assert before["agent"].pop("spaces") == after["agent"].pop("spaces")
    for state in (before, after):
        state["learner"] = [optimizer["state"] for optimizer in state["learner"]["optimizers"]]
    assert all(before["learner"]) and before["episodes"] and "prior.log_std" in before["agent"]["network"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_resume_starts_continues_and_leaves_a_finished_run_alone(tmp_path):
    command = ["--resume", "--out", str(tmp_path / "run")]
    main([*FLAGS, *command])
    finished = contents(tmp_path)
    main([*FLAGS, *command])
    main(command)
    assert contents(tmp_path) == finished
    main([*command, "--steps", "80", "--device", "auto", "--no-cuda-graphs"])
    assert [line["step"] for line in timeless(tmp_path / "run")] == [16, 32, 48, 64, 80]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "already holds a run"),
        (["--resume", "--seed", "1"], "--seed 1 conflicts"),
        (["--resume", "--steps", "16"], "--steps 16 conflicts"),
        (["--resume", "--preset", "paper"], "--preset paper conflicts"),
        (["--resume", "--episode-limit", "None"], "--episode-limit None conflicts"),
    ],
)
def test_a_saved_run_is_never_changed_by_a_different_command(hike_runs, flags, message):
    before = contents(hike_runs[0])
    with pytest.raises(SystemExit, match=message):
        main(["--out", str(hike_runs[0]), *flags])
    assert contents(hike_runs[0]) == before


def test_a_tuple_among_the_settings_is_no_conflict(tmp_path):
    def env(lengths):
        return Counter(lengths[0])

    for steps in 64, 128:
        train(env, out=tmp_path, resume=True, env_kwargs={"lengths": (3, 4)}, **TINY | {"steps": steps})
    assert RunFolder(tmp_path).read_checkpoint()["step"] == 128


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agent", "dqm"], "--agent must be one of"),
        (["--particles", "0"], "--particles must be positive"),
        (["--flicker", "1.5"], "--flicker must be between"),
        (["--learning-rate", "nan"], "--learning-rate must be a finite"),
        (["--num-envs", "1", "--minibatches", "2"], "raise --num-envs"),
        (["--preset", "paper", "--summary", "gru"], "--no-prior-in-weights"),
        (["--belief", "nowhere:Belief"], "cannot import the belief"),
        (["--belief", "json:JSONDecoder"], "not a subclass"),
        (["--belief", "particlerl.beliefs:Belief"], "must define forward and initial_state"),
        (["--device", "abacus"], "--device abacus"),
        (["--env", "Nowhere-v0"], "Nowhere"),
        (["--particles", str(10**12)], "out of memory"),
        (["--num-envs", str(10**15)], "out of memory"),
        (["--resume"], "--resume needs --out"),
    ],
)
def test_bad_flags_are_named_and_leave_nothing_behind(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(flags)
    assert not list(tmp_path.iterdir())


def test_a_run_that_ends_within_its_warm_up_says_so(tmp_path, capsys):
    train(Counter, out=tmp_path, **tiny("dqn", warmup=64))
    assert "untrained" in capsys.readouterr().err
    train(Counter, out=tmp_path, resume=True, steps=64, progress=False)
    assert not capsys.readouterr().err and "loss" in timeless(tmp_path)[-1]


def test_another_belief_may_read_the_settings_that_the_agents_own_does_not():
    agent, _, _ = assemble(agent="rnn", belief="particlerl.beliefs:FrameStack", frames=3)
    assert agent.network.initial_state(1)["vector"].shape == (1, 2 * 2)


def test_newer_and_damaged_files_are_refused_with_their_name(tmp_path):
    train(out=tmp_path, **TINY)
    torch.save(checkpoint(tmp_path) | {"format": FORMAT + 1}, tmp_path / "checkpoint.pt")
    with pytest.raises(UsageError, match=rf"checkpoint\.pt has format {FORMAT + 1}"):
        load(tmp_path)
    (tmp_path / "checkpoint.pt").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(UsageError, match=r"cannot read .*checkpoint\.pt"):
        train(out=tmp_path, resume=True, steps=96)


def test_damage_inside_a_file_is_refused_with_its_name(hike_runs, tmp_path):
    run = RunFolder(shutil.copytree(hike_runs[0], tmp_path / "run"))
    weights = checkpoint(run.path)["agent"]["network"]["policy.net.0.weight"].numpy().tobytes()
    for damaged in run.checkpoint_file.read_bytes().replace(weights, bytes(len(weights))), b"hello\n":
        run.checkpoint_file.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"checkpoint\.pt: it is cut short or damaged"):
            load(run.path)
    run.config_file.write_bytes(b"\xe9" + run.config_file.read_bytes())
    with pytest.raises(UsageError, match=r"config\.json"):
        load(run.path)


def test_a_folder_of_the_first_format_still_acts_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    assert evaluate(folder, 100, greedy=True)["return_mean"] == 1
    step = timeless(folder)[-1]["step"]
    train(out=folder, resume=True, steps=step + 1, progress=False)
    assert checkpoint(folder)["step"] > step


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path):
    run = RunFolder(tmp_path)
    run.write_checkpoint({"step": 1})
    with pytest.raises(Exception, match=r"local|pickle"):
        run.write_checkpoint({"step": 2, "unsaveable": lambda: None})
    assert run.read_checkpoint()["step"] == 1


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    real, calls = actor_critic.losses, []

    def failing(network, rollout, *rest):
        calls.append(None)
        return real(
            network, rollout._replace(target=rollout.target + (np.inf if len(calls) > 4 else 0)), *rest
        )

    monkeypatch.setattr(actor_critic, "losses", failing)
    with pytest.raises(FloatingPointError, match=r"after step 32.*value_loss is inf"):
        train(out=tmp_path, checkpoint_seconds=0, **TINY)
    saved = checkpoint(tmp_path)
    assert saved["step"] == 32 and all(x.isfinite().all() for x in saved["agent"]["network"].values())


def test_an_overlapped_update_that_is_not_finite_is_named_rather_than_the_next_action(monkeypatch):
    _, learner, stream = assemble(overlap=True)
    assert learner.iterate(stream, 0.0) == {}
    monkeypatch.setattr(learner.network.value, "std", torch.tensor(0.0))
    with pytest.raises(FloatingPointError, match="value_loss is inf"):
        learner.iterate(stream, 0.0)


class Breaking(Counter):
    """From its tenth step on, `fault` changes the result."""

    def __init__(self):
        super().__init__(length=None)

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.age >= 10 else result


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (
            lambda x, _, *rest: (x, np.nan, *rest),
            FloatingPointError,
            "the environment's reward is not finite",
        ),
        (lambda x, *rest: (x * np.inf, *rest), FloatingPointError, "the environment's observation is not"),
        (lambda *_: {}["fuel"], UsageError, r"step raised KeyError\('fuel'\) at .*test_rl_runs\.py:\d+"),
    ],
)
def test_a_broken_environment_is_blamed_and_the_run_is_saved(fault, kind, message, tmp_path):
    env = type("Broken", (Breaking,), {"fault": staticmethod(fault)})
    with pytest.raises(kind, match=f"after step 32, .*{message}.*The run is saved"):
        train(env, out=tmp_path, **TINY)
    env.fault = staticmethod(lambda *result: result)  # it has been mended
    train(env, out=tmp_path, resume=True, progress=False)
    assert [line["step"] for line in timeless(tmp_path)] == [16, 32, 48]
    assert checkpoint(tmp_path)["agent"]["network"]["value.updates"] == 3


def test_a_missing_checkpoint_does_not_start_the_run_again(hike_runs, tmp_path):
    folder = shutil.copytree(hike_runs[0], tmp_path / "run")
    (folder / "checkpoint.pt").unlink()
    before = contents(folder)
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is missing"):
        main(["--resume", "--out", str(folder)])
    assert contents(folder) == before


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(hike_runs, tmp_path):
    folder = shutil.copytree(hike_runs[0], tmp_path / "run")
    command, saved = (
        ["--resume", "--out", str(folder), "--steps=144"],
        (folder / "checkpoint.pt").read_bytes(),
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"cannot write .*checkpoint\.pt: File too large"):
            main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "checkpoint.pt").read_bytes() == saved
    main(command)
    assert [line["step"] for line in timeless(folder)] == list(range(16, 145, 16))


@pytest.fixture
def running(tmp_path):
    """An endless run in another process, once it has logged a few lines. It saves only when told to."""
    flags = [*FLAGS, "--steps", "100000000", "--checkpoint-seconds", "3600", "--out", str(tmp_path)]
    process = subprocess.Popen([sys.executable, "-m", "particlerl.train", *flags, "--no-progress"])
    run, deadline = RunFolder(tmp_path), time.monotonic() + 600
    try:
        while not (run.metrics_file.exists() and len(run.read_metrics()) > 3):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_non_zero(running, number, tmp_path):
    running.send_signal(number)
    assert running.wait(600) == 128 + number
    assert checkpoint(tmp_path)["step"] == timeless(tmp_path)[-1]["step"] > 0


def test_a_live_folder_is_not_shared_and_a_killed_one_resumes_cleanly(running, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="another process"):
        train(out=tmp_path, resume=True)
    running.kill()
    running.wait()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99')
    real = actor_critic.ActorCriticLearner.iterate

    def two_iterations(learner, stream, progress):
        if stream.steps:
            os.kill(os.getpid(), signal.SIGINT)
        return real(learner, stream, progress)

    monkeypatch.setattr(actor_critic.ActorCriticLearner, "iterate", two_iterations)
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, resume=True, progress=False)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        16,
        32,
    ]
