"""Documents of any size. They are copied to disk once, and then split and read again in constant memory."""

import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from minigpt.data.cache import write_documents
from minigpt.support.files import cache_folder

PIECE_BYTES = 1 << 16

# Tokenizers start a new token where white space follows a word, so a cut there changes no token.
# The first pattern finds the last word before a space. The second is for a text that has no such word.
LAST_WORD_ENDS = (re.compile(r".*\S(?= )", re.DOTALL), re.compile(r".*\S(?=[\t\n\u3000])", re.DOTALL))

Labelled = TypeVar("Labelled", bound=tuple)  # a tuple whose first item is text, such as a `Piece`


class Piece(NamedTuple):
    """A piece is some text of a document. A long document travels as many, so it is never held whole."""

    text: str
    starts_document: bool = True


class ScratchFile:
    """A temporary file on the cache's disk. It has no name, and is gone as soon as nothing refers to it."""

    def __init__(self) -> None:
        folder = cache_folder() if os.access(cache_folder(), os.W_OK) else None  # --text needs no cache
        self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the next line closes it)
        weakref.finalize(self, self.stream.raw.close)

    def read(self, start: int, end: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(end - start)


@dataclass(frozen=True, eq=False)
class Texts:
    """Some documents in one UTF-8 file. Document i is the bytes from starts[i] to ends[i].

    Indexing with a mask or with indices gives some of the documents, and copies no text.
    """

    file: ScratchFile
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def write(pieces: Iterable[Piece]) -> "Texts":
        file = ScratchFile()
        offsets = write_documents(((text.encode(), starts) for text, starts in pieces), file.stream)
        return Texts(file, offsets[:-1], offsets[1:])

    def __getitem__(self, chosen: np.ndarray) -> "Texts":
        return Texts(self.file, self.starts[chosen], self.ends[chosen])

    def __len__(self) -> int:
        return len(self.starts)

    def sizes(self) -> np.ndarray:
        """Count the bytes of each document."""
        return self.ends - self.starts

    def size(self) -> int:
        return int(self.sizes().sum())

    def ranges(self) -> Iterator[tuple[int, int]]:
        return zip(map(int, self.starts), map(int, self.ends), strict=True)

    def with_ranges(self, ranges: Iterable[tuple[int, int]]) -> "Texts":
        """Take other parts of the same file as the documents, each given as (start, end)."""
        starts, ends = np.fromiter(ranges, (np.int64, 2)).T
        return Texts(self.file, starts, ends)

    def document(self, start: int, end: int) -> Iterator[str]:
        """Read one document. A long one comes in several strings, which are cut between words."""
        searched = 0  # how many characters the last cut left over. They need no second search
        for limit in range(start + PIECE_BYTES, end, PIECE_BYTES):
            text = self.file.read(start, limit).decode(errors="ignore")  # a character may be cut in two
            head = _whole_words(text, searched)
            yield head
            start += len(head.encode())
            searched = len(text) - len(head)
        yield self.file.read(start, end).decode()

    def pieces(self) -> Iterator[Piece]:
        for start, end in self.ranges():
            for number, text in enumerate(self.document(start, end)):
                yield Piece(text, number == 0)


def _whole_words(text: str, earliest: int) -> str:
    """Cut the text after its last whole word, if one ends beyond `earliest`."""
    for pattern in LAST_WORD_ENDS:
        if match := pattern.match(text, earliest):
            return text[: match.end()]
    return text


def limited(pieces: Iterable[Piece], megabytes: float | None) -> Iterator[Piece]:
    """Pass on the first so many megabytes of text, and read no further."""
    if megabytes is None:
        yield from pieces
        return
    room = round(megabytes * 1e6)
    for piece in pieces:
        encoded = piece.text.encode()
        if len(encoded) >= room:
            if last := encoded[:room].decode(errors="ignore"):  # a character may be cut in two
                yield Piece(last, piece.starts_document)
            return
        room -= len(encoded)
        yield piece


def batches(items: Iterable[Labelled], length: float) -> Iterator[list[Labelled]]:
    """Group tuples that each begin with some text. A group ends once it has this length of text."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += len(item[0])
        if total >= length:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
