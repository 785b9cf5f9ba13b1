"""The values behind each claim. claims.toml names a function here, and holds the threshold.

A query yields the parts of its claim. If no run could have shown the claim, it yields none or empty ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pandas import DataFrame

from minigpt.measure.statistics import COPYING_GAIN, USABLE_RATIO
from minigpt.positions.registry import SCHEME_SETTINGS
from minigpt.study.arms import Arm
from minigpt.study.evidence import BREAKS, Evidence, is_plain, most_trained
from minigpt.study.labels import labels
from minigpt.study.statistics import one_basis, paired

SOLVED = 0.9  # the accuracy from which a task counts as solved
ADDED = ("sinusoidal", "learned")
CONTROLS = {
    "unmasked": "Change of the output",
    "shift": "Change of the output when all positions shift",
    "norm": "Change of a key's length under rotation",
}


class Part(NamedTuple):
    """Rows of the frame, one for each seed. Those in `minus` are subtracted from them, seed by seed."""

    what: str
    rows: DataFrame
    minus: DataFrame | None = None
    doubt: str = ""  # why even a clear result would not settle the claim


Parts = Iterator[Part]


def _on(arm: Arm | None) -> str:
    return f", on {arm.text}" if arm else ""


# Identities.


def control(e: Evidence, names: list[str]) -> Parts:
    for name in names:
        arms = [arm for arm in e.arms if name == "unmasked" or (arm["pos"] == "rope" and is_plain(arm))]
        yield Part(CONTROLS[name], e.study.select("controls", "change", arms, item=name))


def lengths_of_a_learned_table(e: Evidence) -> Parts:
    """A length counts only if some scheme was scored at it, so that a short text proves nothing."""
    if learned := e.for_length("learned"):
        rows = e.study.select("evaluate", "scored", e.rivals(learned).values()).query("multiple > 1")
        rows = rows[rows.groupby(["basis", "length"])["value"].transform("any").astype(bool)]
        yield Part("Lengths past 1× that could be scored", rows[rows["arm"] == learned.number])


# Word order.


def who_bit_whom(e: Evidence, layers: int) -> Parts:
    """Too little training would leave any model at chance, so another model must have solved the task."""
    blind = [arm for arm in e.arms if arm.task == "roles" and arm["pos"] == "none" and is_plain(arm)]
    arm = most_trained([arm for arm in blind if arm["layers"] == layers])
    twins = e.study.select("validation", "accuracy", e.twins(arm, "pos", "layers", *SCHEME_SETTINGS))
    if twins.groupby("arm")["value"].min().max() >= SOLVED:
        yield Part("Accuracy", e.rows(arm, "validation", "accuracy"))


def _validation(e: Evidence, what: str, arm: Arm, other: Arm | None) -> Part:
    return Part(what + _on(arm), e.rows(arm, "validation", "loss"), e.rows(other, "validation", "loss"))


def _at_each_budget(e: Evidence, pos: str, rival: str) -> list[Part]:
    """Compare two schemes after each number of steps that both were trained for, from the fewest."""
    parts = []
    for arm in sorted(e.twins(e.for_word_order.get(pos), "steps"), key=lambda arm: arm["steps"]):
        if other := e.rivals(arm).get(rival):
            what = f"Perplexity of {pos} relative to {rival}, after {arm['steps']:,} steps"
            parts.append(_validation(e, what, arm, other))
    return parts


def _at_the_end(e: Evidence, pos: str, rival: str) -> Parts:
    """A gap that is closing fast measures the speed of learning, and says little of the end."""
    parts = _at_each_budget(e, pos, rival)
    if len(parts) > 1:
        early, late = (paired(part.rows, part.minus)["value"].mean() for part in (parts[0], parts[-1]))
        if late > early / 2:
            yield parts[-1]._replace(doubt="over half of the gap has closed since the shortest budget")
        else:
            yield parts[-1]


def schemes_against_none(e: Evidence) -> Parts:
    for pos in e.for_word_order:
        if pos != "none":
            yield from _at_the_end(e, pos, "none")


def rope_against_added_positions(e: Evidence) -> Parts:
    for rival in ADDED:
        yield from _at_the_end(e, "rope", rival)


def rope_early_in_training(e: Evidence) -> Parts:
    for rival in ADDED:
        parts = _at_each_budget(e, "rope", rival)
        if len(parts) > 1:
            yield parts[0]


def rotated_values(e: Evidence) -> Parts:
    rope = e.for_word_order.get("rope")
    for arm in e.twins(rope, "rope_values"):
        if arm["rope_values"]:
            yield _validation(e, "Perplexity with v rotated relative to without", arm, rope)


def fast_pairs(e: Evidence) -> Parts:
    rope = e.for_word_order.get("rope")
    slow, fast = (e.rows(rope, "bands", "local_margin", item=stopped) for stopped in ("slow", "fast"))
    yield Part(f"Margin on adjacent swaps, slow pairs off minus fast pairs off (nats){_on(rope)}", slow, fast)


def slow_pairs(e: Evidence) -> Parts:
    least = e.study.select("bands", "far_recall", item="none").groupby("arm")["value"].min()
    arm = most_trained([arm for arm in e.plain if least.get(arm.number, 0) >= COPYING_GAIN])
    intact, stopped = (e.rows(arm, "bands", "far_recall", item=stopped) for stopped in ("none", "slow"))
    lost = paired(intact.assign(intact=intact["value"]), stopped).eval("value = value / intact")
    yield Part(f"Share of far recall lost with the slow pairs off{_on(arm)}", lost)


def local_order_under_scaling(e: Evidence) -> Parts:
    rope = e.for_word_order.get("rope")

    def margin(scaling: str) -> DataFrame:
        return e.rows(rope, "pairs", "margin", f"{scaling}, factor 4", item=1)

    for scaling in ("ntk", "yarn"):
        what = f"Margin on adjacent swaps at factor 4, {scaling} minus linear (nats){_on(rope)}"
        yield Part(what, margin(scaling), margin("linear"))


# Long context.


def _rise(e: Evidence, arm: Arm | None, multiple: float, scaling: str = "") -> Part:
    what = f"Perplexity at {multiple:g}× relative to 1×{_on(arm)}"
    return Part(what, e.loss(arm, multiple, scaling), e.loss(arm, 1))


def unscaled_rise(e: Evidence, pos: str, multiples: list[float]) -> Parts:
    for multiple in multiples:
        yield _rise(e, e.for_length(pos), multiple)


def scaled_rise(e: Evidence, scaling: str, multiple: int) -> Parts:
    yield _rise(e, e.extendable, multiple, scaling)


def hybrid_rise(e: Evidence) -> Parts:
    yield _rise(e, most_trained(e.hybrids), 8)


def linear_untuned(e: Evidence) -> Parts:
    rope = e.extendable
    what = f"Perplexity at 4× relative to unscaled at 4×{_on(rope)}"
    yield Part(what, e.loss(rope, 4, "linear"), e.loss(rope, 4))


def linear_tuned(e: Evidence) -> Parts:
    if arm := e.tuned("linear"):  # A fine-tune's own 1× is its parent's 4×.
        what = f"Perplexity at 4× relative to the parent's at 1×, after {arm['steps']:,} steps{_on(arm)}"
        yield Part(what, e.loss(arm, 1), e.loss(arm.parent, 1))


def linear_against_its_control(e: Evidence) -> Parts:
    arm = e.tuned("linear")
    for twin in e.twins(arm, "rope_scaling", "rope_factor", "rope_original_context"):
        if twin["rope_scaling"] == "none":
            what = f"Perplexity at 4× relative to the same fine-tune with no scaling{_on(arm)}"
            yield Part(what, e.loss(arm, 1), e.loss(twin, 1))


def gain_from_context(e: Evidence) -> Parts:
    """This compares 4× with 2×, since at 1× some targets have only half a window before them."""
    arm = e.tuned("yarn")
    what = f"Perplexity at 4× relative to 2×, after a fine-tune under YaRN{_on(arm)}"
    yield Part(what, e.loss(arm, 1), e.loss(arm, 0.5))


def _far_recall(gains: DataFrame, multiple: int, whose: str) -> Parts:
    """Take the furthest distance that was tried in windows of this length, if it is past 1×."""
    gains = gains[(gains["multiple"] == multiple) & (gains["item"] * multiple > gains["length"])]
    if len(gains):
        furthest = gains["item"].max()
        yield Part(f"Recall from {furthest:,} tokens back (nats){whose}", gains[gains["item"] == furthest])


def scaled_recall(e: Evidence, scaling: str, multiple: int) -> Parts:
    yield from _far_recall(e.rows(e.extendable, "recall", "gain", scaling), multiple, _on(e.extendable))


def recall_of_flat_models(e: Evidence) -> Parts:
    names = labels(e.arms)
    for arm in [arm for arm in e.copiers if arm in e.plain or arm in e.hybrids]:
        for variant, gains in e.study.select("recall", "gain", [arm]).groupby("variant", sort=False):
            hides_the_passage = variant.startswith("window")  # so it would fail by construction
            if e.rise(arm, 4, variant) <= USABLE_RATIO and not hides_the_passage:
                yield from _far_recall(gains, 4, ", " + " + ".join(filter(None, [names[arm], variant])))


def decoding_time(e: Evidence, on_cpu: bool) -> Parts:
    arms = e.for_word_order if "alibi" in e.for_word_order else e.copying

    def time(pos: str) -> DataFrame:
        rows = e.rows(arms.get(pos), "decoding", "slowdown", multiple=4)
        rows = rows[(rows["item"].fillna("cpu") == "cpu") == on_cpu]  # a timing's item is its device
        return rows.assign(value=np.log(rows["value"]))

    for pos in ("alibi", "t5"):
        yield Part(f"Time of a step at 4×, {pos} relative to rope", time(pos), time("rope"))


# Pretrained models.


def _extendable_models(e: Evidence) -> Iterator[tuple[int, str]]:
    """Yield the number and the name of each pretrained model that copies, and that breaks unscaled."""
    for number, model in e.study.pretrained.items():
        gains = e.study.select("copying", "best_gain_inside", arm=number)
        if _pretrained_ratio(e, number, "")["value"].max() >= BREAKS and gains["value"].max() >= COPYING_GAIN:
            yield number, model.name


def _pretrained_ratio(e: Evidence, number: int, variant: str) -> DataFrame:
    rows = e.study.select(
        "evaluate", "ratio", arm=number, variant=variant, multiple=4, protocol="same-targets"
    )
    return one_basis(rows)


def pretrained_rise(e: Evidence, scaling: str) -> Parts:
    for number, name in _extendable_models(e):
        yield Part(f"Perplexity at 4× relative to 1×, {name}", _pretrained_ratio(e, number, scaling))


def pretrained_recall(e: Evidence, scaling: str) -> Parts:
    for number, name in _extendable_models(e):
        yield from _far_recall(e.study.select("recall", "gain", arm=number, variant=scaling), 4, f", {name}")
