"""Training rows that teach a small model to copy from its context, which plain text does too slowly.

Copying appears first where it is easiest: few symbols, blank filler, a short window, and no other loss.
The drill (--copy-drill) is the first steps of training. It starts there and widens into text. After it,
`add_repeats` (--repeats) keeps the skill alive. docs/training.md gives the recipe.
"""

import numpy as np
from numpy.random import Generator

FIRST_WINDOW = 64  # the length of the drill's rows, until its last quarter
SHORTEST = 32  # the least length of a row that holds a passage twice
SYMBOLS = 64  # the first passages are drawn from this many of the commonest tokens
COUNTED = 1_000_000  # this many tokens of the text are counted, to tell which are common
SPANS = 2  # how many spans `add_repeats` repeats in a row
SCRAMBLED = 0.25  # the share of those spans that it first fills with random tokens of the text
LONGEST = 48  # the most tokens in one of those spans


class Drill:
    """Each row of a drill holds a passage twice, and only the repeat is scored.

    `tokens` is the training text. The token `blank` fills the rest of a row, until text takes its place.
    """

    def __init__(self, tokens: np.ndarray, vocab_size: int, blank: int) -> None:
        self.tokens = tokens
        self.blank = blank
        order = np.argsort(-np.bincount(tokens[:COUNTED], minlength=vocab_size), kind="stable")
        self.commonest_first = order[order != blank]

    def rows(
        self, random: Generator, context: int, progress: float, odd_step: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return tokens [rows, length + 1] that fill the context, and which targets count [rows, length].

        `progress` goes from 0 to 1 over the drill. In its third quarter, the symbols widen to the whole
        vocabulary. From 5/8 on, ever more is text: at the end, all the filler and half the passages. In the
        last quarter, a row is the whole context on odd steps, and half of it on even ones.
        """
        breadth = np.interp(progress, (1 / 2, 3 / 4), (0, 1))
        text_share = np.interp(progress, (5 / 8, 1), (0, 1))
        symbol_count = int(SYMBOLS * (len(self.commonest_first) / SYMBOLS) ** breadth)
        symbols = self.commonest_first[:symbol_count]
        if progress <= 3 / 4:
            length = min(FIRST_WINDOW, context)
        elif odd_step:
            length = max(SHORTEST, context)
        else:
            length = max(SHORTEST, context // 2)

        rows = np.full((context // length, length + 1), self.blank)
        scored = np.zeros((len(rows), length), bool)
        for row, is_scored in zip(rows, scored, strict=True):
            size = int(random.integers(8, min(length // 2 - 6, SYMBOLS)))
            if random.random() < text_share / 2:
                passage = self._text(random, size)
            else:
                passage = random.choice(symbols, size, replace=size > len(symbols))
            if random.random() < text_share:
                row[:] = self._text(random, length + 1)
            at = 1 + random.integers(length - 2 * size + 1)
            row[at : at + size] = row[-size:] = passage
            is_scored[1 - size :] = True  # the repeat, after its first token
        return rows, scored

    def _text(self, random: Generator, size: int) -> np.ndarray:
        at = random.integers(len(self.tokens) - size + 1)
        return self.tokens[at : at + size]


def add_repeats(row: np.ndarray, tokens: np.ndarray, random: Generator, near: bool = False) -> None:
    """Write some spans of the row again further on, in place. `tokens` is the training text.

    The distances are drawn evenly. With `near` their logarithms are, so that short ones are more common.
    """
    for _ in range(SPANS):
        size = random.integers(8, min(LONGEST, len(row) // 4) + 1)
        beyond = len(row) - size + 1  # the least distance at which the repeat would not fit
        if near:
            distance = int(size * (beyond / size) ** random.random())
        else:
            distance = int(random.integers(size, beyond))
        at = random.integers(beyond - distance)
        if random.random() < SCRAMBLED:  # so that only copying can predict the repeat
            row[at : at + size] = tokens[random.integers(len(tokens), size=size)]
        row[at + distance : at + distance + size] = row[at : at + size]
