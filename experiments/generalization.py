"""The generalisation test: train with flicker 0.5 and without, then test each agent at every flicker.

    python experiments/generalization.py
    python experiments/generalization.py --env ALE/Pong-v5 --episode-limit None --steps 10000000 --out pong

Run it again after an interruption and it goes on. It draws flicker.png in --out, and prints its main points.
"""

from itertools import product
from pathlib import Path

import torch
import tyro
from tqdm import tqdm

from particlerl import plot
from particlerl.cli import plain_errors
from particlerl.train import train

TRAINED = (0.0, 0.5)


def main(
    env: str = "CartPole-v1",
    episode_limit: int | None = 200,
    agents: tuple[str, ...] = ("dqn", "drqn", "adrqn", "ddrqn"),
    steps: int = 200_000,
    seeds: int = 3,
    episodes: int = 64,
    out: Path = Path("runs/generalization"),
) -> None:
    folders = []
    for agent, flicker, seed in tqdm(list(product(agents, TRAINED, range(seeds))), unit="run"):
        settings = {"agent": agent, "flicker": flicker, "seed": seed} | (
            {"frames": 4} if agent == "dqn" else {}
        )
        folder = out / f"{agent}-flicker={flicker}-seed={seed}"
        folders.append(
            train(
                env,
                out=folder,
                resume=True,
                progress=False,
                steps=steps,
                episode_limit=episode_limit,
                **settings,
            )
        )
    torch.set_num_threads(1)
    figure = plot.flicker(folders, episodes=episodes)
    figure.savefig(out / "flicker.png", dpi=110)
    for axes in figure.axes:
        for line in axes.lines:
            returns = dict(line.get_xydata())
            tested = ", ".join(f"{returns[level]:.4g} at {level:g}" for level in TRAINED)
            print(f"{line.get_label()}, {axes.get_title()}: {tested}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
