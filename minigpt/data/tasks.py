"""Made-up tasks, `--data task:NAME`. Each has answers that can be right or wrong, at any length.

A longer example has more filler between the facts and the question, and is otherwise the same.
"""

import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from minigpt.support.errors import unknown

PREFIX = "task:"
HELD_OUT_EVERY = 8
SHORTEST = 16  # the fewest tokens in an example
LONGEST = 2**17  # and the most
# A run on a task has these default settings, in place of those for text.
DEFAULTS = {"layers": 2, "dim": 64, "context": 64, "batch_size": 16, "steps": 1600}

SYMBOLS = string.ascii_letters + string.digits + "+/"
BLANK = len(SYMBOLS)  # the id of the filler, which is written `.`
MIRROR = BLANK + 1  # the id of `|`, after which a passage is reversed
KEYS = VALUES = 32  # `lookup` takes the first half of the symbols as keys, and the second as values
NOUNS = (
    "dog man cat owl fox hen cow pig rat ant bee elk yak eel ape bat boy girl goat frog wolf bear duck seal"
)
VERBS = "bit saw fed chased met heard"
FILLERS = "well so then now yes oh"


class Example(NamedTuple):
    """One sequence of a task. Each of the next four functions draws one, and its docstring shows one.

    They all take `twin`, which asks for the second example of a pair, but only `roles` uses it.
    """

    tokens: np.ndarray  # [length], the ones that follow the start token
    answers: np.ndarray  # the places among them that are scored
    facts: np.ndarray  # what there is to learn by heart. Its hash decides the split


def roles(random: Generator, length: int, twin: bool) -> Example:
    """`well the dog bit the man so then who` → `dog`. A twin has the nouns swapped and nothing else."""
    nouns, verbs, fillers = (len(words.split()) for words in (NOUNS, VERBS, FILLERS))
    # Ids follow the order of ROLE_WORDS: the nouns, the verbs, the fillers, and then these two.
    the = nouns + verbs + fillers
    who = the + 1
    pair = np.sort(random.choice(nouns, 2, replace=False))
    agent, patient = pair
    if twin:
        agent, patient = patient, agent
    tokens = nouns + verbs + random.integers(fillers, size=length)
    at = random.integers(length - 6)
    tokens[at : at + 5] = the, agent, nouns + random.integers(verbs), the, patient
    tokens[-2:] = who, agent
    return Example(tokens, np.array([length - 1]), pair)


def copy(random: Generator, length: int, twin: bool) -> Example:
    """`.. abcd .... a` → `bcd`. The passage lies anywhere, and its first symbol is the cue."""
    longest = min(24, length // 2 - 3)
    size = random.integers(longest // 4, longest) + 2
    passage = random.permutation(len(SYMBOLS))[:size]
    tokens = np.full(length, BLANK)
    at = random.integers(length - 2 * size + 1)
    tokens[at : at + size] = tokens[-size:] = passage
    return Example(tokens, np.arange(length - size + 1, length), passage)


def reverse(random: Generator, length: int, twin: bool) -> Example:
    """`... abca |` → `acba`. Symbols may repeat, and the passage grows with the length."""
    longest = (length - 1) // 2
    passage = random.integers(len(SYMBOLS), size=random.integers(longest // 2, longest + 1))
    blanks = np.full(length - 2 * len(passage) - 1, BLANK)
    tokens = np.concatenate([blanks, passage, [MIRROR], passage[::-1]])
    return Example(tokens, np.arange(length - len(passage), length), passage)


def lookup(random: Generator, length: int, twin: bool) -> Example:
    """`a7 b2 .. c9 b2 c` → `9`. A key that is asked for occurs once before, among distractors and blanks."""
    count = length // 2  # of pairs, each a key and its value
    asked = min(8, length // 8)
    table = np.stack([random.permutation(KEYS), KEYS + random.integers(VALUES, size=KEYS)], axis=1)
    # The first `asked` rows of the table are the facts, and the others are the distractors.
    pairs = table[random.integers(asked, KEYS, size=count)]
    pairs[random.random(count) < random.random()] = BLANK  # the share of blanks is itself random
    # Each fact is stated at a random place, and all of them are asked for at the end.
    pairs[random.choice(count - asked, asked, replace=False)] = pairs[-asked:] = table[:asked]
    tokens = np.concatenate([np.full(length % 2, BLANK), pairs.ravel()])
    return Example(tokens, np.arange(length - 2 * asked + 1, length, 2), table[:asked].ravel())


@dataclass(frozen=True)
class Task:
    """A task draws its examples on demand. One in eight is held out, by the hash of its facts."""

    name: str
    draw: Callable[[Generator, int, bool], Example]
    chance: float  # the accuracy of a guess among the possible answers
    defaults: dict[str, Any] = field(default_factory=DEFAULTS.copy)
    words: tuple[str, ...] = (*SYMBOLS, ".", "|")
    twins: bool = False  # examples come in twos that hold the same words
    # Whether every other training example is one of `copy`. Without those, `lookup` stays at chance for
    # minutes of training.
    practises_copying: bool = False

    def examples(
        self, length: int, seed: int, samples: range, held_out: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw tokens [samples, length + 1], and mark which of the `length` targets are answers."""
        tokens = np.full((len(samples), length + 1), len(self.words), np.int64)  # the start token's id
        scored = np.zeros((len(samples), length), bool)
        for row, sample in enumerate(samples):
            number, twin = divmod(sample, 2 if self.twins else 1)
            random = np.random.default_rng([seed, number, held_out])
            draw = self.draw
            if self.practises_copying and not held_out and sample % 2:
                draw = copy
            example = draw(random, length, bool(twin))
            while _is_held_out(example) != held_out:
                example = draw(random, length, bool(twin))
            tokens[row, 1:] = example.tokens
            scored[row, example.answers] = True
        return tokens, scored


ROLE_WORDS = tuple(f" {word}" for word in f"{NOUNS} {VERBS} {FILLERS} the who".split())
ROLE_DEFAULTS = DEFAULTS | {"layers": 1, "context": 32, "batch_size": 32, "steps": 800}
TASKS = {
    task.name: task
    for task in (
        Task("roles", roles, 1 / 2, ROLE_DEFAULTS, ROLE_WORDS, twins=True),
        Task("copy", copy, 1 / len(SYMBOLS)),
        Task("reverse", reverse, 1 / len(SYMBOLS)),
        Task("lookup", lookup, 1 / VALUES, practises_copying=True),
    )
}


def find_task(source: str | None) -> Task | None:
    """Return the task that a value of --data names, or None if it names text."""
    if source is None or not source.startswith(PREFIX):
        return None
    name = source.removeprefix(PREFIX)
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]


def why_too_short(length: int) -> str | None:
    if length < SHORTEST:
        return f"a task needs at least {SHORTEST} tokens"
    return None


def _is_held_out(example: Example) -> bool:
    return zlib.crc32(example.facts.astype(np.uint8).tobytes()) % HELD_OUT_EVERY == 0
