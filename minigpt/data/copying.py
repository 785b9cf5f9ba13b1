"""Training rows that teach a small model to copy from its context, which plain text does too slowly.

Copying appears first where it is easiest: few symbols, blank filler, a short window, and no other loss.
A drill starts there and widens into text. Repeats in the text that follows then keep the skill alive.
"""

import numpy as np
from numpy.random import Generator

SHORT = 64  # the drill's first window
SHORTEST = 32  # the least that holds a passage twice
SYMBOLS = 64
COUNTED = 1_000_000  # tokens, to tell which are common
SPANS = 2  # in a row with repeats
SCRAMBLED = 0.25  # the share of those spans that are not text
LONGEST = 48  # of those spans, in tokens


class Drill:
    """Each row of a drill holds a passage twice, and only the repeat is scored."""

    def __init__(self, tokens: np.ndarray, vocab_size: int, blank: int) -> None:
        self.tokens = tokens
        self.blank = blank
        order = np.argsort(-np.bincount(tokens[:COUNTED], minlength=vocab_size), kind="stable")
        self.commonest_first = order[order != blank]

    def rows(
        self, random: Generator, context: int, progress: float, odd_step: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make as many rows as fill the context, and mark the targets that count. `progress` is 0 to 1."""
        breadth = np.interp(progress, (1 / 2, 3 / 4), (0, 1))
        text_share = np.interp(progress, (5 / 8, 1), (0, 1))
        symbols = self.commonest_first[: int(SYMBOLS * (len(self.commonest_first) / SYMBOLS) ** breadth)]
        if progress <= 3 / 4:
            length = min(SHORT, context)
        elif odd_step:
            length = max(SHORTEST, context)
        else:
            length = max(SHORTEST, context // 2)

        rows = np.full((context // length, length + 1), self.blank)
        scored = np.zeros((len(rows), length), bool)
        for row, counts in zip(rows, scored, strict=True):
            size = int(random.integers(8, min(length // 2 - 6, SYMBOLS)))
            if random.random() < text_share / 2:
                passage = self._text(random, size)
            else:
                passage = random.choice(symbols, size, replace=size > len(symbols))
            if random.random() < text_share:
                row[:] = self._text(random, length + 1)
            at = 1 + random.integers(length - 2 * size + 1)
            row[at : at + size] = row[-size:] = passage
            counts[1 - size :] = True  # the repeat, after its first token
        return rows, scored

    def _text(self, random: Generator, size: int) -> np.ndarray:
        at = random.integers(len(self.tokens) - size + 1)
        return self.tokens[at : at + size]


def add_repeats(row: np.ndarray, tokens: np.ndarray, random: Generator, near: bool = False) -> None:
    """Write spans of the row again further on: at any distance alike, or if `near`, in any octave alike."""
    for _ in range(SPANS):
        size = random.integers(8, min(LONGEST, len(row) // 4) + 1)
        beyond = len(row) - size + 1
        if near:
            distance = int(size * (beyond / size) ** random.random())
        else:
            distance = int(random.integers(size, beyond))
        at = random.integers(beyond - distance)
        if random.random() < SCRAMBLED:  # so that only copying can predict the repeat
            row[at : at + size] = tokens[random.integers(len(tokens), size=size)]
        row[at + distance : at + distance + size] = row[at : at + size]
