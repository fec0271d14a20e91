"""Does a trained model explain unblanked frames better than the per-pixel mean of all frames?

    python -m particlerl.train --env ALE/Pong-v5 --flicker 0.5 --preset paper --steps 20000 --out runs/pong
    python experiments/pong_frames.py runs/pong

Each row is a Bernoulli log-likelihood in nats a frame, over the unblanked frames of fresh games.
The means are fitted to those same games, which favours them. Exits 1 if the model's bound loses.
"""

import sys
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

from particlerl.agents import load
from particlerl.evaluate import play, trial
from particlerl.nn.encoder import brightness


def log_likelihood(frames: torch.Tensor, means: torch.Tensor) -> float:
    return -F.binary_cross_entropy(means.expand_as(frames), frames, reduction="sum").item() / len(frames)


def main(folder: Path, /, envs: int = 4, steps: int = 250, seed: int = 0) -> None:
    agent, rows = load(folder), []
    with trial(agent, envs, seed) as stream:
        for inputs, state, draws, belief in islice(play(agent, stream), steps):
            means = agent.network.belief.reconstruct(inputs, state, draws)["image0"][0]
            mixed = torch.einsum("bk,bkchw->bchw", belief.log_weights[0].exp(), means).clamp(0, 1)
            rows.append((brightness(inputs.observation["image0"][0]), mixed, belief.log_evidence[0]))
    frames, reconstructions, bounds = (torch.cat(column) for column in zip(*rows, strict=True))
    shown = frames.flatten(1).any(1)
    targets = frames[shown]
    bound, baseline = bounds[shown].mean().item(), log_likelihood(targets, frames.mean(0))
    print(f"{len(targets)} unblanked frames of {len(frames)}")
    for name, score in {
        "per-pixel mean of all frames": baseline,
        "the model's SMC bound, which also pays for z, the reward and the action": bound,
        "the model's reconstruction": log_likelihood(targets, reconstructions[shown]),
        "per-pixel mean of the unblanked frames": log_likelihood(targets, targets.mean(0)),
        "each frame itself, the best possible": log_likelihood(targets, targets),
    }.items():
        print(f"{score:9.1f}  {name}")
    sys.exit(bound <= baseline)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
