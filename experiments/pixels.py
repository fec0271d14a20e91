"""The pixel defaults on flickering Atari: three agents on Pong, one long run, and the paper's ten games.

    python experiments/pixels.py

Run it again after an interruption and it goes on, or twice at once to use two cores. Finished runs are
summarised in pixels.json, and are not made again. After a change of the defaults, delete it and --out.
"""

import statistics
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from record import Results, complete, read, table
from sweep import Job, evaluation, summary
from table1 import PAPER

from particlerl.cli import plain_errors
from particlerl.envs.make import make_envs
from particlerl.run.folder import RunFolder

RECORD = Path(__file__).with_suffix(".json")
SEEDS, TUNING_SEED = (0, 1, 2), 100
TRIAL, STEPS, LONG = 400_000, 1_000_000, 5_000_000
EPISODES = 32  # fresh games for each score
MARK = -10  # the training return at which agents are compared by steps and by seconds

# The defaults were tuned on `joint`. Each baseline starts from them, and takes the best of its own trials.
TRIALS = {
    "a": {},
    "b": {"learning_rate": 6e-3},
    "c": {"learning_rate": 1.5e-3},
    "d": {"discount": 0.99, "gae_lambda": 0.9},
}
BASELINES = {
    "rnn": TRIALS | {"e": {"epochs": 3}},
    "dvrl": TRIALS | {"e": {"elbo_coef": 0.05}},
}


class Run(NamedTuple):
    name: str
    game: str
    seed: int
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name} | {self.game} | {self.seed}"


def plan(results: Results) -> Iterator[Run]:
    """The runs, the most telling first. Those of a baseline follow from the `results` of its trials."""
    yield from (Run("joint", "Pong", seed, {}) for seed in SEEDS)
    yield Run("long", "Pong", 0, {"steps": LONG})
    for agent, changes in BASELINES.items():
        base = {"agent": agent, "steps": TRIAL}
        trials = [Run(f"{agent} trial {name}", "Pong", TUNING_SEED, base | x) for name, x in changes.items()]
        yield from trials
        if all(str(trial) in results for trial in trials):
            best = max(trials, key=lambda trial: results[str(trial)]["score"])
            yield from (Run(agent, "Pong", seed, best.settings | {"steps": STEPS}) for seed in SEEDS)
    yield from (Run(name, game, 0, {}) for game in PAPER for name in ("random", "joint"))


def measure(run: Run, folder: Path) -> dict[str, float]:
    env = f"ALE/{run.game}-v5"
    if run.name == "random":
        return {"score": random_score(env)}
    settings = {"env": env, "flicker": 0.5, "seed": run.seed, "steps": STEPS, "progress": sys.stderr.isatty()}
    result = evaluation(Job(folder, settings | run.settings, EPISODES))
    lines = RunFolder(folder).read_metrics()
    figures = {"score": result["return_mean"], "error": result["return_stderr"]}
    figures["cpu_seconds"] = lines[-1]["cpu_seconds"]
    if run.game == "Pong" and (line := next((x for x in lines if x.get("return", -21) >= MARK), None)):
        figures |= {"steps_to_mark": line["step"], "cpu_seconds_to_mark": line["cpu_seconds"]}
    return figures


def random_score(env: str) -> float:
    """The mean score of uniform actions."""
    with closing(make_envs(env, EPISODES)) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        totals, playing = np.zeros(EPISODES), np.ones(EPISODES, bool)
        while playing.any():
            _, rewards, terminated, truncated, _ = envs.step(envs.action_space.sample())
            totals += rewards * playing
            playing &= ~(terminated | truncated)
    return totals.mean()


def tables(results: Results) -> str:
    def pong(name: str) -> list[str]:
        runs = [x for seed in SEEDS if (x := results.get(str(Run(name, "Pong", seed, {}))))]
        if not runs:
            return [name, "not run", "", "", "", ""]
        scores = [run["score"] for run in runs]
        means = [
            f"{statistics.fmean(run[key] for run in runs):,.0f}" if all(key in run for run in runs) else ""
            for key in ("cpu_seconds", "steps_to_mark", "cpu_seconds_to_mark")
        ]
        return [name, summary(scores), ", ".join(f"{x:.1f}" for x in scores), *means]

    def cell(name: str, game: str) -> str:
        if not (run := results.get(str(Run(name, game, 0, {})))):
            return "not run"
        return f"{run['score']:.1f}" + (f" ± {run['error']:.1f}" if "error" in run else "")

    agents = table(
        ["Pong", "Score", "Each seed", "CPU seconds", f"Steps to {MARK}", f"CPU seconds to {MARK}"],
        *map(pong, ["joint", *BASELINES, "long"]),
    )
    games = table(
        ["Game", "Random", "`joint`, 1M steps", "Paper, 10M: joint", "DVRL"],
        *([game, cell("random", game), cell("joint", game), *map(str, x)] for game, x in PAPER.items()),
    )
    return f"{agents}\n\n{games}"


def main(
    out: Path = Path("runs/pixels"),
    record: Path = RECORD,
    only: tuple[str, ...] = ("",),
    table_only: bool = False,
) -> None:
    """Train and score whatever is not done yet, and print the tables.

    Args:
        out: Holds the run folders.
        record: The summaries of finished runs.
        only: Make the runs whose 'NAME | GAME | SEED' matches these regular expressions, in this order.
        table_only: Train nothing.
    """
    complete(record, plan, measure, out, () if table_only else only)
    print(tables(read(record)))


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
