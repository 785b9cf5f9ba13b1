"""The first screen of a report: at most five sentences, one figure and one table."""

from collections.abc import Iterator

from minigpt.measure.evaluation.comparison import gains_in_words
from minigpt.report import gaps, length
from minigpt.report.document import Element, Paragraph, Picture, Section
from minigpt.report.findings import Findings
from minigpt.report.words import say
from minigpt.study.comparisons import Family, Score
from minigpt.study.statistics import as_rows, is_clear, over_seeds, paired
from minigpt.support.tables import Row, change, shown

MOST_SENTENCES = 5
MOST_NAMED = 4  # models in one sentence
MOST_ROWS = 10


def answer(found: Findings, lengths: length.Lengths | None, pictures: list[Picture]) -> Section:
    family = found.families[0]
    sentences = [*_on_the_gaps(found, family), *_on_the_tuning(found, family)]
    on_length = list(_on_the_length(found, lengths, family.text)) if lengths else []
    sentences += [*_on_the_conditions(found, family), *on_length]

    main = family.comparisons[0]
    best_first = sorted(main.arms, key=lambda arm: (arm is not main.reference, family.badness(arm, arm.runs)))
    listed = main._replace(arms=[arm for arm in main.arms if arm in best_first[:MOST_ROWS]])
    elements: list[Element] = [Paragraph(sentence) for sentence in sentences[:MOST_SENTENCES]]
    return Section("The answer", [*elements, *pictures, gaps.gap_table(found, family, [listed])])


def _on_the_gaps(found: Findings, family: Family) -> Iterator[str]:
    """Say how far each model is from the reference, and whether that could be luck."""
    main, score = family.comparisons[0], family.score
    names = found.names(main.arms)
    reference = names[main.reference.number]
    if len(main.arms) == 1:
        value = shown(family.values.get(main.reference.number, {}), "mean", score.form, interval=False)
        yield say(
            "one_model", score=score.name, model=reference, value=value, text=found.renamed(family.text)
        )
        return
    # A variant of the reference itself is a side question, unless there is no other.
    others = [arm for arm in main.arms if arm.named[family.subject] != main.reference.named[family.subject]]
    compared = main._replace(arms=[main.reference, *others]) if others else main
    rows = [
        gap | {"label": names[arm], "change": _in_words(gap, score)}
        for arm, gap in family.gaps([compared]).items()
    ]
    if not rows:
        yield say("not_comparable")
        return

    rows.sort(key=lambda gap: gap["mean"], reverse=not score.is_ratio)
    first, *rest = rows if len(rows) <= MOST_NAMED else [rows[0], rows[-1]]
    tuned = family.tuned if family.hidden else []
    left_out = len(rows) - len(rest) - 1
    yield say(
        "gaps", score=score.name, first=first, rest=rest, reference=reference, tuned=tuned, left_out=left_out
    )

    fewest, most = min(gap["seeds"] for gap in rows), max(gap["seeds"] for gap in rows)
    seeds = str(most) if fewest == most else f"{fewest} to {most}"
    percents = [gaps.in_percent(gap, score) for gap in rows]
    if most == 1:
        yield say("one_seed")
    elif unclear := [gap["label"] for gap in percents if not is_clear(gap)]:
        yield say("unclear_gaps", seeds=seeds, labels=unclear, reference=reference)
    elif len(rows) > 1:
        yield say("clear_gaps", seeds=seeds)
    else:
        low, high = (gaps.signed(percents[0][end], score) for end in ("mean_low", "mean_high"))
        yield say("clear_gap", seeds=seeds, low=low, high=high)


def _in_words(gap: Row, score: Score) -> str:
    if score.is_ratio:
        return change(gap["mean"])
    return f"{100 * abs(gap['mean']):.1f} points {'higher' if gap['mean'] > 0 else 'lower'}"


def _on_the_tuning(found: Findings, family: Family) -> Iterator[str]:
    if family.tuned:
        main = [arm for arm in family.comparisons[0].arms if arm in family.trials]
        names = found.names(main, family.tuned)
        edges = [names[arm.number] for arm in main if family.is_on_an_edge(arm)]
        yield say("how_tuned", settings=family.tuned, edges=edges, is_tuning_slice=family.baseline["tuning"])


def _on_the_conditions(found: Findings, family: Family) -> Iterator[str]:
    """Follow the widest gap of the main comparison through the others, to its least and its most."""
    main, all_gaps = family.comparisons[0], family.gaps(family.comparisons)
    percents = {arm: gaps.in_percent(gap, family.score)["mean"] for arm, gap in all_gaps.items()}
    widest = max(main.arms, key=lambda arm: abs(percents.get(arm.number, 0)))
    names = found.names(main.arms)
    label, reference = names[widest.number], names[main.reference.number]
    places = []
    for comparison in family.comparisons:
        if comparison.reference.named[family.subject] == main.reference.named[family.subject]:
            for arm, name in found.names(comparison.arms).items():
                if name == label and arm in percents:
                    words = {"gap": gaps.signed(percents[arm], family.score)}
                    places.append(
                        (percents[arm], words | {"conditions": gaps.conditions_in_words(comparison)})
                    )
    if len(places) > 1:
        places.sort(key=lambda place: place[0])
        yield say(
            "across_conditions", label=label, reference=reference, least=places[0][1], most=places[-1][1]
        )


def _on_the_length(found: Findings, lengths: length.Lengths, main_text: str) -> Iterator[str]:
    """Say what the longest context does to the models as they were trained, and which scaling helps."""
    rows, lead = length.cells(found, lengths.losses), lengths.lead.number
    longest = max((row["multiple"] for row in rows if row.get("ratio")), default=0)
    rows = [row for row in rows if row["multiple"] == longest]
    if longest <= 1 or lengths.protocol != "same-targets":
        return

    trained = sorted((row for row in rows if not row["variant"]), key=lambda row: row["arm"] != lead)
    if len(trained) > MOST_NAMED:
        trained = trained[:1]
    changes = [row | {"change": change(row["ratio"])} for row in trained if row["ratio"]]
    if changes:
        text = lengths.losses["text"].iloc[0]
        yield say(
            "beyond_the_training_length",
            multiple=f"{longest:.3g}",
            first=changes[0],
            rest=changes[1:],
            stopped=[row["label"] for row in trained if row["ppl"] is None],
            text=found.renamed(text) if text != main_text else None,
        )

    scaled = [row for row in rows if row["arm"] == lead and row["variant"] and row["ratio"]]
    scaled = [row for row in scaled if not row["variant"].startswith("window")]
    if scaled:
        best = min(scaled, key=lambda row: row["ppl"])
        losses = lengths.losses.query("arm == @lead and multiple == @longest")
        rivals = losses[losses["variant"].isin([row["variant"] for row in scaled if row is not best])]
        behind = as_rows(
            over_seeds(paired(rivals, losses[losses["variant"] == best["variant"]]), ["variant"])
        )
        yield say(
            "best_scaling",
            scaling=found.renamed(best["variant"]),
            model=best["label"].rpartition(" + ")[0] or best["label"],
            gains=gains_in_words(best) or "unchanged",
            tied=[found.renamed(gap["variant"]) for gap in behind if gap["seeds"] > 1 and not is_clear(gap)],
            seeds=best["seeds"],
            rivals=len(scaled) - 1,
        )
