"""Pretrained and other outside models, beside the runs. Intervals are over documents."""

from functools import partial

from minigpt.measure.evaluation import comparison
from minigpt.measure.evaluation.plots import compare_models
from minigpt.probe_registry import PROBES
from minigpt.report import plots
from minigpt.report.document import Element, Paragraph, Picture, Section, Table
from minigpt.runs.records import Json, ReportedModel
from minigpt.study.arms import Arm
from minigpt.support.tables import pivot


def side_by_side(models: list[ReportedModel], arms: list[Arm]) -> Section:
    def key(found: Json) -> tuple[str, str]:
        return found.get("text_hash") or found["data_hash"], found["protocol"]

    groups: dict[tuple[str, str], list[tuple[str, Json]]] = {}
    for name, found in ((m.name, found) for m in models for found in m.measurements if "protocol" in found):
        groups.setdefault(key(found), []).append((name, found))
    elements: list[Element] = []
    for place, theirs in groups.items():
        ours = [
            (arm.label + f", seed {next(iter(arm.runs))}" * (len(arm.runs) > 1), found)
            for arm in arms
            for found in arm.first.measurements
            if "protocol" in found and key(found) == place
        ]
        elements += _compared([*ours, *theirs])
        if arms and not ours:
            elements.append(
                Paragraph(
                    "No run was measured on this text in this way. Give their evaluations the same `data`."
                )
            )
    for name, found in ((m.name, found) for m in models for found in m.measurements if "probes" in found):
        elements += [
            _probed(name, found, probe) for probe in PROBES if found["probes"].get(probe, {}).get("rows")
        ]
    return Section("Models side by side", elements)


def _compared(named: list[tuple[str, Json]]) -> list[Element]:
    models, plain = [found for _, found in named], [name for name, _ in named]
    names = [
        name + f" ({plain[: at + 1].count(name)})" * (plain.count(name) > 1) for at, name in enumerate(plain)
    ]
    rows, first = comparison.side_by_side(models, names), models[-1]
    metric, title, form = (
        ("accuracy", "Accuracy", ".1%") if first["protocol"] == "task" else ("bpb", "Bits per byte", ".3f")
    )
    where = f"on {first['data']}, under {first['protocol']}, with 95% intervals over documents"
    elements: list[Element] = [Paragraph(comparison.conclusion(models, rows).replace("\n", " "))]
    elements += [Paragraph(f"Note: {note}.") for note in [comparison.caveat(models)] if note]
    if any(row[metric] is not None for row in rows):
        caption = f"Each model {where}. Values over 2.5 times the lowest are cut off."
        elements.append(Picture("models", caption, plots.as_svg(partial(compare_models, models, rows))))
    elements.append(Table(f"{title} {where}.", *comparison.columns(rows, metric, form)))
    if any(row.get("ratio") for row in rows):
        lengths = "; ".join(
            f"{found['training_length']:,} for {name}" for name, found in zip(names, models, strict=True)
        )
        caption = f"Perplexity relative to the model's own at 1×. In tokens, that is {lengths}."
        elements.append(Table(caption, *pivot(rows, "ratio", ".3f", "multiple", head="{:.3g}×".format)))
    return elements


def _probed(name: str, found: Json, probe: str) -> Table:
    entry = PROBES[probe]
    by_length = entry.by_length and entry.item
    rows = [
        row | {"label": row.get("label", name) + (f" at {row['length']:,}" if by_length else "")}
        for row in found["probes"][probe]["rows"]
    ]
    cells = pivot(rows, entry.headline, entry.form, entry.item or "length")
    return Table(f"{name}: {entry.title}. Measured on {found['data']}.", *cells)
