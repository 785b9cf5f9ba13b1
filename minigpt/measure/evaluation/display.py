"""An evaluation's results as text, CSV and plots."""

import csv
import io
from pathlib import PurePath
from typing import Any

import numpy as np

from minigpt.measure.cost import describe_plan
from minigpt.measure.evaluation import comparison
from minigpt.measure.plan import label
from minigpt.positions.scalings import AUTO
from minigpt.support.figures import as_png, doubling_axis, heat_maps, legend, new_figure, plot_lines
from minigpt.support.pages import Displayed
from minigpt.support.tables import Row, grouped, inert, listing, shown, table

Results = dict[str, Any]
FILES = ("results.csv", "perplexity.png", "accuracy.png", "loss-by-position.png", "factor-grid.png")
RATIOS = {
    "ratio": ("longest / 1×", "a ratio of perplexities, with its 95% interval over documents"),
    "versus_window": ("longest / window", "the ratio to the model with all tokens over 1× back hidden"),
}


class Evaluation(Displayed):
    def summary(self, details: bool = False) -> str:
        if "plan" in self:
            return "\n\n".join(map(describe_plan, self.get("models", [self])))
        models = self.get("models", [self])
        rows = self["rows"]
        if "models" not in self:
            rows = [
                row | {"multiple": row["length"] / self["training_length"]} for row in _labelled(self, "rows")
            ]
        parts = [comparison.conclusion(models, rows), _main_table(models, rows)]
        parts += _details(self, rows) if details else []
        notes = [f"{'n/a' if row['ppl'] is None else 'Note'}: {row['note']}." for row in rows if row["note"]]
        more = [
            comparison.caveat(models),
            *(note for found in models for note in found["notes"]),
            *auto_notes(rows),
        ]
        notes += [f"Note: {note}." for note in more if note]
        notes += [f"JSON, CSV and plots: {self['folder']}"] if self["folder"] else []
        return "\n\n".join(filter(None, [*parts, *map(_heading, models), "\n".join(dict.fromkeys(notes))]))

    def _images(self) -> list[bytes | str]:
        return [image for name, image in files(self).items() if name in ("perplexity.png", "accuracy.png")]


def _main_table(models: list[Results], rows: list[Row]) -> str:
    metric, name, form = comparison.main_metric(models)
    header, cells = comparison.columns(rows, metric, form, interval=False)
    if len(models) == 1:
        header[1:] = [f"{n:,} ({_multiple(n, models[0])})" for n in sorted(grouped(rows, "length"))]
    title = f"Accuracy. Chance is {models[0]['chance']:.1%}" if metric == "accuracy" else name.capitalize()
    lines = [[row for row in line if row[metric] is not None] or line for line in grouped(rows).values()]
    legend = []
    key = comparison.across(rows)
    longest = max((row[key] for row in rows if row[metric] is not None), default=None)
    for ratio, (head, meaning) in RATIOS.items():
        if any(row.get(ratio) not in (None, 1) for row in rows):
            header.append(head)
            legend.append(f"{head} is {meaning}.")
            for cell, line in zip(cells, lines, strict=True):
                cell.append(shown(line[-1] if line[-1][key] == longest else {}, ratio, ".3f"))
    if len(models) == 1 and (far := max(row.get("far_tokens") or 0 for row in rows)):
        header += ["far targets", "the rest"]
        legend.append("The last columns are losses, from the shortest length to the longest.")
        legend.append(f"The {far:,} far targets repeat a trigram from over 1× back.")
        for cell, line in zip(cells, lines, strict=True):
            ends = [line[0], *line[1:][-1:]]
            cell += [" → ".join(shown(row, key, ".2f") for row in ends) for key in ("far_loss", "rest_loss")]
    return "\n".join([title, table(header, cells), *legend])


def _details(results: Results, rows: list[Row]) -> list[str]:
    tables = {
        "exact": ("Examples with every answer right", ".1%"),
        "bpb": ("Bits per byte", ".3f"),
        "ratio": ("Perplexity relative to the model's own at 1×", ".3f"),
        "versus_window": ("Perplexity relative to the model's under window, at the same length", ".3f"),
        "ppl_inside": ("Perplexity at 1× with each cell's scaling left on: its cost inside 1×", ",.2f"),
        "versus": ("Perplexity relative to the model's first scaling, paired by document", ".3f"),
    }
    parts = [
        f"{title}\n{table(*comparison.columns(rows, metric, form))}"
        for metric, (title, form) in tables.items()
        if any(row.get(metric) is not None for row in rows)
    ]
    if results.get("baseline_ppl"):
        series = _labelled(results, "series")
        cells = [[s["label"], _multiple(n, results) if (n := s["usable_length"]) else "none"] for s in series]
        parts.append("Usable length: perplexity stays within 5% of 1×\n" + table(["", "up to"], cells))
    return parts


def model_and_text(results: Results) -> str:
    precision = ", run in bf16" if results["precision"] == "bf16" else ""
    return (
        f"Model: {results['model']}, {results['pos']} positions, "
        f"trained at {results['training_length']:,} tokens{precision}\n"
        f"Text: {results['data']}"
    )


def named(results: Results) -> str:
    """For a plot's title."""
    return f"{'/'.join(PurePath(results['model']).parts[-2:])[-70:]}: {results['pos']} positions"


def auto_notes(rows: list[Row]) -> list[str]:
    notes = []
    for scaling, alike in grouped([row for row in rows if row.get("scaling") == AUTO], "resolved").items():
        lengths = [f"{length:,}" for length in sorted(grouped(alike, "length"))]
        notes.append(f"auto is {label(scaling, None)} at {listing(lengths)} tokens")
    return notes


def _heading(results: Results) -> str:
    def count(key: str) -> str:
        values = sorted({row[key] for row in results["rows"] if row[key]}) or [0]
        return f"{values[0]:,}" if len(values) == 1 else f"{values[0]:,} to {values[-1]:,}"

    if results["protocol"] == "task":
        answers = f"{count('tokens')} answers in each cell, from {count('examples')} unseen examples"
        return f"{model_and_text(results)}\n{answers}"
    stride = f", stride {results['stride'] or 'half the length'}" if results["protocol"] != "chunks" else ""
    documents = "1 document" if count("documents") == "1" else f"{count('documents')} documents"
    return (
        f"{model_and_text(results)}\n"
        f"Protocol: {results['protocol']}{stride}. {count('tokens')} targets in each cell, from {documents}"
    )


def _labelled(results: Results, key: str) -> list[Row]:
    return [
        row | {"label": label(row["scaling"], row["fixed_factor"], results["pos"])} for row in results[key]
    ]


def _multiple(length: float, results: Results) -> str:
    return f"{length / results['training_length']:.3g}×"


def files(results: Results) -> dict[str, bytes | str]:
    text, shared = io.StringIO(), {key: results[key] for key in ("pos", "protocol") if key in results}
    writer = csv.DictWriter(text, [*results["rows"][0], *shared], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in (row | shared).items()} for row in results["rows"])
    found: dict[str, bytes | str] = {"results.csv": text.getvalue()}
    if not any(row["ppl"] for row in results["rows"]):
        return found
    if "models" in results:
        plot = as_png(comparison.draw(results["models"], results["rows"]))
        return found | {"accuracy.png" if results["protocol"] == "task" else "perplexity.png": plot}
    if results["protocol"] == "task":
        return found | {"accuracy.png": _against_length(results, "accuracy")}
    found["perplexity.png"] = _against_length(results, "ppl")
    if any(series["loss_by_position"] for series in results["series"]):
        found["loss-by-position.png"] = _by_position(results)
    fixed = [row for row in results["rows"] if row["fixed_factor"] and row["ppl"]]
    if len(grouped(fixed, "fixed_factor")) > 1:
        low, high = np.log([min(row["ppl"] for row in fixed), max(row["ppl"] for row in fixed)])
        maps = heat_maps(
            grouped(fixed, "scaling"),
            *("ppl", "perplexity", "length", "fixed_factor", ".3g"),
            shade=lambda ppl: (np.log(ppl) - low) / max(high - low, 0.3),  # so that noise stays pale
        )
        found["factor-grid.png"] = as_png(maps, named(results))
    return found


def _against_length(results: Results, metric: str) -> bytes:
    figure, [axes] = new_figure(width=8)
    rows = _labelled(results, "rows")
    plot_lines(axes, rows, "length", metric)
    if metric == "accuracy":
        axes.axhline(results["chance"], color="grey", linewidth=0.8, label="chance")
    elif baseline := results["baseline_ppl"]:
        axes.axhline(baseline, color="grey", linewidth=0.8, label="1× baseline")
    measured = [row["ppl"] for row in rows if row["ppl"]]
    if metric == "ppl" and max(measured) > 10 * min(measured):
        axes.set_yscale("log")
    if metric == "ppl":  # the band of two or three documents is wide enough to flatten the lines
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(measured) / 1.5), min(high, max(measured) * 1.5))
    doubling_axis(axes, "context (tokens)")
    lengths = list(grouped(rows, "length"))
    axes.set_xticks(lengths, [f"{n:,}\n{_multiple(n, results)}" for n in lengths])
    axes.set_ylabel(f"{'perplexity' if metric == 'ppl' else metric}, with its 95% interval")
    legend(figure, axes, loc="outside right center")
    return as_png(figure, f"{named(results)}, {results['protocol']}")


def _by_position(results: Results) -> bytes:
    figure, [axes] = new_figure(width=8)
    rows = [
        part | {"label": series["label"], "position": (part["start"] + part["stop"]) / 2}
        for series in _labelled(results, "series")
        for part in series["loss_by_position"]
    ]
    plot_lines(axes, rows, "position", "loss")
    axes.axvline(results["training_length"], color="grey", linewidth=0.8, label="training length")
    doubling_axis(axes, "position in the window")
    axes.set(ylabel="loss (nats per token)", title="Loss in the longest windows")
    legend(figure, axes, loc="outside right center")
    return as_png(figure, named(results))
