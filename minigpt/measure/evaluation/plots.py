"""The plots of an evaluation. 1× is the training length, and a series is a scaling with its factor."""

from pathlib import PurePath
from typing import Any

import numpy as np

from minigpt.measure.evaluation.comparison import (
    Evaluations,
    Metric,
    across,
    labelled,
    main_metric,
    share_a_text,
)
from minigpt.support.figures import (
    GUIDE,
    against_length,
    as_png,
    colour_of,
    doubling_axis,
    heat_maps,
    line_figure,
)
from minigpt.support.tables import Row, grouped


def draw_all(results: dict[str, Any]) -> dict[str, bytes]:
    """Each plot that the results allow, by the name of its file. The main one comes first."""
    measured = [row for row in results["rows"] if row["ppl"]]
    if not measured:
        return {}
    main = "accuracy.png" if results["protocol"] == "task" else "perplexity.png"
    if "models" in results:
        return {main: as_png(compare_models(results["models"], results["rows"]))}
    title = named(results)
    images = {main: as_png(compare_models([results], labelled(results)), f"{title}, {results['protocol']}")}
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
    """The main metric against length, with a line for each model and series."""
    colours = [colour_of(model["pos"], row["scaling"]) for model in models for row in model["rows"]]
    rows = [row | {"colour": colour} for row, colour in zip(rows, colours, strict=True)]
    metric, x = main_metric(models), across(rows)
    if not share_a_text(models) and any(row.get("ratio") for row in rows):  # Only their ratios compare.
        metric = Metric("ratio", "perplexity relative to 1×", ".3f")
    own_lengths = {model["training_length"] for model in models}
    trained = None
    if x == "multiple":
        trained = 1
    elif len(own_lengths) == 1:
        trained = own_lengths.pop()
    figure = against_length(rows, x, metric.key, f"{metric.name}, with its 95% interval", trained)
    if metric.key == "accuracy":
        figure.axes[0].axhline(models[0]["chance"], **GUIDE)
    return figure


def _by_position(results: dict[str, Any]) -> Any:
    """The loss against the position in the longest windows, with a line for each series."""
    rows = [
        series
        | span
        | {
            "position": (span["start"] + span["stop"]) / 2,
            "colour": colour_of(results["pos"], series["scaling"]),
        }
        for series in labelled(results, "series")
        for span in series["loss_by_position"]
    ]
    figure, axes = line_figure(rows, "position", "loss", "loss (nats per token)")
    axes.axvline(results["training_length"], **GUIDE)
    doubling_axis(axes, "position in the longest windows")
    return figure


def _factor_grid(rows: list[Row]) -> Any:
    """For each scaling, a map of perplexity by length and factor."""
    lowest, highest = min(grouped(rows, "ppl")), max(grouped(rows, "ppl"))
    spread = max(np.log(highest / lowest), 0.3)  # so that mere noise stays pale

    def shade(ppl: float) -> float:
        return np.log(ppl / lowest) / spread

    return heat_maps(grouped(rows, "scaling"), "ppl", "perplexity", "length", "fixed_factor", ".3g", shade)
