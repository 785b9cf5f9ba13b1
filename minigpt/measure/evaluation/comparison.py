"""Evaluations side by side, and the conclusion that they allow: for `evaluate`, and for a report.

A row holds the metrics of one model under one scaling at one length, and docs/evaluation.md lists its keys.
A column is the rows of one length. 1× is a model's training length.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from minigpt.measure.plan import label
from minigpt.measure.statistics import Totals, behind_best
from minigpt.support.tables import Row, change, grouped, listing, number, pivot, shown

Evaluations = Sequence[dict[str, Any]]  # the results of each model


class Metric(NamedTuple):
    """A metric, and how it is shown."""

    key: str  # in a row
    name: str  # in a sentence
    form: str  # the format of its numbers


BITS_PER_BYTE = Metric("bpb", "bits per byte", ".3f")
# The columns that follow the lengths in the main table: the key, the heading and the meaning of each.
RATIOS = [
    ("ratio", "longest / 1×", "a ratio of perplexities, with its 95% interval over {units}"),
    ("versus_window", "longest / window", "the ratio to the model with all tokens over 1× back hidden"),
]


def main_metric(models: Evaluations) -> Metric:
    """The metric of the main table. Perplexity compares models only under one tokenizer."""
    if models[0]["protocol"] == "task":
        return Metric("accuracy", "accuracy", ".1%")
    if _agree(models, "tokenizer_hash"):
        return Metric("ppl", "perplexity", ",.2f")
    return BITS_PER_BYTE


def _agree(models: Evaluations, *keys: str) -> bool:
    return all(model.get(key) == models[0].get(key) for model in models for key in keys)


def share_a_text(models: Evaluations) -> bool:
    """Whether all were measured on one text, by the hash of its tokens or of its characters."""
    return _agree(models, "data_hash") or (bool(models[0].get("text_hash")) and _agree(models, "text_hash"))


def short_names(sources: list[str]) -> list[str]:
    """Names for the models, from as few of their paths' last parts as tell them apart."""
    for parts in (1, 2, 3):
        names = ["/".join(PurePath(source).parts[-parts:]) for source in sources]
        if len(set(names)) == len(names):
            return names
    return [f"{source} ({place})" for place, source in enumerate(sources, start=1)]


def side_by_side(models: Evaluations, names: list[str]) -> list[Row]:
    """All the models' rows, each with its `model`, its `label`, and its length as a `multiple` of 1×."""
    rows = []
    for model, name in zip(models, names, strict=True):
        for own_row in model["rows"]:
            row = {"model": name, "label": name} | own_row
            scaling = label(row["scaling"], row["fixed_factor"], model["pos"])
            if scaling not in (model["pos"], "unscaled"):
                row["label"] += f" + {scaling}"
            row["multiple"] = row["length"] / model["training_length"]
            if len(models) > 1:
                row["behind_best"] = None  # it compared the row only with those of its own model
            rows.append(row)
    return rows


def across(rows: list[Row]) -> str:
    """The key by which rows form columns: `length` or `multiple`, whichever gives fewer columns."""
    return min("length", "multiple", key=lambda key: len(grouped(rows, key)))


def columns(
    rows: list[Row], metric: str, form: str, interval: bool = True
) -> tuple[list[str], list[list[str]]]:
    """The header and cells of a table of one metric, with a column for each length."""
    key = across(rows)
    heads = {"length": "{:,}", "multiple": "{:.3g}×"}
    header, cells = pivot(rows, metric, form, key, head=heads[key].format, interval=interval)
    return ["length →", *header[1:]], cells


def length_table(
    rows: list[Row], metric: Metric, over: str = "documents"
) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, cells and legend of a table of the metric at each length, and of what the longest changed.

    `over` names the units that the rows' intervals are over.
    """
    header, cells = columns(rows, metric.key, metric.form, interval=False)
    by_column = grouped([row for row in rows if row[metric.key] is not None], across(rows))
    legend = []
    for key, heading, meaning in RATIOS:
        if any(row.get(key) not in (None, 1) for row in rows):
            header.append(heading)
            legend.append(f"{heading} is {meaning.format(units=over)}.")
            at_longest = {row["label"]: row for row in by_column[max(by_column)]}
            for line in cells:  # each begins with its label
                line.append(shown(at_longest.get(line[0], {}), key, ".3f"))
    return header, cells, legend


def mark_best(rows: list[Row], totals: list[dict[str, Totals]], metric: str, key: str) -> None:
    """Set `behind_best` in each measured row: whether it is worse than the best row with the same `key`.

    `totals` has an entry for each row, which is empty if the row was not measured.
    """
    by_column: dict[float, dict[int, Totals]] = defaultdict(dict)
    for index, row in enumerate(rows):
        if totals[index]:
            by_column[row[key]][index] = totals[index][metric]
    for column in by_column.values():
        for index, is_behind in zip(column, behind_best(list(column.values())), strict=True):
            rows[index]["behind_best"] = is_behind


def caveat(models: Evaluations) -> str | None:
    """Why the models' numbers are not quite comparable, if they are not."""
    if not share_a_text(models):
        return "each model has its own text, so only their ratios to 1× compare. Give them one with --data"
    longest = {max(grouped(model["rows"], "length")) for model in models}
    if len(longest) > 1 or not _agree(models, "tokenizer_hash", "stride", "max_tokens"):
        return "the models differ in tokenizer or lengths, so each is scored on its own sample of the text"
    return None


def conclusion(models: Evaluations, rows: list[Row]) -> str:
    """Sentences on who is best at the longest length, and on what length does to each row there."""
    metric = main_metric(models).key
    key = across(rows)
    by_column = grouped([row for row in rows if row[metric] is not None], key)
    if not by_column:
        return "Nothing could be measured. The notes below say why."
    longest_rows = by_column[max(by_column)]
    sentences = [_ranking(models, longest_rows, key)]
    if len(models) > 1 and len(by_column) > 1 and share_a_text(models):
        sentences.insert(0, _ranking(models, by_column[min(by_column)], key))
    if len(longest_rows) > 3:  # that would be too many sentences, so only the best and the first row get one
        first, best = longest_rows[0], _best_first(longest_rows, metric)[0]
        longest_rows = [best]
        if first is not best:
            longest_rows.append(first)
    for row in longest_rows:
        if gains := gains_in_words(row):
            sentences.append(f"With {row['label']}, perplexity is {gains}.")
    return "\n".join(sentences)


def _ranking(models: Evaluations, column: list[Row], key: str) -> str:
    """A sentence on one column of the table. It names a winner only where the intervals show one."""
    metric, name, form = main_metric(models)
    length, multiple = column[0]["length"], column[0]["multiple"]
    if len(models) == 1:
        opening = f"At {length:,} tokens ({multiple:.3g}×)"
    elif key == "length":
        opening = f"At {length:,} tokens"
    else:
        opening = f"At {multiple:.3g}× of each model's own length"
    if not share_a_text(models):
        return f"{opening}:"

    def value(row: Row) -> str:
        return number(row[metric], form)

    best, *others = _best_first(column, metric)
    if not others:
        return f"{opening}, the {name} of {best['label']} is {value(best)}."
    if any(row.get(f"{metric}_low") is None for row in column):
        ends = " to ".join(f"{value(row)} ({row['label']})" for row in (best, others[-1]))
        return f"{opening}, {name} runs from {ends}. One document gives no interval, and so no winner."
    tied = [row for row in others if not _is_behind(row, best, metric)]
    if not tied:
        return f"{opening}, {best['label']} has the best {name}: {value(best)}."
    labels = listing([row["label"] for row in (best, *tied)])
    values = " to ".join(dict.fromkeys([value(best), value(tied[-1])]))
    return f"{opening}, {labels} tie in {name}, within the noise: {values}."


def _best_first(rows: list[Row], metric: str) -> list[Row]:
    return sorted(rows, key=lambda row: row[metric], reverse=metric == "accuracy")


def _is_behind(row: Row, best: Row, metric: str) -> bool:
    """Whether an interval shows the row to be worse than the best."""
    if row.get("behind_best") is not None:
        return row["behind_best"]
    # Results that were measured apart cannot be paired, so their own intervals must not overlap.
    # Within one model, those of the ratios to 1× are far narrower, since they are paired.
    if row.get("model") == best.get("model") and row.get("ratio_low") and best.get("ratio_low"):
        metric = "ratio"
    low, high = f"{metric}_low", f"{metric}_high"
    return row[low] > best[high] or row[high] < best[low]


def gains_in_words(row: Row) -> str:
    """Words for a row's perplexity against that at 1× and that under `window`, if it has either.

    Past 1×, every scored token has a whole training length before it, which alone can lower the perplexity.
    The scaling `window` hides all tokens further back, so it shows how much of a gain is due to that.
    """
    clauses = []
    for key, baseline in (("ratio", "at 1×"), ("versus_window", "under window")):
        if row.get(key) in (None, 1):
            continue
        clause = f"{change(row[key])} than {baseline}"
        low, high = row[f"{key}_low"], row[f"{key}_high"]
        if low is not None and low <= 1 <= high:
            clause += ", which is within the noise"
        clauses.append(clause)
    return ", and ".join(clauses)


def labelled(results: dict[str, Any], key: str = "rows") -> list[Row]:
    """One model's `rows` or `series`, each with the `label` of its scaling. Rows get their `multiple`."""
    rows = [
        row | {"label": label(row["scaling"], row["fixed_factor"], results["pos"])} for row in results[key]
    ]
    if key == "rows":
        return [row | {"multiple": row["length"] / results["training_length"]} for row in rows]
    return rows


def as_multiple(length: int, results: dict[str, Any]) -> str:
    return f"{length / results['training_length']:.3g}×"
