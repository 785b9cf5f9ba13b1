"""What every section of a report starts from: the frame, the comparisons, and what to call each model."""

import re
from collections.abc import Sequence

from pandas import DataFrame

from minigpt.report.words import say
from minigpt.runs.records import Report
from minigpt.study.arms import DEFAULTS, Arm
from minigpt.study.comparisons import Comparison, Family, families_of
from minigpt.study.frame import Study
from minigpt.study.labels import labels, setting_words
from minigpt.study.statistics import as_rows
from minigpt.support.figures import colour_of
from minigpt.support.tables import Row, listing


class Findings:
    """`arms` holds each model at its best. Its other trials are only in the section on tuning."""

    def __init__(self, record: Report) -> None:
        self.record = record
        self.used_labels: set[str] = set()
        self.study = Study(record)
        baselines = [record.baseline, *(sweep.baseline for sweep in record.sweeps)]
        tune = [name for name in record.tune or ["lr"] if name != "none"]
        self.families = families_of(self.study, next(filter(None, baselines), {}), tune)
        self.arms = sorted(
            (arm for family in self.families for arm in family.arms), key=lambda arm: arm.number
        )
        self._unnamed = {arm: family.unnamed for family in self.families for arm in family.arms}

    def renamed(self, name: str) -> str:
        """Apply --label to a whole name, or else to each of its parts, as in "rope, theta 100 + yarn"."""
        parts = [name]
        if name not in self.record.labels:
            parts = re.split(r"(, on |, | \+ | (?=tuned at))", name)
        self.used_labels.update(parts)
        return "".join(self.record.labels.get(part, part) for part in parts)

    def names(self, arms: Sequence[Arm], hidden: Sequence[str] = ()) -> dict[int, str]:
        """Name each arm, by its number, with no more words than tell it from the others of these."""
        tuned = set.intersection(*(set(self._unnamed.get(arm, ())) for arm in arms)) if arms else set()
        return {arm.number: self.renamed(name) for arm, name in labels(list(arms), {*tuned, *hidden}).items()}

    def place(self, family: Family, comparison: Comparison | None = None, text: str | None = None) -> str:
        """Name the text and the conditions, as in "on sotu with 2 layers". What is off is left unsaid."""
        words = []
        for name, value in comparison.conditions.items() if comparison else ():
            if name.endswith(("steps", "layers", "heads")) and value not in (None, 1):
                words.append(f"{value:,} {name.replace('_', ' ')}")
            elif value is not None and (value is not False or DEFAULTS[name]):
                words.append(setting_words(name, self.renamed(value) if isinstance(value, str) else value))
        place = f"on {self.renamed(text or family.text)}"
        return f"{place} with {listing(words)}" if words else place

    def lines(self, estimates: DataFrame, among: Sequence[Arm] | None = None) -> list[Row]:
        """Turn estimates by `arm` and `variant` into rows with a `label` and a `colour`.

        The labels tell the models from those that they are `among`, and by default from all on their text.
        """
        study = self.study
        texts = {study.arms[number].text for number in set(estimates["arm"]) - study.pretrained.keys()}
        names = self.names(among or [arm for arm in self.arms if arm.text in texts])
        names |= {number: self.renamed(model.name) for number, model in study.pretrained.items()}
        rows = sorted(as_rows(estimates), key=lambda row: (row["arm"], bool(row["variant"])))
        for row in rows:
            row["label"] = names[row["arm"]]
            if row["variant"]:
                row["label"] = self.renamed(f"{row['label']} + {row['variant']}")
            if row["arm"] not in study.pretrained:
                row["colour"] = colour(study.arms[row["arm"]], row["variant"])
        return rows

    def measured_on(self, rows: DataFrame) -> str:
        """Say what these rows, which share a basis, were measured on."""
        first = rows.iloc[0]
        return say("measured_on", text=self.renamed(first["text"]), basis=self.study.bases[first["basis"]])


def colour(arm: Arm, variant: str = "") -> str:
    scaling = variant.partition(",")[0] or arm["rope_scaling"]  # without any fixed factor
    return colour_of(arm["pos"], scaling.replace("unscaled", "none"))
