"""The sections on validation: each model's gap to the baseline, and how its rate was chosen."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from minigpt.report.document import MOST_LINES, Element, Picture, Section, Table
from minigpt.report.findings import Findings, colour
from minigpt.report.words import say
from minigpt.study.arms import Arm, groups_of
from minigpt.study.comparisons import Comparison, Family, Score, are_numbers
from minigpt.study.labels import setting_words, value_words
from minigpt.study.statistics import ENDS
from minigpt.support import figures
from minigpt.support.tables import Row, grouped, number, pivot, printable, shown


def in_percent(gap: Row, score: Score) -> Row:
    """Restate a ratio as a change in percent, or a difference of shares in points."""

    def percent(value: float) -> float:
        return 100 * (value - score.is_ratio)

    ends = {end: percent(gap[end]) for end in ENDS if gap[end] is not None}
    return gap | ends | {"dots": list(map(percent, gap["dots"]))}


def signed(percent: float, score: Score) -> str:
    text = number(percent, ",.1f")
    if not text.startswith("-"):
        text = "+" + text
    return text + "%" if score.is_ratio else text


def conditions_in_words(comparison: Comparison) -> str:
    return ", ".join(setting_words(name, value) for name, value in comparison.conditions.items())


def gap_table(found: Findings, family: Family, comparisons: list[Comparison]) -> Table:
    """Give each model a row, with its conditions and its tuned settings beside it."""
    score, gaps = family.score, family.gaps(comparisons)
    has_several = len(comparisons) > 1
    conditions = [name for name in comparisons[0].conditions if has_several and name != "pos"]
    arms = [arm for comparison in comparisons for arm in comparison.arms]
    own = [name for name in family.hidden if name in family.tuned or len({arm[name] for arm in arms}) > 1]
    rows = []
    for comparison in comparisons:
        names = found.names(comparison.arms)
        for arm in comparison.arms:
            gap = "baseline" if arm is comparison.reference else "n/a"
            if arm.number in gaps:
                percents = in_percent(gaps[arm.number], score)
                mean, *ends = (signed(percents[end], score) for end in ENDS if percents[end] is not None)
                gap = f"{mean} ({' to '.join(ends)})" if ends else mean
            settings = [found.renamed(value_words(arm.named[name])) for name in conditions + own]
            value = shown(family.values.get(arm.number, {}), "mean", score.form, interval=False)
            rows.append([names[arm.number], *settings, value, gap, str(len(arm.runs))])
    text = found.renamed(family.text)
    caption = say(
        "gap_table", score=score.name, text=text, has_conditions=has_several, is_ratio=score.is_ratio
    )
    return Table(caption, ["Model", *conditions, *own, score.name.capitalize(), "Gap", "Seeds"], rows)


def gap_picture(found: Findings, family: Family) -> Picture | None:
    """Draw the gaps against the steps or the size, if one such number varies, and otherwise as dots."""
    main = family.comparisons[0]
    x = None
    comparisons = [main]
    for name in main.conditions:
        others = {other: value for other, value in main.conditions.items() if other != name}
        along = [each for each in family.comparisons if others.items() <= each.conditions.items()]
        if len(along) > 1 and are_numbers(each.conditions[name] for each in along):
            x, comparisons = name, along
            break

    gaps, rows = family.gaps(comparisons), []
    for comparison in comparisons:
        names = found.names(comparison.arms)
        for arm in [arm for arm in comparison.arms if arm.number in gaps]:
            look = {"label": names[arm.number], "colour": colour(arm), "x": x and arm.named[x]}
            rows.append(in_percent(gaps[arm.number], family.score) | look)
    if not 0 < len(grouped(rows)) <= 2 * MOST_LINES:
        return None
    reference = found.names(main.arms)[main.reference.number]
    unit = "%" if family.score.is_ratio else "points"
    gap_label = f"{family.score.name} against {reference} ({unit})"
    caption = say("gap_figure", score=family.score.name, text=found.renamed(family.text), reference=reference)
    if x:
        return Picture(f"gap-{x}", caption, partial(_against_a_setting, rows, x, gap_label, level=0))
    return Picture("gaps", caption, partial(_as_dots, rows, gap_label))


def comparisons_section(found: Findings) -> Section:
    """Compare along each family's subject, and then along each of its conditions."""
    elements: list[Element] = []
    for family in found.families:
        elements += filter(None, [gap_picture(found, family)])
        for subject in [family.subject, *family.comparisons[0].conditions]:
            elements.append(gap_table(found, family, family.along(subject)))
    return Section("Every comparison", elements)


def tuning_section(found: Findings) -> Section:
    """Show every trial of each model, so that a reader can see whether the grid was wide enough."""
    elements: list[Element] = []
    for family in found.families:
        names = found.names(list(family.trials), family.tuned)
        for setting in family.tuned:
            rows = [
                family.values[arm.number]
                | {"label": names[best.number], "colour": colour(arm), "x": arm.named[setting]}
                for best, trials in family.trials.items()
                for arm in _best_at_each_value(setting, trials, family)
                if arm.number in family.values
            ]
            caption = say("trials", score=family.score.name, text=found.renamed(family.text), setting=setting)
            main = {names.get(arm.number) for arm in family.comparisons[0].arms[:MOST_LINES]}
            drawn = [row for row in rows if row["label"] in main or len(names) <= MOST_LINES]
            if drawn and are_numbers(row["x"] for row in drawn):
                points = [row | {"mean_low": None, "mean_high": None} for row in drawn]
                draw = partial(_against_a_setting, points, setting, family.score.name)
                elements.append(Picture(f"tuning-{setting}", f"{caption} {say('seeds_as_dots')}", draw))
            header, cells = pivot(rows, "mean", family.score.form, "x", head=value_words, interval=False)
            elements.append(Table(caption, ["Model", *header[1:]], cells))
    return Section("Tuning", elements)


def _best_at_each_value(setting: str, trials: list[Arm], family: Family) -> list[Arm]:
    """Return the best trial at each value of the setting. The other tuned settings may differ."""
    return [family.best_of(alike) for alike in groups_of(trials, lambda arm: arm.named[setting])]


def _against_a_setting(rows: list[Row], setting: str, y_label: str, level: float | None = None) -> Figure:
    figure, axes = figures.line_figure(rows, "x", "mean", y_label)
    values = sorted(grouped(rows, "x"))
    if values[0] > 0:
        figures.doubling_axis(axes, setting)
    if len(values) <= 8:
        axes.set_xticks(values, list(map(value_words, values)))
    axes.set_xlabel("learning rate" if setting == "lr" else setting)
    if level is not None:
        axes.axhline(level, **figures.GUIDE)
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
