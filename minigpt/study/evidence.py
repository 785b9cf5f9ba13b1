"""Which runs can speak to a claim. They are picked by their settings and abilities, never by their result."""

from collections.abc import Iterator, Sequence

from minigpt.measure.statistics import COPYING_GAIN
from minigpt.runs.records import Json, ReportedModel
from minigpt.study.arms import Arm
from minigpt.study.effects import difference, loss_at
from minigpt.study.observations import Variant, sample_size
from minigpt.study.statistics import BySeed

NOTHING = BySeed({})
BREAKS = 1.5  # perplexity at 4× relative to 1×, unscaled
SCHEME = ("pos", "pos_scale", "pos_lr")  # a preset may give each scheme its own
CODE = "sympy-source"


class Evidence:
    """Each comparison is the largest set of text models that differ in their scheme alone."""

    def __init__(self, arms: list[Arm], models: Sequence[ReportedModel] = ()) -> None:
        self.arms = arms
        self.pretrained = [model for model in models if _is_extendable(model)]
        self.text = [arm for arm in arms if not arm.task and is_plain(arm)]
        self.hybrids = [arm for arm in arms if not arm.task and _is_hybrid(arm)]
        # For word order. The study keeps its code for long context. Any corpus will do, and claims name it.
        self.prose = self._largest([arm for arm in self.text if arm.named["data"] != CODE] or self.text)
        self.copying = self._largest([arm for arm in self.text if arm["pos"] == "rope" and copies(arm)])

    def _largest(self, arms: list[Arm]) -> dict[str, Arm]:
        return max(map(self.peers, arms), key=_weight, default={})

    def peers(self, arm: Arm) -> dict[str, Arm]:
        return {other["pos"]: other for other in self.text if other.differs_only_in(arm, *SCHEME)} | {
            arm["pos"]: arm
        }

    def for_length(self, pos: str) -> Arm | None:
        """Any model can show that length does harm. Among equal seeds one that copies comes first."""
        found = (self.copying, self.prose, self._largest(self.text))
        measured = (arms[pos] for arms in found if pos in arms and loss(arms[pos], 1))
        return max(measured, key=lambda arm: len(arm.runs), default=None)

    @property
    def extendable(self) -> Arm | None:
        """A RoPE model that copies, and that breaks without a scaling."""
        rope = self.copying.get("rope")
        rise = difference(loss(rope, 4), loss(rope, 1))
        return rope if rise and rise.estimate().exp().mean >= BREAKS else None

    def tuned(self, scaling: str) -> Arm | None:
        """Its longest fine-tune at 4×."""
        rope = self.extendable
        children = [
            arm for arm in self.arms if rope and arm.parent is rope and arm["context"] == 4 * rope["context"]
        ]
        return best([arm for arm in children if arm["rope_scaling"] == scaling])

    def on_task(self, task: str, pos: str, **settings: object) -> Arm | None:
        found = (arm for arm in self.arms if arm.task == task and arm["pos"] == pos and is_plain(arm))
        return best([arm for arm in found if settings.items() <= arm.settings.items()])


def is_plain(arm: Arm) -> bool:
    rotates_plainly = arm["pos"] != "rope" or not arm["rope_values"]
    has_pattern = arm["window"] or arm["nope_every"]  # a window carries order of its own
    return not arm.is_tuned and arm["rope_scaling"] == "none" and rotates_plainly and not has_pattern


def _is_hybrid(arm: Arm) -> bool:
    """Windowed layers with RoPE, and global ones without."""
    has_global = arm["global_every"] and arm["global_every"] == arm["nope_every"] <= arm["layers"]
    return arm["pos"] == "rope" and bool(has_global) and not arm.is_tuned


def copies(arm: Arm) -> bool:
    """Inside its training length, with every seed."""
    return min(arm.get("copying", "best_gain_inside").values.values(), default=0) >= COPYING_GAIN


def best(arms: list[Arm]) -> Arm | None:
    """By seeds, and then by training."""
    return max(arms, key=lambda arm: (len(arm.runs), arm.first.summary["train_tokens"]), default=None)


def get(arm: Arm | None, source: str, metric: str, variant: Variant | None = None, **where: object) -> BySeed:
    return arm.get(source, metric, variant, **where) if arm else NOTHING


def loss(arm: Arm | None, multiple: float, variant: Variant | None = None) -> BySeed:
    return loss_at(arm, round(multiple * arm["context"]), variant) if arm else NOTHING


def far_recall(arm: Arm | None, multiple: int, variant: Variant | None = None) -> tuple[int, BySeed]:
    """The furthest distance tried in a window of this length, if it is past 1×, and the gain there."""
    length = multiple * arm["context"] if arm else 0
    distances = arm.seen("recall", "item", variant=variant, length=length) if arm else []
    if not arm or (furthest := max(distances, default=0)) <= arm["context"]:
        return 0, NOTHING
    return furthest, arm.get("recall", "gain", variant, length=length, item=furthest)


def rows_at_4x(model: ReportedModel, scaling: str, probe: str | None = None) -> Iterator[Json]:
    """Of a pretrained model's evaluations or of one probe, the largest sample first."""
    for found in sorted(model.measurements, key=sample_size, reverse=True):
        source = found.get("probes", {}).get(probe, {}) if probe else found
        if probe or found.get("protocol") == "same-targets":
            wanted = {"scaling": scaling, "fixed_factor": None, "length": 4 * found["training_length"]}
            yield from (row for row in source.get("rows", []) if wanted.items() <= row.items())


def _is_extendable(model: ReportedModel) -> bool:
    recalls = (found.get("probes", {}).get("recall", {}) for found in model.measurements)
    breaks = any((row["ratio"] or 0) >= BREAKS for row in rows_at_4x(model, "none"))
    return breaks and any(found.get("copies") for found in recalls)


def _weight(peers: dict[str, Arm]) -> tuple[int, int, int, int]:
    arms = list(peers.values())
    runs, tokens = sum(len(arm.runs) for arm in arms), arms[0].first.summary["train_tokens"]
    return len(arms), runs, tokens, sum(len(arm.observed) for arm in arms)
