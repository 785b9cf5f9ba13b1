"""The plots of an evaluation. 1× is the training length, and a series is a scaling with its factor."""

from pathlib import PurePath
from typing import Any

import numpy as np

from minigpt.measure.evaluation.comparison import Evaluations, across, as_multiple, labelled, main_metric
from minigpt.support.figures import as_png, doubling_axis, heat_maps, legend, new_figure, plot_lines
from minigpt.support.tables import Row, grouped

GUIDE: dict[str, Any] = {"color": "grey", "linewidth": 0.8}  # the look of a line to read the others against


def draw_all(results: dict[str, Any]) -> dict[str, bytes]:
    """Each plot that the results allow, by the name of its file. The main one comes first."""
    measured = [row for row in results["rows"] if row["ppl"]]
    if not measured:
        return {}
    main = "accuracy.png" if results["protocol"] == "task" else "perplexity.png"
    if "models" in results:
        return {main: as_png(compare_models(results["models"], results["rows"]))}
    title = named(results)
    images = {main: as_png(_against_length(results, measured), f"{title}, {results['protocol']}")}
    if results["protocol"] == "task":
        return images
    if any(series["loss_by_position"] for series in results["series"]):
        images["loss-by-position.png"] = as_png(_by_position(results), title)
    fixed = [row for row in measured if row["fixed_factor"]]
    if len(grouped(fixed, "fixed_factor")) > 1:
        images["factor-grid.png"] = as_png(_factor_grid(fixed), title)
    return images


def named(results: dict[str, Any]) -> str:
    """The model, as a plot's title names it."""
    return f"{'/'.join(PurePath(results['model']).parts[-2:])[-70:]}: {results['pos']} positions"


def compare_models(models: Evaluations, rows: list[Row]) -> Any:
    """The main metric of several models against length, and beside it their ratios to 1×."""
    metric = main_metric(models)
    titles = {metric.key: metric.name}
    if any(row.get("ratio") for row in rows):
        titles["ratio"] = "perplexity relative to 1×"
    unit = {"length": "tokens", "multiple": "multiples of 1×"}[across(rows)]
    figure, panels = new_figure(len(titles), width=4.6, height=3.9 + 0.12 * len(grouped(rows)))
    for axes, key in zip(panels, titles, strict=True):
        values = [row[key] for row in rows if row.get(key) is not None]
        bottom = min(values)
        top = min(max(values), 2.5 * bottom)  # a model that breaks down must not flatten the others
        if key == "accuracy":
            top = 1
        plot_lines(axes, rows, across(rows), key, ceiling=top)
        margin = 0.1 * (top - bottom) + 1e-3
        axes.set(ylabel=titles[key], ylim=(bottom - margin, top + margin))
        doubling_axis(axes, f"context ({unit})")
    legend(figure, panels[0], loc="outside lower center", ncols=2)
    return figure


def _against_length(results: dict[str, Any], measured: list[Row]) -> Any:
    """One model's main metric against length, with a line for each series."""
    metric = main_metric([results])
    figure, [axes] = new_figure(width=8)
    plot_lines(axes, labelled(results), "length", metric.key)
    if metric.key == "accuracy":
        axes.axhline(results["chance"], label="chance", **GUIDE)
    else:
        if results["baseline_ppl"]:
            axes.axhline(results["baseline_ppl"], label="1× baseline", **GUIDE)
        lowest, highest = _range_of_perplexity(measured)
        if highest > 10 * lowest:
            axes.set_yscale("log")
        # The band of two or three documents is wide enough to flatten the lines, so it may be cut off.
        axes.set_ylim(*np.clip(axes.get_ylim(), lowest / 1.5, highest * 1.5))
    doubling_axis(axes, "context (tokens)")
    lengths = list(grouped(results["rows"], "length"))
    axes.set_xticks(lengths, [f"{n:,}\n{as_multiple(n, results)}" for n in lengths])
    axes.set_ylabel(f"{metric.name}, with its 95% interval")
    legend(figure, axes, loc="outside right center")
    return figure


def _by_position(results: dict[str, Any]) -> Any:
    """The loss against the position in the longest windows, with a line for each series."""
    figure, [axes] = new_figure(width=8)
    rows = [
        span | {"label": series["label"], "position": (span["start"] + span["stop"]) / 2}
        for series in labelled(results, "series")
        for span in series["loss_by_position"]
    ]
    plot_lines(axes, rows, "position", "loss")
    axes.axvline(results["training_length"], label="training length", **GUIDE)
    doubling_axis(axes, "position in the window")
    axes.set(ylabel="loss (nats per token)", title="Loss in the longest windows")
    legend(figure, axes, loc="outside right center")
    return figure


def _factor_grid(rows: list[Row]) -> Any:
    """For each scaling, a map of perplexity by length and factor."""
    lowest, highest = _range_of_perplexity(rows)
    spread = max(np.log(highest / lowest), 0.3)  # so that mere noise stays pale

    def shade(ppl: float) -> float:
        return np.log(ppl / lowest) / spread

    return heat_maps(grouped(rows, "scaling"), "ppl", "perplexity", "length", "fixed_factor", ".3g", shade)


def _range_of_perplexity(rows: list[Row]) -> tuple[float, float]:
    values = [row["ppl"] for row in rows]
    return min(values), max(values)
