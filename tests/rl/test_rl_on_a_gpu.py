"""The promises of training that only a real GPU can show."""

import subprocess
import sys
import warnings

import pytest
import torch
from rl_tasks import FLAGS, GRAPH_CASES, TINY, assemble, old_runs, torchrun, trained

from particlerl.agents import load
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("case", GRAPH_CASES)
def test_graphs_train_the_same_weights_as_the_plain_path(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings, update_graphs = GRAPH_CASES[case]
    learner, replayed = trained(**settings, device="cuda")
    plain = trained(**settings, device="cuda", cuda_graphs=False)[1]
    torch.testing.assert_close(replayed, plain, rtol=1e-3, atol=1e-4)
    assert len(learner._graphed_update.graphs) == update_graphs


@pytest.mark.parametrize("case", GRAPH_CASES)
def test_the_host_waits_only_for_actions_and_figures_and_memory_stays_flat(case):
    _, learner, stream = assemble(**GRAPH_CASES[case][0], device="cuda")
    for _ in range(12):
        learner.iterate(stream, 0.0)
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(6):
                learner.iterate(stream, 0.5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) == 6 * (learner.settings.rollout + 1)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("overlap", [False, True])
def test_the_captured_agent_learns_to_remember(overlap, tmp_path):
    larger = {"num_envs": 32, "rollout": 6, "epochs": 3, "layer_size": 24, "learning_rate": 1e-2}
    train("Recall-v0", out=tmp_path, overlap=overlap, **TINY | larger | {"steps": 10_000, "device": "cuda"})
    assert evaluate(load(tmp_path, "cuda"), 200, greedy=True)["return_mean"] > 0.95


@pytest.mark.parametrize("name", ["joint", "dvrl"])
def test_a_run_of_the_first_format_moves_to_the_gpu_and_back(name, tmp_path):
    run = RunFolder(old_runs(1, tmp_path) / name)
    for device in "cuda", "cpu":
        steps = run.read_checkpoint()["step"] + 200
        train(out=run.path, resume=True, steps=steps, device=device, progress=False)
        assert run.read_checkpoint()["step"] >= steps


def test_a_failed_capture_names_the_way_out():
    code = """
import torch
from particlerl.run.graphs import Graphed, Recorder
function = Graphed(lambda x: x * x.item(), Recorder(torch.device("cuda")))
for _ in range(9):
    function(torch.ones(1, device="cuda"))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "--no-cuda-graphs" in result.stderr, result.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_the_same_weights_with_and_without_graphs(tmp_path):
    networks = []
    for name in "cuda-graphs", "no-cuda-graphs":
        flags = [*FLAGS, "--device=cuda", "--steps=256", f"--{name}", f"--out={name}"]
        torchrun(tmp_path, "-m", "particlerl.train", *flags, gpus=True)
        networks.append(RunFolder(tmp_path / name).read_checkpoint()["agent"]["network"])
    torch.testing.assert_close(*networks, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("dvrl", torch.nn.GRU), ("vrm", torch.nn.LSTMCell)])
def test_bfloat16_leaves_recurrent_states_in_float32(name, kind):
    agent, _, stream = assemble(agent=name, precision="bfloat16", device="cuda")
    types = set()
    for layer in agent.network.modules():
        if isinstance(layer, kind):
            layer.register_forward_hook(lambda _, __, states: types.update(x.dtype for x in states))
    agent.network.step(stream.inputs, agent.network.initial_state(4))
    assert types == {torch.float32}
