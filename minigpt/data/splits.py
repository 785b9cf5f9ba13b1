"""Which text is trained on, and which is held out. docs/data.md gives the rules.

A function that makes a split returns (training text, validation text). Texts are compared by their spans,
which are runs of 48 bytes, and a sketch holds the hashes of a sample of those. A document is a near copy of
a text that has a third of its spans. overlap.py defines all three.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from minigpt.data.overlap import Comparable, Sketch, comparable, overlap
from minigpt.data.texts import Texts
from minigpt.support.errors import warn

FIRST_HELD_OUT = 5
HELD_OUT_EVERY = 12
# More validation text than this makes every evaluation slower and hardly any more precise.
VALIDATION_BYTES = 10_000_000
COMPARED_SPANS = 1 << 21  # a validation text with more spans than this is compared by a sample
BOILERPLATE = 5  # a span that the training text has this often is a header or a template
FOLDS_TRIED = 3  # a fold is a group of documents that could be the validation text
# A long document is also checked in passages. Each has at least so many bytes, and is long enough for a
# sketch to sample about so many of its spans.
PASSAGE_BYTES = 4096
PASSAGE_SPANS = 32
VERBATIM = 0.9  # the share of its spans from which a passage counts as repeated
BOUNDARY = re.compile(rb"[^\n]*\n|[^ ]* |[\x80-\xbf]*")  # the rest of a line, a word or a character

Split = tuple[Texts, Texts]


def by_position(texts: Texts) -> Split:
    """Hold out documents 5, 17, 29 and so on, but fewer of a large text. Of a lone one, hold out the end."""
    if len(texts) == 1:
        return _cut_off_last_tenth(texts)
    every = max(HELD_OUT_EVERY, texts.size() // VALIDATION_BYTES)
    held_out = np.zeros(len(texts), bool)
    held_out[min(FIRST_HELD_OUT, len(texts) - 1) :: every] = True
    return texts[~held_out], texts[held_out]


def _cut_off_last_tenth(single: Texts) -> Split:
    """Cut one document after 90% of its characters."""
    [(start, end)] = single.ranges()
    characters_left = int(0.9 * sum(map(len, single.document(start, end))))
    cut = start
    for text in single.document(start, end):
        kept = text[:characters_left]
        cut += len(kept.encode())
        characters_left -= len(kept)
    return single.with_ranges([(start, cut)]), single.with_ranges([(cut, end)])


def by_content(texts: Texts) -> Split:
    """Hold out documents by their hashes, so that their order does not matter, and keep copies apart."""
    if len(texts) == 1:
        return kept_apart(*_cut_off_last_tenth(texts))
    documents = comparable(texts)
    folds = _folds(documents)
    others = documents[folds >= 0]  # all but a document that is over half of the text
    # If they are too little to validate on, as is a note beside a book, the large one gives its end.
    if others.size() < _validation_size(texts.size()) / 4:
        head, tail = _cut_off_last_tenth(documents[folds < 0].distinct())
        return kept_apart(texts.with_ranges(sorted([*others.ranges(), *head.ranges()])), tail)

    tries = []
    for fold in np.unique(folds[folds >= 0])[:FOLDS_TRIED]:
        held_out = documents[folds == fold].distinct()
        train, val = _without_near_copies(documents[folds != fold], held_out)
        tries.append((train, val))
        # Little is left of a fold that was mostly excerpts of the training text. The next may do better.
        if val.size() >= held_out.size() / 4:
            break
    train, val = max(tries, key=lambda split: split[1].size())
    return _with_warning(train, val, texts.size())


def _validation_size(size: int) -> float:
    return min(size / HELD_OUT_EVERY, VALIDATION_BYTES)


def _folds(documents: Comparable) -> np.ndarray:
    """Deal the documents, in the order of their hashes, into folds of the size that validation needs.

    Copies get the same fold. A document that is over half of the text gets -1, since it must be trained on.
    """
    _, firsts, copy_of = np.unique(documents.keys, return_index=True, return_inverse=True)
    sizes = documents.normalised.sizes()[firsts] + 1
    total = sizes.sum()
    is_too_large = sizes > total / 2
    sizes[is_too_large] = 0
    folds = ((sizes.cumsum() - sizes) / _validation_size(total)).astype(int)
    folds[is_too_large] = -1
    return folds[copy_of]


def kept_apart(train: Texts, val: Texts) -> Split:
    """Remove from two given splits the near copies that they have of each other."""
    return _with_warning(*_without_near_copies(comparable(train), comparable(val)), train.size() + val.size())


def _without_near_copies(train: Comparable, val: Comparable) -> Split:
    """Drop from `train` the near copies of `val`, and then from `val` whatever `train` still repeats."""
    sketch = Sketch.of(val, COMPARED_SPANS)
    common = overlap(train, sketch)
    is_copy = common.is_near_copy
    # A shared template does not make a document a copy, or much of the training text could go.
    # So the suspects are judged again, by the rare spans alone.
    rare_spans = sketch[common.occurrences < BOILERPLATE]
    is_copy[is_copy] = overlap(train[is_copy], rare_spans).is_near_copy
    # A span is still trained on if the training text has it more often than the copies, which now leave.
    in_copies = overlap(train[is_copy], sketch).occurrences
    still_trained_on = [sketch[common.occurrences > in_copies]]
    kept = val[~_is_seen(val, still_trained_on)]
    return train[~is_copy], _without_seen_passages(kept, still_trained_on)


def _with_warning(train: Texts, val: Texts, size_before: int) -> Split:
    """Say how much text a split has set aside. If either side is empty, the caller refuses it instead."""
    lost = size_before - train.size() - val.size()
    if lost and train and val:
        warn(
            f"{lost:,} bytes, {lost / size_before:.1%} of the text, are set aside, "
            "since they are copies or near copies across the split."
        )
    return train, val


def unseen(texts: Texts, trained_on: Sequence[Sketch]) -> Texts:
    """Remove the near copies of any training text. A single document that is one may keep its last tenth."""
    if not trained_on:
        return texts
    documents = comparable(texts)
    is_seen = _is_seen(documents, trained_on)
    if is_seen.any() and len(documents.distinct()) == 1:
        documents = comparable(_cut_off_last_tenth(documents.distinct())[1])
        is_seen = _is_seen(documents, trained_on)
    if is_seen.any():
        documents = documents[~is_seen].distinct()
    return _without_seen_passages(documents, trained_on)


def _is_seen(documents: Comparable, trained_on: Sequence[Sketch]) -> np.ndarray:
    """Mark the documents that are near copies of any training text.

    One with no sampled span is too short to judge. It is marked too if many of the others are excerpts.
    """
    is_seen = np.zeros(len(documents), bool)
    for sketch in trained_on:
        common = overlap(documents, sketch)
        is_seen |= common.is_near_copy
        is_judged_by_spans = (common.sampled > 0) & ~common.is_copy
        excerpts = common.is_near_copy[is_judged_by_spans].sum()
        # Most of those that could be judged are excerpts, and they are more than a stray few.
        if excerpts > max(is_judged_by_spans.sum() / 2, len(documents) / 10):
            is_seen |= common.sampled == 0
    return is_seen


def _without_seen_passages(texts: Texts, trained_on: Sequence[Sketch]) -> Texts:
    """Cut out the passages that repeat training text. A long document may have some, and be no near copy."""
    for sketch in trained_on:
        passages = texts.with_ranges(_passages(texts, max(PASSAGE_BYTES, PASSAGE_SPANS * sketch.every)))
        common = overlap(comparable(passages), sketch)
        is_seen = (common.sampled >= PASSAGE_SPANS / 4) & (common.shared >= VERBATIM * common.sampled)
        if not is_seen.any():
            continue
        is_first = np.isin(passages.starts, texts.starts)  # of its document
        is_last = np.roll(is_first, -1)
        # A repeat begins and ends in the passages beside the seen ones, so those go too.
        follows_seen = np.roll(is_seen, 1) & ~is_first
        precedes_seen = np.roll(is_seen, -1) & ~is_last
        is_kept = ~(is_seen | follows_seen | precedes_seen)
        # Each unbroken run of kept passages becomes a document.
        starts = passages.starts[is_kept & (is_first | ~np.roll(is_kept, 1))]
        ends = passages.ends[is_kept & (is_last | ~np.roll(is_kept, -1))]
        texts = Texts(texts.file, starts, ends)
    return texts


def _passages(texts: Texts, size: int) -> Iterator[tuple[int, int]]:
    """Cut each document into passages of about `size` bytes, at the end of a line where one is near."""
    for start, end in texts.ranges():
        cuts = [
            position + len(BOUNDARY.findall(texts.file.read(position, position + 100))[0])
            for position in range(start + size, end - size + 1, size)
        ]
        yield from pairwise([start, *cuts, end])
