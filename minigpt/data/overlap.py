"""Which documents are near copies of another text.

Texts are compared without their white space and letter case, in spans of 48 bytes, about 60 characters as
they are written. A document is a near copy if a third of its spans occur in the other text.
A span starts at every byte, so spans overlap. The form in which a text is compared is its normal form.
"""

import hashlib
import math
import unicodedata
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minigpt.data.texts import ScratchFile, Texts, batches
from minigpt.support.files import write_atomically

SPAN = 48  # bytes
NEAR_COPY = 1 / 3
BLOCK = 1 << 16  # bytes that are hashed at once
WHITE_SPACE = b" \t\n\r\v\f"
# They are odd, so that a product modulo 2⁶⁴ loses no information.
MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


@dataclass(frozen=True, eq=False)
class Comparable(Texts):
    """These are documents together with their normal forms and hashes. `comparable` makes them."""

    normalised: Texts
    keys: np.ndarray  # a hash of each normal form, which copies share
    spellings: np.ndarray  # a hash of each document as it is written

    def __getitem__(self, chosen: np.ndarray) -> "Comparable":
        columns = (self.starts, self.ends, self.normalised, self.keys, self.spellings)
        return Comparable(self.file, *(column[chosen] for column in columns))  # type: ignore[arg-type]

    def distinct(self) -> "Comparable":
        """Keep one of each set of copies. It is the same one in whatever order they come."""
        order = np.lexsort((self.spellings, self.sizes(), self.keys))
        _, firsts = np.unique(self.keys[order], return_index=True)
        return self[np.sort(order[firsts])]

    def spans(self, every: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Give the hashes of one span in `every`, and the document of each, a block at a time.

        A span is chosen by its hash, so wherever else it occurs it is chosen too.
        """
        for batch in batches(self._excerpts(), BLOCK):
            excerpts, documents = zip(*batch, strict=True)
            hashes = _span_hashes(b"".join(excerpts))
            owners = np.repeat(documents, list(map(len, excerpts)))  # the document of each byte
            starts = np.flatnonzero(hashes <= (2**64 - 1) // every)
            starts = starts[owners[starts] == owners[starts + SPAN - 1]]  # no span may cross two documents
            yield hashes[starts], owners[starts]

    def _excerpts(self) -> Iterator[tuple[bytes, int]]:
        """Give each normal form with its document's index. A long one comes in blocks that overlap."""
        for document, (start, end) in enumerate(self.normalised.ranges()):
            for position in range(start, end - SPAN + 1, BLOCK):
                yield self.normalised.file.read(position, min(end, position + BLOCK + SPAN - 1)), document


def comparable(texts: Texts) -> Comparable:
    """Normalise and hash the documents, unless that has been done."""
    if isinstance(texts, Comparable):
        return texts
    file = ScratchFile()
    offsets = array("q", [0])
    keys = bytearray()
    spellings = array("L")
    size = 0
    for start, end in texts.ranges():
        key = hashlib.sha1(usedforsecurity=False)
        spelling = 0
        for text in texts.document(start, end):
            normal = unicodedata.normalize("NFKC", text).casefold().encode().translate(None, WHITE_SPACE)
            size += file.stream.write(normal)
            key.update(normal)
            spelling = zlib.crc32(text.encode(), spelling)
        offsets.append(size)
        keys += key.digest()[:8]
        spellings.append(spelling)
    normalised = Texts(file, np.array(offsets[:-1]), np.array(offsets[1:]))
    return Comparable(
        texts.file, texts.starts, texts.ends, normalised, np.frombuffer(keys, "<u8"), np.array(spellings)
    )


def _span_hashes(block: bytes) -> np.ndarray:
    """Hash the 48 bytes from each position. Runs store these hashes, so the formula must never change."""
    eights = np.ndarray(len(block) - 7, "<u8", block, strides=(1,))  # the 8 bytes from each position
    sixteens = eights[:-8] * MULTIPLIERS[0] + eights[8:]
    # A span is three runs of 16 bytes, at offsets 0, 16 and 32.
    return (
        (sixteens[:-32] * MULTIPLIERS[1] + sixteens[16:-16]) * MULTIPLIERS[1] + sixteens[32:]
    ) * MULTIPLIERS[2]


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sketch stands for a text, and holds none of it: it hashes each document, and one span in `every`."""

    hashes: np.ndarray  # sorted
    every: int

    @classmethod
    def of(cls, texts: Texts, most_spans: int, every: int = 1) -> "Sketch":
        """Sketch a text by one span in `every`, or by fewer if it would have over `most_spans`."""
        documents = comparable(texts)
        every = max(every, math.ceil(documents.normalised.size() / most_spans))
        spans = (_sorted_unique(hashes) for hashes, _ in documents.spans(every))
        return cls(_sorted_unique(np.concatenate([documents.keys, *spans])), every)

    @classmethod
    def load(cls, folder: Path, fingerprint: str) -> "Sketch | None":
        """Read a saved sketch, or return None if its file is missing or damaged."""
        with suppress(OSError, IndexError):
            numbers = np.fromfile(folder / fingerprint, "<u8")
            sketch = cls(numbers[1:], int(numbers[0]))
            if sketch.fingerprint == fingerprint:
                return sketch
        return None

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_atomically(folder / self.fingerprint, bytes(self))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(bytes(self)).hexdigest()[:32]

    def __bytes__(self) -> bytes:
        return self.every.to_bytes(8, "little") + self.hashes.tobytes()

    def __getitem__(self, chosen: np.ndarray) -> "Sketch":
        return Sketch(self.hashes[chosen], self.every)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the hashes that the sketch has: first in `hashes`, then in the sketch."""
        which = np.flatnonzero(self._may_have[_slots(hashes, self._may_have)])
        where = np.searchsorted(self.hashes[:-1], hashes[which])  # [:-1] keeps every index in range
        is_there = self.hashes[where] == hashes[which]
        return which[is_there], where[is_there]

    @cached_property
    def _may_have(self) -> np.ndarray:
        """A table that rules out most absent hashes in one look, which is far quicker than a search."""
        table = np.zeros(8 << len(self.hashes).bit_length(), bool)
        table[_slots(self.hashes, table)] = True
        return table


def _slots(hashes: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Give each hash a place in a table whose length is a power of two."""
    return (hashes.view(np.int64) >> 24) & (len(table) - 1)


def _sorted_unique(hashes: np.ndarray) -> np.ndarray:
    """Do as np.unique does, which is many times slower on large random numbers."""
    hashes = np.sort(hashes)
    return np.append(hashes[:1], hashes[1:][np.diff(hashes) != 0])


def distinct_sketches(sketches: Iterable[Sketch | None]) -> list[Sketch]:
    """Keep each of the sketches once, in their order."""
    return list({sketch.fingerprint: sketch for sketch in sketches if sketch}.values())


class Overlap(NamedTuple):
    """An overlap counts what some documents have in common with the text that a sketch stands for."""

    sampled: np.ndarray  # for each document, how many of its spans were compared
    shared: np.ndarray  # and how many of those the text has
    is_copy: np.ndarray  # whether the text has the very document
    occurrences: np.ndarray  # for each hash of the sketch, how often the documents have it

    @property
    def is_near_copy(self) -> np.ndarray:
        return self.is_copy | (self.shared >= NEAR_COPY * np.maximum(self.sampled, 1))


def overlap(documents: Comparable, sketch: Sketch) -> Overlap:
    """Look up each document, and each of its sampled spans, in the sketch."""
    copies, where = sketch.find(documents.keys)
    is_copy = np.bincount(copies, minlength=len(documents)) > 0
    occurrences = np.bincount(where, minlength=len(sketch.hashes))
    sampled, shared = np.zeros((2, len(documents)), np.int64)
    for hashes, owners in documents.spans(sketch.every):
        which, where = sketch.find(hashes)
        np.add.at(sampled, owners, 1)
        np.add.at(shared, owners[which], 1)
        np.add.at(occurrences, where, 1)
    return Overlap(sampled, shared, is_copy, occurrences)
