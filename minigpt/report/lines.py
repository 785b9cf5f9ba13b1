"""Lines of a table or a plot: one arm under one scaling. Only lines that share a basis are shown together."""

import math
from statistics import fmean
from typing import Any, NamedTuple

from minigpt.report.document import Table
from minigpt.study.arms import Arm
from minigpt.study.observations import Basis, Variant
from minigpt.study.statistics import BySeed, Estimate
from minigpt.support.tables import Row, pivot, shown


class Line(NamedTuple):
    arm: Arm
    source: str
    basis: Basis
    variant: Variant | None

    @property
    def label(self) -> str:
        return self.arm.label_under(self.variant)

    @property
    def seeds(self) -> int:
        return self.arm.seeds_in(source=self.source, basis=self.basis, variant=self.variant)

    def get(self, metric: str, **where: Any) -> BySeed:
        return self.arm.get(self.source, metric, self.variant, basis=self.basis, **where)

    def seen(self, key: str, **where: Any) -> list[Any]:
        return self.arm.seen(self.source, key, basis=self.basis, variant=self.variant, **where)


def comparable(arms: list[Arm], source: str) -> list[list[Line]]:
    groups: dict[Basis, list[Line]] = {}
    for arm in arms:
        for basis in arm.seen(source, "basis"):
            variants = sorted(arm.seen(source, "variant", basis=basis), key=bool)
            groups.setdefault(basis, []).extend(Line(arm, source, basis, variant) for variant in variants)
    return list(groups.values())


def text_of(line: Line) -> str:
    """The name of the text that it was measured on."""
    if line.basis.text == line.arm["val_data"]:
        return line.arm.text
    found = (m for run in line.arm.runs.values() for m in run.measurements)
    return next(m["data"] for m in found if m["data_hash"] == line.basis.text)


def measured_on(lines: list[Line]) -> str:
    arm, basis = lines[0].arm, lines[0].basis
    is_held_out = basis.text == arm["val_data"] and not arm.named["val_data"]
    return f"Measured on {'the held-out part of ' * is_held_out}{text_of(lines[0])} ({basis})."


def line_table(caption: str, lines: list[Line], header: list[str], cells: list[list[str]]) -> Table:
    rows = [[line.label, str(line.seeds), *row] for line, row in zip(lines, cells, strict=True)]
    return Table(f"{caption} {measured_on(lines)}", ["Model", "Seeds", *header], rows)


def cell(estimate: Estimate, form: str) -> str:
    return shown(estimate.row(), "mean", form)


def rows_of(lines: list[Line], key: str, metric: str, exp: bool = False, **where: Any) -> list[Row]:
    """Each line's mean over seeds at each length or item. Where it was not scored, the row has no mean."""
    rows = []
    for line in lines:
        for place in line.seen(key, **where):
            found = line.get(metric, **where | {key: place})
            estimate = found.estimate() if found else None
            numbers = {} if estimate is None else (estimate.exp() if exp else estimate).row()
            rows.append({"label": line.label, "place": place} | numbers)
    return rows


def paired_rows(lines: list[Line], reference: Line, key: str, exp: bool) -> list[Row]:
    """Mean losses, each with the interval of its difference from the reference's, paired by seed."""
    rows = []
    for line in lines:
        for place in line.seen(key, metric="loss"):
            own = line.get("loss", **{key: place})
            gap, mean = own - reference.get("loss", **{key: place}), own.estimate().mean
            found = gap.estimate() if gap and line != reference else Estimate(0, None, None, 0)
            low, high = (None if end is None else mean + end - found.mean for end in (found.low, found.high))
            band = Estimate(mean, low, high, found.seeds)
            rows.append({"label": line.label, "place": place} | (band.exp() if exp else band).row())
    return rows


def band_width(rows: list[Row]) -> float:
    """On average, relative to the line's height."""
    banded = [row for row in rows if row.get("mean_low") is not None]
    return fmean([(row["mean_high"] - row["mean_low"]) / row["mean"] for row in banded] or [math.inf])


def ratio_rows(lines: list[Line]) -> list[Row]:
    """Perplexity relative to that of the same weights, as they were trained, at their own length."""
    rows = []
    for line in lines:
        at_home = line._replace(variant=None).get("loss", length=line.arm["context"])
        for length in line.seen("length"):
            if rise := line.get("loss", length=length) - at_home:
                is_itself = not any(rise.values.values())
                rows.append(
                    {"label": line.label, "place": length}
                    | ({"mean": 1} if is_itself else rise.estimate().exp().row())
                )
    return rows


def pivot_table(caption: str, lines: list[Line], rows: list[Row], form: str) -> Table:
    def head(place: Any) -> str:
        return "all" if place is None else f"{place:,}" if isinstance(place, int) else str(place)

    header, cells = pivot(rows, "mean", form, "place", head=head)
    by_label = {row[0]: row[1:] for row in cells}
    return line_table(
        caption, lines, header[1:], [by_label.get(line.label, ["n/a"] * len(header[1:])) for line in lines]
    )
