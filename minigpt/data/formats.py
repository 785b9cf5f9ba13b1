"""Read the documents in one file, by the format that its name gives.

A reader of tables takes (path, --text-column, --encoding), and gives the place and the text of each row.
As in columns.py, `wanted` is the value of --text-column, and a place is a file and a line, for messages.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from minigpt.data.columns import Rows, as_text, list_columns, matching_paths, only_column, record_texts
from minigpt.data.delimited import read_delimited
from minigpt.data.textfile import format_suffix, read_blocks, read_lines, reading
from minigpt.data.texts import Piece
from minigpt.support.errors import UserError

PARQUET = (".parquet", ".pq")
ROWS_AT_ONCE = 64  # few, since a row may be a whole book
# A raw tab inside a string is accepted, since it is unambiguous. Integers are cut short, since Python
# refuses very long ones and their values are never used.
DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:100]))


def read_file(path: Path, wanted: str | None, encoding: str | None) -> Iterator[Piece]:
    """Give a file's documents: each row of a table, or else the whole file. Blank ones are left out."""
    if read_table := TABLE_READERS.get(format_suffix(path)):
        texts = starmap(as_text, read_table(path, wanted, encoding))
        yield from map(Piece, filter(str.strip, texts))
        return
    blocks = read_blocks(path, encoding)
    start = ""  # blank blocks wait here until the file proves to have text
    for block in blocks:
        start += block
        if block.strip():
            yield Piece(start)
            yield from (Piece(text, starts_document=False) for text in blocks if text)


def _read_json(path: Path, wanted: str | None, encoding: str | None) -> Rows:
    """Read a JSON table. If that fails, the layout of the whole file may be the better explanation."""
    try:
        yield from record_texts(_json_records(path, encoding), wanted)
    except UserError:
        _refuse_other_layouts(path, encoding)
        raise


def _json_records(path: Path, encoding: str | None) -> Rows:
    """Read JSON Lines, or one JSON list. People save both under either name."""
    lines = read_lines(path, encoding)
    for count, (number, line) in enumerate(_not_blank(lines)):
        if count == 0 and line.lstrip().startswith("["):
            for position, item in enumerate(_parse_json(line + "".join(lines), path, number), 1):
                yield f"{path}, item {position}", item
        else:
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number)


def _not_blank(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Number the lines from 1, and pass on those that have text."""
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    """Parse text that begins on this line of the file."""
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f'{error.colno}). Each line must be one whole record, such as {{"text": "..."}}.'
        ) from error
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: nested hundreds deep. Flatten or remove it.") from None


def _refuse_other_layouts(path: Path, encoding: str | None) -> None:
    """Say what a file of JSON is, if it could not be read because it is not a series of records."""
    lines = read_lines(path, encoding)
    number, text = next(_not_blank(lines), (1, ""))
    if not text.lstrip().startswith("{"):
        return
    is_indented = text.rstrip().endswith(("{", "[", ","))
    if is_indented:
        text += "".join(lines)
    try:
        first, end = DECODER.raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return
    nested = [key for key, value in first.items() if value and isinstance(value, list | dict)]
    if nested and end == len(text.strip()) and not any(_not_blank(lines)):
        rows_key = max(nested, key=lambda key: (isinstance(first[key], list), len(first[key])))
        raise UserError(
            f"{path}, line {number}: the file is a single JSON object, a wrapper with its rows inside "
            f"{rows_key[:60]!r}. Save the rows alone, as a JSON list or as JSON Lines. If it is meant as one "
            f"document on one line, its columns are {list_columns(first)}. Name one with --text-column."
        )
    if is_indented:
        raise UserError(
            f"{path}, line {number}: a JSON object is spread over several lines. "
            "Put each record on one line, or all of them in one JSON list."
        )


def _read_columnar(path: Path, wanted: str | None, encoding: str | None) -> Rows:
    """Read Parquet or Arrow, whose text is always UTF-8, and only the columns that may hold the text."""
    from pyarrow import ArrowException, ipc, parquet

    with reading(path, ArrowException), path.open("rb") as file:
        if format_suffix(path) in PARQUET:
            # These options read a little at a time, so that no row group is held whole.
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names, wanted = _text_columns(table.schema_arrow, wanted, path)
            batches = table.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)
        else:
            if file.peek().startswith(b"ARROW1"):
                table = ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:  # `datasets` saves a stream
                table = batches = ipc.open_stream(file)
            names, wanted = _text_columns(table.schema, wanted, path)
        rows = chain.from_iterable(batch.select(names).to_pylist() for batch in batches)
        yield from record_texts(((f"{path}, row {n}", row) for n, row in enumerate(rows, 1)), wanted)


def _text_columns(schema: Any, wanted: str | None, path: Path) -> tuple[list[str], str | None]:
    """Return the columns to read, and `wanted`. If that was None, a lone column of strings may become it."""

    def of_type(pattern: str) -> list[str]:
        return [field.name for field in schema if re.match(pattern, str(field.type))]

    matches, _ = matching_paths(schema.names, wanted)
    if not matches and not wanted:
        matches = of_type("(large_)?string")
        if rivals := of_type(r"\w*(binary|list|struct|map)"):
            return matches + rivals, None  # so that a refusal shows what they hold
        wanted = next(iter(matches), None)
    return [only_column(matches, dict.fromkeys(schema.names), wanted, str(path))], wanted


TABLE_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((*PARQUET, ".arrow", ".feather"), _read_columnar),
}
