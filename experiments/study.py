"""Test the joint agent's claims on MountainHike: every comparison, with error bars over seeds.

    python experiments/study.py

Run it again after an interruption and it goes on. Every agent gets the same tuning at each noise: each
learning rate is tried on a seed of its own, and the best one is run on the reported seeds. An ablation
keeps its agent's rate. It writes results.md and one picture a comparison into --out.
"""

from pathlib import Path
from typing import Any, NamedTuple

import tyro
from sweep import Job, scores, summary
from tqdm import tqdm

from particlerl.cli import plain_errors
from particlerl.plot import curves

TUNING_SEED = 100
SETTINGS = {
    "joint": {"particles": 8},  # as many as the other filters have
    "rnn": {"minibatches": 2, "head_size": 64},  # tuned on this task, as the defaults were for `joint`
}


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

    def job(self) -> Job:
        arm = self.arm
        settings = {"agent": arm.agent, "env_kwargs": {"noise": arm.noise}}
        settings |= SETTINGS.get(arm.agent, {}) | dict(arm.changes)
        settings |= {"learning_rate": self.rate, "seed": self.seed, "steps": self.steps, "progress": False}
        return Job(self.folder, settings, self.episodes)


def score_all(runs: list[Run], workers: int, stage: str) -> dict[Run, float]:
    results = scores([run.job() for run in runs], workers)
    return dict(zip(runs, tqdm(results, stage, len(runs)), strict=True))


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
    trials = [
        Run(arm, rate, TUNING_SEED, steps, episodes, out) for arm in arms if not arm.changes for rate in rates
    ]
    tuned = score_all(trials, workers, "tuning")
    best = {
        arm: max((run for run in trials if run.arm == arm._replace(changes=())), key=tuned.__getitem__)
        for arm in arms
    }
    finals = {arm: [best[arm]._replace(arm=arm, seed=seed) for seed in range(seeds)] for arm in arms}
    final = score_all([run for runs in finals.values() for run in runs], workers, "seeds")

    lines = [
        f"Return after {steps:,} steps: mean ± standard error over {seeds} seeds, {episodes} episodes each."
    ]
    for title, compared in COMPARISONS.items():
        lines += ["", f"## {title.capitalize()}", "", "| Arm | Learning rate | Return |", "|---|---|---|"]
        for arm in compared:
            lines.append(
                f"| {arm.name} | {best[arm].rate:g} | {summary([final[run] for run in finals[arm]])} |"
            )
        figure = curves([run.folder for arm in compared for run in finals[arm]])
        figure.savefig(out / f"{title.replace(' ', '-')}.png", dpi=110)
    (out / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
