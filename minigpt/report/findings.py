"""The sections on what perplexity hides: recall and word order."""

from functools import partial

from minigpt.data.tasks import TASKS
from minigpt.measure.statistics import COPYING_GAIN
from minigpt.probe_registry import PROBES
from minigpt.report import plots
from minigpt.report.document import Element, Paragraph, Picture, Section
from minigpt.report.lines import Line, cell, comparable, line_table, measured_on, pivot_table, rows_of
from minigpt.study.arms import Arm
from minigpt.study.effects import difference
from minigpt.study.evidence import copies, far_recall, loss

# For each source, metric and format: the caption of its table.
CONTEXT_TABLES = {
    ("attention", "share_beyond", ".1%"): "Attention on keys a training length or more away, by length.",
    ("attention", "entropy", ".2f"): "Entropy of the last queries' attention, in nats, by length.",
    ("decoding", "slowdown", ".2f"): "Time of a cached step relative to that without positions, by length.",
}
ORDER_TABLES = {
    ("pairs", "accuracy", ".1%"): "Sentences that beat themselves with two words swapped, by distance.",
    ("pairs", "margin", ".2f"): "The margin by which they do, in nats.",
    ("order", "loss_change", ".2f"): "Rise of the last token's loss, by the span that is shuffled before it.",
    (
        "position",
        "error",
        ".1f",
    ): "Error of a linear probe for position, in tokens, by layer. A blind guess is "
    "off by a quarter of the length.",
    (
        "bands",
        "local_margin",
        ".2f",
    ): "Margin on adjacent swaps, in nats, by the RoPE pairs that are stopped.",
    (
        "bands",
        "far_recall",
        ".2f",
    ): "Recall from near the start of 1×, in nats, by the pairs that are stopped.",
    ("bands", "accuracy", ".1%"): "Accuracy on a task, by the RoPE pairs that are stopped.",
}


def recall(arms: list[Arm]) -> Section:
    elements: list[Element] = []
    copiers = [arm for arm in arms if copies(arm)]
    for lines in comparable([arm for arm in arms if arm not in copiers], "copying"):
        elements.append(
            Paragraph(
                "These models cannot copy inside their training length, or not with every seed, so they get "
                f"no map. A gain of {COPYING_GAIN} nats per token counts as copying."
            )
        )
        gains = [[cell(line.get("best_gain_inside").estimate(), ".2f")] for line in lines]
        elements.append(
            line_table("How much easier a repeated passage is.", lines, ["Best gain inside 1×"], gains)
        )
    elements += _against_perplexity(copiers)
    for lines in comparable(copiers, "recall"):
        elements.append(Paragraph(f"The maps are of the models that copy. {measured_on(lines)}"))
        top = max(o.value for line in lines for _, o in line.arm.observed if o.metric == "gain")
        for line in lines:
            caption = f"{line.label}: the gain on a passage planted so many tokens earlier ({_seeds(line)})."
            elements.append(Picture("recall", caption, plots.as_svg(partial(plots.recall_map, line, top))))
    for lines in comparable(arms, "passkey"):
        for length in sorted({n for line in lines for n in line.seen("length")}):
            rows = rows_of(lines, "item", "accuracy", length=length)
            elements.append(
                pivot_table(f"Pass keys recited at {length:,} tokens, by depth.", lines, rows, ".0%")
            )
    return Section("Use of context", elements + _tables(arms, "length", CONTEXT_TABLES) + _other_probes(arms))


def _other_probes(arms: list[Arm]) -> list[Element]:
    """A probe that has no table of its own in this file gets the one that the registry describes."""
    shown = {"recall", "passkey", *(source for source, _, _ in CONTEXT_TABLES | ORDER_TABLES)}
    elements = []
    for name, probe in PROBES.items():
        if name not in shown:
            across = "item" if probe.item else "length"
            elements += _tables(arms, across, {(name, probe.headline, probe.form): f"{probe.title}."})
    return elements


def _against_perplexity(arms: list[Arm]) -> list[Element]:
    """At the longest length that has both measurements."""
    for multiple in (32, 16, 8, 4, 2):
        points = {
            arm.label_on_its_text + f" + {variant}" * bool(variant): (
                rise.estimate().exp().mean,
                gain.estimate().mean,
            )
            for arm in arms
            for variant in arm.seen("recall", "variant")
            if (gain := far_recall(arm, multiple, variant)[1])
            and (rise := difference(loss(arm, multiple, variant), loss(arm, 1)))
        }
        if points:
            caption = (
                f"Each model that copies and was probed at {multiple}×, as a mean over seeds. Recall is "
                "from the furthest distance tried. Left of the upright line, the longer context lowers "
                "perplexity, and above the level one, the model copies from that far."
            )
            return [
                Picture(
                    "perplexity-against-recall",
                    caption,
                    plots.as_svg(partial(plots.trade_off, points, multiple)),
                )
            ]
    return []


def word_order(arms: list[Arm]) -> Section:
    elements: list[Element] = []
    for task in TASKS.values():
        of_task, chance = [arm for arm in arms if arm.task == task.name], f"Chance is {task.chance:.1%}."
        for lines in comparable(arms, "evaluate"):
            if lines[0].basis.task == task.name:
                caption = f"Accuracy on task:{task.name}, by length. {chance}"
                elements.append(pivot_table(caption, lines, rows_of(lines, "length", "accuracy"), ".1%"))
        for lines in comparable([arm for arm in of_task if not arm.seen("evaluate", "basis")], "validation"):
            caption = f"Accuracy on task:{task.name} at the training length. {chance}"
            cells = [
                [str(line.arm["layers"]), cell(line.get("accuracy").estimate(), ".1%")] for line in lines
            ]
            elements.append(line_table(caption, lines, ["Layers", "Accuracy"], cells))
    return Section("Word order", elements + _tables(arms, "item", ORDER_TABLES))


def _tables(arms: list[Arm], key: str, kinds: dict[tuple[str, str, str], str]) -> list[Element]:
    return [
        pivot_table(caption, lines, rows_of(lines, key, metric), form)
        for (source, metric, form), caption in kinds.items()
        for lines in comparable([arm for arm in arms if metric in arm.seen(source, "metric")], source)
    ]


def _seeds(line: Line) -> str:
    return "one seed" if line.seeds == 1 else f"the mean of {line.seeds} seeds"
