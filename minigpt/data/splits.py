"""Which text is trained on, and which is held out. docs/data.md gives the rules."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minigpt.data.overlap import Documents, Sketch, overlap
from minigpt.data.texts import Texts
from minigpt.support.errors import warn

FIRST_HELD_OUT = 5
HELD_OUT_EVERY = 12
# More validation text than this makes every evaluation slower and hardly any more precise.
VALIDATION_BYTES = 10_000_000
COMPARED_SPANS = 1 << 21  # of the validation text. A longer one is compared by a sample
BOILERPLATE = 5  # a span that the training text has this often is a header or a template
TRIES = 3
PASSAGE_BYTES, PASSAGE_SPANS = 4096, 32  # a passage has at least this many bytes, and about this many spans
VERBATIM = 0.9  # the share of its spans from which a passage counts as repeated


def by_position(texts: Texts) -> tuple[Texts, Texts]:
    """(training, validation): documents 5, 17, 29, ... validate, or the last 10% of a single text."""
    count = texts.count()
    if count == 1:
        return _cut_single_text(texts)
    every = max(HELD_OUT_EVERY, texts.size() // VALIDATION_BYTES)
    held_out = np.zeros(count, bool)
    held_out[min(FIRST_HELD_OUT, count - 1) :: every] = True
    return texts[~held_out], texts[held_out]


def _cut_single_text(texts: Texts) -> tuple[Texts, Texts]:
    [(start, end)] = texts.ranges()
    characters_left = int(0.9 * sum(len(piece.text) for piece in texts.pieces()))
    cut = start
    for piece in texts.pieces():
        kept = piece.text[:characters_left]
        cut += len(kept.encode())
        characters_left -= len(kept)
    return Texts.between(texts.path, np.array([start, cut])), Texts.between(texts.path, np.array([cut, end]))


def by_content(texts: Texts, work: Path) -> tuple[Texts, Texts]:
    """(training, validation), by each document's hash, so that their order does not matter."""
    if texts.count() == 1:
        return kept_apart(*_cut_single_text(texts), work)
    documents = Documents.of(texts, work)
    shares = _shares(documents)
    if documents.texts[shares >= 0].size() < min(texts.size() / HELD_OUT_EVERY, VALIDATION_BYTES) / 4:
        return _cut_largest(documents, shares < 0, work)  # as with a book beside a note

    tries = []
    for share in np.unique(shares[shares >= 0])[:TRIES]:
        held_out = documents[shares == share].distinct()
        train, val = _without_near_copies(documents[shares != share], held_out, work)
        tries.append((train, val))
        if val.size() >= held_out.texts.size() / 4:  # or else, as with a lone excerpt, the next may do better
            break
    train, val = max(tries, key=lambda split: split[1].size())
    _say_what_is_set_aside([texts], [train, val])
    return train, val


def _cut_largest(documents: Documents, is_largest: np.ndarray, work: Path) -> tuple[Texts, Texts]:
    """The last 10% of the largest document validates. `is_largest` marks that one and its copies."""
    head, tail = _cut_single_text(documents[is_largest].distinct().texts)
    return kept_apart(documents.texts[~is_largest].joined(head), tail, work)


def _shares(documents: Documents) -> np.ndarray:
    """Deal the documents, in the order of their hashes, into shares of the size that validation needs.

    Copies get the same share. A document that is over half of the text gets -1, since it must be trained on.
    """
    _, firsts, copy_of = np.unique(documents.keys, return_index=True, return_inverse=True)
    sizes = documents.normalised.sizes()[firsts] + 1
    size_of_share = min(sizes.sum() / HELD_OUT_EVERY, VALIDATION_BYTES)
    is_too_large = sizes > sizes.sum() / 2
    sizes[is_too_large] = 0
    shares = ((sizes.cumsum() - sizes) / size_of_share).astype(int)
    shares[is_too_large] = -1
    return shares[copy_of]


def kept_apart(train: Texts, val: Texts, work: Path) -> tuple[Texts, Texts]:
    """Two given splits, less the near copies that they have of each other."""
    apart = _without_near_copies(Documents.of(train, work), Documents.of(val, work), work)
    _say_what_is_set_aside([train, val], apart)
    return apart


def _without_near_copies(train: Documents, val: Documents, work: Path) -> tuple[Texts, Texts]:
    """Copies and excerpts of validation documents leave training, and what still leaks leaves validation."""
    sketch = Sketch.of(val, COMPARED_SPANS)
    found = overlap(train, sketch)
    # A shared template does not make a document a copy, or much of the training text could go.
    is_copy = found.is_near_copy
    is_copy[is_copy] = overlap(train[is_copy], sketch[found.occurrences < BOILERPLATE]).is_near_copy
    trained_on = [sketch[found.occurrences > overlap(train[is_copy], sketch).occurrences]]
    kept = val.texts[~_is_seen(val, trained_on)]
    return train.texts[~is_copy], _without_seen_passages(kept, trained_on, work)


def _say_what_is_set_aside(before: Sequence[Texts], after: Sequence[Texts]) -> None:
    size, left = (sum(texts.size() for texts in splits) for splits in (before, after))
    if left < size and all(texts.count() for texts in after):
        warn(
            f"{size - left:,} bytes, {1 - left / size:.1%} of the text, are set aside, "
            "since they are copies or near copies across the split."
        )


def unseen(texts: Texts, trained_on: Sequence[Sketch], work: Path) -> Texts:
    """What is left of the text without its near copies of any training text.

    A single document that is one keeps its last 10%, under the same test.
    """
    if not trained_on:
        return texts
    documents = Documents.of(texts, work)
    is_seen = _is_seen(documents, trained_on)
    if is_seen.any() and documents.distinct().texts.count() == 1:
        documents = Documents.of(_cut_single_text(documents.distinct().texts)[1], work)
        is_seen = _is_seen(documents, trained_on)
    if is_seen.any():
        documents = documents[~is_seen].distinct()
    return _without_seen_passages(documents.texts, trained_on, work)


def _is_seen(documents: Documents, trained_on: Sequence[Sketch]) -> np.ndarray:
    """Which documents are near copies. Among many excerpts, so are those that are too short to tell."""
    is_seen = np.zeros(len(documents.keys), bool)
    for sketch in trained_on:
        found = overlap(documents, sketch)
        is_seen |= found.is_near_copy
        is_judged_by_spans = (found.sampled > 0) & ~found.is_copy
        excerpts = found.is_near_copy[is_judged_by_spans].sum()
        if excerpts > is_judged_by_spans.sum() / 2 and excerpts > len(is_seen) / 10:
            is_seen |= found.sampled == 0
    return is_seen


def _without_seen_passages(texts: Texts, trained_on: Sequence[Sketch], work: Path) -> Texts:
    """A long document may repeat whole pages of the training text, and still be no near copy of it."""
    for sketch in trained_on:
        passages, owners = texts.in_passages(max(PASSAGE_BYTES, PASSAGE_SPANS * sketch.every))
        found = overlap(Documents.of(passages, work), sketch)
        is_seen = (found.sampled >= PASSAGE_SPANS / 4) & (found.shared >= VERBATIM * found.sampled)
        goes_on = owners[1:] == owners[:-1]  # for each passage but the last
        is_cut = is_seen.copy()  # with its neighbours, in which the repeat begins and ends
        is_cut[1:] |= is_seen[:-1] & goes_on
        is_cut[:-1] |= is_seen[1:] & goes_on
        if is_seen.any():
            is_joined = goes_on & ~is_cut[1:] & ~is_cut[:-1]
            starts = passages.starts[~is_cut & np.append(True, ~is_joined)]
            ends = passages.ends[~is_cut & np.append(~is_joined, True)]
            texts = Texts(texts.path, starts, ends)
    return texts
