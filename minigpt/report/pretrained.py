"""Models that are not runs, such as pretrained ones. With no seeds, they are shown as in `evaluate`."""

from functools import partial

from minigpt.measure.evaluation import comparison
from minigpt.measure.evaluation.plots import compare_models
from minigpt.report.document import Element, Paragraph, Picture, Section, Table
from minigpt.report.findings import Findings
from minigpt.report.words import say
from minigpt.runs.records import Json
from minigpt.support.tables import pivot

Named = list[tuple[str, Json]]  # evaluations, each after the name of its model


def side_by_side(found: Findings) -> Section:
    """Set the models beside the first seed of each run that was evaluated on the same text."""
    theirs = [
        (found.renamed(model.name), each) for model in found.record.models for each in model.measurements
    ]
    ours = []
    if theirs:
        names = found.names(found.arms)
        for arm in found.arms:
            name = names[arm.number]
            if len(arm.runs) > 1:
                name += f", seed {next(iter(arm.runs))}"
            ours += [(name, each) for each in arm.first.measurements]

    elements: list[Element] = []
    runs = _by_text(ours)
    for place, models in _by_text(theirs).items():
        elements += _compared(found, runs.get(place, []) + models)
        if found.arms and place not in runs:
            elements.append(Paragraph(say("no_run_beside_them")))
    return Section("Models side by side", elements)


def _by_text(named: Named) -> dict[tuple[str, str], Named]:
    groups: dict[tuple[str, str], Named] = {}
    for name, each in named:
        if "protocol" in each:  # which a probe's results lack
            groups.setdefault((each.get("text_hash") or each["data_hash"], each["protocol"]), []).append(
                (name, each)
            )
    return groups


def _compared(found: Findings, named: Named) -> list[Element]:
    models, given = [each for _, each in named], [name for name, _ in named]
    names = list(given)
    for place, name in enumerate(given):
        if given.count(name) > 1:  # one model was evaluated several times
            names[place] += f" ({given[: place + 1].count(name)})"
    rows = [row | {"label": found.renamed(row["label"])} for row in comparison.side_by_side(models, names)]
    metric = comparison.main_metric(models)
    where = {"text": found.renamed(models[-1]["data"]), "protocol": models[-1]["protocol"]}
    caption = say("pretrained", metric=metric.name, **where)

    elements: list[Element] = [Paragraph(comparison.conclusion(models, rows).replace("\n", " "))]
    if caveat := comparison.caveat(models):
        elements.append(Paragraph(f"Note: {caveat}."))
    if any(row[metric.key] is not None for row in rows):
        elements.append(Picture("models", caption, partial(compare_models, models, rows)))
    if metric.key == "ppl":  # Bits per byte can be set beside the figures of other tokenizers too.
        metric = comparison.BITS_PER_BYTE
        caption = say("pretrained", metric=metric.name, **where)
    elements.append(Table(caption, *comparison.columns(rows, metric.key, metric.form)))
    if any(row.get("ratio") for row in rows):
        lengths = [
            f"{each['training_length']:,} for {name}" for name, each in zip(names, models, strict=True)
        ]
        cells = pivot(rows, "ratio", ".3f", "multiple", head="{:.3g}×".format)
        elements.append(Table(say("pretrained_ratios", lengths=lengths), *cells))
    return elements
