"""The harm of switching off the rotation of RoPE's fast half of the pairs, or of its slow half."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from minigpt.measure.probes import pairs, recall
from minigpt.measure.probes.context import Findings, NotApplicable, ProbeContext
from minigpt.measure.scoring import held_out_examples, score_answers, validate
from minigpt.model.transformer import Transformer
from minigpt.positions.layout import Layout
from minigpt.positions.rope_scheme import Rope
from minigpt.support.figures import COLOURS, new_figure
from minigpt.support.tables import shown, table

METRICS = {
    "loss": ("loss (nats per token)", ".3f"),
    "local_order": ("adjacent swaps noticed", ".1%"),
    "local_margin": ("their margin (nats)", ".2f"),
    "far_recall": ("far recall (nats per token)", ".2f"),
    "accuracy": ("answers right", ".1%"),
}


class PartlyStill(Rope):
    """The still pairs keep their part in q·k, but no longer say where a token is."""

    def __init__(self, layout: Layout, still: slice) -> None:
        super().__init__(layout)
        self.still = still

    def per_pair(self, frequencies: np.ndarray, device: torch.device) -> torch.Tensor:
        turning = super().per_pair(frequencies, device)
        turning[self.still] = 0
        return turning


def measure(context: ProbeContext) -> Findings:
    model, layout = context.model, context.model.settings.layout
    if not model.scheme.takes_scalings or layout.rope.dim < 4:
        raise NotApplicable("it needs RoPE, with two pairs or more")
    if reason := context.why_impossible(context.inside):
        raise NotApplicable(reason)
    half = layout.rope.dim // 4
    choices = {"none": slice(0), "fast": slice(half), "slow": slice(half, None)}
    rows: list[dict[str, Any]] = [
        {"off": name} | _metrics(model.with_modules(scheme=PartlyStill(layout, still)), context)
        for name, still in choices.items()
    ]
    notes = []
    if rows[0].get("far_recall", np.inf) < recall.COPIES:
        notes.append("the intact model does not copy from so far back, so far recall shows nothing")
    return {"rows": rows, "notes": notes}


def _metrics(model: Transformer, context: ProbeContext) -> dict[str, Any]:
    length, data = context.inside, context.data
    if data.task:
        found = score_answers(model, context.tokenizer, held_out_examples(data.task, length))
        return _renamed(found, "accuracy", "accuracy") | {"loss": found["loss"]}
    metrics: dict[str, Any] = {
        "loss": validate(model, data.store, context.tokenizer, context.samples * length, data.start).loss
    }
    if adjacent := pairs.swapped_pairs(context, distance=1):
        found = pairs.preference(model, context, adjacent)
        metrics |= _renamed(found, "accuracy", "local_order") | {"local_margin": found["margin"]}
    for farthest in recall.trials(model, context, length, recall.default_distances(length))[-1:]:
        metrics |= _renamed(farthest.row(), "gain", "far_recall")
    return metrics


def _renamed(row: dict[str, Any], name: str, new: str) -> dict[str, Any]:
    return {new + end: row[name + end] for end in ("", "_low", "_high")}


def _measured(findings: Findings) -> dict[str, tuple[str, str]]:
    return {name: look for name, look in METRICS.items() if name in findings["rows"][0]}


def meaning(findings: Findings) -> str:
    intact, fast, slow = (row["loss"] for row in findings["rows"])
    return (
        f"Stopping the fast pairs changes the loss by {fast - intact:+.2f} nats per token, and the slow "
        f"pairs by {slow - intact:+.2f}. The larger the rise, the more the model relies on that rotation."
    )


def describe(findings: Findings) -> str:
    columns = _measured(findings)
    rows = [
        [r["off"], *(shown(r, name, form) for name, (_, form) in columns.items())] for r in findings["rows"]
    ]
    return table(["pairs switched off", *(title for title, _ in columns.values())], rows)


def draw(findings: Findings) -> Figure:
    columns, rows = _measured(findings), findings["rows"]
    figure, panels = new_figure(len(columns), width=3.2)
    for axes, (name, (title, form)) in zip(panels, columns.items(), strict=True):
        bars = axes.bar([row["off"] for row in rows], [row[name] for row in rows], color=COLOURS[:3])
        axes.bar_label(bars, [f"{row[name]:{form}}" for row in rows])
        axes.set(xlabel="pairs switched off", title=title)
        axes.set_ylim(top=max(axes.get_ylim()[1], recall.COPIES))  # so that noise stays small
    return figure
