"""What surrounds a run, timed beside Stable-Baselines3: evaluating, loading, acting, and subprocesses.

    python bench/around_a_run.py

`rnn` meets sb3-contrib's RecurrentPPO, whose LSTM and heads are given the same widths. Both standardise
their observations, and use one thread.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
import tyro
from harness import measure
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from particlerl.agents import load
from particlerl.envs import make_envs
from particlerl.evaluate import evaluate
from particlerl.export import export
from particlerl.train import train

TASK = "Pendulum-v1"
Cases = Iterator[tuple[str, dict[str, Callable[[], Any]]]]


def agents(root: Path) -> Cases:
    agent = load(folder := train(TASK, agent="rnn", steps=1, out=root / "rnn", progress=False))
    sizes = {"lstm_hidden_size": agent.config.hidden_size, "net_arch": [agent.config.head_size]}
    envs = VecNormalize(make_vec_env(TASK, 32), training=False)
    peer = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=sizes, device="cpu")
    peer.save(saved := root / "peer.zip")
    yield "load", {"ours": partial(load, folder), "SB3": partial(RecurrentPPO.load, saved, device="cpu")}
    # SB3 keeps its environments between evaluations, and ours makes them anew.
    scoring = {"ours": partial(evaluate, agent, 32), "SB3": partial(evaluate_policy, peer, envs, 32)}
    yield "evaluate 32 episodes", scoring
    for batch in 1, 64, 1024:
        observation, reward, first = np.zeros((batch, 3), np.float32), np.zeros(batch), np.zeros(batch, bool)
        memory = peer.predict(observation)[1]
        program = export(agent, batch)
        agent.reset(batch)

        def predict(observation: Any = observation, memory: Any = memory, first: Any = first) -> Any:
            return peer.predict(envs.normalize_obs(observation), memory, first)

        yield (
            f"act on {batch}",
            {
                "ours": partial(agent.act, observation, reward, first=first),
                "exported": partial(program.module(), *program.example_inputs[0]),
                "SB3": predict,
            },
        )


class Slow(gymnasium.Wrapper):
    """A millisecond of work in each step."""

    def step(self, action: Any) -> Any:
        end = time.process_time() + 1e-3
        while time.process_time() < end:
            pass
        return self.env.step(action)


def workers(root: Path) -> Cases:
    hopper, cart = (partial(gymnasium.make, x) for x in ("Hopper-v5", "CartPole-v1"))
    tasks = ("CartPole", cart, 16), ("Hopper", hopper, 16), ("Hopper", hopper, 64)
    for name, make, count in *tasks, ("a task of 1 ms", lambda: Slow(cart()), 16):
        contenders: dict[str, Any] = {
            "SB3": SubprocVecEnv([make] * count, "fork"),
            "SB3 in process": DummyVecEnv([make] * count),
            "ours": make_envs(make, count, workers=2),
            "ours in process": make_envs(make, count),
        }
        actions = contenders["ours"].action_space.sample()
        with ExitStack() as stack:
            for envs in contenders.values():
                stack.enter_context(closing(envs)).reset()
            yield f"step {count} of {name}", {key: partial(x.step, actions) for key, x in contenders.items()}


def main(
    only: tuple[Literal["agents", "workers"], ...] = ("agents", "workers"), seconds: float = 0.3
) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        for group in only:
            for name, calls in {"agents": agents, "workers": workers}[group](Path(root)):
                for call in calls.values():
                    call()
                times = measure(calls, seconds)
                shown = ", ".join(f"{key} {1e3 * took:.3g} ms" for key, took in times.items())
                print(f"{name}: {shown}: {times['SB3'] / times['ours']:.2f}x", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
