"""The plots and tables of perplexity: against length, by position, and along training."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from minigpt.report import plots
from minigpt.report.document import Element, Paragraph, Picture, Section
from minigpt.report.lines import (
    Line,
    band_width,
    comparable,
    paired_rows,
    pivot_table,
    ratio_rows,
    rows_of,
    text_of,
)
from minigpt.study.arms import Arm, value_words
from minigpt.study.effects import Family, axes, nearest
from minigpt.study.observations import Variant
from minigpt.support.tables import Row

LOSS = "loss (nats per token)"
MOST_LINES = 8
AGAINST_LENGTH = "The grey line is the training length. A line that collapses leaves the plot."
NOT_COMPARED = "These differ in tokenizer, text or targets, so none is compared with another."


class Panel(NamedTuple):
    name: str  # of its file
    title: str
    lines: list[Line]
    reference: Line  # what its bands are differences from
    colour_by: str = "pos"


@dataclass(frozen=True)
class Perplexity:
    families: list[Family]

    @property
    def arms(self) -> list[Arm]:
        return [arm for family in self.families for arm in family.arms if not arm.task]

    def main_pictures(self) -> list[Element]:
        return self._all_in_one() + self._against_length(self._own) or self._learning()

    def _all_in_one(self) -> list[Element]:
        """A few schemes and the scalings of one of them fit in one plot."""
        groups = comparable(self.arms, "evaluate")
        scaled = {line.arm for lines in groups for line in lines if line.variant}
        if (
            len(groups) != 1
            or len(scaled) != 1
            or len(self.arms) == 1
            or len(lines := groups[0]) > MOST_LINES + 1
        ):
            return []
        if len({arm["pos"] for arm in self.arms}) < len(self.arms):
            return []
        panel = Panel(
            "all",
            f"Every scheme and scaling, on {text_of(lines[0])}",
            lines,
            next(x for x in lines if x.arm in scaled),
        )
        return self._picture("perplexity", AGAINST_LENGTH, panel, "context (tokens)")

    def against_length(self) -> Section:
        groups = comparable(self.arms, "evaluate")
        elements = self._against_length(self._extended) + [Paragraph(NOT_COMPARED)] * (len(groups) > 1)
        for lines in groups:
            rows = rows_of(lines, "length", "loss", exp=True)
            elements.append(pivot_table("Perplexity by context, in tokens.", lines, rows, ",.1f"))
            elements += _worse_than_guessing(lines, rows)
            if lines[0].basis.protocol == "same-targets" and (rows := ratio_rows(lines)):
                caption = "Perplexity relative to the model's own at 1×, paired by seed."
                elements.append(pivot_table(caption, lines, rows, ",.3f"))
        return Section("Perplexity against length", elements)

    def by_position(self) -> Section:
        remark = "Loss in the longest windows that each can read. Each position holds other tokens."
        panels = (
            p for lines in self._plotted("by-position") for p in [*self._own(lines), *self._extended(lines)]
        )
        return Section(
            "Loss by position",
            [x for p in panels for x in self._picture("position", remark, p, "position in the window")],
        )

    def learning(self) -> Section:
        return Section("Learning curves", self._learning() if comparable(self.arms, "evaluate") else [])

    def _plotted(self, source: str) -> list[list[Line]]:
        """Where there is same-targets, the other protocols get only their tables."""
        groups = comparable(self.arms, source)
        return [lines for lines in groups if lines[0].basis.protocol == "same-targets"] or groups

    def _against_length(self, panels: Callable[[list[Line]], Iterable[Panel]]) -> list[Element]:
        return [
            x
            for lines in self._plotted("evaluate")
            for panel in panels(lines)
            for x in self._picture("perplexity", AGAINST_LENGTH, panel, "context (tokens)")
        ]

    def _learning(self) -> list[Element]:
        remark = "Loss on a sample of the validation text."
        panels = (panel for lines in comparable(self.arms, "curve") for panel in self._own(lines))
        return [x for panel in panels for x in self._picture("learning", remark, panel, "tokens trained on")]

    def _own(self, lines: list[Line]) -> list[Panel]:
        own = [line for line in lines if not line.variant and not line.arm.is_tuned]
        return list(self._split(own, "Each model as it was trained", [])) if own else []

    def _extended(self, lines: list[Line]) -> Iterator[Panel]:
        """Each model that was scaled, and the fine-tunes beside their parents."""
        scaled = list(dict.fromkeys(line.arm for line in lines if line.variant))
        if len(scaled) > 1:  # a window alone is a level line, which the table shows
            scaled = [
                arm
                for arm in scaled
                if {x.variant for x in lines if x.arm is arm} - {None, Variant("window")}
            ]
        for arm in scaled:
            name = _slug(
                "scalings", arm.label if len(scaled) > 1 and arm is not self._family(arm).baseline else ""
            )
            yield from _chunked(name, f"Scalings of {arm.label}", [line for line in lines if line.arm is arm])
        own = [line for line in lines if not line.variant]
        if tuned := [line for line in own if line.arm.is_tuned]:
            parents = [x for x in own if x not in tuned and any(x.arm is child.arm.parent for child in tuned)]
            yield from _chunked("tuned", "Fine-tunes", parents + tuned)

    def _split(self, lines: list[Line], title: str, fixed: list[str]) -> Iterator[Panel]:
        """Colours follow the scheme or the widest axis. With many lines, another axis makes panels."""
        arms, family = [line.arm for line in lines], self._family(lines[0].arm)
        base = nearest(arms, family.baseline.named)
        values = {axis: list(dict.fromkeys(arm.named[axis] for arm in arms)) for axis in axes(arms, base)}
        colour_by, *others = sorted(values, key=lambda axis: (axis != "pos", -len(values[axis]))) or ["pos"]
        most_of_a_colour = max(sum(a.named[colour_by] == b.named[colour_by] for b in arms) for a in arms)
        if others and (len(lines) > MOST_LINES or most_of_a_colour > len(plots.DASHES)):
            axis = min(others, key=lambda axis: max(Counter(arm.named[axis] for arm in arms).values()))
            for value in values[axis]:
                part, words = [x for x in lines if x.arm.named[axis] == value], f"{axis} {value_words(value)}"
                yield from self._split(part, f"{title}, with {words}", [*fixed, words])
            return
        text = text_of(lines[0])
        text = "" if {f.text for f in self.families if not f.baseline.task} == {text} else text
        name = _slug(*["schemes" if axis == "pos" else axis for axis in (colour_by, *others)], *fixed, text)
        reference = lines[arms.index(base)]
        yield from _chunked(name, f"{title}, on {text_of(lines[0])}", lines, reference, colour_by)

    def _family(self, arm: Arm) -> Family:
        return next(family for family in self.families if arm in family.arms)

    def _picture(self, kind: str, remark: str, panel: Panel, x: str) -> list[Element]:
        lines, is_perplexity = panel.lines, kind == "perplexity"
        key = "length" if is_perplexity else "item"
        if not (rows := paired_rows(lines, panel.reference, key, is_perplexity)):
            return []
        band = f"of the paired difference from {panel.reference.label}"
        own = [row for row in rows_of(lines, key, "loss", is_perplexity) if "mean" in row]
        # A reference that collapses puts its noise in every band.
        if band_width(rows) > 1.5 * band_width(own):
            rows, band = own, "of a line's own mean"
        lowest = min(row["mean"] for row in rows)
        at_first = max(row["mean"] for row in rows if row["place"] == min(other["place"] for other in rows))
        ceiling = (
            max(2.5 * lowest, min(2 * at_first, 6 * lowest))
            if is_perplexity
            else lowest + (2 if kind == "learning" else 2.5)
        )
        trained = (
            None
            if kind == "learning"
            else min(x.arm["rope_original_context"] or x.arm["context"] for x in lines)
        )
        looks, y = plots.styles(lines, self.arms, panel.colour_by), "perplexity" if is_perplexity else LOSS
        protocol = f", under {lines[0].basis.protocol}" * is_perplexity
        caption = f"{panel.title}{protocol}. {remark}"
        if any(row.get("mean_low") is not None for row in rows):
            caption += f" A band is the 95% interval {band}."
        draw = partial(plots.curves, rows, looks, x, y, ceiling, trained, text_of(lines[0]))
        return [
            Picture(
                f"{kind}-{panel.name}".replace("learning-schemes", "learning"), caption, plots.as_svg(draw)
            )
        ]


def _worse_than_guessing(lines: list[Line], rows: list[Row]) -> list[Element]:
    vocabulary = lines[0].arm.first.vocab_size
    worse = [f"{row['label']} at {row['place']:,}" for row in rows if row.get("mean", 0) > vocabulary]
    return [Paragraph(f"Worse than guessing evenly among {vocabulary:,} tokens: {'; '.join(worse)}.")] * bool(
        worse
    )


def _chunked(
    name: str, title: str, lines: list[Line], reference: Line | None = None, colour_by: str = "pos"
) -> Iterator[Panel]:
    """Few enough lines to tell apart, each lot beside the reference."""
    reference = reference or lines[0]
    rest = [line for line in lines if line != reference]
    panels = max(1, -(-len(rest) // (MOST_LINES - 1)))
    for number in range(panels):
        some = [reference, *rest[number * len(rest) // panels : (number + 1) * len(rest) // panels]]
        yield Panel(name, title, [line for line in lines if line in some], reference, colour_by)


def _slug(*words: str) -> str:
    return re.sub(r"[\W_]+", "-", " ".join(words).lower())[:60].strip("-")
