"""The filter agent on six tasks: beside a tuned GRU, against K, and with a wrong noise to learn back. Then
whether learned particles gain from being hypotheses.

    python experiments/known_model.py

Run it again after an interruption and it goes on, or twice at once to use two cores. Finished runs are
summarised in known_model.json, and are not made again. After a change of the defaults, delete it and --out.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from record import Results, complete, read, table
from sweep import summary
from torch import Tensor, nn

from particlerl.agents.presets import FILTER
from particlerl.beliefs import ParticleFilter
from particlerl.cli import plain_errors
from particlerl.config import Config
from particlerl.envs.mountain_hike import Hike
from particlerl.evaluate import evaluate
from particlerl.run import host
from particlerl.run.folder import RunFolder
from particlerl.spaces import Spaces
from particlerl.train import train

RECORD = Path(__file__).with_suffix(".json")
SEEDS, TUNING_SEED = (0, 1, 2), 100
SHORT = 1_000_000  # steps of the runs that tune the GRU, vary K or learn the noise
COUNTS, LEARNED_COUNTS = (1, 8, 32, 256), (1, 8)


class Problem(NamedTuple):
    env: str
    kwargs: dict[str, Any]
    episodes: int  # fresh ones, for each score
    score: str = "discounted_return_mean"


PROBLEMS = {
    "LightDark": Problem("LightDark", {}, 16_384),
    "RockSample(7, 8)": Problem("RockSample", {}, 8192),
    "RockSample(11, 11)": Problem("RockSample", {"size": 11, "rocks": 11}, 8192),
    "MountainHike": Problem("MountainHike", {}, 2048, "return_mean"),
    "Tiger": Problem("Tiger", {}, 8192),
    "Heaven and Hell": Problem("HeavenHell", {}, 256),
}


class UnsureHike(Hike, nn.Module):
    """It starts out sure that the noise is 1, where it is 3."""

    def __init__(self) -> None:
        super().__init__()
        self.log_noise = nn.Parameter(torch.zeros(()))

    def observation(self, x: Tensor, action: Tensor | None = None) -> Any:
        return Hike(self.log_noise.exp()).observation(x)


class ThroughZ(ParticleFilter):
    """The joint agent's filter, in which observations and rewards reach h only through z."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__(spaces, config)
        share, start = self.cell.share, self.encoder.observation.size
        action_only = torch.zeros(self.encoder.size)
        action_only[start : start + self.settings.action_layer_size] = 1
        self.cell.share = lambda context: share(context * action_only.to(context))


# The GRU has the filter's learner, and takes the best of these on each task. The filter has one for all.
GRU = FILTER.base | {"agent": "rnn"}
FOR_BOXES = ("bounded_entropy", "std_speed")
GRU_TRIALS = {
    "a": {},
    "b": {"entropy_coef": 0.15, "num_envs": 256, "rollout": 32, "gae_lambda": 0.9},
    "c": {"entropy_coef": 0.02, "num_envs": 128, "learning_rate": 2e-3},
}
LEARNED = {
    "joint": {"particles": 8},
    "through z": {"particles": 8, "belief": ThroughZ, "summary": "moments"},
    "joint, K = 1": {"particles": 1},
}
LEARNED_PROBLEMS = ("MountainHike", "Tiger", "LightDark", "RockSample(7, 8)")


class Run(NamedTuple):
    name: str
    problem: str
    seed: int
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name} | {self.problem} | {self.seed}"


def plan(results: Results) -> Iterator[Run]:
    """The runs, the most telling first. Those of a tuned GRU follow from the `results` of its trials."""
    for seed in SEEDS:
        yield from (Run("filter", problem, seed, {"agent": "filter"}) for problem in PROBLEMS)
    for seed in SEEDS:
        for problem in PROBLEMS:
            base = {name: x for name, x in GRU.items() if problem == "MountainHike" or name not in FOR_BOXES}
            trials = [
                Run(f"rnn trial {name}", problem, TUNING_SEED, base | changes | {"steps": SHORT})
                for name, changes in GRU_TRIALS.items()
            ]
            yield from trials
            if all(str(trial) in results for trial in trials):
                best = max(trials, key=lambda trial: results[str(trial)]["score"])
                yield Run("rnn", problem, seed, best.settings | {"steps": GRU["steps"]})
    short = {"agent": "filter", "steps": SHORT}
    for seed in SEEDS:
        yield from (Run(f"K = {count}", "LightDark", seed, short | {"particles": count}) for count in COUNTS)
        yield Run("noise", "MountainHike", seed, short | {"model": UnsureHike})
    for problem in LEARNED_PROBLEMS:
        base = {"steps": 250_000}
        base |= {} if problem == "MountainHike" else {"entropy_coef": 0.15, "anneal_entropy": True}
        yield from (Run(name, problem, SEEDS[0], base | changes) for name, changes in LEARNED.items())
    for count in LEARNED_COUNTS:
        yield from (Run(f"learned K = {count}", "MountainHike", seed, {"particles": count}) for seed in SEEDS)


def measure(run: Run, folder: Path) -> dict[str, float]:
    problem = PROBLEMS[run.problem]
    settings = run.settings | {"env_kwargs": problem.kwargs, "seed": run.seed}
    train(f"particlerl/{problem.env}-v0", out=folder, resume=True, progress=sys.stderr.isatty(), **settings)
    is_shortened = "steps" in run.settings and run.settings["steps"] <= SHORT
    episodes = problem.episodes // (4 if is_shortened else 1)
    score, last = evaluate(folder, episodes, num_envs=512), RunFolder(folder).read_metrics()[-1]
    figures = {"score": score[problem.score], "cpu_seconds": last["cpu_seconds"]}
    if run.name == "noise":
        figures["noise"] = torch.tensor(last["model/log_noise"]).exp().item()
    return figures


def tables(results: Results) -> str:
    def each(name: str, problem: str, figure: str = "score") -> list[float]:
        return [x[figure] for seed in SEEDS if (x := results.get(str(Run(name, problem, seed, {}))))]

    def scores(name: str, problem: str) -> str:
        found = each(name, problem)
        listed = ", ".join(f"{x:.1f}" for x in found)
        return f"{summary(found)} ({listed})" if len(found) > 1 else listed or "not run"

    def seconds(name: str, problem: str) -> str:
        return f"{statistics.fmean(found):.0f}" if (found := each(name, problem, "cpu_seconds")) else ""

    noises = ", ".join(f"{x:.2f}" for x in each("noise", "MountainHike", "noise")) or "not run"
    parts = [
        table(
            ["Task", "`filter`", "CPU seconds", "`rnn`", "CPU seconds"],
            *([x, *(f(name, x) for name in ("filter", "rnn") for f in (scores, seconds))] for x in PROBLEMS),
        ),
        table(["K", *map(str, COUNTS)], ["LightDark", *(scores(f"K = {k}", "LightDark") for k in COUNTS)]),
        f"The noise of MountainHike, learned from 1 where it is 3: {noises}",
        table(["Task", *LEARNED], *([x, *(scores(name, x) for name in LEARNED)] for x in LEARNED_PROBLEMS)),
        table(
            ["`joint` on MountainHike", "Return", "CPU seconds"],
            *(
                [f"K = {k}", *(f(f"learned K = {k}", "MountainHike") for f in (scores, seconds))]
                for k in LEARNED_COUNTS
            ),
        ),
    ]
    return "\n\n".join(parts)


def main(
    out: Path = Path("runs/known_model"),
    record: Path = RECORD,
    only: tuple[str, ...] = ("",),
    table_only: bool = False,
) -> None:
    """Train and score whatever is not done yet, and print the tables.

    Args:
        out: Holds the run folders.
        record: The summaries of finished runs.
        only: Make the runs whose 'NAME | TASK | SEED' matches these regular expressions, in this order.
        table_only: Train nothing.
    """
    host.retain_memory()
    torch.set_num_threads(1)
    complete(record, plan, measure, out, () if table_only else only)
    print(tables(read(record)))


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
