"""Read the documents in one file, by the format that its name gives."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from minigpt.data.columns import Reading, as_documents, choose_column, locate, record_texts, refuse_wrapper
from minigpt.data.delimited import read_delimited
from minigpt.data.textfile import format_suffix, read_lines, read_text, unreadable
from minigpt.data.texts import Piece
from minigpt.support.errors import UserError

ROWS_AT_ONCE = 64  # few, since a row may be a whole book
# A raw tab inside a string is unambiguous. No number is used, and Python refuses very long integers.
DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:100]))


def read_file(path: Path, how: Reading) -> Iterator[Piece]:
    """A table holds one document a row. Any other file is a single document."""
    suffix = format_suffix(path)
    if suffix in TABLE_READERS:
        return as_documents(TABLE_READERS[suffix](path, how))
    return read_text(path, how.encoding)


def _read_json(path: Path, how: Reading) -> Iterator[tuple[str, Any]]:
    try:
        yield from record_texts(_json_records(path, how.encoding), how)
    except UserError:
        _refuse_other_layouts(path, how.encoding)
        raise


def _refuse_other_layouts(path: Path, encoding: str | None) -> None:
    """Say what a file of JSON is, if it could not be read because it is no series of records."""
    lines = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    number, text = next(lines, (1, ""))
    if not text.lstrip().startswith("{"):
        return
    is_indented = text.rstrip().endswith(("{", "[", ","))
    if is_indented:
        text += "".join(line for _, line in lines)
    try:
        first, end = DECODER.raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return
    if end == len(text.strip()) and next(lines, None) is None:
        refuse_wrapper(f"{path}, line {number}", first)
    if is_indented:
        raise UserError(
            f"{path}, line {number}: a JSON object is spread over several lines. "
            "Put each record on one line, or all of them in one JSON list."
        )


def _json_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """JSON Lines, or one JSON list. Both are saved under either name."""
    lines = read_lines(path, encoding)
    is_first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            items = _parse_json("".join(chain([line], lines)), path, number)
            yield from ((f"{path}, item {i}", item) for i, item in enumerate(items, 1))
        else:
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number)
        is_first = False


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f'{error.colno}). Each line must be one whole record, such as {{"text": "..."}}.'
        ) from error
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: nested hundreds deep. Flatten or remove it.") from None


def _read_columnar(path: Path, how: Reading) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    open_table = _parquet_table if format_suffix(path) in (".parquet", ".pq") else _arrow_table
    try:
        with path.open("rb") as file:
            schema, read = open_table(file)
            names, wanted = _columns_needed(schema, how, path)
            rows = enumerate(chain.from_iterable(batch.to_pylist() for batch in read(names)), 1)
            records = ((f"{path}, row {number}", row) for number, row in rows)
            yield from record_texts(records, replace(how, text_column=wanted))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


def _columns_needed(schema: Any, how: Reading, path: Path) -> tuple[list[str], str | None]:
    """The columns to read, and the name of the text if the schema settles it."""
    from pyarrow import types

    matches, below = locate(schema.names, how.text_column)
    if below and len(matches) == 1:
        return [schema.names[matches[0]]], how.text_column
    strings = [field.name for field in schema if str(field.type) in ("string", "large_string", "string_view")]
    rivals = [field.name for field in schema if types.is_nested(field.type) or "binary" in str(field.type)]
    if not (matches or how.text_column):
        if rivals:
            return strings + rivals, None  # so that a refusal shows what they hold
        if len(strings) == 1:
            return strings, strings[0]
    return [schema.names[choose_column(schema.names, how.text_column, str(path))]], how.text_column


def _parquet_table(file: Any) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # never a whole row group at once
    return table.schema_arrow, lambda names: table.iter_batches(
        ROWS_AT_ONCE, columns=names, use_threads=False
    )


def _arrow_table(file: Any) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    from pyarrow import ipc

    is_feather = file.read(6) == b"ARROW1"  # `datasets` saves the other kind, a stream
    file.seek(0)
    reader = ipc.open_file(file) if is_feather else ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
    return reader.schema, lambda names: (
        batch.select(names).slice(start, ROWS_AT_ONCE)
        for batch in batches
        for start in range(0, len(batch), ROWS_AT_ONCE)
    )


TABLE_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), _read_columnar),
}
