"""Show that each off-policy agent learns, with its default settings, on a task whose best return is known.

    python experiments/off_policy.py

Run it again after an interruption and it goes on. It exits with 1 if any seed misses its goal.
"""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
import tyro

from particlerl.cli import plain_errors
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.train import train

TIGER_BEST, MAZE_BEST, MAZE_GUESS = 19.371368, 4 * 0.98**11, 1.95 * 0.98**11


class Goal(NamedTuple):
    task: str
    episodes: int
    least: float
    most: float = math.inf
    score: str = "discounted_return_mean"


GOALS = {
    "dbqn": Goal("Tiger", 10_000, 0.95 * TIGER_BEST),  # its return has a deviation of 30
    "drqn": Goal("TMaze", 200, 0.95 * MAZE_BEST),
    "adrqn": Goal("TMaze", 200, 0.95 * MAZE_BEST),
    "ddrqn": Goal("TMaze", 200, 0.95 * MAZE_BEST),
    "dqn": Goal("TMaze", 10_000, 0.95 * MAZE_GUESS, 1.05 * MAZE_GUESS),
    "vrm": Goal("VelocityPendulum", 200, -250, score="return_mean"),
}


def main(out: Path = Path("runs/off-policy"), agents: tuple[str, ...] = tuple(GOALS), seeds: int = 3) -> None:
    torch.set_num_threads(1)
    if unknown := set(agents) - GOALS.keys():
        raise SystemExit(f"no goal is set for {', '.join(sorted(unknown))}")
    print("| Agent | Task | Steps | CPU seconds a run | Goal | Each seed | Met |\n" + "|---" * 7 + "|")
    missed = False
    for agent in agents:
        goal, scores, ends = GOALS[agent], [], []
        for seed in range(seeds):
            env, folder = f"particlerl/{goal.task}-v0", out / f"{agent}-{seed}"
            train(env, agent=agent, seed=seed, out=folder, resume=True, progress=False)
            scores.append(evaluate(folder, goal.episodes, seed=seed)[goal.score])
            ends.append(RunFolder(folder).read_metrics()[-1])
        met = sum(goal.least <= score <= goal.most for score in scores)
        missed |= met < seeds
        wanted = f"{goal.least:.4g} " + ("or more" if goal.most == math.inf else f"to {goal.most:.4g}")
        seconds = statistics.fmean(end["cpu_seconds"] for end in ends)
        print(
            f"| {agent} | {goal.task} | {ends[0]['step']:,} | {seconds:.0f} | {wanted} "
            f"| {', '.join(f'{score:.4g}' for score in scores)} | {met} of {seeds} |",
            flush=True,
        )
    raise SystemExit(int(missed))


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
