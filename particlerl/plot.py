"""Pictures of runs: `python -m particlerl.plot DIR ...`. Each function returns a Matplotlib figure."""

import sys
import textwrap
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from particlerl.agents import load
from particlerl.beliefs import ParticleFilter
from particlerl.cli import plain_errors
from particlerl.config import UsageError
from particlerl.envs.make import envs_for, flicker_of
from particlerl.envs.mountain_hike import MountainHike, terrain_map
from particlerl.evaluate import evaluate, play, trial
from particlerl.labels import grouped
from particlerl.nn.encoder import brightness

Folders = Sequence[str | Path]
Metrics = list[dict[str, float]]

_AXIS_NAMES = {
    "step": "agent steps",
    "seconds": "seconds",
    "cpu_seconds": "CPU seconds",
    "return": "return",
    "ess": "effective sample size",
    "bound": "SMC bound (nats a step)",
}
FLICKER_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEGEND_CHARACTERS = 11  # that fit an inch of its width


def curves(folders: Folders, metrics: Sequence[str] = ("return",), x: str = "step") -> Figure:
    """A panel for each of the metrics that any run has logged.

    Runs that differ only in their seed share a line: mean ± standard error.
    """
    groups = {label: [run.read_metrics() for run in runs] for label, runs in grouped(folders).items()}
    lines = [line for runs in groups.values() for run in runs for line in run]
    logged = [metric for metric in metrics if any(metric in line for line in lines)]
    if not logged:
        raise UsageError(f"none of these runs has logged {' or '.join(map(repr, metrics))}")
    figure = Figure(figsize=(6 * len(logged), 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(logged), squeeze=False)[0], logged, strict=True):
        for number, (label, runs) in enumerate(groups.items()):
            _draw_curve(axes, runs, x, metric, label, number)
        axes.set(xlabel=_AXIS_NAMES[x], ylabel=_AXIS_NAMES.get(metric, metric))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _finished(figure)


def flicker(
    folders: Folders, levels: Sequence[float] = FLICKER_LEVELS, episodes: int = 64, *, trust: bool = False
) -> Figure:
    """The generalisation test: the return at every flicker, with a panel for each flicker of training."""
    panels: dict[float, list[str | Path]] = {}
    agents = {Path(folder): load(folder, trust=trust) for folder in folders}
    for folder, agent in agents.items():
        with closing(envs_for(agent.config, 1)) as envs:
            panels.setdefault(flicker_of(envs), []).append(folder)
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    numbers: dict[str, int] = {}
    for axes, trained in zip(row, sorted(panels), strict=True):
        for label, runs in grouped(panels[trained]).items():
            scores = [[evaluate(agents[run.path], episodes, flicker=p) for p in levels] for run in runs]
            returns = np.array([[score["return_mean"] for score in seed] for seed in scores])
            _draw_mean(axes, np.array(levels), returns, label, numbers.setdefault(label, len(numbers)))
        axes.set(title=f"trained with flicker {trained:g}", xlabel="flicker in the test")
    row[0].set_ylabel("return")
    return _finished(figure)


def paths(folders: Folders, episodes: int = 8, seed: int = 0, *, trust: bool = False) -> Figure:
    """The true paths of each run's agent on the MountainHike map."""
    figure = Figure(figsize=(4 * len(folders) + 1, 4), layout="constrained")
    panels = figure.subplots(1, len(folders), squeeze=False)[0]
    for axes, folder in zip(panels, folders, strict=True):
        agent = load(folder, trust=trust)
        with trial(agent, episodes, seed) as stream:
            hike = stream.envs.unwrapped
            if not isinstance(hike, MountainHike):
                raise UsageError(
                    f"paths are drawn for MountainHike, and {folder} trained on {agent.config.env}"
                )
            track = np.array(
                [hike.position.copy() for _ in islice(play(agent, stream), int(hike.max_episode_steps))]
            )
        image = axes.imshow(terrain_map(), extent=(-1, 1, -1, 1), cmap="gray")
        axes.plot(track[..., 0], track[..., 1], linewidth=1)
        axes.scatter(*track[0].T, s=12, color="white", zorder=3)
        axes.set_title(Path(folder).resolve().name, parse_math=False)
        axes.set(xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    figure.colorbar(image, ax=panels, label="reward of the terrain")
    return figure


def frames(
    folder: str | Path, count: int = 8, skip: int = 60, seed: int = 0, *, trust: bool = False
) -> Figure:
    """Consecutive frames as they were, as the agent saw them, and as its weighted particles imagine them."""
    agent = load(folder, trust=trust)
    belief = agent.network.belief
    if not isinstance(belief, ParticleFilter) or not agent.spaces.images:
        raise UsageError(f"{folder} has no model of frames: that takes joint or dvrl, on pixels")
    figure = Figure(figsize=(1.4 * count, 4.3), layout="constrained")
    grid = figure.subplots(3, count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    with trial(agent, 1, seed) as stream:
        for column, moment in zip(grid.T, islice(play(agent, stream), skip, None), strict=False):
            means = belief.reconstruct(moment.inputs, moment.state, moment.draws)["image0"][0, 0]
            mixed = (moment.belief.log_weights[0, 0].exp()[:, None, None, None] * means).sum(0)
            true, seen = (
                brightness(x["image0"][0, 0]) for x in (stream.unhidden(), moment.inputs.observation)
            )
            for axes, image in zip(column, (true, seen, mixed), strict=True):
                pixels = image.permute(1, 2, 0).clamp(0, 1) if len(image) == 3 else image[-1]
                axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1)
    model = "model's foreground" if agent.config.foreground else "reconstructed"
    for axes, label in zip(grid[:, 0], ("true", "observed", model), strict=True):
        axes.set_ylabel(label)
    return figure


def _draw_curve(axes: Axes, runs: list[Metrics], x: str, metric: str, label: str, number: int) -> None:
    """Over the range that every seed covers, so that the line never averages fewer than it says."""
    series = [np.array([(line[x], line[metric]) for line in run if metric in line]) for run in runs]
    if not (series := [points for points in series if len(points)]):
        return
    grid = np.linspace(max(points[0, 0] for points in series), min(points[-1, 0] for points in series), 400)
    _draw_mean(axes, grid, np.array([np.interp(grid, *points.T) for points in series]), label, number)


def _draw_mean(axes: Axes, x: np.ndarray, values: np.ndarray, label: str, number: int) -> None:
    """The mean of `values` [seeds, len(x)], in a band of one standard error."""
    mean, seeds = values.mean(0), len(values)
    marker = "o" if x[0] == x[-1] else ""  # a line of no length would not show
    colour, dashes = f"C{number}", ("-", "--", ":", "-.")[number // 10 % 4]  # there are ten colours
    label += f" ({seeds} seeds)" if seeds > 1 else ""
    axes.plot(x, mean, color=colour, linestyle=dashes, marker=marker, label=label)
    if seeds > 1:
        error = values.std(0, ddof=1) / np.sqrt(seeds)
        axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.25, linewidth=0)


def _finished(figure: Figure) -> Figure:
    """Add a grid, and one legend below the panels, for which the figure grows."""
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    room = int(LEGEND_CHARACTERS * (figure.get_figwidth() - 1))
    labels = [textwrap.fill(str(label), room, break_on_hyphens=False) for label in lines]
    columns = max(1, room // (max(len(str(label)) for label in lines) + 8))
    legend = figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    box = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    figure.set_size_inches(max(figure.get_figwidth(), box.width + 0.3), figure.get_figheight() + box.height)
    return figure


def main(
    folders: tuple[Path, ...],
    /,
    kind: Literal["curves", "filter", "paths", "frames", "flicker"] = "curves",
    x: Literal["step", "seconds", "cpu_seconds"] = "step",
    out: Path | None = None,
    trust: bool = False,
) -> None:
    """Draw one picture of one or more runs.

    Args:
        folders: Run folders.
        kind: curves: the return, averaged over seeds. filter: the effective sample size and the SMC
            bound. paths: hikes on the MountainHike map. frames: one run's reconstructions.
            flicker: the return at each probability of a blank observation.
        x: The horizontal axis of curves and filter.
        out: The picture's file. By default KIND.png.
        trust: Import the modules that the runs name, which runs their code. curves and filter need none.
    """
    with plain_errors():
        if not folders or (kind == "frames" and len(folders) > 1):
            raise UsageError("give one run folder" + ("" if kind == "frames" else " or more"))
        figure = {
            "curves": lambda: curves(folders, x=x),
            "filter": lambda: curves(folders, ("ess", "bound"), x),
            "paths": lambda: paths(folders, trust=trust),
            "frames": lambda: frames(folders[0], trust=trust),
            "flicker": lambda: flicker(folders, trust=trust),
        }[kind]()
        out = out or Path(kind)
        out = out if out.suffix else Path(f"{out}.png")
        try:
            figure.savefig(out, dpi=110)
        except ValueError as error:
            raise UsageError(f"cannot write {out}: {error}") from error
        print(out)


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.plot")
