"""dqn beside Stable-Baselines3's DQN on CartPole-v1: equal settings, one thread, one after the other.

    python bench/dqn.py

Both get the same network, Huber loss, clipped gradients, Adam, exploration and numbers of steps and updates.
The clock covers building the agent and training it, and for dqn also writing its run folder.
"""

import statistics
import tempfile
import time
from typing import Any

import torch
import tyro
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from particlerl.train import train

ENV = "CartPole-v1"
COMMON = {"warmup": 1000, "replay_size": 100_000, "learning_rate": 1e-3, "target_period": 1000}
NAMES = ("steps", "num_envs", "rollout", "updates", "batch_size", "layer_size")
CASES = {
    "dqn's defaults": (40_000, 32, 4, 8, 128, 64),
    "SB3's defaults, 16 environments": (60_000, 16, 4, 1, 32, 64),
    "SB3's defaults": (8_000, 1, 4, 1, 32, 64),
    "RL Zoo's sizes": (4_096, 1, 256, 128, 64, 256),
}


def ours(seed: int, **settings: Any) -> None:
    plain = {"normalize_observations": False, "normalize_returns": False, "anneal": False, "td_loss": "huber"}
    with tempfile.TemporaryDirectory() as folder:
        train(ENV, out=folder, agent="dqn", seed=seed, device="cpu", progress=False, **plain, **settings)


def peer(seed: int, **settings: Any) -> None:
    DQN(
        "MlpPolicy",
        make_vec_env(ENV, settings["num_envs"]),
        learning_rate=settings["learning_rate"],
        buffer_size=settings["replay_size"],
        learning_starts=settings["warmup"],
        batch_size=settings["batch_size"],
        train_freq=settings["rollout"],
        gradient_steps=settings["updates"],
        target_update_interval=settings["target_period"],
        exploration_fraction=1 / 3,
        policy_kwargs={"net_arch": [settings["layer_size"]] * 2},
        seed=seed,
        device="cpu",
    ).learn(settings["steps"])


def main(seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    torch.set_num_threads(1)
    cases = {name: COMMON | dict(zip(NAMES, values, strict=True)) for name, values in CASES.items()}
    for run in ours, peer:  # both import some modules on first use
        run(0, **cases["dqn's defaults"] | {"steps": 1500})
    print("| Settings | Envs | Rollout | Updates | Batch | Width | dqn, steps/s | SB3, steps/s | Ratio |")
    print("|---" * 9 + "|")
    for name, settings in cases.items():
        rates: dict[Any, list[float]] = {ours: [], peer: []}
        for seed in seeds:
            for run, measured in rates.items():
                start = time.process_time()
                run(seed, **settings)
                measured.append(settings["steps"] / (time.process_time() - start))
        own, other = map(statistics.median, rates.values())
        cells = name, *CASES[name][1:], f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
