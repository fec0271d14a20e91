"""Test the joint agent's claims on MountainHike: every comparison, with error bars over seeds.

    python bench/study.py

Run it again after an interruption and it goes on. Every arm gets the same tuning: each learning
rate is tried on a seed of its own, and the best one is run on the reported seeds. It writes
results.md and one picture a comparison into --out.
"""

import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from tqdm import tqdm

from particlerl.cli import plain_errors
from particlerl.evaluate import evaluate
from particlerl.plot import curves
from particlerl.train import train

TUNING_SEED = 100


class Arm(NamedTuple):
    agent: str = "joint"
    noise: float = 3.0
    changes: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return "-".join(
            [self.agent, f"noise={self.noise:g}", *(f"{key}={value}" for key, value in self.changes)]
        )


def ablation(key: str, value: Any, agent: str = "joint") -> Arm:
    return Arm(agent, changes=((key, value),))


COMPARISONS = {
    **{
        f"agents at noise {noise:g}": [Arm(agent, noise) for agent in ("joint", "dvrl", "dpfrl", "rnn")]
        for noise in (0.0, 1.5, 3.0)
    },
    "rewards in the filter": [
        Arm(),
        ablation("reward_in_filter", False),
        Arm("rnn"),
        ablation("reward_in_filter", False, "rnn"),
    ],
    "number of particles": [ablation("particles", 1), Arm(), ablation("particles", 16)],
    "prior policy": [Arm(), ablation("prior", "uniform"), ablation("prior_in_weights", True)],
}


class Run(NamedTuple):
    arm: Arm
    rate: float
    seed: int
    steps: int
    episodes: int
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / self.arm.name / f"steps={self.steps}-rate={self.rate:g}-seed={self.seed}"


def score(run: Run) -> float:
    """Train and evaluate one run, skipping whatever is already done."""
    torch.set_num_threads(1)
    settings = {"agent": run.arm.agent, "env_kwargs": {"noise": run.arm.noise}, **dict(run.arm.changes)}
    train(
        out=run.folder,
        resume=True,
        progress=False,
        learning_rate=run.rate,
        seed=run.seed,
        steps=run.steps,
        **settings,
    )
    saved = run.folder / f"score-{run.episodes}-episodes.json"
    if not saved.exists():
        partial = saved.with_suffix(".partial")
        partial.write_text(json.dumps(evaluate(run.folder, run.episodes)))
        partial.replace(saved)
    return json.loads(saved.read_text())["return_mean"]


def score_all(runs: list[Run], workers: int, stage: str) -> dict[Run, float]:
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        return dict(zip(runs, tqdm(pool.imap(score, runs), stage, len(runs)), strict=True))


def main(
    out: Path = Path("runs/study"),
    steps: int = 250_000,
    seeds: int = 3,
    rates: tuple[float, ...] = (1.5e-3, 3e-3, 6e-3),
    episodes: int = 1000,
    workers: int = 2,
) -> None:
    if seeds < 2:
        raise SystemExit("error bars need at least 2 seeds")
    arms = list(dict.fromkeys(arm for compared in COMPARISONS.values() for arm in compared))
    trials = [Run(arm, rate, TUNING_SEED, steps, episodes, out) for arm in arms for rate in rates]
    tuned = score_all(trials, workers, "tuning")
    best = {arm: max((run for run in trials if run.arm == arm), key=tuned.__getitem__) for arm in arms}
    finals = {arm: [best[arm]._replace(seed=seed) for seed in range(seeds)] for arm in arms}
    scores = score_all([run for runs in finals.values() for run in runs], workers, "seeds")

    lines = [
        f"Return after {steps:,} steps: mean ± standard error over {seeds} seeds, {episodes} episodes each."
    ]
    for title, compared in COMPARISONS.items():
        lines += ["", f"## {title.capitalize()}", "", "| Arm | Learning rate | Return |", "|---|---|---|"]
        for arm in compared:
            returns = [scores[run] for run in finals[arm]]
            error = statistics.stdev(returns) / seeds**0.5
            lines.append(
                f"| {arm.name} | {best[arm].rate:g} | {statistics.fmean(returns):.1f} ± {error:.1f} |"
            )
        figure = curves([run.folder for arm in compared for run in finals[arm]])
        figure.savefig(out / f"{title.replace(' ', '-')}.png", dpi=110)
    (out / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
