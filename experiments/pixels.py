"""The pixel defaults on flickering Atari: three agents on Pong, one long run, and the paper's ten games.

    python experiments/pixels.py

Run it again after an interruption and it goes on. Finished runs are summarised in pixels.json, which is
kept with the code, and are not made again. After a change of the defaults, delete it and --out.
"""

import json
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from sweep import Job, scores, summary
from table1 import PAPER

from particlerl.cli import plain_errors
from particlerl.envs.make import make_envs
from particlerl.run.folder import RunFolder

AGENTS = ("joint", "rnn", "dvrl")
SEEDS = (0, 1, 2)  # tuning used 100 and up
RECORD = Path(__file__).with_suffix(".json")
EPISODES = 16  # fresh games for each score
LONG = 5  # times the steps of the other runs


class Run(NamedTuple):
    game: str
    agent: str
    seed: int
    steps: int

    def __str__(self) -> str:
        return f"{self.game}-{self.agent}-seed={self.seed}-steps={self.steps}"

    def job(self, out: Path, progress: bool) -> Job:
        settings = {"env": f"ALE/{self.game}-v5", "flicker": 0.5, "progress": progress}
        settings |= {"agent": self.agent, "seed": self.seed, "steps": self.steps}
        return Job(out / str(self), settings, EPISODES)


def plan(steps: int) -> list[Run]:
    """The runs, the most telling first."""
    return [
        *(Run("Pong", "joint", seed, steps) for seed in SEEDS),
        *(Run("Pong", agent, seed, steps) for seed in SEEDS for agent in AGENTS[1:]),
        Run("Pong", "joint", 0, LONG * steps),
        *(Run(game, "joint", 0, steps) for game in PAPER if game != "Pong"),
    ]


def random_score(game: str) -> float:
    """The mean score of uniform actions."""
    with closing(make_envs(f"ALE/{game}-v5", EPISODES)) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        totals, playing = np.zeros(EPISODES), np.ones(EPISODES, bool)
        while playing.any():
            _, rewards, terminated, truncated, _ = envs.step(envs.action_space.sample())
            totals += rewards * playing
            playing &= ~(terminated | truncated)
    return totals.mean()


def tables(results: dict[str, Any], steps: int) -> str:
    lines = ["| Flickering Pong | Steps | Score | Each seed | CPU seconds |", "|---" * 5 + "|"]
    for agent, length in [*((agent, steps) for agent in AGENTS), ("joint", LONG * steps)]:
        runs = [x for seed in SEEDS if (x := results.get(str(Run("Pong", agent, seed, length))))]
        cells = ["not run", "", ""]
        if returns := [run["score"] for run in runs]:
            seconds = np.mean([run["cpu_seconds"] for run in runs])
            cells = [summary(returns), ", ".join(f"{x:.1f}" for x in returns), f"{seconds:.0f}"]
        lines.append(f"| `{agent}` | {length:,} | {' | '.join(cells)} |")
    lines += [
        "",
        f"| Game | Random | `joint`, {steps:,} steps | Paper, 10M: joint | DVRL |",
        "|---" * 5 + "|",
    ]
    for game, published in PAPER.items():
        ours = (results.get(name) for name in (f"{game}-random", str(Run(game, "joint", 0, steps))))
        cells = [f"{run['score']:.1f}" if run else "not run" for run in ours]
        lines.append(f"| {' | '.join([game, *cells, *map(str, published)])} |")
    return "\n".join(lines)


def main(
    out: Path = Path("runs/pixels"),
    record: Path = RECORD,
    steps: int = 1_000_000,
    workers: int = 1,
    table_only: bool = False,
) -> None:
    """Train and score whatever is not done yet, and print the tables.

    Args:
        out: Holds the run folders.
        record: The summaries of finished runs.
        steps: Agent steps of each run but the long one.
        workers: Runs at a time.
        table_only: Train nothing.
    """
    results = json.loads(record.read_text()) if record.exists() else {}
    runs = [run for run in plan(steps) if str(run) not in results and not table_only]
    jobs = [run.job(out, progress=workers == 1) for run in runs]
    for run, job, score in zip(runs, jobs, scores(jobs, workers), strict=True):
        seconds = RunFolder(job.folder).read_metrics()[-1]["cpu_seconds"]
        results[str(run)] = {"score": score, "cpu_seconds": round(seconds)}
        if f"{run.game}-random" not in results:
            results[f"{run.game}-random"] = {"score": random_score(run.game)}
        record.write_text(json.dumps(results, indent=2) + "\n")
    print(tables(results, steps))


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
