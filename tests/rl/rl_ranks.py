"""Runs in each of torchrun's two processes, and saves what it saw for test_rl_distributed.py."""

import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import torch
from rl_tape import TapeRecorder
from rl_tasks import RENT, TINY, Counter, assemble, tiny, trained

import particlerl as prl
from particlerl.agents import configure
from particlerl.learners.optimizer import Optimizer
from particlerl.run import distributed, graphs
from particlerl.run.loop import Trainer, runtime_for
from particlerl.train import train

RANK = int(os.environ.get("RANK", 0))


class Diary(gymnasium.ObservationWrapper):
    seen = []  # noqa: RUF012

    def __init__(self):
        super().__init__(Counter(length=None, reward=RANK))

    def observation(self, _):
        self.seen.append(self.np_random.normal(100 * RANK, size=1).astype(np.float32))
        return self.seen[-1]


class Faulty(Counter):
    """In the second process, `fault` happens at an episode's sixth step."""

    def __init__(self, fault):
        super().__init__(length=None)
        self.fault = fault

    def step(self, action):
        if RANK == 1 and self.age == 5:
            self.fault()
        return super().step(action)


def die_once():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


gymnasium.register("Mortal-v0", entry_point=lambda: Faulty(die_once))


def outcome(env=None, **settings):
    """This process's own state at the end of a run, and the exception that ended it."""
    state, real = {}, Trainer.train

    def spy(trainer, *arguments):
        try:
            real(trainer, *arguments)
        finally:
            state.update(trainer.state_dict())

    with mock.patch.object(Trainer, "train", spy):
        try:
            train(env, **settings)
            error = None
        except (Exception, SystemExit) as raised:
            error = repr(raised)
    return {"error": error} | state


def shared_arithmetic():
    agent, learner, stream = assemble()
    parameter = torch.nn.Parameter(torch.ones(2))
    only_here = torch.nn.Parameter(torch.ones(1))
    Optimizer([parameter, only_here], configure(max_grad_norm=1e9), runtime_for(agent)).step(
        (1 + 2 * RANK) * parameter.sum() + (only_here.sum() if RANK else 0)
    )
    returns = torch.arange(16.0).view(4, 4) + 16 * RANK
    rollout = learner._rescaled(learner.collect(stream)._replace(target=returns, advantage=returns))
    value = agent.network.value
    return [parameter.grad, only_here.grad], rollout.advantage, [value.mean, value.std]


def main():
    Path(f"disk{RANK}").mkdir()
    os.chdir(f"disk{RANK}")
    steady = TINY | {"stagger": 0}
    seen = {
        "diary": outcome(Diary, out="diary", **steady | {"steps": 96, "batch_norm": True}),
        "observations": np.concatenate(Diary.seen),
        "started": outcome(out="hike", episode_limit=3, **TINY),
        "resumed": outcome(out="hike", resume=True, steps=128, progress=False),
        "finished": outcome(out="hike", resume=True),
        "tuned": outcome(
            out="tuned",
            init_from="hike",
            eval_every=32,
            eval_episodes=2,
            callback=lambda x, _: x["step"] < 64,
            log_steps=1,
            progress=False,
        ),
        "refused": outcome(out="hike", **TINY),
        "unequal": outcome(out="unequal", seed=RANK, **TINY),
        "raised": outcome(lambda: Faulty(lambda: 1 / 0), out="raised", **steady),
        "signalled": outcome(
            lambda: Faulty(lambda: signal.raise_signal(signal.SIGTERM)),
            out="signalled",
            **steady | {"steps": 999},
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rent.pomdp")).write_text(RENT.replace("* 3", f"* {3 + RANK}"))
        seen["file"] = outcome(file, out="file", **TINY | {"episode_limit": 2, "stagger": 0})
    for agent, env in ("drqn", "particlerl/Tiger-v0"), ("vrm", "particlerl/MountainHike-v0"):
        train(env, out=agent, episode_limit=3, replay_size=500, **tiny(agent))
        seen[agent] = outcome(out=agent, resume=True, steps=128, progress=False)
        ring = seen[agent]["learner"].pop("replay")
        seen[agent]["learner"]["rows"] = ring.view((0, ring.stop))
    with distributed.process_group(), prl.use_backend("reference"):
        seen["arithmetic"] = shared_arithmetic()
        with mock.patch.object(graphs, "recorder_for", TapeRecorder):
            settings = {"iterations": 3, "agent": "rnn", "flicker": RANK / 2}
            learner, seen["replayed"] = trained(**settings)
            seen["tasks"] = [len(graph.tasks) for graph in learner._graphed_update.graphs.values()]
            seen["plain"] = trained(**settings, cuda_graphs=False)[1]
    torch.save(seen, f"../seen{RANK}.pt")


if __name__ == "__main__":
    main()
