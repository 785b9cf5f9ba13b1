"""What each setting that varies among the runs does, paired by seed against a baseline."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from minigpt.positions.registry import ignored_settings
from minigpt.study.arms import DEFAULTS, Arm, value_words
from minigpt.study.observations import Basis, Variant
from minigpt.study.statistics import BySeed, Estimate, Incomparable
from minigpt.support.errors import UserError
from minigpt.support.tables import listing

# Settings that may change along with an axis, by a default or by a preset's [scheme.NAME] table.
FOLLOWERS = {
    "pos": ("pos_scale", "pos_lr", "nope_every", *(name for name in DEFAULTS if name.startswith("rope_"))),
    "rope_scaling": ("rope_factor", "rope_original_context"),
    "context": ("rope_factor", "rope_original_context"),
    "optimizer": ("lr",),
    "tokenizer": ("vocab_size",),
}
ANY = Basis("", "")


class Metric(NamedTuple):
    name: str
    where: str
    of: Callable[[Arm], BySeed]  # lower is better
    is_ratio: bool = True  # `of` is a logarithm


class Effect(NamedTuple):
    axis: str
    metric: Metric
    baseline: Any
    changes: dict[Any, Estimate]  # each other value's, from the baseline's
    best: Any
    tied: list[Any]  # those that the data cannot tell from the best
    depends: bool  # a value is clearly better under some other settings, and clearly worse under others


@dataclass(frozen=True)
class Family:
    """Arms that can be compared: those validated on one text, and all fine-tunes or none."""

    text: str
    arms: list[Arm]
    baseline: Arm

    @property
    def title(self) -> str:
        return f"{self.text}, fine-tunes" if self.baseline.is_tuned else self.text

    @cached_property
    def axes(self) -> dict[str, list[dict[Any, Arm]]]:
        return axes(self.arms, self.baseline)

    def effects(self) -> list[Effect]:
        found = (
            self._effect(axis, groups, metric)
            for axis, groups in self.axes.items()
            for metric in self._metrics(axis)
        )
        return [effect for effect in found if effect]

    def scope(self, axis: str) -> str:
        """Where this axis was varied, if that was under only some values of another."""
        found, limits = self.axes, []
        arms = [arm for group in found[axis] for arm in group.values()]
        for other in found:
            values = list(dict.fromkeys(arm.named[other] for arm in _readers(arms, other)))
            is_own = other == axis or axis in FOLLOWERS.get(other, ())
            if not is_own and 0 < len(values) < len({v for group in found[other] for v in group}):
                limits.append(f"{other} {' or '.join(map(value_words, values))}")
        return f"with {listing(limits)}" if limits else ""

    def _metrics(self, axis: str) -> list[Metric]:
        if self.baseline.task:
            return [
                Metric("accuracy", "", lambda arm: arm.get("validation", "accuracy").map(lambda x: -x), False)
            ]
        if axis in ("tokenizer", "vocab_size") or (axis == "data" and self.baseline.named["val_data"]):
            return [Metric("bits per byte", "", _log_bpb)]
        metrics = [Metric("perplexity", "", lambda arm: arm.get("validation", "loss"))]
        longest = max((length for arm in self.arms for length in lengths_scored(arm)), default=0)
        if longest > self.baseline["context"]:
            metrics.append(Metric("perplexity", f"at {longest:,} tokens", partial(loss_at, length=longest)))
        return metrics

    def _effect(self, axis: str, groups: list[dict[Any, Arm]], metric: Metric) -> Effect | None:
        def pairs(value: Any, other: Any) -> list[BySeed]:
            found = (
                difference(metric.of(g[value]), metric.of(g[other]))
                for g in groups
                if {value, other} <= g.keys()
            )
            return list(filter(None, found))

        values = list(dict.fromkeys(v for group in groups for v, arm in group.items() if metric.of(arm)))
        if not values:
            return None
        base = self.baseline.named[axis] if self.baseline.named[axis] in values else values[0]
        changes = {v: _averaged(found) for v in values if v != base and (found := pairs(v, base))}
        if not changes:
            return None
        best = min([base, *changes], key=lambda v: changes[v].mean if v in changes else 0)
        tied = [
            v
            for v in [base, *changes]
            if v != best and not ((found := pairs(best, v)) and _sign(_averaged(found)) < 0)
        ]
        depends = any({-1, 1} <= {_sign(pair.estimate()) for pair in pairs(v, base)} for v in changes)
        return Effect(axis, metric, base, changes, best, tied, depends)


def families(arms: list[Arm], asked: dict[str, Any]) -> list[Family]:
    """`asked` holds the settings of the baseline that the user named, if any."""
    groups: dict[tuple[str, bool], list[Arm]] = {}
    for arm in arms:
        groups.setdefault((arm.text, arm.is_tuned), []).append(arm)
    return [Family(text, group, nearest(group, asked)) for (text, _), group in groups.items()]


def require_baseline(asked: dict[str, Any], runs: list[dict[str, Any]]) -> None:
    for name, value in asked.items():
        if value not in (present := list(dict.fromkeys(run[name] for run in runs))):
            raise UserError(
                f"the baseline matches no run: it has {name} = {value_words(value)}, "
                f"and the runs have {', '.join(map(value_words, present))}."
            )


def nearest(arms: list[Arm], wanted: dict[str, Any]) -> Arm:
    """To these settings; then RoPE, the most seeds, and the nearest to the defaults. Never by its result."""

    def matches(arm: Arm, settings: dict[str, Any]) -> int:
        return sum(arm.named.get(name) == value for name, value in settings.items())

    return max(
        arms,
        key=lambda a: (matches(a, wanted), a["pos"] == DEFAULTS["pos"], len(a.runs), matches(a, DEFAULTS)),
    )


def axes(arms: list[Arm], baseline: Arm) -> dict[str, list[dict[Any, Arm]]]:
    """For each setting that some arms differ in alone, the groups of such arms, each by its value."""
    found = {}
    for axis in [name for name in baseline.named if len({arm.named[name] for arm in arms}) > 1]:
        groups: dict[object, dict[Any, list[Arm]]] = {}
        for arm in _readers(arms, axis):
            rest = [v for name, v in arm.named.items() if name not in (axis, *FOLLOWERS.get(axis, ()))]
            groups.setdefault((arm.parent, *rest), {}).setdefault(arm.named[axis], []).append(arm)
        if varied := [group for group in groups.values() if len(group) > 1]:
            found[axis] = [
                {v: nearest(alike, baseline.named) for v, alike in group.items()} for group in varied
            ]
    return found


def _readers(arms: list[Arm], setting: str) -> list[Arm]:
    return [arm for arm in arms if setting not in ignored_settings(arm["pos"])]


def lengths_scored(arm: Arm) -> list[int]:
    return [length for length in arm.seen("evaluate", "length", variant=None) if loss_at(arm, length)]


def loss_at(arm: Arm, length: int, variant: Variant | None = None) -> BySeed:
    """On its own text, under same-targets: elsewhere a longer window gains by having fewer early targets."""
    found = arm.get("evaluate", "loss", variant, length=length).values
    wanted = (arm["val_data"], "same-targets")
    return BySeed({key: value for key, value in found.items() if (key[0].text, key[0].protocol) == wanted})


def difference(one: BySeed, other: BySeed) -> BySeed:
    try:
        return one - other
    except Incomparable:
        return BySeed({})


def _log_bpb(arm: Arm) -> BySeed:
    found = arm.get("validation", "bpb").values
    return BySeed({(ANY, seed): math.log(value) for (_, seed), value in found.items() if value > 0})


def _averaged(differences: list[BySeed]) -> Estimate:
    """Over the other settings first. Runs of one seed share their batches, so only seeds are independent."""
    by_seed: dict[int, list[float]] = {}
    most = max(found.estimate().seeds for found in differences)
    for found in [one for one in differences if one.estimate().seeds == most]:  # or seeds would be unlike
        for (basis, seed), value in found.values.items():
            if basis == found.basis():
                by_seed.setdefault(seed, []).append(value)
    return BySeed({(ANY, seed): statistics.fmean(values) for seed, values in by_seed.items()}).estimate()


def _sign(estimate: Estimate) -> int:
    """0 unless the whole interval lies on one side of zero."""
    return 0 if estimate.low is None or estimate.high is None else (estimate.low > 0) - (estimate.high < 0)
