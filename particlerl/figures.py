"""Drawing means over seeds, and making a figure fit for print."""

import textwrap
from pathlib import Path
from typing import TypedDict, Unpack

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from particlerl.config import UsageError, flag

LEGEND_CHARACTERS = 11  # that fit an inch of its width


class Look(TypedDict, total=False):
    """What a caller may set of a figure with lines. Text is drawn as it is, never as mathematics."""

    title: str
    xlabel: str
    ylabel: str
    xlim: tuple[float, float]
    ylim: tuple[float, float]
    size: tuple[float, float]  # in inches, with the legend


def draw_mean(axes: Axes, x: np.ndarray, values: np.ndarray, label: str, number: int) -> None:
    """The mean of `values` [seeds, len(x)], in a band of one standard error. `number` picks the style."""
    mean, seeds = values.mean(0), len(values)
    marker = "o" if x[0] == x[-1] else ""  # a line of no length would not show
    colour, dashes = f"C{number}", ("-", "--", ":", "-.")[number // 10 % 4]  # there are ten colours
    axes.plot(x, mean, color=colour, linestyle=dashes, marker=marker, label=label)
    if seeds > 1:
        error = values.std(0, ddof=1) / np.sqrt(seeds)
        axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.25, linewidth=0)


def finished(figure: Figure, **look: Unpack[Look]) -> Figure:
    """Add the `look`, a grid, and one legend below the panels, for which the figure grows."""
    if unknown := look.keys() - Look.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    for name in {"xlim", "ylim", "size"} & look.keys():
        pair = np.array(look.get(name), float)
        if pair.shape != (2,) or not np.isfinite(pair).all() or (pair.min() <= 0 and name == "size"):
            raise UsageError(f"{flag(name)} must be two {'positive' if name == 'size' else 'finite'} numbers")
    size, title = look.pop("size", None), look.pop("title", None)
    if size:
        figure.set_size_inches(size)
    if title:
        figure.suptitle(title, parse_math=False)
    for axes in figure.axes:
        axes.set(**look)
        axes.grid(alpha=0.3)
        for axis in axes.xaxis, axes.yaxis:
            axis.label.set_parse_math(False)

    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    room = max(10, int(LEGEND_CHARACTERS * (figure.get_figwidth() - 0.5)))
    widths = [len(label) + 6 for label in lines]  # with the sample of its line
    columns = len(lines) if sum(widths) <= room else max(1, room // (max(widths) + 2))
    blanks = ["-"] * len(lines)  # a label that begins with an underscore would be left out
    legend = figure.legend(lines.values(), blanks, loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=textwrap.fill(label, room - 6, break_on_hyphens=False), parse_math=False)
    box = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    height = max(size[1], box.height + 1) if size else figure.get_figheight() + box.height
    figure.set_size_inches(max(figure.get_figwidth(), box.width + 0.1), height)
    return figure


def save(figure: Figure, path: str | Path) -> None:
    """In the format of the suffix. A PDF embeds TrueType fonts, since many publishers refuse Type 3."""
    try:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            figure.savefig(path, dpi=150)
    except ValueError as error:
        raise UsageError(f"cannot write {path}: {error}") from error
