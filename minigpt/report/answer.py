"""The first screen of a report: at most five sentences, one figure and one table."""

from minigpt.measure.evaluation.comparison import gains_in_words
from minigpt.report import gaps, length
from minigpt.report.document import Element, Paragraph, Picture, Section
from minigpt.report.findings import Findings
from minigpt.report.words import say
from minigpt.study.comparisons import Family, Score
from minigpt.study.statistics import as_rows, is_clear, over_seeds, paired
from minigpt.support.tables import Row, change, shown

# If there is more to say than fits in five sentences, the last of these are left to the details.
BY_IMPORTANCE = ("gaps", "luck", "left out", "tuning", "elsewhere", "scaling", "length", "other families")
MOST_SENTENCES = 5
MOST_NAMED = 4  # models in one sentence
MOST_ROWS = 10
Sentences = dict[str, str]  # by their topics


def answer(found: Findings, lengths: length.Lengths | None, pictures: list[Picture]) -> Section:
    family = found.families[0]
    sentences = _on_the_gaps(found, family) | _on_the_tuning(found, family) | _on_the_rest(found, family)
    if found.record.missing:
        sentences["left out"] = say("left_out", count=len(found.record.missing))
    if lengths and lengths.protocol == "same-targets":  # No other protocol compares lengths fairly.
        has_room = len(sentences.keys() - {"other families"}) + 2 <= MOST_SENTENCES
        sentences |= _on_the_length(found, family, lengths, has_room)
    kept = sorted(sentences, key=BY_IMPORTANCE.index)[:MOST_SENTENCES]
    elements: list[Element] = [Paragraph(sentence) for topic, sentence in sentences.items() if topic in kept]

    main = family.comparisons[0]
    best_first = sorted(main.arms, key=lambda arm: (arm is not main.reference, family.badness(arm, arm.runs)))
    listed = main._replace(arms=[arm for arm in main.arms if arm in best_first[:MOST_ROWS]])
    return Section("The answer", [*elements, *pictures, gaps.gap_table(found, family, [listed])])


def _on_the_gaps(found: Findings, family: Family) -> Sentences:
    """Say how far each model is from the reference, and whether that could be luck."""
    main, score = family.comparisons[0], family.score
    names = found.names(main.arms)
    reference, place = names[main.reference.number], found.place(family, main)
    if len(main.arms) == 1:
        value = score.estimates(score.rows).get(main.reference.number, {})
        value_text = shown(value, "mean", score.form, interval=False)
        return {"gaps": say("one_model", score=score.name, model=reference, value=value_text, place=place)}

    rows: list[Row] = [
        gaps.in_percent(gap, score) | {"label": names[arm]} for arm, gap in family.gaps([main]).items()
    ]
    if not rows:
        return {"gaps": say("not_comparable")}
    rows.sort(key=lambda gap: gap["mean"], reverse=not score.is_ratio)
    # A variant of the reference, such as rope with another base, is a side question unless it is the best.
    variants = [arm.number for arm in main.arms if arm[family.subject] == main.reference[family.subject]]
    is_best = (rows[0]["mean"] < 0) == score.is_ratio
    rows = [gap for gap in rows if gap["arm"] not in variants or (gap is rows[0] and is_best)] or rows

    named = rows if len(rows) <= MOST_NAMED else [rows[0], rows[-1]]
    own = [name for name in family.unnamed if len({arm[name] for arm in main.arms}) > 1]
    sentence = say(
        "gaps",
        score=score.name,
        gaps=[gap | {"change": _in_words(gap["mean"], score)} for gap in named],
        reference=reference,
        between=len(rows) - len(named),
        place=place,
        tuned=family.tuned if family.unnamed else [],
        own=own,
    )
    return {"gaps": sentence, "luck": _on_luck(rows, reference, score)}


def _in_words(percent: float, score: Score) -> str:
    if score.is_ratio or abs(percent) < 0.05:
        return change(1 + percent / 100)
    return f"{abs(percent):.1f} points {'higher' if percent > 0 else 'lower'}"


def _on_luck(rows: list[Row], reference: str, score: Score) -> str:
    fewest, most = min(gap["seeds"] for gap in rows), max(gap["seeds"] for gap in rows)
    seeds = str(most) if fewest == most else f"{fewest} to {most}"
    unclear = [gap for gap in rows if not is_clear(gap)]
    if unclear and all(gap["seeds"] == 1 for gap in unclear):
        return say("one_seed")
    if unclear:
        labels = [gap["label"] for gap in unclear]
        agree = all(min(gap["dots"]) > 0 or max(gap["dots"]) < 0 for gap in unclear)
        return say("unclear_gaps", seeds=seeds, labels=labels, reference=reference, seeds_agree=agree)
    if len(rows) > 1:
        return say("clear_gaps", seeds=seeds)
    low, high = (gaps.signed(rows[0][end], score) for end in ("mean_low", "mean_high"))
    return say("clear_gap", seeds=seeds, low=low, high=high, is_ratio=score.is_ratio)


def _on_the_tuning(found: Findings, family: Family) -> Sentences:
    if not family.tuned:
        return {}
    models = [arm for arm in family.comparisons[0].arms if arm in family.trials]
    names = found.names(models, family.tuned)
    sentence = say(
        "how_tuned",
        settings=family.tuned,
        is_tuning_slice=family.baseline["tuning"],
        on_an_edge=[names[arm.number] for arm in models if family.edges(arm)],
        edges=list(dict.fromkeys(name for arm in models for name in family.edges(arm))),
        untried=[names[arm.number] for arm in models if len(family.trials[arm]) == 1],
    )
    return {"tuning": sentence}


def _on_the_rest(found: Findings, main: Family) -> Sentences:
    """Follow the main comparison's widest gap to the other conditions and texts, or else point to those."""
    places: dict[tuple[str, str], list[Row]] = {}  # by the names of the two models
    for family in [family for family in found.families if family.score.name == main.score.name]:
        all_gaps = family.gaps(family.comparisons)
        for comparison in family.comparisons:
            names = found.names(comparison.arms)
            for number in [number for number in names if number in all_gaps]:
                percent = gaps.in_percent(all_gaps[number], family.score)["mean"]
                place = {"percent": percent, "place": found.place(family, comparison)}
                place |= {
                    "gap": gaps.signed(percent, family.score),
                    "is_main": comparison is main.comparisons[0],
                }
                places.setdefault((names[number], names[comparison.reference.number]), []).append(place)

    repeated = [(pair, alike) for pair, alike in places.items() if alike[0]["is_main"] and len(alike) > 1]
    if repeated:
        (label, reference), alike = max(repeated, key=lambda item: abs(item[1][0]["percent"]))
        least, *_, most = sorted(alike, key=lambda place: place["percent"])
        return {"elsewhere": say("elsewhere", label=label, reference=reference, least=least, most=most)}
    others = [(found.renamed(family.text), family.baseline.is_tuned) for family in found.families[1:]]
    if others or len(main.comparisons) > 1:
        return {"other families": say("other_models", families=others)}
    return {}


def _on_the_length(found: Findings, family: Family, lengths: length.Lengths, has_room: bool) -> Sentences:
    """Say what the longest context does to the models as they were trained, and which scaling helps.

    If there is room for both sentences, the second need not name the text again.
    """
    rows, lead = length.cells(found, lengths.losses, lengths.arms), lengths.lead.number
    longest = max((row["multiple"] for row in rows if row.get("ratio")), default=0)
    if longest <= 1:
        return {}
    rows = [row for row in rows if row["multiple"] == longest]
    shared = {"multiple": f"{longest:.3g}", "place": lengths.place}
    if lengths.place == found.place(family, family.comparisons[0]):  # as in the first sentence
        shared["place"] = ""

    sentences = {}
    trained = sorted((row for row in rows if not row["variant"]), key=lambda row: row["arm"] != lead)
    if len(trained) > MOST_NAMED:
        trained = trained[:1]
    if changes := [row | {"change": change(row["ratio"])} for row in trained if row["ratio"]]:
        stopped = [row["label"] for row in trained if row["ppl"] is None]
        sentences["length"] = say("beyond_the_training_length", changes=changes, stopped=stopped, **shared)
        if has_room:
            shared["place"] = ""

    own = [
        row for row in rows if row["arm"] == lead and row["ratio"] and not row["variant"].startswith("window")
    ]
    if any(row["variant"] for row in own):
        best = min(own, key=lambda row: row["ppl"])
        losses = lengths.losses.query("arm == @lead and multiple == @longest")
        rivals = losses[losses["variant"].isin([row["variant"] for row in own if row is not best])]
        behind = as_rows(
            over_seeds(paired(rivals, losses[losses["variant"] == best["variant"]]), ["variant"])
        )
        tied = [gap["variant"] or "no scaling" for gap in behind if gap["seeds"] > 1 and not is_clear(gap)]
        sentences["scaling"] = say(
            "best_scaling",
            scaling=found.renamed(best["variant"]),
            model=found.names(lengths.arms)[lead] if len(lengths.arms) > 1 else None,
            gains=gains_in_words(best) or "as at 1×",
            tied=list(map(found.renamed, tied)),
            seeds=best["seeds"],
            rivals=len(own) - 1,
            **shared,
        )
    return sentences
