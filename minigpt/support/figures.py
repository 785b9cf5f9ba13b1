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

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def new_figure(
    panels: int = 1, width: float = 7.0, height: float = 4.2, columns: int | None = None
) -> tuple[Figure, list[Axes]]:
    """The sizes are those of one panel, in inches."""
    from matplotlib.figure import Figure

    columns = min(panels, columns or panels)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, all_axes


def message_figure(text: str) -> Figure:
    """In place of a plot that would show only noise."""
    figure, [axes] = new_figure(height=1.6)
    axes.set_axis_off()
    axes.text(0.5, 0.5, textwrap.fill(text, 70), ha="center", va="center")
    return figure


def plot_lines(
    axes: Axes,
    rows: list[Row],
    x: str,
    y: str,
    styles: dict[str, dict[str, Any]] | None = None,
    ceiling: float = math.inf,
) -> None:
    """One line for each label, with its interval as a band that ends where the line passes `ceiling`."""
    for index, (name, line) in enumerate(grouped(rows).items()):
        lap, colour = divmod(index, len(COLOURS))
        usual = {"color": COLOURS[colour], "linestyle": ("-", "--", ":")[lap % 3], "marker": "o"}
        style, line = styles[name] if styles else usual, sorted(line, key=lambda row: row[x])
        xs, ys, low, high = (
            np.array([r.get(k) for r in line], float) for k in (x, y, f"{y}_low", f"{y}_high")
        )
        axes.plot(xs, ys, markersize=4 if len(xs) < 12 else 0, label=name, **style)
        in_sight = (ys <= ceiling) | (np.append(np.inf, ys)[:-1] <= ceiling)
        axes.fill_between(
            xs, low, high, where=in_sight.tolist(), color=style["color"], alpha=0.13, linewidth=0
        )


def legend(place: Axes | Figure, axes: Axes, **look: Any) -> None:
    named = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    labels = [textwrap.fill(str(line.get_label()), 36, max_lines=4, placeholder="…") for line in named]
    look.setdefault("fontsize", "small")
    for text in place.legend(named, labels, frameon=False, **look).get_texts():
        text.set_parse_math(False)


def doubling_axis(axes: Axes, name: str) -> None:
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
    """One map of the metric for each title, all on one scale. `shade` is 0 for white and 1 for dark."""
    everything = [row for rows in maps.values() for row in rows]
    ys, xs = (sorted(grouped(everything, key)) for key in (down, across))
    top = max(1.0, *(row[metric] for row in everything))
    figure, panels = new_figure(len(maps), 1.3 + 0.55 * len(xs), 1.3 + 0.4 * len(ys), columns=3)
    for axes, (title, rows) in zip(panels, maps.items(), strict=True):
        grid = np.full((len(ys), len(xs)), math.nan)
        for row in rows:
            x, y = xs.index(row[across]), ys.index(row[down])
            grid[y, x] = shade(row[metric]) if shade else row[metric] / top
            ink = "white" if grid[y, x] > 0.6 else "black"
            axes.text(x, y, f"{row[metric]:{form}}", ha="center", va="center", color=ink, fontsize="small")
        axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower", interpolation="none")
        for axis, key, ticks in ((axes.xaxis, across, xs), (axes.yaxis, down, ys)):
            axis.set_ticks(range(len(ticks)), [f"{tick:,.10g}" for tick in ticks], fontsize="small")
            axis.set_label_text(key.removeprefix("fixed_"))
        axes.set_title(title[:60], fontsize="medium", parse_math=False)
        axes.grid(False)
    figure.suptitle(unit.capitalize())
    return figure


def as_png(figure: Figure, title: str = "") -> bytes:
    if title:
        figure.suptitle("\n".join(filter(None, [title, figure.get_suptitle()])), parse_math=False, wrap=False)
    return rendered(figure, format="png", dpi=130)


def rendered(figure: Figure, **how: Any) -> bytes:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name may be in any script
        figure.savefig(image := io.BytesIO(), **how)
    return image.getvalue()
