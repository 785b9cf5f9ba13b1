"""Which documents are near copies of another text.

Texts are compared without their white space and letter case, in spans of 48 bytes, about 60 characters as
they are written. A document is a near copy if a third of its spans occur in the other text.
"""

import hashlib
import math
import tempfile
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

from minigpt.data.cache import file_digest
from minigpt.data.texts import Texts
from minigpt.support.files import write_atomically

SPAN = 48  # bytes
NEAR_COPY = 1 / 3
BLOCK = 1 << 16  # bytes that are hashed at once
WHITE_SPACE = b" \t\n\r\v\f"
ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


@dataclass(frozen=True, eq=False)
class Documents:
    """Documents, each beside the normalised form in which it is compared."""

    texts: Texts
    normalised: Texts
    keys: np.ndarray  # a hash of each normalised form, so copies share it
    spellings: np.ndarray  # a hash of each as it is written

    @classmethod
    def of(cls, texts: Texts, work: Path) -> "Documents":
        """The normalised forms are written to a file in `work`."""
        offsets, keys, spellings = array("q", [0]), bytearray(), array("L")
        with tempfile.NamedTemporaryFile(dir=work, delete=False) as file:
            for document in texts.documents():
                key, spelling, end = hashlib.sha1(usedforsecurity=False), 0, offsets[-1]
                for text in document:
                    plain = unicodedata.normalize("NFKC", text).casefold()
                    squeezed = plain.encode().translate(None, WHITE_SPACE)
                    key.update(squeezed)
                    spelling = zlib.crc32(text.encode(), spelling)
                    end += file.write(squeezed)
                offsets.append(end)
                keys += key.digest()[:8]
                spellings.append(spelling)
        normalised = Texts.between(Path(file.name), np.array(offsets))
        return cls(texts, normalised, np.frombuffer(keys, "<u8"), np.array(spellings))

    def __getitem__(self, chosen: np.ndarray) -> "Documents":
        return Documents(
            self.texts[chosen], self.normalised[chosen], self.keys[chosen], self.spellings[chosen]
        )

    def distinct(self) -> "Documents":
        """One of each set of copies, and the same one in whatever order they come."""
        order = np.lexsort((self.spellings, self.texts.sizes(), self.keys))
        _, firsts = np.unique(self.keys[order], return_index=True)
        return self[np.sort(order[firsts])]

    def spans(self, every: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The hashes of one span in `every`, and the document of each.

        A span is chosen by its hash, so wherever it occurs it is chosen too.
        """
        for block, owners in self._blocks():
            hashes = _span_hashes(block)
            starts = np.flatnonzero(hashes <= (2**64 - 1) // every)
            starts = starts[owners[starts] == owners[starts + SPAN - 1]]
            yield hashes[starts], owners[starts]

    def _blocks(self) -> Iterator[tuple[bytes, np.ndarray]]:
        """The normalised text, and the document of each byte. Blocks overlap, so that no span is cut."""
        parts: list[bytes] = []
        owners, size = [], 0
        with self.normalised.path.open("rb") as file:
            for document, (start, end) in enumerate(self.normalised.ranges()):
                for position in range(start, end - SPAN + 1, BLOCK):
                    file.seek(position)
                    parts.append(file.read(min(BLOCK + SPAN - 1, end - position)))
                    owners.append(document)
                    size += len(parts[-1])
                    if size >= BLOCK:
                        yield b"".join(parts), np.repeat(owners, list(map(len, parts)))
                        parts, owners, size = [], [], 0
        if parts:
            yield b"".join(parts), np.repeat(owners, list(map(len, parts)))


def _span_hashes(block: bytes) -> np.ndarray:
    """A hash of the 48 bytes from each position. Runs store these, so the formula must never change."""
    eights = np.ndarray(len(block) - 7, "<u8", block, strides=(1,))  # the 8 bytes from each position
    sixteens = eights[:-8] * ODD[0] + eights[8:]
    return ((sixteens[:-32] * ODD[1] + sixteens[16:-16]) * ODD[1] + sixteens[32:]) * ODD[2]


@dataclass(frozen=True, eq=False)
class Sketch:
    """A text as hashes: of each of its documents, and of one span in `every`. It holds none of the text."""

    hashes: np.ndarray  # sorted
    every: int

    @classmethod
    def of(cls, documents: Documents, most_spans: int, every: int = 1) -> "Sketch":
        every = max(every, math.ceil(documents.normalised.size() / most_spans))
        spans = (_sorted_once(hashes) for hashes, _ in documents.spans(every))
        return cls(_sorted_once(np.concatenate([documents.keys, *spans])), every)

    @classmethod
    def load(cls, folder: Path, fingerprint: str) -> "Sketch | None":
        """None if it is missing or damaged."""
        with suppress(OSError):
            if file_digest(folder / fingerprint).startswith(fingerprint):
                numbers = np.fromfile(folder / fingerprint, "<u8")
                return cls(numbers[1:], int(numbers[0]))
        return None

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_atomically(folder / self.fingerprint, self._as_bytes())

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._as_bytes()).hexdigest()[:32]

    def _as_bytes(self) -> bytes:
        return self.every.to_bytes(8, "little") + self.hashes.tobytes()

    def __getitem__(self, chosen: np.ndarray) -> "Sketch":
        return Sketch(self.hashes[chosen], self.every)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these hashes the sketch has, and where it has them."""
        which = np.flatnonzero(self._may_have[self._slots(hashes)])
        where = np.searchsorted(self.hashes[:-1], hashes[which])  # so never past the end
        is_there = self.hashes[where] == hashes[which]
        return which[is_there], where[is_there]

    @cached_property
    def _may_have(self) -> np.ndarray:
        """Most hashes are absent, and one look into this table is far quicker than a search."""
        table = np.zeros(self._table_size, bool)
        table[self._slots(self.hashes)] = True
        return table

    @property
    def _table_size(self) -> int:
        return 8 << len(self.hashes).bit_length()

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes.view(np.int64) >> 24) & (self._table_size - 1)


def distinct_sketches(sketches: Iterable[Sketch | None]) -> list[Sketch]:
    """Each of the sketches once, in their order."""
    return list({sketch.fingerprint: sketch for sketch in sketches if sketch}.values())


def _sorted_once(hashes: np.ndarray) -> np.ndarray:
    """As np.unique, which is many times slower on large random numbers."""
    hashes = np.sort(hashes)
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


class Overlap(NamedTuple):
    """What some documents have in common with the text that a sketch stands for."""

    sampled: np.ndarray  # for each document, how many of its spans were compared
    shared: np.ndarray  # and how many of those the text has
    is_copy: np.ndarray  # whether the text has the very document
    occurrences: np.ndarray  # for each hash of the sketch, in all the documents

    @property
    def is_near_copy(self) -> np.ndarray:
        return self.is_copy | (self.shared >= NEAR_COPY * np.maximum(self.sampled, 1))


def overlap(documents: Documents, sketch: Sketch) -> Overlap:
    sampled, shared = np.zeros((2, len(documents.keys)), np.int64)
    occurrences = np.zeros(len(sketch.hashes), np.int64)
    for hashes, owners in documents.spans(sketch.every):
        which, where = sketch.find(hashes)
        np.add.at(sampled, owners, 1)
        np.add.at(shared, owners[which], 1)
        np.add.at(occurrences, where, 1)

    is_copy = np.zeros(len(documents.keys), bool)
    which, where = sketch.find(documents.keys)
    is_copy[which] = True
    np.add.at(occurrences, where, 1)
    return Overlap(sampled, shared, is_copy, occurrences)
