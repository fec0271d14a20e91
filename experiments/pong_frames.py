"""Does a trained model know where things are in the frames that flicker hid from it?

    python experiments/pong_frames.py runs/pong

Each row is the log-likelihood of the hidden frames' foreground, in nats a frame, on fresh games. The two
baselines are fitted to those same frames, which favours them. Exits 1 unless the model beats both.
"""

import sys
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

from particlerl.agents import load
from particlerl.cli import plain_errors
from particlerl.config import UsageError
from particlerl.evaluate import play, trial
from particlerl.nn.foreground import CELL


def log_likelihood(cells: torch.Tensor, means: torch.Tensor) -> float:
    return -F.binary_cross_entropy(means.expand_as(cells), cells, reduction="sum").item() / len(cells)


def frequencies(cells: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """How often each cell is foreground, over the frames in which `among` marks it."""
    return (cells * among).sum(0) / among.sum(0).clamp_min(1)


def main(folder: Path, /, envs: int = 8, steps: int = 1000, seed: int = 0) -> None:
    agent, rows = load(folder), []
    belief = agent.network.belief
    if not (agent.config.get("foreground") and hasattr(belief, "reconstruct")):
        raise UsageError(f"{folder} has no model of the foreground: that takes joint or dvrl, on pixels")
    last = torch.zeros(())
    with trial(agent, envs, seed, flicker=0.5) as stream:
        for inputs, state, draws, output in islice(play(agent, stream), steps):
            cells = belief.emissions["image0"].target(stream.unhidden()["image0"][0])
            means = belief.reconstruct(inputs, state, draws)["image0"][0, ..., ::CELL, ::CELL].flatten(2)
            mixed = torch.einsum("bk,bkc->bc", output.log_weights[0].exp(), means).clamp(0, 1)
            shown = inputs.observation["image0"][0].flatten(1).amax(1) > 0
            last = torch.where(shown[:, None], cells, last)
            rows.append((cells[~shown], mixed[~shown], last[~shown]))
    cells, means, last = (torch.cat(column) for column in zip(*rows, strict=True))
    scores = {
        "each cell's frequency": log_likelihood(cells, cells.mean(0)),
        "the same, given that cell in the last frame shown": log_likelihood(
            cells, frequencies(cells, 1 - last).lerp(frequencies(cells, last), last)
        ),
    }
    best, scores["the model"] = max(scores.values()), log_likelihood(cells, means)
    print(f"{len(cells)} hidden frames")
    for name, score in scores.items():
        print(f"{score:9.1f}  {name}")
    sys.exit(scores["the model"] <= best)


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
