"""How sure a metric is. Every interval is at 95%, and is over units such as documents."""

from typing import NamedTuple

import numpy as np

USABLE_RATIO = 1.05  # the highest perplexity of a usable length, relative to that at the training length
# A model counts as copying if a repeated passage is this many nats per token easier. Merely favouring the
# words that it has seen gains it far less.
COPYING_GAIN = 0.5
ROUNDING = 1e-4  # a smaller relative change of a model's output is put down to rounding


class Totals(NamedTuple):
    """A metric for which lower is better, such as a loss: its sum and its count in each document."""

    sums: np.ndarray
    counts: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    @property
    def shifts(self) -> np.ndarray:
        """For each document, the mean minus the mean without that document."""
        return (self.sums - self.mean * self.counts) / (self.counts.sum() - self.counts)


def mean_interval(
    sums: np.ndarray, counts: np.ndarray, is_share: bool = False
) -> tuple[float, float | None, float | None]:
    """Σ sums / Σ counts, and the two ends of its interval. One document gives no interval.

    The arrays have an entry for each document. With `is_share`, the ends stay between 0 and 1.
    """
    totals = Totals(sums, counts)
    if np.count_nonzero(counts) < 2:
        return totals.mean, None, None
    margin = _margin(totals.shifts, counts)
    low, high = totals.mean - margin, totals.mean + margin
    if is_share:
        return totals.mean, max(0.0, low), min(1.0, high)
    return totals.mean, low, high


def behind_best(rivals: list[Totals]) -> list[bool | None]:
    """For each rival, whether its mean is above the lowest by more than the noise, paired by document.

    All are None if any rival has fewer than two documents, which give no interval.
    """
    if any(np.count_nonzero(rival.counts) < 2 for rival in rivals):
        return [None] * len(rivals)
    # A task's examples take the place of documents. Their number varies with the length, so zeros pad them.
    size = max(len(rival.counts) for rival in rivals)
    rivals = [Totals(*np.pad(rival, [(0, 0), (0, size - len(rival.counts))])) for rival in rivals]
    best = min(rivals, key=lambda rival: rival.mean)
    return [
        rival.mean - best.mean > _margin(rival.shifts - best.shifts, rival.counts + best.counts)
        for rival in rivals
    ]


def _margin(shifts: np.ndarray, counts: np.ndarray) -> float:
    """Half the width of an interval.

    Tokens of one document are not independent, so the error comes from leaving out each document in turn (the
    jackknife). A few long documents count as few (Kish's effective number). Equal counts give
    Student's interval.
    """
    from scipy.special import stdtrit

    documents = np.count_nonzero(counts)
    effective = float(counts.sum()) ** 2 / np.square(counts, dtype=float).sum()
    error = np.sqrt(np.square(shifts).sum() * (documents - 1) / documents)
    quantile = stdtrit(max(1, effective - 1), 0.975)  # of Student's t, with 2.5% in each tail
    return float(quantile * error)


def usable_length(ratios: dict[int, float | None], trained: int) -> int | None:
    """The longest length whose perplexity is at most 5% above that at the training length, `trained`.

    `ratios` holds each length's perplexity relative to that one. From the training length on, the first
    length that fails ends the search.
    """
    usable = None
    for length, ratio in sorted(ratios.items()):
        if ratio is not None and ratio <= USABLE_RATIO:
            usable = length
        elif length >= trained:  # below it, a high perplexity only shows a lack of context
            break
    return usable
