"""The default agent beside sb3-contrib's RecurrentPPO: equal steps, one core, one after the other.

    python experiments/recurrent_ppo.py
    python experiments/recurrent_ppo.py --envs particlerl/MountainHike-v0 --steps 300000 --goal -108

Both are scored on fresh episodes with sampled actions. With --goal, the last column is the CPU
time at which the mean of the last 100 training episodes first reached it.
"""

import statistics
import tempfile
import time
from typing import NamedTuple

import gymnasium
import popgym  # noqa: F401  (registers its tasks)
import torch
import tyro
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import train

HELD_OUT = (
    "popgym-NoisyPositionOnlyCartPoleEasy-v0",
    "popgym-RepeatPreviousEasy-v0",
    "particlerl/VelocityPendulum-v0",
)
# Sized like our agent and given the same aids: normalised inputs and rewards, and an annealed rate.
PEER_ENVS = 32
PEER = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 6,
    "learning_rate": lambda remaining: 2e-3 * remaining,
    "gamma": 0.97,
    "gae_lambda": 0.9,
    "policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": torch.nn.ReLU},
}


class Result(NamedTuple):
    score: float
    curve: list[tuple[float, float]]  # CPU seconds, and the mean of recent training returns


class Curve(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.start, self.points = time.process_time(), []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if returns := [episode["r"] for episode in self.model.ep_info_buffer]:
            self.points.append((time.process_time() - self.start, statistics.fmean(returns)))


def ours(env: str, steps: int, seed: int, episodes: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        train(env, out=folder, steps=steps, seed=seed, device="cpu", progress=False)
        curve = [
            (line["cpu_seconds"], line["return"])
            for line in RunFolder(folder).read_metrics()
            if "return" in line
        ]
        return Result(evaluate(folder, episodes)["return_mean"], curve)


def peer(env: str, steps: int, seed: int, episodes: int) -> Result:
    raw = make_vec_env(lambda: gymnasium.make(env), PEER_ENVS)
    envs = VecNormalize(
        raw, norm_obs=isinstance(raw.observation_space, gymnasium.spaces.Box), gamma=PEER["gamma"]
    )
    model, curve = RecurrentPPO("MlpLstmPolicy", envs, seed=1000 * seed, device="cpu", **PEER), Curve()
    model.learn(steps, curve)
    envs.training = False
    return Result(evaluate_policy(model, envs, episodes, deterministic=False)[0], curve.points)


def main(
    envs: tuple[str, ...] = HELD_OUT,
    steps: int = 150_000,
    seeds: tuple[int, ...] = (1, 2, 3),
    episodes: int = 256,
    goal: float | None = None,
) -> None:
    torch.set_num_threads(1)
    print("| Task | Seed | Agent | Return | CPU seconds | To the goal |\n|---|---|---|---|---|---|")
    for seed in seeds:
        for env in envs:
            for name, run in (("joint", ours), ("RecurrentPPO", peer)):
                score, curve = run(env, steps, seed, episodes)
                reached = [f"{seconds:.0f}" for seconds, value in curve if goal is not None and value >= goal]
                total = f"{curve[-1][0]:.0f}" if curve else "-"
                print(
                    f"| {env} | {seed} | {name} | {score:.4g} | {total} | {[*reached, '-'][0]} |", flush=True
                )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
