"""The memory of training, on Linux: over a long run, and at ten times the usual size.

    python bench/memory.py

Sizes are those of the joint agent with the paper's preset on flickering Pong, without its history. Each
runs in a process of its own, and counts the peak above that of the imports.
"""

import multiprocessing
import resource
from typing import Any

import tyro
from train import Task, training

from particlerl.agents.presets import PAPER, PAPER_PIXELS
from particlerl.run import host


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peaks(task: Task, iterations: int, settings: dict[str, Any]) -> list[tuple[int, float]]:
    """The steps so far and the peak in MiB, after each iteration."""
    host.retain_memory()
    start, steps, result = _peak(), 0, []
    with training(task, agent="joint", device="cpu", **settings) as iterate:
        for _ in range(iterations):
            steps += iterate()
            result.append((steps, _peak() - start))
    return result


def main(iterations: int = 100) -> None:
    paper, usual = {"preset": "paper", "precision": "bfloat16"}, PAPER | PAPER_PIXELS
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for task, settings in (("pong", paper), ("vector", {})):
            curve = pool.apply(peaks, (task, iterations, settings))
            marks = [curve[(len(curve) - 1) * fifth // 5] for fifth in range(6)]
            print(f"{task}:", ", ".join(f"{peak:.0f} MiB at {steps:,}" for steps, peak in marks), flush=True)
        for change in ({}, *({name: 10 * usual[name]} for name in ("num_envs", "particles", "rollout"))):
            peak = pool.apply(peaks, ("pong", 1, paper | {"history": 0} | change))[-1][1]
            print(f"{change or 'the usual size'}: {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
