"""Several models' evaluations side by side: in `evaluate A B`, and in a report with pretrained models."""

from pathlib import PurePath
from typing import Any

from minigpt.measure.plan import label
from minigpt.measure.statistics import Totals, behind_best
from minigpt.support.figures import doubling_axis, legend, new_figure, plot_lines
from minigpt.support.tables import Row, change, grouped, listing, pivot, shown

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
            if len(models) > 1:  # that was among one model's rows
                rows[-1]["behind_best"] = None
    return rows


def mark_best(rows: list[Row], totals: list[dict[str, Totals]], metric: str, key: str) -> None:
    """Set `behind_best` in each row, among those with the same `key`. Each row has its totals by metric."""
    measured = [{key: row[key], "row": row} | found for row, found in zip(rows, totals, strict=True) if found]
    for column in grouped(measured, key).values():
        for cell, is_behind in zip(column, behind_best([cell[metric] for cell in column]), strict=True):
            cell["row"]["behind_best"] = is_behind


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
    """The best lines at the longest length, and what length does to the best and to the first."""
    metric, _, _ = main_metric(models)
    scored = [row for row in rows if row[metric] is not None]
    if not scored:
        return "Nothing could be measured. The notes below say why."
    key = across(rows) if len(models) > 1 else "length"
    by_place = grouped(scored, key)
    last = by_place[max(by_place)]
    lines = [_ranking(models, last, key)]
    if len(models) > 1 and len(by_place) > 1 and share_a_text(models):
        lines.insert(0, _ranking(models, by_place[min(by_place)], key))
    if len(last) > 3:
        best = _best_first(last, metric)[0]
        last = [best] if best is last[0] else [best, last[0]]
    return "\n".join([*lines, *filter(None, map(_gains, last))])


def _ranking(models: list[Results], column: list[Row], key: str) -> str:
    """A sentence on one column of the table. It names a winner only where the intervals show one."""
    metric, name, form = main_metric(models)
    place = column[0][key]
    at = f"{place:,} tokens" if key == "length" else f"{place:.3g}× of each model's own length"
    if len(models) == 1:
        at += f" ({place / models[0]['training_length']:.3g}×)"
    if not share_a_text(models):
        return f"At {at}:"

    def value(row: Row) -> str:
        return shown(row, metric, form, interval=False)

    best, *others = _best_first(column, metric)
    if not others:
        return f"At {at}, the {name} of {best['label']} is {value(best)}."
    if any(row.get(f"{metric}_low") is None for row in column):
        ends = " to ".join(f"{value(row)} ({row['label']})" for row in (best, others[-1]))
        return f"At {at}, {name} runs from {ends}. One document gives no interval, and so no winner."
    tied = [best, *(row for row in others if not _is_behind(row, best, metric))]
    if len(tied) == 1:
        return f"At {at}, {best['label']} has the best {name}: {value(best)}."
    values = " to ".join(dict.fromkeys([value(best), value(tied[-1])]))
    return f"At {at}, {listing([row['label'] for row in tied])} tie in {name}, within the noise: {values}."


def _best_first(rows: list[Row], metric: str) -> list[Row]:
    return sorted(rows, key=lambda row: row[metric], reverse=metric == "accuracy")


def _is_behind(row: Row, best: Row, metric: str) -> bool:
    if row.get("behind_best") is not None:
        return row["behind_best"]
    # Results that were measured apart cannot be paired, so their own intervals must not overlap.
    # Within one model, those of the ratios to 1× are far narrower, since they are paired.
    if row.get("model") == best.get("model") and row.get("ratio_low") and best.get("ratio_low"):
        metric = "ratio"
    low, high = f"{metric}_low", f"{metric}_high"
    return row[low] > best[high] or row[high] < best[low]


def _gains(row: Row) -> str:
    """Past 1× every target has a full context, which is a gain for free. `window` shows its size."""
    changes = []
    for key, baseline in (("ratio", "at 1×"), ("versus_window", "under window")):
        if row.get(key) in (None, 1):
            continue
        changes.append(f"{change(row[key])} than {baseline}")
        if row[f"{key}_low"] is not None and row[f"{key}_low"] <= 1 <= row[f"{key}_high"]:
            changes[-1] += ", which is within the noise"
    if not changes:
        return ""
    return f"With {row['label']}, perplexity is {', and '.join(changes)}."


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
