"""Pictures of runs: `python -m particlerl.plot DIR ...`. Each function returns a Matplotlib figure.

A folder of seeds stands for all of its runs. `labels` name the lines or the panels, in the order in which
their runs first appear. `env` and `trust` are as for `evaluate`: a run on a function needs it again.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import tyro
from gymnasium.vector import SyncVectorEnv, VectorEnv
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from particlerl.agents import load
from particlerl.beliefs import ParticleFilter
from particlerl.cli import plain_errors
from particlerl.cloud import cloud
from particlerl.config import UsageError, flag
from particlerl.envs.make import EnvSource, envs_for, flicker_of
from particlerl.envs.mountain_hike import MountainHike, terrain_map
from particlerl.evaluate import evaluate, means_of, play, trial
from particlerl.figures import Look, draw_mean, finished, save
from particlerl.labels import Folders, grouped, renamed
from particlerl.nn.encoder import brightness
from particlerl.run.folder import runs_in

_AXIS_NAMES = {
    "step": "agent steps",
    "cpu_seconds": "CPU seconds",
    "discounted_return": "discounted return",
    "episode_length": "episode length",
    "info/is_success": "success rate",
    "eval_return": "return in evaluation",
    "eval_discounted_return": "discounted return in evaluation",
    "eval_info/is_success": "success rate in evaluation",
    "ess": "effective sample size",
    "bound": "SMC bound (nats a step)",
}
FILTER_METRICS = ("ess", "bound")  # of which an agent may have only one
FLICKER_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def curves(
    folders: Folders,
    metrics: Sequence[str] = ("return",),
    x: str = "step",
    *,
    labels: Sequence[str] = (),
    **look: Unpack[Look],
) -> Figure:
    """A panel for each of the logged `metrics`, against `x`. It imports nothing that the runs name.

    Runs that differ only in their seed share a line: mean ± standard error, over the range that all cover.
    """
    groups = {name: [run.read_metrics() for run in runs] for name, runs in grouped(folders).items()}
    known = {name for runs in groups.values() for run in runs for line in run for name in line}
    metrics = [metrics] if isinstance(metrics, str) else metrics
    logged, missing = (
        [x for x in metrics if x in known],
        [name for name in (*metrics, x) if name not in known],
    )
    if not logged or set(missing) - set(FILTER_METRICS):
        names = " or ".join(map(repr, missing))
        raise UsageError(
            f"none of these runs has logged {names}, but {', '.join(sorted(known)) or 'nothing'}"
        )
    figure = Figure(figsize=(6 * len(logged), 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(logged), squeeze=False)[0], logged, strict=True):
        for number, (name, runs) in enumerate(
            zip(renamed(list(groups), labels), groups.values(), strict=True)
        ):
            series = [np.array([(line[x], line[metric]) for line in run if metric in line]) for run in runs]
            if series := [points for points in series if len(points)]:
                grid = np.linspace(max(p[0, 0] for p in series), min(p[-1, 0] for p in series), 400)
                values = np.array([np.interp(grid, *points.T) for points in series])
                draw_mean(axes, grid, values, name if labels else _counted(name, len(series)), number)
        axes.set(xlabel=_AXIS_NAMES.get(x, x), ylabel=_AXIS_NAMES.get(metric, metric))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return finished(figure, **look)


def flicker(
    folders: Folders,
    levels: Sequence[float] = FLICKER_LEVELS,
    episodes: int = 64,
    *,
    metrics: Sequence[str] = ("return",),
    labels: Sequence[str] = (),
    env: EnvSource | None = None,
    trust: bool = False,
    **look: Unpack[Look],
) -> Figure:
    """The generalisation test: a row for each of the `metrics` at every level of flicker, and a column for
    each flicker of training."""
    columns: dict[float, list[Path]] = {}
    agents = {run.path: load(run.path, trust=trust) for run in runs_in(folders)}
    for folder, agent in agents.items():
        with closing(envs_for(agent.config, 1, env)) as envs:
            columns.setdefault(flicker_of(envs), []).append(folder)
    groups = {trained: grouped(columns[trained]) for trained in sorted(columns)}
    metrics = [metrics] if isinstance(metrics, str) else metrics
    names = list(dict.fromkeys(name for column in groups.values() for name in column))
    shown = renamed(names, labels)
    figure = Figure(figsize=(5 * len(columns), 4 * len(metrics)), layout="constrained")
    grid = figure.subplots(len(metrics), len(columns), sharey="row", squeeze=False)
    for panels, (trained, column) in zip(grid.T, groups.items(), strict=True):
        for name, runs in column.items():
            score = partial(evaluate, episodes=episodes, env=env)
            scores = [[means_of(score(agents[run.path], flicker=p)) for p in levels] for run in runs]
            label = shown[names.index(name)] if labels else _counted(name, len(runs))
            for axes, metric in zip(panels, metrics, strict=True):
                if not all(metric in means for seed in scores for means in seed):
                    raise UsageError(f"an evaluation gives no {metric!r}, but {', '.join(scores[0][0])}")
                values = np.array([[means[metric] for means in seed] for seed in scores])
                draw_mean(axes, np.array(levels), values, label, names.index(name))
        panels[0].set_title(f"trained with flicker {trained:g}")
        panels[-1].set_xlabel("flicker in the test")
    for axes, metric in zip(grid[:, 0], metrics, strict=True):
        axes.set_ylabel(_AXIS_NAMES.get(metric, metric))
    return finished(figure, **look)


def paths(
    folders: Folders,
    episodes: int = 8,
    seed: int = 0,
    *,
    labels: Sequence[str] = (),
    env: EnvSource | None = None,
    trust: bool = False,
) -> Figure:
    """The true paths of each run's agent on the MountainHike map."""
    folders = [run.path for run in runs_in(folders)]
    names = [path.resolve() for path in folders]
    titles = renamed(
        [f"{x.parent.name}/{x.name}" if x.name.startswith("seed-") else x.name for x in names], labels
    )
    figure = Figure(figsize=(4 * len(folders) + 1, 4), layout="constrained")
    panels = figure.subplots(1, len(folders), squeeze=False)[0]
    for axes, folder, title in zip(panels, folders, titles, strict=True):
        agent = load(folder, trust=trust)
        agent.config = agent.config.replace(workers=0)  # so that the true positions are in this process
        with trial(agent, episodes, seed, env) as stream:
            hikes = _hikes(stream.envs)
            if not all(isinstance(hike, MountainHike) for hike in hikes):
                raise UsageError(
                    f"paths are drawn for MountainHike, and {folder} trained on {agent.config.env}"
                )
            moments = takewhile(lambda _: not stream.episodes, play(agent, stream))
            track = np.array([np.concatenate([hike.position for hike in hikes]) for _ in moments])
        image = axes.imshow(terrain_map(), extent=(-1, 1, -1, 1), cmap="gray")
        axes.plot(track[..., 0], track[..., 1], linewidth=1)
        axes.scatter(*track[0].T, s=12, color="white", zorder=3)
        axes.set_title(title, parse_math=False)
        axes.set(xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    figure.colorbar(image, ax=panels, label="reward of the terrain")
    return figure


def frames(
    folder: str | Path,
    count: int = 8,
    skip: int = 40,
    seed: int = 0,
    *,
    env: EnvSource | None = None,
    trust: bool = False,
) -> Figure:
    """Consecutive frames as they were, as the agent saw them, and as its weighted particles imagine them."""
    agent = load(folder, trust=trust)
    belief = agent.network.belief
    if not isinstance(belief, ParticleFilter) or not agent.spaces.images:
        raise UsageError(f"{folder} has no model of frames: that takes joint or dvrl, on pixels")
    if skip < 0:
        raise UsageError(f"--skip must be at least 0, not {skip}")
    figure = Figure(figsize=(1.4 * count, 4.3), layout="constrained")
    grid = figure.subplots(3, count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    with trial(agent, 1, seed, env) as stream:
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


def _hikes(envs: VectorEnv) -> list[Any]:
    """The vector itself, or those of size 1 beneath its copies."""
    if not isinstance(envs := envs.unwrapped, SyncVectorEnv):
        return [envs]
    return [getattr(copy.unwrapped, "envs", None) for copy in envs.envs]


def _counted(name: str, seeds: int) -> str:
    return f"{name} ({seeds} seeds)" if seeds > 1 else name


def main(
    folders: tuple[Path, ...],
    /,
    kind: Literal["curves", "filter", "paths", "frames", "flicker", "cloud"] = "curves",
    x: Literal["step", "seconds", "cpu_seconds"] | None = None,
    out: Path | None = None,
    trust: bool = False,
    metrics: tuple[str, ...] = (),
    labels: tuple[str, ...] = (),
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    size: tuple[float, float] | None = None,
    skip: int | None = None,
) -> None:
    """Draw one picture of one or more runs.

    Args:
        folders: Run folders, or folders of seeds.
        kind: curves: the return, averaged over seeds. filter: the effective sample size and the SMC
            bound. paths: hikes on the MountainHike map. frames: one run's reconstructions.
            flicker: the return at each probability of a blank observation. cloud: the particles of one run
            of filter, beside the true state.
        x: The horizontal axis of curves and filter. By default the step.
        out: The picture's file, such as curves.pdf or curves.svg. By default KIND.png.
        trust: Import the modules that the runs name, which runs their code. curves and filter need none.
        metrics: What to draw in place of the return, such as discounted_return or eval_return.
        labels: A name for each line, or for each panel of paths, in the order in which they first appear.
        title: Above the panels.
        xlabel: The name of the horizontal axis.
        ylabel: The name of the vertical axis.
        xlim: The two ends of the horizontal axis.
        ylim: The two ends of the vertical axis.
        size: The width and the height of the picture, in inches.
        skip: The steps to play before the first of the frames.
    """
    look = {"title": title, "xlabel": xlabel, "ylabel": ylabel, "xlim": xlim, "ylim": ylim, "size": size}
    options: dict[str, Any] = {"x": x, "metrics": metrics, "labels": labels, "skip": skip} | look
    given = {name: value for name, value in options.items() if value not in (None, ())}
    kinds: dict[str, Callable[..., Figure]] = {
        "curves": curves,
        "filter": partial(curves, metrics=FILTER_METRICS),
        "paths": paths,
        "frames": frames,
        "flicker": flicker,
        "cloud": cloud,
    }
    with plain_errors():
        taken = inspect.signature(kinds[kind]).parameters
        if idle := [name for name in given if ("look" if name in look else name) not in taken]:
            raise UsageError(f"{flag(idle[0])} would change nothing in --kind {kind}")
        if not folders or ("folder" in taken and len(folders) > 1):
            raise UsageError("give one run folder" + ("" if "folder" in taken else " or more"))
        given |= {"trust": trust} if "trust" in taken else {}
        figure = kinds[kind](folders[0] if "folder" in taken else folders, **given)
        out = out or Path(kind)
        save(figure, out := out if out.suffix else Path(f"{out}.png"))
        print(out)


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.plot")
