"""Two gloo processes on the loopback interface, each with a working directory of its own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rl_tasks import FLAGS, torchrun

from particlerl.config import UsageError
from particlerl.envs.inputs import Normalizer
from particlerl.run import distributed
from particlerl.run.folder import RunFolder
from particlerl.train import train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(folder, Path(__file__).with_name("rl_ranks.py"))
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    first, second = (torch.load(folder / f"seen{rank}.pt", weights_only=False) for rank in range(2))
    return {name: (first[name], second[name]) for name in first}


def steps_logged(folder):
    return [line["step"] for line in RunFolder(folder).read_metrics()]


@pytest.mark.parametrize("run", ["diary", "started", "resumed", "tuned", "signalled", "drqn", "vrm"])
def test_the_processes_hold_one_agent_and_draw_their_own_numbers(seen, run):
    first, second = seen[run]
    assert first["step"] == second["step"] > 0 and first["episodes"] == second["episodes"]
    assert first["agent"]["normalizers"] == second["agent"]["normalizers"]
    shared = [(state["agent"]["network"], state["learner"]) for state in (first, second)]
    torch.testing.assert_close(*shared, rtol=0, atol=0)
    assert not first["random"]["cpu"].equal(second["random"]["cpu"])


@pytest.mark.parametrize("agent", ["drqn", "vrm"])
def test_a_resumed_buffer_holds_the_steps_of_both_processes_and_both_stretches(seen, agent):
    assert len(seen[agent][1]["learner"]["rows"]["reward"]) >= 128


def test_all_processes_train_on_the_first_one_s_pomdp_file(seen):
    assert [{x["return"] for x in state["episodes"]} for state in seen["file"]] == [{6}, {6}]


def test_normalisers_have_seen_all_environments_and_no_two_of_those_are_alike(seen):
    first, second = seen["observations"]
    assert np.abs(first[:, None] - (second - 100)).min(0).mean() > 1e-3
    both, normalizers = np.concatenate([first, second], dtype=float), seen["diary"][0]["agent"]["normalizers"]
    assert normalizers["observation"]["mean"] == pytest.approx([both.mean()])
    assert normalizers["observation"]["var"] == pytest.approx([both.var()])
    assert (normalizers["reward"]["mean"], normalizers["reward"]["var"]) == pytest.approx((0.5, 0.25))


@given(st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1, max_size=4))
def test_pooled_moments_are_those_of_all_the_data(counts):
    random, processes, data = np.random.default_rng(0), [Normalizer(()) for _ in range(3)], []
    for sizes in [[0, 0, 0], *counts, [0, 2, 0]]:
        for index, (normalizer, size) in enumerate(zip(processes, sizes, strict=True)):
            if size:
                data.append(random.normal(1e9 + index, size=size))
                normalizer.update(data[-1])
        states = [normalizer.state_dict() for normalizer in processes]
        for normalizer in processes:
            normalizer.pool(states)
    data = np.concatenate(data)
    assert (processes[0].mean, processes[0].var) == pytest.approx((data.mean(), data.var()), abs=1e-5)


def test_gradients_advantages_and_the_value_s_scale_are_those_of_one_large_batch(seen):
    returns = torch.arange(32.0)
    mean, std = returns.mean(), returns.std(correction=0)
    for (gradients, advantage, scale), own in zip(seen["arithmetic"], returns.view(2, 4, 4), strict=True):
        assert [gradient.tolist() for gradient in gradients] == [[2, 2], [0.5]]
        torch.testing.assert_close((advantage, scale), ((own - mean) / std, [mean, std]))


def test_steps_count_over_both_and_only_the_first_needs_a_disk(seen, folder):
    assert steps_logged(folder / "disk0/hike") == [32, 64, 96, 128]
    assert len(seen["resumed"][0]["episodes"]) == 32  # two in each of 8 environments and 2 stretches
    assert [state["error"] for state in seen["finished"]] == [None, None]
    assert [(state["step"], state["error"]) for state in seen["tuned"]] == [(64, None)] * 2
    assert RunFolder(folder / "disk0/tuned").read_checkpoint(best=True)["step"] in (32, 64)
    assert not list((folder / "disk1").iterdir())


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("refused", "already holds a run"),
        ("unequal", "process 1 has --seed 1"),
        ("raised", "ZeroDivisionError"),
    ],
)
def test_an_error_in_one_process_ends_both_with_its_cause(seen, run, cause):
    assert all(cause in state["error"] for state in seen[run]), seen[run]


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (["GPU-a", "GPU-b", "GPU-a"], "processes 0 and 2 are on one GPU"),
        (["GPU-a", None], "others have none"),
    ],
)
def test_processes_that_share_a_gpu_or_lack_one_are_refused(places, message, monkeypatch):
    monkeypatch.setattr(distributed, "gather", lambda _: places)
    with pytest.raises(UsageError, match=message):
        distributed.require_own_device(torch.device("cpu"))


def test_a_signal_to_one_process_saves_and_stops_both(seen, folder):
    assert [(state["error"], state["step"]) for state in seen["signalled"]] == [("SystemExit(143)", 64)] * 2
    assert RunFolder(folder / "disk0/signalled").read_checkpoint()["step"] == 64


def test_a_captured_update_is_cut_at_the_exchange_of_gradients(seen):
    assert seen["tasks"] == ([3], [3])
    torch.testing.assert_close(seen["replayed"], seen["plain"], rtol=0, atol=0)
    torch.testing.assert_close(seen["replayed"][0][1], seen["replayed"][1][1], rtol=0, atol=0)


def test_a_run_outlives_a_killed_process_and_goes_on_with_fewer(tmp_path):
    flags = ["--env=rl_ranks:Mortal-v0", "--steps=96", "--checkpoint-seconds=0", "--resume", "--out=run"]
    result = torchrun(tmp_path, "--max-restarts=1", "-m", "particlerl.train", *FLAGS, "--stagger=0", *flags)
    assert "error: lost contact with another process" in result.stderr and result.stdout == "run\n"
    train(out=tmp_path / "run", resume=True, trust=True, steps=128, progress=False)
    assert steps_logged(tmp_path / "run") == [32, 64, 96, 112, 128]
