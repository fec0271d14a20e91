"""A picture of what the `filter` agent believes, beside what is true."""

from collections.abc import Callable
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from particlerl.agents import load
from particlerl.beliefs import ModelFilter
from particlerl.config import UsageError
from particlerl.envs.make import EnvSource
from particlerl.evaluate import play, trial
from particlerl.ops.paths import stack_steps
from particlerl.smc.trees import at, named_leaves

MAX_PANELS, BINS = 8, 128
_SHADES: dict[str, Any] = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1), "rasterized": True}


def cloud(
    folder: str | Path, steps: int = 200, seed: int = 0, *, env: EnvSource | None = None, trust: bool = False
) -> Figure:
    """The weighted particles at each of an episode's first `steps`, in up to 8 panels.

    Each number of the state has a panel, and each leaf of booleans has one for all of them. The true state
    is drawn if the environment is the model itself, or a built-in task whose own model the run's extends.
    """
    agent = load(folder, trust=trust)
    belief = agent.network.belief
    if not isinstance(belief, ModelFilter):
        raise UsageError(f"the particles of {folder} are no states of the task: that takes --agent filter")
    with trial(agent, 1, seed, env) as stream:
        task: Any = stream.envs.unwrapped
        known = hasattr(task, "own_model") and isinstance(belief.model, type(task.own_model()))
        moments = takewhile(lambda _: not stream.episodes, islice(play(agent, stream), steps))
        records = [(belief.hypotheses(x.belief.state), task.model_state() if known else ()) for x in moments]
    (states, weights), truth = at(stack_steps(records), (slice(None), 0))
    panels: list[tuple[str, Callable[[Axes], Any]]] = []
    for path, leaf, true in named_leaves(states, truth if known else states):
        values = leaf.numpy().reshape(*weights.shape, -1)  # [T, K, D]
        actual = true.numpy()[:, 0].reshape(len(values), -1) if known else None
        if values.dtype == bool:
            panels.append((f"state{path}", partial(_flags, values, weights.numpy(), actual)))
            continue
        for i in range(values.shape[-1]):
            draw = partial(
                _numbers, values[..., i], weights.numpy(), None if actual is None else actual[:, i]
            )
            panels.append((f"state{path}{f'[{i}]' if leaf.ndim > 2 else ''}", draw))
    del panels[MAX_PANELS:]
    figure = Figure(figsize=(7, 1.2 + 2.2 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, panel) in zip(column, panels, strict=True):
        shading = panel(axes)
        axes.set_ylabel(name, parse_math=False)
    column[-1].set_xlabel("step of the episode")
    column[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(shading, ax=column, label="weight of the particles")
    if known:
        figure.legend(column[0].lines, ["true state"], loc="outside upper right", frameon=False)
    return figure


def _numbers(values: np.ndarray, weights: np.ndarray, true: np.ndarray | None, axes: Axes) -> Any:
    """A histogram of `values` [T, K] at each step."""
    shown = np.append(values[weights > 1e-6], [] if true is None else true)
    edges = np.histogram_bin_edges(shown, BINS // 2)
    if values.dtype.kind != "f" and np.ptp(shown) < BINS:
        edges = np.arange(shown.min() - 1.5, shown.max() + 2)
    counts = [np.histogram(x, edges, weights=w)[0] for x, w in zip(values, weights, strict=True)]
    if true is not None:
        axes.plot(true, ".-", color="C3", linewidth=0.8, markersize=4)
    return axes.pcolormesh(np.arange(len(values) + 1) - 0.5, edges, np.transpose(counts), **_SHADES)


def _flags(values: np.ndarray, weights: np.ndarray, true: np.ndarray | None, axes: Axes) -> Any:
    """The probability of each of `values` [T, K, D], with a dot where it holds."""
    steps, _, count = values.shape
    if true is not None:
        axes.plot(*true.nonzero(), ".", color="C3", markersize=4)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    chances = np.einsum("tk,tkd->dt", weights, values)
    return axes.pcolormesh(np.arange(steps + 1) - 0.5, np.arange(count + 1) - 0.5, chances, **_SHADES)
