"""The report's plots, as SVG."""

import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from wcwidth import wcswidth

from minigpt.measure.statistics import COPYING_GAIN
from minigpt.report.lines import Line, rows_of
from minigpt.study.arms import Arm
from minigpt.support.figures import COLOURS, heat_maps, legend, new_figure, plot_lines, rendered
from minigpt.support.tables import Row, printable

BLUE, VERMILION, GREEN, PINK, ORANGE, SKY, BLACK = COLOURS
SCHEME_COLOURS = {
    "none": BLACK,
    "sinusoidal": ORANGE,
    "learned": PINK,
    "rope": BLUE,
    "alibi": GREEN,
    "t5": VERMILION,
    "fox": SKY,
}
# From Paul Tol's muted palette, which is also safe for colour-blind readers.
OTHER_COLOURS = ("#882255", "#999933", "#44AA99", "#332288", "#CC6677", "#117733", "#AA4499", "#888888")
SCALINGS = ("linear", "ntk", "yarn", "rerope+logn", "self-extend", "auto", "rerope", "dynamic")
DASHES, MARKERS = ("-", "--", ":", "-."), "os^Dv"
# The same results give the same bytes, and a dollar sign in a name is only a dollar sign.
SVG = {"svg.hashsalt": "minigpt", "svg.fonttype": "none", "text.parse_math": False, "font.size": 11}


def as_svg(draw: Callable[[], Figure]) -> str:
    with matplotlib.rc_context(SVG):  # type: ignore[arg-type]
        return rendered(draw(), format="svg", metadata={"Date": None, "Creator": None}).decode()


def styles(lines: list[Line], arms: list[Arm], colour_by: str) -> dict[str, dict[str, Any]]:
    """A scheme, a scaling or an axis's value has one colour in every plot. Dashes tell the rest apart."""
    values = [
        v
        for v in dict.fromkeys(arm.named[colour_by] for arm in arms)
        if colour_by != "pos" or v not in SCHEME_COLOURS
    ]
    palette = OTHER_COLOURS if colour_by == "pos" else (*COLOURS, *OTHER_COLOURS)
    others = list(
        dict.fromkeys(s for line in lines if (s := _scaling(line)) not in (*SCALINGS, "none", "window"))
    )
    used: Counter[str] = Counter()
    found = {}
    for line in lines:
        value, scaling = line.arm.named[colour_by], _scaling(line)
        if scaling in others:
            colour = (ORANGE, GREEN, VERMILION, PINK, BLACK)[others.index(scaling) % 5]
        elif scaling != "none" and (line.variant or colour_by in ("pos", "rope_scaling")):
            colour = SKY if scaling == "window" else OTHER_COLOURS[SCALINGS.index(scaling)]
        else:
            colour = palette[values.index(value) % len(palette)] if value in values else SCHEME_COLOURS[value]
        turn = used[colour]
        used[colour] += 1
        found[line.label] = {"color": colour, "linestyle": DASHES[turn % 4], "marker": MARKERS[turn % 5]}
    return found


def _scaling(line: Line) -> str:
    return line.variant.scaling if line.variant else line.arm["rope_scaling"]


def curves(
    rows: list[Row],
    looks: dict[str, dict[str, Any]],
    x: str,
    y: str,
    ceiling: float,
    trained: int | None,
    text: str,
) -> Figure:
    """A line that passes the ceiling leaves the plot, so the rest stay readable."""
    names = {name: name.replace(f", on {text}", "") for name in looks}  # the title names the text
    parts = {name: own.split(", ") for name, own in names.items()}
    shared = [part for part in next(iter(parts.values())) if all(part in own for own in parts.values())]
    short = {name: ", ".join(part for part in own if part not in shared) for name, own in parts.items()}
    if not all(short.values()) or len(set(short.values())) < len(short):
        shared, short = [], names
    widest = max(wcswidth(printable(name)) for name in short.values())
    columns = 3 if widest < 17 else 2 if widest < 30 else 1
    figure, [axes] = new_figure(width=6, height=3.9 + 0.25 * -(-len(looks) // columns) * -(-widest // 36))
    bottom, top = min(row["mean"] for row in rows), min(max(row["mean"] for row in rows), ceiling)
    rows = [row | {"label": short[row["label"]]} for row in rows]
    plot_lines(axes, rows, "place", "mean", {short[name]: look for name, look in looks.items()}, top)
    ends = [row[key] for row in rows for key in ("mean_low", "mean_high") if row.get(key) is not None]
    low, high = max(min([bottom, *ends]), 0.9 * bottom), min(max([top, *ends]), 1.1 * top)  # for the bands
    axes.set_ylim(low - 0.04 * (high - low) - 1e-3, high + 0.04 * (high - low) + 1e-3)
    axes.yaxis.set_major_locator(MaxNLocator(6))
    if y == "perplexity" and high > 3 * low:  # or the best lines would lie on one another
        axes.set(yscale="log", ylim=(0.95 * low, 1.05 * high))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.yaxis.set_minor_locator(NullLocator())
    if trained:
        axes.set_xscale("log", base=2)
        axes.axvline(trained, color="grey", linewidth=0.8)
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(textwrap.fill(", ".join([*shared, f"on {text}"]), 56), fontsize="medium")
    legend(figure, axes, loc="outside lower center", ncols=columns, fontsize=9.5, handlelength=3)
    return figure


def recall_map(line: Line, top: float) -> Figure:
    rows = [
        row | {"length": length, "distance": row["place"]}
        for length in line.seen("length")
        for row in rows_of([line], "item", "gain", length=length)
    ]
    unit = "nats per token easier with the plant"
    title = line.label.replace(line.arm.label, line.arm.label_on_its_text)
    return heat_maps({title: rows}, "mean", unit, shade=lambda gain: gain / max(1, top))


def trade_off(points: dict[str, tuple[float, float]], multiple: int) -> Figure:
    figure, [axes] = new_figure(width=6, height=4 + 0.12 * len(points))
    for number, (name, (ratio, gain)) in enumerate(points.items()):
        look: dict[str, Any] = {
            "color": COLOURS[number % 7],
            "marker": MARKERS[number // 7 % 5],
            "linestyle": "none",
        }
        axes.plot([ratio], [gain], label=name, markersize=8, alpha=0.85, **look)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.axhline(COPYING_GAIN, color="grey", linewidth=0.8)
    if max(ratio for ratio, _ in points.values()) > 4:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.set(xlabel=f"perplexity at {multiple}× relative to 1×", ylabel="far recall (nats per token)")
    legend(figure, axes, loc="outside lower center", ncols=2, fontsize=9.5)
    return figure
