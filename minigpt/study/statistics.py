"""Means and 95% intervals over seeds, differences paired by seed, and the verdict that an interval gives."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from minigpt.study.observations import Basis
from minigpt.support.errors import UserError
from minigpt.support.tables import Row, shown

Verdict = Literal["reproduced", "contradicted", "inconclusive", "not tested"]
Side = Literal["below", "above"]


class Incomparable(UserError):
    """Two metrics that were not measured on the same tokens."""


class Estimate(NamedTuple):
    mean: float
    low: float | None  # one seed gives no interval
    high: float | None
    seeds: int

    def exp(self) -> "Estimate":
        """From losses to perplexities, or from their differences to ratios."""
        mean, low, high = (x if x is None else math.exp(min(x, 700)) for x in self[:3])
        return Estimate(mean or 0.0, low, high, self.seeds)

    def row(self) -> Row:
        return {"mean": self.mean, "mean_low": self.low, "mean_high": self.high}


@dataclass(frozen=True)
class BySeed:
    """One metric for each seed."""

    values: dict[tuple[Basis, int], float]  # by (basis, seed)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __sub__(self, other: "BySeed") -> "BySeed":
        """Seeds that only one side has are left out."""
        if self and other and not self.bases().keys() & other.bases().keys():
            raise Incomparable(
                "the two sides differ in their tokenizer, text or targets, so they are not compared"
            )
        return BySeed(
            {key: value - other.values[key] for key, value in self.values.items() if key in other.values}
        )

    def map(self, function: Callable[[float], float]) -> "BySeed":
        return BySeed({key: function(value) for key, value in self.values.items()})

    def bases(self) -> Counter[Basis]:
        return Counter(basis for basis, _ in self.values)

    def basis(self) -> Basis:
        """The first of those that have the most seeds."""
        return self.bases().most_common(1)[0][0]

    def estimate(self) -> Estimate:
        """Student's t, on one basis. Bases are never mixed."""
        from scipy.special import stdtrit

        chosen = self.basis()
        values = [value for (basis, _), value in self.values.items() if basis == chosen]
        mean, count = statistics.fmean(values), len(values)
        if count == 1:
            return Estimate(mean, None, None, 1)
        margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
        return Estimate(mean, mean - margin, mean + margin, count)


class Part(NamedTuple):
    """One comparison that a claim rests on."""

    what: str
    needs: str
    verdict: Verdict
    found: str
    estimate: Estimate | None = None
    basis: str | None = None


def judge(
    what: str,
    metric: Callable[[], BySeed],
    side: Side,
    threshold: float,
    form: str = ".3f",
    ratio: bool = False,
) -> Part:
    """Over seeds. A `ratio` is given as a difference of logarithms."""
    try:
        values = metric()
    except Incomparable as reason:
        return weigh(what, None, side, threshold, form)._replace(found=str(reason))
    if not values:
        return weigh(what, None, side, threshold, form)
    part = weigh(what, values.estimate().exp() if ratio else values.estimate(), side, threshold, form)
    alone = " (one seed, no interval)" * (values.estimate().low is None)
    return part._replace(found=part.found + alone, basis=str(values.basis()))


def weigh(what: str, estimate: Estimate | None, side: Side, threshold: float, form: str = ".3f") -> Part:
    """The whole 95% interval must lie on one side."""
    needs = f"{side} {threshold:.0%}" if "%" in form else f"{side} {threshold:g}"
    if not estimate:
        return Part(what, needs, "not tested", "not measured")
    verdict: Verdict = "inconclusive"
    if estimate.low is not None and estimate.high is not None:
        if estimate.high < threshold:
            verdict = "reproduced" if side == "below" else "contradicted"
        elif estimate.low > threshold:
            verdict = "reproduced" if side == "above" else "contradicted"
    return Part(what, needs, verdict, shown(estimate.row(), "mean", form), estimate)


def judge_exactly(what: str, values: list[float], tolerance: float, form: str = ".1e") -> Part:
    """An identity is not a matter of chance, so it needs no interval: every run must hold it."""
    needs = f"at most {tolerance:g} in every run"
    if not values:
        return Part(what, needs, "not tested", "not measured")
    worst = max(values)
    found = f"at most {worst:{form}}, in {len(values)} run{'s' * (len(values) > 1)}"
    verdict: Verdict = "reproduced" if worst <= tolerance else "contradicted"
    return Part(what, needs, verdict, found, Estimate(worst, None, None, len(values)))


def overall(parts: list[Part]) -> Verdict:
    """A claim says that all of its parts hold, so one that fails is enough to contradict it."""
    verdicts = {part.verdict for part in parts} or {"not tested"}
    if "contradicted" in verdicts:
        return "contradicted"
    return verdicts.pop() if len(verdicts) == 1 else "inconclusive"
