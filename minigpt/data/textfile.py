"""Turn the bytes of a file into text, whichever system saved it."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from minigpt.support.errors import UserError

BLOCK = 1 << 16
BYTE_ORDER_MARKS = {  # UTF-32 comes first, since its mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
SAVE_AS_TEXT = "Save or export its text as a .txt file, or a table as .csv."
UNPACK = "Unpack it, and give the files or their folder."
NOT_TEXT = {  # how a file starts: what it is, and what to do with it
    rb"%PDF-\d": f"a PDF document. {SAVE_AS_TEXT}",
    rb"\{\\rtf\d": f"an RTF document. {SAVE_AS_TEXT}",
    rb"\xd0\xcf\x11\xe0": f"a Microsoft Office document. {SAVE_AS_TEXT}",
    rb"SQLite format 3\0": "an SQLite database. Export its table as .csv.",
    rb"PK\x03\x04|PK\x05\x06": f"a zip archive. {UNPACK}",
    rb"7z\xbc\xaf": f"a 7z archive. {UNPACK}",
    rb"Rar!\x1a": f"a RAR archive. {UNPACK}",
    rb"(?s).{257}ustar *\0": f"a tar archive. {UNPACK}",
    rb"\x1f\x8b\x08": "compressed with gzip. Unpack it, or end its name in .gz.",
    rb"BZh\d1AY&SY": "compressed with bzip2. Unpack it, or end its name in .bz2.",
    rb"\xfd7zXZ": "compressed with xz. Unpack it, or end its name in .xz.",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or end its name in .zst.",
    rb"PAR1\x15": "a Parquet table. End its name in .parquet.",
    rb"ARROW1\0": "an Arrow table. End its name in .arrow.",
    rb"version https://git-lfs\S+\s+oid ": "a Git LFS pointer to a file. Fetch the file with git lfs pull.",
}
ZIPPED_DOCUMENTS = {  # these start as any zip archive does
    ".docx": "a Word document",
    ".xlsx": "an Excel workbook",
    ".pptx": "a PowerPoint presentation",
    ".odt": "an OpenDocument text",
    ".ods": "an OpenDocument spreadsheet",
    ".epub": "an EPUB book",
}


def _open_zstandard(file: IO[bytes]) -> Any:
    """Use pyarrow, which refuses a file that is cut short. The `zstandard` package takes it for whole."""
    from pyarrow import CompressedInputStream

    return CompressedInputStream(file, "zstd")


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": _open_zstandard,
}


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, such as `.csv` for both a.CSV and a.csv.gz."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def reading(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    """Explain a failure to read this file."""
    errors: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    try:
        yield
    except errors + other_errors as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UserError(
            f"cannot read {path}: {reason}. Check that the file is whole, that you may read it, "
            "and that its name ends as its format requires."
        ) from error


def read_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    """Give a file's text in blocks: decompressed, decoded, and with every line ending as a line feed."""
    with reading(path):
        blocks = _byte_blocks(path)
        first = next(blocks, b"")
        encoding = _choose_encoding(path, first, encoding)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        line = 1
        offset = 0
        for block in chain([first], blocks, [b""]):
            offset += len(block)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                offset -= len(error.object) - error.start
                raise UserError(
                    f"{path}, line {line}: the byte at offset {offset} is not valid "
                    f"{encoding.removesuffix('-sig')}. If this is a text file, name its encoding with "
                    "--encoding, such as cp1252 (Western Windows), mac_roman or shift_jis."
                ) from error
            _refuse_binary(text, path, line)
            line += text.count("\n")
            yield text


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Give a file's lines with their line feeds. A line may be longer than a block."""
    parts = []
    for block in read_blocks(path, encoding):
        for part in io.StringIO(block):
            parts.append(part)
            if part.endswith("\n"):
                yield "".join(parts).removeprefix("\ufeff")  # joined files keep their byte-order marks
                parts.clear()
    if parts:
        yield "".join(parts).removeprefix("\ufeff")


def _byte_blocks(path: Path) -> Iterator[bytes]:
    decompress = DECOMPRESSORS.get(path.suffix.lower(), nullcontext)
    with path.open("rb") as file, decompress(file) as stream:
        while block := stream.read(BLOCK):
            yield block


def _choose_encoding(path: Path, head: bytes, given: str | None) -> str:
    """Go by the file's first bytes, and then by --encoding. Refuse a file that is no text at all."""
    if head.startswith(b"PK\x03\x04") and format_suffix(path) in ZIPPED_DOCUMENTS:
        raise UserError(f"{path} is {ZIPPED_DOCUMENTS[format_suffix(path)]}. {SAVE_AS_TEXT}")
    for start, description in NOT_TEXT.items():
        if re.match(start, head):
            raise UserError(f"{path} is {description}")
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if given is None:
        _refuse_binary(head.decode("latin-1"), path, 1)
        return "utf-8"
    # --encoding must not garble the UTF-8 files of a folder. So a file is read as UTF-8 after all if the
    # whole of it is valid as that, and it is more than ASCII.
    with suppress(UnicodeDecodeError):
        is_ascii = [text.isascii() for text in codecs.iterdecode(_byte_blocks(path), "utf-8")]
        if not all(is_ascii):
            return "utf-8"
    return given


def _refuse_binary(text: str, path: Path, first_line: int) -> None:
    """Refuse text with a NUL byte. `first_line` is the line of the file on which it starts."""
    before, nul, _ = text.partition("\0")
    if nul:
        line = first_line + before.count("\n")
        raise UserError(
            f"{path}, line {line}: a NUL byte, so this looks like a binary file. Unpack it or save it as "
            "text first. If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le or utf-16-be."
        )
