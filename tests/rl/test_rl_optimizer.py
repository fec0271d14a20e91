"""`Optimizer` against torch.optim, and the order of acting and learning."""

import copy

import pytest
import torch
from rl_tasks import assemble
from torch import nn

from particlerl.agents import configure
from particlerl.envs.atari import Atari
from particlerl.learners import Runtime
from particlerl.learners.optimizer import Optimizer

OTHERS, MATRICES = [(5,), (3, 40), (4, 2, 3, 3)], [(20, 20), (20, 33), (50, 20), (24, 17)]


def reference(kind, parameters):
    """The optimisers whose state the checkpoints of format 1 hold."""
    if kind == "rmsprop":
        return [torch.optim.RMSprop(parameters, alpha=0.99, eps=1e-5)]
    split = len(OTHERS) if kind == "muon" else len(parameters)
    optimizers = [torch.optim.Adam(parameters[:split], betas=(0.9, 0.99))]
    if kind == "muon":
        optimizers.append(
            torch.optim.Muon(parameters[split:], weight_decay=0, adjust_lr_fn="match_rms_adamw")
        )
    return optimizers


@pytest.mark.parametrize(("kind", "narrow"), [("adam", 0), ("rmsprop", 0), ("muon", 0), ("muon", 1)])
def test_steps_are_torch_s_from_the_start_and_from_its_saved_state(kind, narrow, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": narrow})
    theirs = [nn.Parameter(torch.randn(shape)) for shape in OTHERS + MATRICES]
    theirs[2].data = theirs[2].data.contiguous(memory_format=torch.channels_last)
    ours, optimizers = copy.deepcopy(theirs), reference(kind, theirs)
    config = configure(optimizer=kind, learning_rate=0.1, max_grad_norm=50.0)
    own_steps = Optimizer(ours, config, Runtime())
    for step, size in enumerate([0.1, 9, 0.5, 3, 1e-4, 2]):  # some are clipped
        if step == 3:
            own_steps = Optimizer(ours, config, Runtime())
            own_steps.load_state_dict({"optimizers": copy.deepcopy([x.state_dict() for x in optimizers])})
        slopes, before = [size * torch.randn_like(p) for p in theirs], copy.deepcopy((ours, theirs))
        own_steps.schedule(step / 6)
        norm = own_steps.step(sum((p * slope).sum() for p, slope in zip(ours, slopes, strict=True)))
        for p, slope in zip(theirs, slopes, strict=True):
            p.grad = slope
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs, 50.0))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 6)
            optimizer.step()
        for own, own_before, their, their_before in zip(ours, before[0], theirs, before[1], strict=True):
            tolerance = 0.1 if kind == "muon" and own.shape in MATRICES else 1e-4  # Muon's is bfloat16
            assert (own - own_before - their + their_before).norm() < tolerance * (
                their - their_before
            ).norm()


@pytest.mark.parametrize(("epochs", "at_once", "each_step"), [(1, 0, 1), (3, 2, 2)])
def test_overlap_makes_all_passes_but_a_first_while_the_emulators_run(
    epochs, at_once, each_step, monkeypatch
):
    settings = {"overlap": True, "num_envs": 2, "rollout": 3, "epochs": epochs}
    _, learner, stream = assemble("ALE/Pong-v5", agent="rnn", **settings)
    events, learned_from = [], []

    def spy(real):
        return lambda *args: events.append(real.__name__) or real(*args)

    for owner, name in (Atari, "send"), (Atari, "recv"), (Optimizer, "step"):
        monkeypatch.setattr(owner, name, spy(getattr(owner, name)))
    real = learner.update
    monkeypatch.setattr(learner, "update", lambda rollout: learned_from.append(rollout) or real(rollout))
    first_observation = stream.inputs.observation["image0"][0]
    learner.iterate(stream, 0.0)
    assert "loss" in learner.iterate(stream, 0.0)
    idle, busy, first_pass = ["send", "recv"], ["send", *["step"] * each_step, "recv"], ["step"] * at_once
    assert events == idle * 3 + first_pass + busy * 2 + idle + first_pass
    for rollout in learned_from[: 2 * epochs]:
        assert any(rollout.inputs.observation["image0"][0, 0].equal(frame) for frame in first_observation)


def test_with_steps_to_spare_an_overlapped_update_takes_two_and_learns_the_same():
    weights = []
    for halved in (True, False):
        torch.manual_seed(0)
        agent, learner, stream = assemble(overlap=True, num_envs=4, rollout=4, epochs=1, minibatches=2)
        assert learner._halved
        learner._halved = halved
        learner.iterate(stream, 0.0)
        if halved:  # each item is one step's work
            figures = list(learner._overdue)
            assert ["loss" in item for item in figures] == [False, True, False, True]
        else:
            learner.finish()
        weights.append(torch.nn.utils.parameters_to_vector(agent.network.parameters()))
    assert weights[0].equal(weights[1])
