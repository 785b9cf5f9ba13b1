"""Turn the bytes of a file into text, whichever system saved it."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from minigpt.data.texts import Piece
from minigpt.support.errors import UserError

BLOCK = 1 << 20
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


def format_suffix(path: Path) -> str:
    """`.csv` for both a.CSV and a.csv.gz."""
    if _compression(path):
        path = path.with_suffix("")
    return path.suffix.lower()


def read_text(path: Path, encoding: str | None) -> Iterator[Piece]:
    """The whole file as one document; nothing if it is blank."""
    with open_text(path, encoding) as file:
        line, unsent, started = 1, "", False
        while block := file.read(BLOCK):
            _refuse_binary(block, path, line)
            line += block.count("\n")
            unsent += block
            if started or not block.isspace():
                yield Piece(unsent, starts_document=not started)
                unsent, started = "", True


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            _refuse_binary(line, path, number)
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Decompressed, decoded, and with every line ending read as a line feed."""
    try:
        encoding = _choose_encoding(path, encoding)
        with _open_bytes(path) as binary, io.TextIOWrapper(binary, encoding) as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                line, offset = _first_bad_byte(path, encoding)
                raise UserError(
                    f"{path}, line {line}: the byte at offset {offset} is not valid "
                    f"{encoding.removesuffix('-sig')}. If this is a text file, name its encoding with "
                    "--encoding, such as cp1252 (Western Windows), mac_roman or shift_jis."
                ) from error
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> UserError:
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    return UserError(
        f"cannot read {path}: {reason}. Check that the file is whole, that you may read it, "
        "and that its name ends as its format requires."
    )


def _compression(path: Path) -> str | None:
    """The compression that a file's name gives. A zip file is a folder, of which fsspec reads one file."""
    from fsspec.utils import infer_compression

    if path.suffix.lower() == ".zip":
        return None
    return infer_compression(path.name)


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    """The file, decompressed. `fsspec.open` itself would read a name with `::` or `*` as a URL or a glob."""
    from fsspec.compression import compr

    compression = _compression(path)
    with path.open("rb") as file:
        if compression == "zstd":  # fsspec's reader takes a file that is cut short for a whole one
            from pyarrow import CompressedInputStream

            yield CompressedInputStream(file, "zstd")
        else:
            yield compr[compression](file, mode="rb")


def _choose_encoding(path: Path, given: str | None) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
    _refuse_other_formats(head, path)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if given is None:
        _refuse_binary(head.decode("latin-1"), path, 1)
    # --encoding is for the other files: it must not garble the UTF-8 ones in the same folder.
    return "utf-8" if given is None or _is_utf8_beyond_ascii(path) else given


def _is_utf8_beyond_ascii(path: Path) -> bool:
    with _open_bytes(path) as binary, io.TextIOWrapper(binary, "utf-8") as file:
        try:
            return False in {block.isascii() for block in iter(lambda: file.read(BLOCK), "")}
        except UnicodeDecodeError:
            return False


def _refuse_other_formats(head: bytes, path: Path) -> None:
    suffix = format_suffix(path)
    if head.startswith(b"PK\x03\x04") and suffix in ZIPPED_DOCUMENTS:
        raise UserError(f"{path} is {ZIPPED_DOCUMENTS[suffix]}. {SAVE_AS_TEXT}")
    for start, description in NOT_TEXT.items():
        if re.match(start, head):
            raise UserError(f"{path} is {description}")


def _refuse_binary(text: str, path: Path, first_line: int) -> None:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise UserError(
            f"{path}, line {line}: a NUL byte, so this looks like a binary file. Unpack it or save it as "
            "text first. If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le or utf-16-be."
        )


def _first_bad_byte(path: Path, encoding: str) -> tuple[int, int]:
    """The line and the offset of the first byte that cannot be decoded."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, offset = 1, 0
    with _open_bytes(path) as file:
        try:
            for block in iter(lambda: file.read(BLOCK), b""):
                line += block.count(b"\n")
                offset += len(block)
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            unread = error.object[error.start :]
            line -= unread.count(b"\n")
            offset -= len(unread)
    return line, offset
