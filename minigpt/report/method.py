"""The closing sections: what a scaling does, and how the report was made."""

import numpy as np

from minigpt.positions.remap import rerope
from minigpt.positions.scalings import Scaling
from minigpt.report.document import Command, Dials, Element, Paragraph, Section, Table
from minigpt.report.findings import Findings
from minigpt.report.words import say
from minigpt.settings import ModelSettings
from minigpt.study.arms import DEFAULTS
from minigpt.study.labels import LABELLED, setting_words

FACTOR = 4
PAIRS = (0, 3, 6, 9)


def method(found: Findings) -> Section:
    record = found.record
    elements: list[Element] = []
    if found.arms:
        elements += [Paragraph(say("method")), _runs_table(found)]
    if record.missing:
        causes = [[cause] for cause in record.missing]
        elements.append(Table("Left out of this report.", ["Job and cause"], causes, prose=True))
    for sweep in record.sweeps:
        elements += [Paragraph(say("run_the_sweep", title=sweep.title)), Command(sweep.command)]
    return Section("Method", [*elements, Paragraph(say("write_again")), Command("minigpt report .")])


def _runs_table(found: Findings) -> Table:
    names, rows = found.names(found.arms), []
    for arm in found.arms:
        summary = arm.first.summary
        changed = [name for name in LABELLED if arm.named[name] != DEFAULTS[name] and name not in arm.ignored]
        rows.append(
            [
                *(names[arm.number], found.renamed(arm.named["data"]), ", ".join(map(str, sorted(arm.runs)))),
                *(f"{summary['parameters']:,}", f"{summary['train_tokens']:,}"),
                ", ".join(setting_words(name, arm.named[name]) for name in changed),
            ]
        )
    machines = set()
    for run in found.record.runs:
        device = run.summary.get("device", "?").partition(":")[0]
        machines.add(
            f"{device} in {run.summary.get('precision', '?')} with torch {run.versions.get('torch', '?')}"
        )
    header = ["Model", "Trained on", "Seeds", "Parameters", "Tokens", "Settings"]
    return Table(say("runs_table", machines=sorted(machines)), header, rows, prose=True)


def dials() -> Section:
    rope = ModelSettings().layout.rope
    r = ModelSettings(rope_scaling="linear").layout.rope.parameters(FACTOR * rope.train_length)

    def chosen(frequencies: np.ndarray) -> list[float]:
        return [float(f"{frequencies[pair]:.8g}") for pair in PAIRS]

    unscaled = chosen(rope.parameters(rope.context).omega)
    rows = [
        {"name": name, "frequencies": chosen(Scaling(name).frequencies(r)[0]), "farthest": r.length}
        for name in ("none", "linear", "ntk", "yarn")
    ]
    rows.append({"name": "rerope", "frequencies": unscaled, "farthest": rerope(r).window})
    data = {
        "trained": rope.train_length,
        "longest": r.length - 1,
        "pairs": PAIRS,
        "unscaled": unscaled,
        "rows": rows,
    }
    story = say("dials", pairs=rope.dim // 2, trained=rope.train_length, factor=FACTOR)
    return Section("What a scaling does", [Paragraph(story), Dials(data)])
