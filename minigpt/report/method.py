"""The closing sections: what a scaling does, the method, its limits, and how to rebuild the report."""

import numpy as np

from minigpt.positions.remap import rerope
from minigpt.positions.scalings import Scaling
from minigpt.report.document import Command, Dials, Element, Paragraph, Section, Table
from minigpt.runs.records import Report
from minigpt.settings import ModelSettings
from minigpt.study.arms import Arm

FACTOR = 4
PAIRS = (0, 3, 6, 9)


def method(record: Report, arms: list[Arm]) -> Section:
    def row(arm: Arm) -> list[str]:
        s, summary = arm.first.settings, arm.first.summary
        return [
            *(arm.label, s["data"], ", ".join(map(str, sorted(arm.runs)))),
            *(f"{s['layers']} × {s['dim']}", f"{summary['parameters']:,}", f"{s['context']:,}"),
            *(f"{s['steps']:,} × {s['batch_size']}", f"{s['optimizer']}, {s['lr']:g}"),
        ]

    header = ["Model", "Data", "Seeds", "Shape", "Parameters", "Context", "Steps × batch", "Optimiser, rate"]
    machines = sorted(
        {
            f"{run.summary.get('device', '?').partition(':')[0]} in "
            f"{run.summary.get('precision', '?')} with torch {run.versions.get('torch', '?')}"
            for run in record.runs
        }
    )
    return Section(
        "Method",
        [
            Paragraph(
                "Each number is a mean over seeds, with Student's 95% interval in brackets or as a band. "
                "One seed gives no interval. Perplexities are averaged as losses. A seed gives every "
                "scheme the same trunk and the same batches, so differences are paired by seed."
            ),
            Paragraph(
                "Runs count for a claim only if they could have shown it, as its rule says. "
                "A part of a claim is reproduced if its whole interval is on the claim's side of the "
                "threshold, contradicted if all of it is on the other, and otherwise inconclusive. "
                "Identities must hold in every run. One contradicted part contradicts the claim, and all "
                "must be reproduced to reproduce it."
            ),
            Paragraph(
                "Under the protocol same-targets, every length scores the very same held-out tokens, and "
                "only their context grows. A scaling's factor is the length divided by the training "
                "length, or 1 for dynamic, unless one is named."
            ),
            Table(f"The runs, trained on {'; '.join(machines)}.", header, list(map(row, arms))),
        ],
    )


def limits(record: Report, arms: list[Arm]) -> Section:
    parameters, tokens = (
        max(run.summary[key] for run in record.runs) for key in ("parameters", "train_tokens")
    )
    elements: list[Element] = [
        Paragraph(
            f"The largest run here has {parameters:,} parameters, and the longest run saw {tokens:,} "
            "tokens. The published numbers come from models of 100 million parameters or more, on other "
            "text. A verdict holds for this scale and this recipe: a gap may be only learning speed, and "
            "may close or turn."
        ),
        Paragraph(
            "Intervals cover the seed, and not the choice of text: all seeds score the same targets, and "
            "recall the same passages. They are not corrected for the number of comparisons. With few seeds "
            "they are wide, and can pass a natural bound such as 100%."
        ),
    ]
    if alone := sum(len(arm.runs) == 1 for arm in arms):
        elements.append(Paragraph(f"{alone} of the {len(arms)} models have one seed, and so no interval."))
    if record.missing:
        elements.append(
            Table("Left out of this report.", ["Job and cause"], [[t] for t in record.missing], prose=True)
        )
    return Section("Limits", elements)


def rebuilding(record: Report) -> Section:
    elements: list[Element] = []
    for sweep in record.sweeps:
        elements += [
            Paragraph(f"This trains and measures “{sweep.title}” from nothing:"),
            Command(sweep.command),
        ]
    elements += [
        Paragraph("In this report's folder, this writes it again from results.json alone:"),
        Command("minigpt report ."),
    ]
    return Section("Rebuilding it", elements)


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
    story = (
        "RoPE turns each pair of a key by its distance from the query. These are four of the default "
        f"head's {rope.dim // 2} pairs, trained at {rope.train_length} tokens and scaled for {FACTOR}×. A "
        "fast pair has seen every angle in training. A slow one has seen only an arc, and past the training "
        "length it leaves it. Linear interpolation slows every pair, and so blurs neighbours. NTK-aware "
        "scaling and YaRN spare the fast pairs. ReRoPE stops them all at its window."
    )
    return Section("What a scaling does", [Paragraph(story), Dials(data)])
