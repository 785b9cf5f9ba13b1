"""One look for every plot. pyplot is never used, so no display is needed and no global state changes."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minigpt.support.tables import Row, grouped, printable

if TYPE_CHECKING:  # matplotlib is slow to import, and training needs it only at its end
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def new_figure(panels: int = 1, width: float = 7.0, height: float = 4.2) -> tuple[Figure, list[Axes]]:
    """A figure and its panels, of which up to four stand in a row. The sizes are one panel's, in inches."""
    from matplotlib.figure import Figure

    columns = min(panels, 4)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    for number in range(panels):
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        # When the colours run out, they come again with dashes.
        axes.set_prop_cycle(color=3 * COLOURS, linestyle=np.repeat(["-", "--", ":"], len(COLOURS)))
    return figure, figure.axes


def plot_lines(
    axes: Axes,
    rows: list[Row],
    x: str,
    y: str,
    styles: dict[str, Row] | None = None,
    ceiling: float = math.inf,
) -> None:
    """Draw a line for each label, with its interval as a band that ends where the line passes `ceiling`."""
    for label, line in grouped(rows).items():
        line.sort(key=lambda row: row[x])
        points = [[row.get(key) for key in (x, y, f"{y}_low", f"{y}_high")] for row in line]
        xs, ys, low, high = np.array(points, float).T  # None becomes NaN, which is not drawn
        style = styles[label] if styles else {"marker": "o"}
        [drawn] = axes.plot(xs, ys, markersize=4, label=label, **style)
        if len(xs) >= 12:
            drawn.set_markersize(0)
        in_sight: Any = ys <= ceiling
        in_sight[1:] |= ys[:-1] <= ceiling  # the band follows the line on its way out
        axes.fill_between(xs, low, high, where=in_sight, color=drawn.get_color(), alpha=0.13, linewidth=0)


def legend(place: Axes | Figure, axes: Axes, fontsize: str | float = "small", **look: Any) -> None:
    """Put the names of the lines of `axes` in `place`. A user's name may start with _, or hold a $."""
    # matplotlib calls a line that was given no label _child0, _child1 and so on.
    named = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    labels = [textwrap.fill(str(line.get_label()), 36, max_lines=4, placeholder="…") for line in named]
    for text in place.legend(named, labels, frameon=False, fontsize=fontsize, **look).get_texts():
        text.set_parse_math(False)


def doubling_axis(axes: Axes, name: str) -> None:
    """Give every doubling of x the same width."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.set_xlabel(name)


def heat_maps(
    maps: dict[str, list[Row]],
    metric: str,
    unit: str,
    across: str = "distance",
    down: str = "length",
    form: str = "z.2f",
    shade: Callable[[float], float] | None = None,
) -> Figure:
    """Draw a map of the metric for each title in `maps`, all on one scale. `unit` is the figure's title.

    `across` and `down` are the keys of the axes. `shade` turns a value into 0 for white, up to 1 for dark.
    """
    everything = [row for rows in maps.values() for row in rows]
    xs, ys = sorted(grouped(everything, across)), sorted(grouped(everything, down))
    top = max(1, *grouped(everything, metric))  # the metric's largest value, and at least 1
    figure, panels = new_figure(len(maps), 1.3 + 0.55 * len(xs), 1.3 + 0.4 * len(ys))
    for axes, (title, rows) in zip(panels, maps.items(), strict=True):
        grid = np.full((len(ys), len(xs)), math.nan)
        for row in rows:
            x, y = xs.index(row[across]), ys.index(row[down])
            grid[y, x] = shade(row[metric]) if shade else row[metric] / top
            ink = "white" if grid[y, x] > 0.6 else "black"
            axes.text(x, y, format(row[metric], form), ha="center", va="center", color=ink, fontsize="small")
        axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower", interpolation="none")
        for axis, key, ticks in ((axes.xaxis, across, xs), (axes.yaxis, down, ys)):
            axis.set_ticks(range(len(ticks)), [f"{tick:,.10g}" for tick in ticks], fontsize="small")
            axis.set_label_text(key.removeprefix("fixed_"))
        axes.set_title(title[:60], fontsize="medium", parse_math=False)
        axes.grid(False)
    figure.suptitle(unit.capitalize())
    return figure


def as_png(figure: Figure, title: str = "") -> bytes:
    """The figure as a PNG file. The title goes above any that the figure has."""
    if title:
        figure.suptitle(f"{title}\n{figure.get_suptitle()}".strip(), parse_math=False)
    return rendered(figure, format="png", dpi=130)


def rendered(figure: Figure, **options: Any) -> bytes:
    """The bytes that `savefig` writes with these options, once every text is safe to write."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name may be in any script
        figure.savefig(image, **options)
    return image.getvalue()
