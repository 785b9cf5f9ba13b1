"""Several models' evaluations side by side: in `evaluate A B`, and in a report with pretrained models."""

from pathlib import PurePath
from typing import Any

from minigpt.evaluation.plan import label
from minigpt.figures import doubling_axis, legend, new_figure, plot_lines
from minigpt.tables import Row, change, grouped, pivot, shown

Results = dict[str, Any]


def short_names(sources: list[str]) -> list[str]:
    """As few of a path's last parts as tell the models apart."""
    for parts in (1, 2, 3):
        if len(set(names := ["/".join(PurePath(s).parts[-parts:]) for s in sources])) == len(names):
            return names
    return [f"{source} ({number})" for number, source in enumerate(sources, start=1)]


def side_by_side(models: list[Results], names: list[str]) -> list[Row]:
    """All rows, each with its `model`, its `label`, and its length as a `multiple` of 1×."""
    rows = []
    for found, name in zip(models, names, strict=True):
        is_alone = len(found["series"]) == 1 and found["series"][0]["scaling"] in ("none", "auto")
        for row in found["rows"]:
            scaling = label(row["scaling"], row["fixed_factor"], found["pos"])
            is_plain = scaling in (found["pos"], "unscaled") or (is_alone and row["scaling"] == "none")
            keys = {"model": name, "label": name if is_plain else f"{name} + {scaling}"}
            rows.append(keys | row | {"multiple": row["length"] / found["training_length"]})
    return rows


def across(rows: list[Row]) -> str:
    """Lengths are in tokens or in multiples of 1×, whichever lines the models up in fewer columns."""
    return min(("length", "multiple"), key=lambda key: len(grouped(rows, key)))


def columns(
    rows: list[Row], metric: str, form: str, interval: bool = True
) -> tuple[list[str], list[list[str]]]:
    form_of_length = "{:,}" if across(rows) == "length" else "{:.3g}×"
    header, cells = pivot(rows, metric, form, across(rows), head=form_of_length.format, interval=interval)
    return ["length →", *header[1:]], cells


def main_metric(models: list[Results]) -> tuple[str, str, str]:
    """Its key, its name and its format. Perplexity compares models only under one tokenizer."""
    if models[0]["protocol"] == "task":
        return "accuracy", "accuracy", ".1%"
    if len({found["tokenizer_hash"] for found in models}) == 1:
        return "ppl", "perplexity", ",.2f"
    return "bpb", "bits per byte", ".3f"


def share_a_text(models: list[Results]) -> bool:
    return any(
        len({found.get(key) or id(found) for found in models}) == 1 for key in ("data_hash", "text_hash")
    )


def caveat(models: list[Results]) -> str | None:
    if not share_a_text(models):
        return "each model has its own text, so only their ratios to 1× compare. Give them one with --data"
    keys = ("tokenizer_hash", "stride", "max_tokens")
    if len({(*map(found.get, keys), max(row["length"] for row in found["rows"])) for found in models}) > 1:
        return "the models differ in tokenizer or lengths, so each is scored on its own sample of the text"
    return None


def conclusion(models: list[Results], rows: list[Row]) -> str:
    """The best line at the longest length, and what length does to it and to the first."""
    metric, name, form = main_metric(models)
    if not (scored := [row for row in rows if row[metric] is not None]):
        return "Nothing could be measured. The notes below say why."
    key = across(rows) if len(models) > 1 else "length"

    def best_at(place: float) -> tuple[list[Row], Row, str]:
        there = [row for row in scored if row[key] == place]
        best = (max if metric == "accuracy" else min)(there, key=lambda row: row[metric])
        at = f"{place:,} tokens" if key == "length" else f"{place:.3g}× of each model's own length"
        at += f" ({place / models[0]['training_length']:.3g}×)" if len(models) == 1 else ""
        value = shown(best, metric, form, interval=False)
        if not share_a_text(models):
            return there, best, f"At {at}:"
        if len(there) == 1:
            return there, best, f"At {at}, the {name} of {best['label']} is {value}."
        return there, best, f"At {at}, {best['label']} has the best {name}: {value}."

    first, place = (pick(row[key] for row in scored) for pick in (min, max))
    last, best, sentence = best_at(place)
    lines = [best_at(first)[2]] * (len(models) > 1 and first != place and share_a_text(models)) + [sentence]
    for row in last if len(last) <= 3 else [best] + [last[0]] * (last[0] is not best):
        if row.get("ratio") and row["ratio"] != 1:
            is_unclear = row["ratio_low"] is not None and row["ratio_low"] <= 1 <= row["ratio_high"]
            doubt = ", which is within the noise" * is_unclear
            lines.append(f"With {row['label']}, perplexity is {change(row['ratio'])} than at 1×{doubt}.")
    return "\n".join(lines)


def draw(models: list[Results], rows: list[Row]) -> Any:
    metric, name, _ = main_metric(models)
    metrics = {metric: name} | (
        {"ratio": "perplexity relative to 1×"} if any(r.get("ratio") for r in rows) else {}
    )
    figure, panels = new_figure(len(metrics), width=4.6, height=3.9 + 0.12 * len(grouped(rows)))
    for axes, (key, title) in zip(panels, metrics.items(), strict=True):
        values = [row[key] for row in rows if row.get(key) is not None]
        top = min(max(values), 2.5 * min(values)) if key != "accuracy" else 1
        plot_lines(axes, rows, across(rows), key, ceiling=top)
        margin = 0.1 * (top - min(values)) + 1e-3
        axes.set(ylabel=title, ylim=(min(values) - margin, top + margin))
        doubling_axis(axes, "context (tokens)" if across(rows) == "length" else "context (multiples of 1×)")
    legend(figure, panels[0], loc="outside lower center", ncols=2)
    return figure
