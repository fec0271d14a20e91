"""The GPU's training path on a CPU: replayed from tapes of ATen calls, and on tensors without values."""

import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from rl_tape import TapeRecorder, tensors_in
from rl_tasks import GRAPH_CASES, assemble, trained
from torch.utils._python_dispatch import TorchDispatchMode

import particlerl as prl
from particlerl.beliefs import Recurrent
from particlerl.config import UsageError
from particlerl.envs.stream import Stream
from particlerl.learners import actor_critic
from particlerl.run import graphs
from particlerl.run.graphs import WARM_UP_CALLS, Graphed


def on_a_gpu(optimizer, *arguments, **options):
    made = optimizer(*arguments, **options | {"capturable": True, "foreach": True})
    # Only a count that lies on the CPU is raised by a new tensor of 1.
    made.step = mock.patch("torch.tensor", lambda *_, **__: torch.ones(()))(made.step)
    return made


@pytest.fixture(autouse=True)
def _taped(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", TapeRecorder)
    # torch's optimisers as they are on a GPU, where no step passes the rate or a count to the host.
    module = sys.modules[torch.optim.RMSprop.__module__]
    monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu", "meta"])
    monkeypatch.setattr(sys.modules[torch.optim.Adam.__module__], "_device_dtype_check_for_fused", id)
    monkeypatch.setattr(torch.optim, "RMSprop", partial(on_a_gpu, torch.optim.RMSprop))
    with prl.use_backend("reference"):  # the CPU's fused layers would round differently from a tape's
        yield


def test_the_tape_freezes_python_values_and_misses_rebound_tensors():
    held = {"number": 1, "rebound": torch.ones(()), "changed": torch.ones(())}
    function = Graphed(lambda x: [x * value for value in held.values()], TapeRecorder())
    for _ in range(WARM_UP_CALLS + 1):
        function(torch.ones(()))
    held |= {"number": 2, "rebound": torch.tensor(2.0), "changed": held["changed"].add_(1)}
    assert function(torch.tensor(3.0)) == [3, 3, 6]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.any() else -x,
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
        lambda x: torch.from_numpy(x.numpy()),
    ],
)
def test_a_function_that_needs_the_host_is_refused_with_the_way_out(function):
    graphed = Graphed(function, TapeRecorder())
    with pytest.raises(UsageError, match=r"cannot capture .*host.*--no-cuda-graphs"):
        for _ in range(WARM_UP_CALLS + 1):
            graphed(torch.ones(2))


def test_each_call_has_its_effect_once_and_keeps_its_result():
    total, seen = torch.zeros(()), []

    def add(x):
        part = x.sum()
        graphs.outside(lambda: seen.append(part.mul_(2).item()))
        return total.add_(part).clone()

    graphed = Graphed(add, TapeRecorder())
    sizes = [2, 3] * (WARM_UP_CALLS + 3)
    results = [graphed(torch.ones(size)) for size in sizes]
    assert seen == [2 * size for size in sizes] and results == np.cumsum(seen).tolist()
    assert len(graphed.graphs) == 2


@pytest.mark.parametrize("case", GRAPH_CASES)
def test_replays_train_the_same_weights_as_the_plain_path(case):
    settings, update_graphs = GRAPH_CASES[case]
    learner, replayed = trained(**settings)
    torch.testing.assert_close(replayed, trained(**settings, cuda_graphs=False)[1], rtol=1e-5, atol=1e-5)
    functions = learner._graphed_choose, learner._graphed_value, learner._graphed_update
    assert [len(function.graphs) for function in functions] == [1, 1, update_graphs]


class Noisy(Recurrent):
    """A graph would repeat one number for ever."""

    def forward(self, inputs, state, draws):
        return super().forward(inputs, {"h": state["h"] * np.random.default_rng().random()}, draws)


@pytest.mark.parametrize("belief", ["rl_tasks:LastObservation", "test_rl_graphs:Noisy"])
def test_a_belief_that_makes_no_promise_of_its_own_is_not_captured(belief):
    _, learner, _ = assemble(agent="rnn", belief=belief)
    assert not any(isinstance(value, Graphed) for value in vars(learner).values())


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert len({x.device for x in tensors_in((args, kwargs)) if x.ndim}) <= 1, op
        if op is not torch.ops.aten._fused_adam_.tensor_lr:  # it has no meta kernel
            return op(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["joint", "dvrl", "dpfrl", "foreground", "paper on pixels"])
def test_only_actions_and_an_iteration_s_figures_leave_the_device(case, monkeypatch):
    """Any other read of a meta tensor would raise."""
    waits = []
    _, learner, stream = assemble(
        **GRAPH_CASES[case][0] | {"device": "meta", "cuda_graphs": False, "epochs": 1}
    )
    action = stream.envs.action_space.sample()
    monkeypatch.setattr(Stream, "_fetch", lambda *_: waits.append("action") or action)
    monkeypatch.setattr(actor_critic, "finite_means", lambda _: waits.append("figures"))
    with OneDevice():
        learner.iterate(stream, 0.5)
    assert waits == ["action"] * learner.settings.rollout + ["figures"]
