"""The sections on validation: each model's gap to the baseline, and how its rate was chosen."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from minigpt.report.document import MOST_LINES, Element, Picture, Section, Table
from minigpt.report.findings import Findings, colour
from minigpt.report.words import say, setting_name
from minigpt.study.arms import Arm, groups_of
from minigpt.study.comparisons import Comparison, Family, Score, are_numbers
from minigpt.study.labels import value_words
from minigpt.study.statistics import ENDS
from minigpt.support import figures
from minigpt.support.tables import Row, grouped, number, pivot, printable, shown


def in_percent(gap: Row, score: Score) -> Row:
    """Restate a ratio as a change in percent, or a difference of shares in points."""

    def percent(value: float) -> float:
        return 100 * (value - 1 if score.is_ratio else value)

    ends = {end: percent(gap[end]) for end in ENDS if gap[end] is not None}
    return gap | ends | {"dots": list(map(percent, gap["dots"]))}


def signed(percent: float, score: Score) -> str:
    text = number(percent, ",.1f")
    if not text.startswith("-"):
        text = "+" + text
    return text + "%" if score.is_ratio else text


def gap_table(found: Findings, family: Family, comparisons: list[Comparison]) -> Table:
    """Give each model a row, with its conditions and its tuned settings beside it."""
    score, gaps = family.score, family.gaps(comparisons)
    values = score.estimates(score.rows)
    has_several = len(comparisons) > 1
    conditions = [name for name in comparisons[0].conditions if has_several and name != "pos"]
    arms = [arm for comparison in comparisons for arm in comparison.arms]
    own = [name for name in family.unnamed if name in family.tuned or len({arm[name] for arm in arms}) > 1]
    rows = []
    for comparison in comparisons:
        names = found.names(comparison.arms)
        for arm in comparison.arms:
            gap = "baseline" if arm is comparison.reference else "n/a"
            if arm.number in gaps:
                percents = in_percent(gaps[arm.number], score)
                mean, *ends = (signed(percents[end], score) for end in ENDS if percents[end] is not None)
                gap = f"{mean} ({' to '.join(ends)})" if ends else mean
            cells = {name: found.renamed(value_words(arm.named[name])) for name in conditions + own}
            value = shown(values.get(arm.number, {}), "mean", score.form, interval=False)
            before, after = [cells[name] for name in conditions], [cells[name] for name in own]
            rows.append([names[arm.number], *before, gap, value, *after, str(len(arm.runs))])
    place = found.place(family, None if has_several else comparisons[0])
    seeds = {len(arm.runs) for arm in arms}
    caption = say(
        "gap_table",
        score=score.name,
        place=place,
        has_several=has_several,
        is_ratio=score.is_ratio,
        seeds=seeds,
    )
    return Table(caption, ["Model", *conditions, "Gap", score.name.capitalize(), *own, "Seeds"], rows)


def gap_picture(found: Findings, family: Family) -> Picture | None:
    """Draw the gaps against the steps or the size, if one such number varies, and otherwise as dots."""
    main = family.comparisons[0]
    x, comparisons, fixed = None, [main], main.conditions
    for name in main.conditions:
        others = {other: value for other, value in main.conditions.items() if other != name}
        along = [each for each in family.comparisons if others.items() <= each.conditions.items()]
        along = [each for each in along if len(each.arms) > 1]  # A lone model has no gap.
        if len(along) > 1 and are_numbers(each.conditions[name] for each in along):
            x, comparisons, fixed = name, along, others
            break

    gaps = family.gaps(comparisons)
    rows: list[Row] = []
    for comparison in comparisons:
        names = found.names(comparison.arms)
        for arm in [arm for arm in comparison.arms if arm.number in gaps]:
            look = {
                "label": names[arm.number],
                "colour": colour(arm),
                "x": comparison.conditions.get(x or ""),
            }
            rows.append(in_percent(gaps[arm.number], family.score) | look)
    if not 0 < len(grouped(rows)) <= 2 * MOST_LINES:
        return None
    reference = found.names(main.arms)[main.reference.number]
    unit = "%" if family.score.is_ratio else "points"
    gap_label = f"{family.score.name} against {reference} ({unit})"
    place = found.place(family, main._replace(conditions=fixed))
    has_seeds = any(row["seeds"] > 1 for row in rows)
    caption = say(
        "gap_figure", score=family.score.name, place=place, reference=reference, has_seeds=has_seeds
    )
    if x:
        return Picture(f"gap-{x}", caption, partial(_against_a_setting, rows, x, gap_label, level=0))
    return Picture("gaps", caption, partial(_as_dots, rows, gap_label))


def comparisons_section(found: Findings) -> Section:
    """Compare along each family's subject, and then along each of its conditions."""
    elements: list[Element] = []
    for family in found.families:
        elements += filter(None, [gap_picture(found, family)])
        elements.append(gap_table(found, family, family.comparisons))
        for condition in family.comparisons[0].conditions:
            # The table above has listed every model, so one with no rival is left out here.
            rivals = [comparison for comparison in family.along(condition) if len(comparison.arms) > 1]
            elements.append(gap_table(found, family, rivals))
    return Section("Every comparison", elements)


def tuning_section(found: Findings) -> Section:
    """Show every trial of each model, so that a reader can see whether the grid was wide enough."""
    elements: list[Element] = []
    for family in found.families:
        score, main = family.score, family.comparisons[0]
        for setting in family.tuned:
            rows = _trials(
                found, family, setting, [arm for arm in main.arms if arm in family.trials][:MOST_LINES]
            )
            if rows and are_numbers(row["x"] for row in rows):
                caption = say("trials", score=score.name, place=found.place(family, main), setting=setting)
                if any(row["seeds"] > 1 for row in rows):
                    caption += " " + say("seeds_as_dots")
                draw = partial(_against_a_setting, rows, setting, score.name)
                elements.append(Picture(f"tuning-{setting}", caption, draw))
            rows = _trials(found, family, setting, list(family.trials))
            header, cells = pivot(rows, "mean", score.form, "x", head=value_words)
            caption = say("trials", score=score.name, place=found.place(family), setting=setting)
            elements.append(Table(caption, ["Model", *header[1:]], cells))
    return Section("Tuning", elements)


def _trials(found: Findings, family: Family, setting: str, models: list[Arm]) -> list[Row]:
    """Give each model a row for each value of the setting, with any other tuned settings at their best."""
    names, values, rows = found.names(models, family.tuned), family.trial_values(), []
    for model in models:
        for alike in groups_of(family.trials[model], lambda arm: arm.named[setting]):
            arm = family.best_of(alike)
            if arm.number in values:
                look = {"label": names[model.number], "colour": colour(arm), "x": arm.named[setting]}
                rows.append(values[arm.number] | look | {"mean_low": None, "mean_high": None})
    return rows


def _against_a_setting(rows: list[Row], setting: str, y_label: str, level: float | None = None) -> Figure:
    figure, axes = figures.line_figure(rows, "x", "mean", y_label)
    values = sorted(grouped(rows, "x"))
    if values[0] > 0:
        figures.doubling_axis(axes, setting)
    if len(values) <= 8:
        axes.set_xticks(values, list(map(value_words, values)))
    axes.set_xlabel(setting_name(setting))
    means = grouped(rows, "mean")
    if level is not None:
        axes.axhline(level, **figures.GUIDE)
    elif max(means) > 3 * min(means) > 0:  # A rate that went wrong must not flatten the rest.
        axes.set_yscale("log")
    return figure


def _as_dots(rows: list[Row], x_label: str) -> Figure:
    figure, [axes] = figures.new_figure(width=6, height=1.3 + 0.4 * len(rows))
    for place, row in enumerate(rows):
        low, high = np.array([row["mean_low"], row["mean_high"]], float)
        axes.plot([low, high], [place, place], color=row["colour"], linewidth=1)
        axes.plot(row["dots"], [place] * len(row["dots"]), ".", color=row["colour"], alpha=0.45)
        axes.plot(row["mean"], place, "o", color=row["colour"])
    axes.axvline(0, **figures.GUIDE)
    axes.set_yticks(range(len(rows)), [printable(row["label"])[:40] for row in rows])
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    return figure
