"""The comparisons behind each claim. Where no run could have shown it, a claim is not tested."""

import math
from functools import partial

from minigpt.measure.statistics import COPYING_GAIN, ROUNDING
from minigpt.measure.statistics import USABLE_RATIO as FLAT
from minigpt.study.arms import Arm
from minigpt.study.effects import difference
from minigpt.study.evidence import Evidence, best, copies, far_recall, get, is_plain, loss, rows_at_4x
from minigpt.study.observations import Variant
from minigpt.study.statistics import BySeed, Estimate, Part, Side, judge, judge_exactly, weigh
from minigpt.support.tables import Row

SUDDEN = 1.5
NEAR_CHANCE, SOLVED = 0.55, 0.9
HARM = 0.05
SLOW = 1.25


def _ratio(what: str, top: BySeed, bottom: BySeed, side: Side, threshold: float) -> Part:
    return judge(what, lambda: top - bottom, side, threshold, ratio=True)


def _validation_ratio(what: str, top: Arm | None, bottom: Arm | None, side: Side) -> Part:
    return _ratio(what + _on(top), get(top, "validation", "loss"), get(bottom, "validation", "loss"), side, 1)


def _control(what: str, name: str, arms: list[Arm]) -> Part:
    found = [
        (id(a), seed, v)
        for a in arms
        for (_, seed), v in a.get("controls", "change", item=name).values.items()
    ]
    return judge_exactly(
        what, list({(arm, seed): value for arm, seed, value in sorted(found)}.values()), ROUNDING
    )


def _on(arm: Arm | None) -> str:
    return f", on {arm.text}" if arm else ""


def _doubted(part: Part, reason: str) -> Part:
    return part._replace(verdict="inconclusive", found=f"{part.found}, but {reason}")


def unmasked_attention(e: Evidence) -> list[Part]:
    return [_control("Change of the output", "unmasked", e.arms)]


def offsets_and_norms(e: Evidence) -> list[Part]:
    arms = [arm for arm in e.arms if arm["pos"] == "rope" and is_plain(arm)]
    return [
        _control("Change of the output when all positions shift", "shift", arms),
        _control("Change of a key's length under rotation", "norm", arms),
    ]


def learned_positions_stop(e: Evidence) -> list[Part]:
    """A length counts only if another scheme was scored at it, so that a short text proves nothing."""
    scored: dict[int, float] = {}
    if learned := e.for_length("learned"):
        found = [
            o
            for arm in e.peers(learned).values()
            for _, o in arm.observed
            if o.metric == "scored" and o.value
        ]
        reachable = {(o.basis, o.length) for o in found if (o.length or 0) > learned["context"]}
        for seed, o in learned.observed:
            if o.metric == "scored" and (o.basis, o.length) in reachable:
                scored[seed] = scored.get(seed, 0) + o.value
    return [judge_exactly("Lengths past 1× that could be scored", list(scored.values()), 0, ".0f")]


def who_bit_whom(layers: int, e: Evidence) -> list[Part]:
    arm = e.on_task("roles", "none", layers=layers)
    found = judge("Accuracy", lambda: get(arm, "validation", "accuracy"), "below", NEAR_CHANCE, ".1%")
    twins = (other for other in e.arms if arm and other.differs_only_in(arm, "pos", "layers"))
    is_solved = any(min(t.get("validation", "accuracy").values.values(), default=0) >= SOLVED for t in twins)
    return [found] if is_solved else []  # too little training would leave any model at chance


def _budgets(e: Evidence, pos: str) -> list[Arm]:
    arm = e.prose.get(pos)
    return sorted(
        (other for other in e.text if arm and other.differs_only_in(arm, "steps")), key=lambda a: a["steps"]
    )


def _ends_lower(e: Evidence, winner: str, loser: str) -> list[Part]:
    """A gap that is closing fast measures the speed of learning, and says little of the end."""
    pairs = [(arm, e.peers(arm)[loser]) for arm in _budgets(e, winner) if loser in e.peers(arm)]
    if len(pairs) < 2:
        return []
    what = f"Perplexity of {winner} relative to {loser}, after {{:,}} steps"
    first, last = (
        _validation_ratio(what.format(a["steps"]), a, b, "below") for a, b in (pairs[0], pairs[-1])
    )
    early, late = (math.log(part.estimate.mean) if part.estimate else 0 for part in (first, last))
    if last.verdict == "reproduced" and late > early / 2:
        return [_doubted(last, f"over half of the gap has closed since step {pairs[0][0]['steps']:,}")]
    return [last]


def positions_help(e: Evidence) -> list[Part]:
    return [part for pos in e.prose if pos != "none" for part in _ends_lower(e, pos, "none")]


def rope_ends_lower(e: Evidence) -> list[Part]:
    return [part for pos in ("sinusoidal", "learned") for part in _ends_lower(e, "rope", pos)]


def rope_learns_faster(e: Evidence) -> list[Part]:
    return [
        _validation_ratio(
            f"Perplexity of rope relative to {pos}, after {arm['steps']:,} steps",
            arm,
            e.peers(arm).get(pos),
            "below",
        )
        for arm in _budgets(e, "rope")[:-1][:1]
        for pos in ("sinusoidal", "learned")
    ]


def values_stay_still(e: Evidence) -> list[Part]:
    plain = e.prose.get("rope")
    twins = [
        arm for arm in e.arms if plain and arm is not plain and arm.differs_only_in(plain, "rope_values")
    ]
    return [
        _validation_ratio("Perplexity with v rotated relative to without", arm, plain, "above")
        for arm in twins
    ]


def fast_pairs(e: Evidence) -> list[Part]:
    fast, slow = (get(e.prose.get("rope"), "bands", "local_margin", item=off) for off in ("fast", "slow"))
    what = f"Margin on adjacent swaps, slow pairs off minus fast pairs off (nats){_on(e.prose.get('rope'))}"
    return [judge(what, lambda: slow - fast, "above", 0)]


def slow_pairs(e: Evidence) -> list[Part]:
    able = [
        a
        for a in e.text
        if min(a.get("bands", "far_recall", item="none").values.values(), default=0) >= COPYING_GAIN
    ]
    intact, without = (get(best(able), "bands", "far_recall", item=off).values for off in ("none", "slow"))
    lost = BySeed({key: 1 - without[key] / value for key, value in intact.items()})
    what = f"Share of far recall lost with the slow pairs off{_on(best(able))}"
    return [judge(what, lambda: lost, "above", HARM, ".1%")]


def local_order_under_scaling(e: Evidence) -> list[Part]:
    def gain(scaling: str) -> BySeed:
        ours, linear = (
            get(e.prose.get("rope"), "pairs", "margin", Variant(n, 4), item=1) for n in (scaling, "linear")
        )
        return ours - linear

    what, on = "Margin on adjacent swaps at factor 4, {} minus linear (nats)", _on(e.prose.get("rope"))
    return [judge(what.format(name) + on, partial(gain, name), "above", 0) for name in ("ntk", "yarn")]


def extrapolates(pos: str, e: Evidence) -> list[Part]:
    arm = e.for_length(pos)
    return [_ratio(f"Perplexity at 2× relative to 1×{_on(arm)}", loss(arm, 2), loss(arm, 1), "below", FLAT)]


def fails_at_once(e: Evidence) -> list[Part]:
    arm = e.for_length("sinusoidal")
    return [
        _ratio(
            f"Perplexity at 1.25× relative to 1×{_on(arm)}", loss(arm, 1.25), loss(arm, 1), "above", SUDDEN
        )
    ]


def linear_untuned(e: Evidence) -> list[Part]:
    what, rope = "Perplexity at 4× relative to unscaled at 4×", e.extendable
    return [_ratio(what + _on(rope), loss(rope, 4, Variant("linear")), loss(rope, 4), "below", 1)]


def linear_tuned(e: Evidence) -> list[Part]:
    arm = e.tuned("linear")
    what = f"Perplexity at 4× relative to the parent's at 1×, after {arm['steps'] if arm else 0:,} steps"
    return [_ratio(what + _on(arm), loss(arm, 1), loss(e.extendable, 1), "below", FLAT)]


def linear_beats_the_control(e: Evidence) -> list[Part]:
    arm, free = e.tuned("linear"), ("rope_scaling", "rope_factor", "rope_original_context")
    controls = [c for c in e.arms if arm and c["rope_scaling"] == "none" and c.differs_only_in(arm, *free)]
    what = "Perplexity at 4× relative to the same fine-tune with no scaling"
    return [_ratio(what + _on(arm), loss(arm, 1), loss(control, 1), "below", 1) for control in controls]


def keeps_perplexity(scaling: str, multiple: int, e: Evidence) -> list[Part]:
    what, rope = f"Perplexity at {multiple}× relative to 1×", e.extendable
    return [_ratio(what + _on(rope), loss(rope, multiple, Variant(scaling)), loss(rope, 1), "below", FLAT)]


def keeps_recall(scaling: str, multiple: int, e: Evidence) -> list[Part]:
    distance, gain = far_recall(e.extendable, multiple, Variant(scaling))
    what = f"Recall from {distance:,} tokens back (nats){_on(e.extendable)}"
    return [judge(what, lambda: gain, "above", COPYING_GAIN, ".2f")]


def _over_documents(row: Row, metric: str) -> Estimate:
    return Estimate(row[metric], row[f"{metric}_low"], row[f"{metric}_high"], 1)


def pretrained_perplexity(scaling: str, e: Evidence) -> list[Part]:
    return [
        weigh(f"Perplexity at 4× relative to 1×, {model.name}", _over_documents(row, "ratio"), "below", FLAT)
        for model in e.pretrained
        for row in [row for row in rows_at_4x(model, scaling) if row["ratio"]][:1]
    ]


def pretrained_recall(scaling: str, e: Evidence) -> list[Part]:
    parts = []
    for model in e.pretrained:
        row = max(rows_at_4x(model, scaling, "recall"), key=lambda row: row["distance"], default=None)
        if row and 4 * row["distance"] > row["length"]:
            what = f"Recall from {row['distance']:,} tokens back, {model.name} (nats)"
            parts.append(weigh(what, _over_documents(row, "gain"), "above", COPYING_GAIN, ".2f"))
    return parts


def more_context_helps(e: Evidence) -> list[Part]:
    """Against 2×, since at 1× some targets have only half a window before them."""
    arm = e.tuned("yarn")
    return [
        _ratio(
            f"Perplexity at 4× relative to 2×, after a fine-tune under YaRN{_on(arm)}",
            loss(arm, 1),
            loss(arm, 0.5),
            "below",
            1,
        )
    ]


def hybrid_extrapolates(e: Evidence) -> list[Part]:
    arm = best(list(filter(copies, e.hybrids)))
    return [_ratio(f"Perplexity at 8× relative to 1×{_on(arm)}", loss(arm, 8), loss(arm, 1), "below", FLAT)]


def flat_means_used(e: Evidence) -> list[Part]:
    parts = []
    for arm in filter(copies, e.text + e.hybrids):
        for variant in arm.seen("recall", "variant", length=4 * arm["context"]):
            (distance, gain), rise = (
                far_recall(arm, 4, variant),
                difference(loss(arm, 4, variant), loss(arm, 1)),
            )
            hides_it = variant and variant.scaling.startswith("window")  # so it would fail by construction
            if gain and rise and rise.estimate().exp().mean <= FLAT and not hides_it:
                what = f"Recall from {distance:,} tokens back, {arm.label_under(variant)} (nats)"
                parts.append(judge(what, partial(BySeed, gain.values), "above", COPYING_GAIN, ".2f"))
    return parts


def biases_slow_decoding(on_cpu: bool, e: Evidence) -> list[Part]:
    arms = e.prose if "alibi" in e.prose else e.copying

    def time(pos: str) -> BySeed:
        arm = arms.get(pos)
        runs = arm.runs.values() if arm else []
        timings = (found.get("probes", {}).get("decoding") for run in runs for found in run.measurements)
        if {timing.get("device", "cpu") == "cpu" for timing in timings if timing} != {on_cpu}:
            arm = None
        return get(arm, "decoding", "slowdown", length=arm and 4 * arm["context"]).map(math.log)

    what = "Time of a step at 4×, {} relative to rope"
    return [_ratio(what.format(pos), time(pos), time("rope"), "above", SLOW) for pos in ("alibi", "t5")]
