"""The protocols: which tokens are scored, and with how much context. docs/evaluation.md compares them.

A target is a token whose prediction is scored. A window is a stretch of tokens that the model reads in one
pass, and it never spans two documents.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigpt.data import TokenStore


class Window(NamedTuple):
    """The model reads tokens[end - length : end]. Its last `scored` predictions count, up to tokens[end]."""

    document: int
    end: int
    length: int
    scored: int


@dataclass(frozen=True)
class Windows:
    """A sequence of windows. Each is made when it is asked for, since a short stride gives millions."""

    make: Callable[[int, int], Window]  # from a document, and the window's number within it
    starts: list[int]  # the number of windows before each document, and then in all
    targets: int  # in all windows together

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Window:
        document = bisect.bisect(self.starts, index) - 1
        return self.make(document, index - self.starts[document])

    def __iter__(self) -> Iterator[Window]:
        return map(self.__getitem__, range(len(self)))


def same_targets(store: TokenStore, length: int, longest: int, span: int) -> Windows:
    """Windows whose targets are the same at every `length`, so that only their context differs.

    Each scores `span` targets. It ends at least `longest` tokens into its document, so that a window of
    the longest length fits there too.
    """
    offsets, sizes = _documents(store)

    def window(document: int, number: int) -> Window:
        return Window(document, offsets[document] + longest + number * span, length, span)

    counts = [len(range(longest, size + 1, span)) for size in sizes]
    return Windows(window, [0, *itertools.accumulate(counts)], sum(counts) * span)


def sliding(store: TokenStore, length: int, stride: int) -> Windows:
    """Windows a stride apart. Each scores the targets that no earlier one has, so all count once."""
    offsets, sizes = _documents(store)

    def window(document: int, number: int) -> Window:
        start = number * stride
        end = min(start + length, sizes[document])
        previous_end = start - stride + length if number else 0
        return Window(document, offsets[document] + end, end - start, end - previous_end)

    # A document that is not empty has a first window, and one more for each stride that is left after it.
    counts = (min(size, 1) + len(range(length, size, stride)) for size in sizes)
    return Windows(window, [0, *itertools.accumulate(counts)], sum(sizes))


def chunks(store: TokenStore, length: int) -> Windows:
    """Windows that do not overlap, and score every token."""
    return sliding(store, length, stride=length)


def at_most(windows: Windows, targets: int | None) -> list[Window]:
    """Windows from all over the text, evenly spaced, with exactly this many targets if there are as many."""
    total = windows.targets
    if targets is None or total <= targets:
        return list(windows)
    # Take the middle window of each of `count` equal stretches, and raise `count` until they score enough.
    for count in itertools.count(math.ceil(targets * len(windows) / total)):
        chosen = [windows[(2 * i + 1) * len(windows) // (2 * count)] for i in range(count)]
        if sum(window.scored for window in chosen) >= targets:
            break
    kept = []
    for window in chosen:
        if targets > 0:
            kept.append(window._replace(scored=min(window.scored, targets)))
        targets -= window.scored
    return kept


def divided(window: Window, most: int) -> list[Window]:
    """Windows of the same length that share out this one's targets, with at most `most` in each."""
    before = window.end - window.scored
    ends = [*range(before + most, window.end, most), window.end]
    return [
        window._replace(end=end, scored=end - start) for start, end in itertools.pairwise([before, *ends])
    ]


def far_targets(store: TokenStore, window: Window, near: int, far: int) -> np.ndarray:
    """Which of the window's targets complete a trigram that last began over `near` and at most `far` back.

    A model that sees `near` tokens cannot copy them, and one that uses a longer context can.
    """
    first = max(int(store.offsets[window.document]), window.end + 1 - window.scored - far)
    tokens = store.tokens[first : window.end + 1].astype(np.int64)
    # Three tokens are packed into one integer, with 21 bits for each.
    trigrams = (tokens[:-2] << 42) + (tokens[1:-1] << 21) + tokens[2:]
    order = np.argsort(trigrams, kind="stable")  # so that each follows its own last occurrence
    is_repeat = trigrams[order[1:]] == trigrams[order[:-1]]
    distances = np.zeros(len(tokens), np.int64)  # from a target back to the start of that occurrence
    # A trigram's target is its last token, which lies 2 after its first.
    distances[order[1:][is_repeat] + 2] = np.diff(order)[is_repeat] + 2
    return ((distances > near) & (distances <= far))[-window.scored :]


def _documents(store: TokenStore) -> tuple[list[int], list[int]]:
    """The place of each document's start token, which is never a target, and its number of other tokens."""
    return store.offsets[:-1].tolist(), (np.diff(store.offsets) - 1).tolist()
