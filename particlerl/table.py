"""A table over runs, with intervals over seeds: `python -m particlerl.table DIR ...`, or `table(...)`."""

import csv
import io
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro

from particlerl.agents import load
from particlerl.cli import JsonObject, plain_errors
from particlerl.config import UsageError, flag
from particlerl.evaluate import evaluate, means_of
from particlerl.labels import Folders, grouped, renamed
from particlerl.run.folder import RunFolder

USUAL_METRICS = ("return", "discounted_return", "info/is_success", "eval_return", "eval_info/is_success")


class Estimate(NamedTuple):
    """A mean over seeds, and half the width of its 95% interval by Student's t. One seed gives none."""

    mean: float
    margin: float | None

    def __str__(self) -> str:
        if not self.margin:
            return f"{self.mean:.5g}" + ("" if self.margin is None else " ± 0")
        digits = max(0, 1 - math.floor(math.log10(self.margin)))  # two of the margin's
        return f"{self.mean:.{digits}f} ± {self.margin:.{digits}f}"


class Row(NamedTuple):
    """The runs that differ only in their seed."""

    label: str
    seeds: int
    steps: tuple[int, int]  # the least and the most that the scored agents have trained
    metrics: dict[str, Estimate]  # those that every seed has


class Table(NamedTuple):
    rows: list[Row]
    metrics: list[str]
    source: str  # of the figures, in words

    def markdown(self) -> str:
        lines = [
            ["Run", "Seeds", "Steps", *map(_escaped, self.metrics)],
            ["---", *["---:"] * (2 + len(self.metrics))],
        ]
        for label, seeds, steps, metrics in self.rows:
            reached = " to ".join(dict.fromkeys(f"{step:,}" for step in steps))
            lines.append(
                [_escaped(label), str(seeds), reached, *(str(metrics.get(x, "")) for x in self.metrics)]
            )
        caption = f"Mean over seeds ± half of its 95% interval, {self.source}."
        return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + f"\n{caption}\n"

    def csv(self) -> str:
        """Each metric has a mean, and the two ends of its interval."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        names = [_inert(f"{name}_{part}") for name in self.metrics for part in ("mean", "low", "high")]
        writer.writerow(["run", "seeds", "min_steps", "max_steps", *names])
        for label, seeds, steps, metrics in self.rows:
            cells: list[Any] = [_inert(label), seeds, *steps]
            for mean, margin in (metrics.get(name, (None, None)) for name in self.metrics):
                cells += (
                    [mean, None, None]
                    if mean is None or margin is None
                    else [mean, mean - margin, mean + margin]
                )
            writer.writerow(cells)
        return text.getvalue()


def table(
    folders: Folders,
    metrics: Sequence[str] = (),
    episodes: int | None = None,
    *,
    labels: Sequence[str] = (),
    best: bool = False,
    trust: bool = False,
    **evaluation: Any,
) -> Table:
    """A row for the runs that differ only in their seed.

    Args:
        folders: Run folders, or folders of seeds.
        metrics: The columns. By default the returns and the rate of success, where there are any.
        episodes: Score each run on this many fresh episodes. Otherwise the figures are the logged ones, at
            the last step that all seeds of a row have reached, and nothing is imported.
        labels: A name for each row, in the order in which they first appear.
        best: Score the best checkpoints instead of the last.
        trust: As for `load`.
        evaluation: Further keywords of `evaluate`, such as `env` for runs on a function.
    """
    if episodes is None and (idle := [*evaluation, *["best"] * best]):
        raise UsageError(f"{flag(idle[0])} would change nothing here: it needs --episodes")
    groups, rows = grouped(folders), []
    for label, runs in zip(renamed(list(groups), labels), groups.values(), strict=True):
        seeds = (
            _logged(runs)
            if episodes is None
            else [_scored(x, episodes, best, trust, evaluation) for x in runs]
        )
        steps = [int(seed["step"]) for seed in seeds]
        shared = [name for name in seeds[0] if all(name in seed for seed in seeds)]
        estimates = {name: estimate([seed[name] for seed in seeds]) for name in shared}
        rows.append(Row(label, len(runs), (min(steps), max(steps)), estimates))
    known = {name for row in rows for name in row.metrics}
    metrics = [metrics] if isinstance(metrics, str) else metrics
    if missing := [name for name in metrics if name not in known]:
        raise UsageError(f"these runs have no {missing[0]!r}, but {', '.join(sorted(known))}")
    source = "as logged in training" if episodes is None else f"on {episodes} fresh episodes of each"
    source += "'s best checkpoint" * best
    return Table(rows, list(metrics or [name for name in USUAL_METRICS if name in known]), source)


def estimate(values: Sequence[float]) -> Estimate:
    """With n values, the angle atan(t / sqrt(n - 1)) has a density in proportion to cos^(n - 2)."""
    if (count := len(values)) == 1:
        return Estimate(float(values[0]), None)
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos(edges[1:] - edges[1] / 2) ** (count - 2))
    quantile = math.sqrt(count - 1) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    return Estimate(float(np.mean(values)), quantile * float(np.std(values, ddof=1)) / math.sqrt(count))


def _logged(runs: list[RunFolder]) -> list[dict[str, float]]:
    """Each metric's latest value, up to the step of the seed that has come least far."""
    logs = [run.read_metrics() for run in runs]
    if empty := [run.path for run, lines in zip(runs, logs, strict=True) if not lines]:
        raise UsageError(f"{empty[0]} has logged nothing yet")
    reached = max(min(lines[-1]["step"] for lines in logs), *(lines[0]["step"] for lines in logs))
    return [
        {name: x for line in lines if line["step"] <= reached for name, x in line.items()} for lines in logs
    ]


def _scored(
    run: RunFolder, episodes: int, best: bool, trust: bool, options: dict[str, Any]
) -> dict[str, float]:
    score = evaluate(load(run.path, trust=trust, best=best), episodes, **options)
    return {"step": run.read_checkpoint(best)["step"]} | means_of(score)


def _escaped(text: str) -> str:
    """For a cell of Markdown. An underscore within a word is no markup."""
    return re.sub(r"([\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def main(
    folders: tuple[Path, ...],
    /,
    metrics: tuple[str, ...] = (),
    episodes: int | None = None,
    labels: tuple[str, ...] = (),
    format: Literal["markdown", "csv"] | None = None,
    out: Path | None = None,
    best: bool = False,
    greedy: bool = False,
    env_kwargs: JsonObject = None,
    trust: bool = False,
) -> None:
    """Print the mean of each group of seeds, with its 95% interval.

    Args:
        folders: Run folders, or folders of seeds.
        metrics: The columns. By default the returns and the rate of success, where there are any.
        episodes: Score each run on this many fresh episodes. By default the figures are the logged ones.
        labels: A name for each row, in the order in which they first appear.
        format: By default Markdown, unless --out ends in .csv.
        out: Write the table to this file instead.
        best: Score the checkpoints whose periodic evaluation was best.
        greedy: Take the policy's mean or likeliest action instead of sampling.
        env_kwargs: Arguments of the environment, laid over each run's own.
        trust: Import the modules that the runs name, which runs their code. Only --episodes needs any.
    """
    with plain_errors():
        given: Any = {name: x for name, x in {"greedy": greedy, "env_kwargs": env_kwargs}.items() if x}
        result = table(folders, metrics, episodes, labels=labels, best=best, trust=trust, **given)
        as_csv = format == "csv" if format else out and out.suffix.lower() == ".csv"
        text = result.csv() if as_csv else result.markdown()
        if out:
            out.write_text(text, encoding="utf-8")
        print(out or text.rstrip())


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.table")
