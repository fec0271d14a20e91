"""Pictures of runs: `python -m particlerl.plot DIR ...`. Each function returns a Matplotlib figure."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from particlerl.agents import configure, load
from particlerl.beliefs import ParticleFilter
from particlerl.beliefs.encoder import brightness
from particlerl.cli import plain_errors
from particlerl.config import Config, UsageError
from particlerl.envs.mountain_hike import MountainHike, terrain_map
from particlerl.evaluate import play, trial
from particlerl.runs import RunFolder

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
_NOT_COMPARED = {"seed", "device", "threads", "log_steps", "checkpoint_seconds"}


def curves(folders: Folders, metrics: Sequence[str] = ("return",), x: str = "step") -> Figure:
    """A panel for each metric. Runs that differ only in their seed share a line: mean ± standard error."""
    groups = _group(folders)
    figure = Figure(figsize=(6 * len(metrics), 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for colour, (label, runs) in enumerate(groups.items()):
            _draw_mean(axes, runs, x, metric, label, f"C{colour}")
        if not axes.lines:
            raise UsageError(f"none of these runs has logged {metric!r} yet")
        axes.set(xlabel=_AXIS_NAMES[x], ylabel=_AXIS_NAMES.get(metric, metric))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return figure


def paths(folders: Folders, episodes: int = 8, seed: int = 0) -> Figure:
    """The true paths of each run's agent on the MountainHike map."""
    figure = Figure(figsize=(4 * len(folders) + 1, 4), layout="constrained")
    panels = figure.subplots(1, len(folders), squeeze=False)[0]
    for axes, folder in zip(panels, folders, strict=True):
        agent = load(folder)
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


def frames(folder: str | Path, count: int = 8, skip: int = 60, seed: int = 0) -> Figure:
    """Consecutive frames as the agent saw them, above its particles' weighted reconstruction."""
    agent = load(folder)
    belief = agent.network.belief
    if not isinstance(belief, ParticleFilter) or not agent.spaces.images:
        raise UsageError(f"{folder} has no model of frames: that takes joint or dvrl, on pixels")
    figure = Figure(figsize=(1.4 * count, 3), layout="constrained")
    grid = figure.subplots(2, count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    with trial(agent, 1, seed) as stream:
        for column, moment in zip(grid.T, islice(play(agent, stream), skip, None), strict=False):
            means = belief.reconstruct(moment.inputs, moment.state, moment.draws)["image0"][0, 0]
            mixed = (moment.belief.log_weights[0, 0].exp()[:, None, None, None] * means).sum(0)
            for axes, image in zip(
                column, (brightness(moment.inputs.observation["image0"][0, 0]), mixed), strict=True
            ):
                pixels = image.permute(1, 2, 0).clamp(0, 1) if len(image) == 3 else image[-1]
                axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1)
    grid[0, 0].set_ylabel("observed")
    grid[1, 0].set_ylabel("reconstructed")
    return figure


def _group(folders: Folders) -> dict[str, list[Metrics]]:
    """The runs' metrics, under a label of the settings that tell their groups apart."""
    runs = [RunFolder(folder) for folder in folders]
    settings = [asdict(run.read_config()) for run in runs]
    varying = [
        name for name in asdict(Config()) if any(other[name] != settings[0][name] for other in settings)
    ]
    groups: dict[str, list[Metrics]] = {}
    for run, own in zip(runs, settings, strict=True):
        implied = asdict(configure(agent=own["agent"], preset=own["preset"])) | {"preset": Config.preset}
        named = [name for name in varying if name not in _NOT_COMPARED and own[name] != implied[name]]
        label = ", ".join([own["agent"], *(f"{name}={_show(own[name])}" for name in named)])
        groups.setdefault(label, []).append(run.read_metrics())
    return groups


def _show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _draw_mean(axes: Axes, runs: list[Metrics], x: str, metric: str, label: str, colour: str) -> None:
    """Over the range that every seed covers, so that the line never averages fewer than it says."""
    series = [np.array([(line[x], line[metric]) for line in run if metric in line]) for run in runs]
    if not (series := [points for points in series if len(points)]):
        return
    grid = np.linspace(max(points[0, 0] for points in series), min(points[-1, 0] for points in series), 400)
    values = np.array([np.interp(grid, *points.T) for points in series])
    mean = values.mean(0)
    axes.plot(grid, mean, color=colour, label=label + (f" ({len(series)} seeds)" if len(series) > 1 else ""))
    if len(series) > 1:
        error = values.std(0, ddof=1) / np.sqrt(len(series))
        axes.fill_between(grid, mean - error, mean + error, color=colour, alpha=0.25, linewidth=0)


def main(
    folders: tuple[Path, ...],
    /,
    kind: Literal["curves", "filter", "paths", "frames"] = "curves",
    x: Literal["step", "seconds", "cpu_seconds"] = "step",
    out: Path | None = None,
) -> None:
    """Draw one picture of one or more runs.

    Args:
        folders: Run folders.
        kind: curves: the return, averaged over seeds. filter: the effective sample size and the SMC
            bound. paths: hikes on the MountainHike map. frames: one run's reconstructions.
        x: The horizontal axis of curves and filter.
        out: The picture's file. By default KIND.png.
    """
    with plain_errors():
        if not folders or (kind == "frames" and len(folders) > 1):
            raise UsageError("give one run folder" + ("" if kind == "frames" else " or more"))
        figure = {
            "curves": lambda: curves(folders, x=x),
            "filter": lambda: curves(folders, ("ess", "bound"), x),
            "paths": lambda: paths(folders),
            "frames": lambda: frames(folders[0]),
        }[kind]()
        out = out or Path(f"{kind}.png")
        try:
            figure.savefig(out, dpi=110)
        except ValueError as error:
            raise UsageError(f"cannot write {out}: {error}") from error
        print(out)


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.plot")
