"""How sure a metric is, and how far a model can be trusted."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from minigpt.measure.scoring import Score

# The study judges by these thresholds too, so they stand in a module that needs no torch.
USABLE_RATIO = 1.05
COPIES = 0.5  # nats per token. Merely favouring the words that it has seen gains a model far less
ROUNDING = 1e-4  # a smaller change of the output is no change


class Totals(NamedTuple):
    """A metric for which lower is better, such as a loss: its sum and its count in each document."""

    sums: np.ndarray
    counts: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    @property
    def shifts(self) -> np.ndarray:
        """How far the mean moves when each document is left out."""
        return (self.sums - self.mean * self.counts) / (self.counts.sum() - self.counts)


def interval(score: Score, baseline: Score | None = None) -> tuple[float, float] | tuple[None, None]:
    """95%, over documents: of the perplexity, or of its ratio to the baseline's, paired by document."""
    if baseline and not np.array_equal(score.targets, baseline.targets):
        return None, None
    _, low, high = mean_interval(score.nats - (baseline.nats if baseline else 0), score.targets)
    return (
        (None, None) if low is None or high is None else (math.exp(min(low, 700)), math.exp(min(high, 700)))
    )


def mean_interval(
    sums: np.ndarray, counts: np.ndarray, is_share: bool = False
) -> tuple[float, float | None, float | None]:
    """Σ sums / Σ counts, and its 95% interval over their units, such as documents. One unit gives none.

    Tokens of one document are not independent, so the error comes from leaving out each document in turn.
    A few long documents count as few (Kish's effective number). Equal counts give Student's interval.
    """
    totals = Totals(sums, counts)
    if np.count_nonzero(counts) < 2:
        return totals.mean, None, None
    margin = _margin(totals.shifts, counts)
    low, high = totals.mean - margin, totals.mean + margin
    if is_share:
        low, high = max(0.0, low), min(1.0, high)
    return totals.mean, low, high


def behind_best(rivals: list[Totals]) -> list[bool | None]:
    """Whether a 95% interval, paired by document, puts each above the lowest. None where there is none."""
    if any(np.count_nonzero(rival.counts) < 2 for rival in rivals):
        return [None] * len(rivals)
    size = max(
        len(rival.counts) for rival in rivals
    )  # at other lengths, a task has other numbers of examples
    rivals = [Totals(*(np.pad(x, (0, size - len(x))) for x in rival)) for rival in rivals]
    best = min(rivals, key=lambda rival: rival.mean)
    return [
        rival.mean - best.mean > _margin(rival.shifts - best.shifts, rival.counts + best.counts)
        for rival in rivals
    ]


def _margin(shifts: np.ndarray, counts: np.ndarray) -> float:
    """Half the width of the jackknife's interval."""
    from scipy.special import stdtrit

    units = np.count_nonzero(counts)
    effective = float(counts.sum()) ** 2 / np.square(counts.astype(float)).sum()
    error = np.sqrt(np.square(shifts).sum() * (units - 1) / units)
    return float(stdtrit(max(1, effective - 1), 0.975) * error)


def usable_length(ratios: dict[int, float | None], trained: int) -> int | None:
    """The longest length up to which every measured perplexity from 1× on is within 5% of the baseline."""
    usable = None
    for length, ratio in sorted(ratios.items()):
        if ratio is not None and ratio <= USABLE_RATIO:
            usable = length
        elif length >= trained:  # below it, a high perplexity only shows a lack of context
            break
    return usable
