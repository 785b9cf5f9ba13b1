"""Project Gutenberg wraps each book in a header and a licence, which are not part of its text."""

import re
from collections.abc import Iterator

from minigpt.data.texts import ScratchFile, Texts

# A mark is a line such as *** START OF THE PROJECT GUTENBERG EBOOK EMMA ***
MARK = re.compile(rb"\*\*\* ?(START|END) OF [^*]{0,40}PROJECT GUTENBERG[^*]{0,400}\*\*\*")
LONGEST_MARK = 512  # blocks overlap by this many bytes, so that no mark is cut in two
BLOCK = 1 << 20  # bytes that are searched at once
EDGE = 4096  # bytes at each end of a book, in which blank lines are looked for


def bare_books(texts: Texts) -> Texts:
    """Replace each document that has START or END marks by the books between them."""
    return texts.with_ranges(book for start, end in texts.ranges() for book in _books(texts.file, start, end))


def _books(file: ScratchFile, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Give the byte range of each book in a document. Where a mark is missing, the document's edge serves."""
    previous = None  # the last mark, START or END
    for position in range(start, end, BLOCK):
        for mark in MARK.finditer(file.read(position, min(end, position + BLOCK + LONGEST_MARK))):
            if mark.start() >= BLOCK:  # the next block has it too
                break
            if previous == b"START" or (previous is None and mark[1] == b"END"):
                yield from _without_blank_lines(file, start, position + mark.start())
            previous = mark[1]
            start = position + mark.end()
    if previous is None:
        yield start, end
    elif previous == b"START":
        yield from _without_blank_lines(file, start, end)


def _without_blank_lines(file: ScratchFile, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Give the range from the first line with text to the last, or nothing if there is no such line."""
    head = file.read(start, min(end, start + EDGE))
    tail = file.read(max(start, end - EDGE), end)
    blank_head = head.removesuffix(head.lstrip())
    blank_tail = tail.removeprefix(tail.rstrip())
    start += blank_head.rfind(b"\n") + 1
    end -= len(blank_tail) - blank_tail.find(b"\n") - 1
    if start < end:
        yield start, end
