"""Find the text in a record, whichever format the record came from.

The reader chooses a column only by its name, or where no other column could hold text. Otherwise it asks.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from minigpt.data.texts import Piece
from minigpt.support.errors import UserError

USUAL_NAMES = ("text", "content", "body", "document", "article", "story", "sentence")


@dataclass(frozen=True)
class Reading:
    """How files are read."""

    text_column: str | None = None
    encoding: str | None = None
    max_data_mb: float | None = None


def matching_columns(names: Sequence[str], wanted: str | None) -> list[int]:
    """The columns called `wanted`, or else by a usual name for text, in any letter case."""
    if wanted in names:
        return [i for i, name in enumerate(names) if name == wanted]
    plain = [_plain(name) for name in names]
    if wanted or "text" in plain:
        return [i for i, name in enumerate(plain) if name == _plain(wanted or "text")]
    return [i for i, name in enumerate(plain) if name in USUAL_NAMES]


def choose_column(names: Sequence[str], wanted: str | None, where: str) -> int:
    matches = matching_columns(names, wanted)
    if len(matches) == 1:
        return matches[0]
    if len({names[i] for i in matches}) == 1:
        raise UserError(f"{where}: several columns are called {names[matches[0]]!r}. Rename all but one.")
    raise _unclear(where, names, None if matches else wanted)


def record_texts(records: Iterable[tuple[str, Any]], how: Reading) -> Iterator[tuple[str, Any]]:
    """The text of each (place, record). All records must keep it under the same key."""
    keys: list[str] = []
    path: list[str] = []
    column, is_named = "", False
    for where, record in records:
        if not isinstance(record, Mapping):
            yield where, record
        elif record:
            if list(record) != keys:
                keys, previous = list(record), column
                matches, path = locate(keys, how.text_column)
                is_named = bool(matches or how.text_column)
                if not is_named:
                    matches = [i for i, key in enumerate(keys) if isinstance(record[key], str)]
                if len(matches) != 1:
                    raise _unclear(where, _paths(record), None if matches else how.text_column)
                column = keys[matches[0]]
                if previous and _plain(previous) != _plain(column):
                    raise UserError(
                        f"{where}: the text seems to be in {column!r} here, but in {previous!r} before. "
                        "Give every record the same key, and name it with --text-column."
                    )
            if not is_named and any(_may_hold_text(record[key]) for key in keys if key != column):
                raise _unclear(where, _paths(record))
            text = record[column]
            if path or isinstance(text, list | Mapping):
                found = list(_follow(text, path))
                is_absent = isinstance(text, str) or (
                    text and not found and how.text_column not in _paths(record)
                )
                if not how.text_column or is_absent or not all(isinstance(item, str) for item in found):
                    raise _unclear(where, _paths(record))
                text = "\n\n".join(found)
            yield where, text


def locate(names: Sequence[str], wanted: str | None) -> tuple[list[int], list[str]]:
    """The columns that match, and the keys below them, as in `messages.content`."""
    matches = matching_columns(names, wanted)
    if matches or not wanted or not wanted.partition(".")[0]:
        return matches, []
    top, *path = wanted.split(".")
    return matching_columns(names, top), path


def refuse_wrapper(where: str, record: Any) -> None:
    """Refuse the one record of a file if it holds the real records, as {"data": [...]} does."""
    if not isinstance(record, Mapping):
        return
    lists = [key for key, value in record.items() if isinstance(value, list) and value]
    nested = lists or [key for key, value in record.items() if isinstance(value, Mapping) and value]
    if nested:
        largest = max(nested, key=lambda key: len(record[key]))
        raise UserError(
            f"{where}: the file is a single JSON object, a wrapper with its rows inside {largest[:60]!r}. "
            "Save the rows alone, as a JSON list or as JSON Lines. If it is meant as one document on "
            f"one line, its columns are {_listing(_paths(record))}. Name one with --text-column."
        )


def as_documents(values: Iterable[tuple[str, Any]]) -> Iterator[Piece]:
    """One document for each (place, value), leaving out the empty ones."""
    for where, value in values:
        if value is None:
            continue
        if not isinstance(value, str):
            raise UserError(
                f"{where}: expected text, found {type(value).__name__} {repr(value)[:40]}. "
                "Correct it, or name a column of text with --text-column."
            )
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{where}: {value[error.start]!r} is half of a character (a lone surrogate). Remove it."
            ) from error
        if value and not value.isspace():
            yield Piece(value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value)


def _may_hold_text(value: Any) -> bool:
    return isinstance(value, str | bytes | list | Mapping) and len(value) > 0


def _follow(value: Any, path: list[str]) -> Iterator[Any]:
    """What lies at the end of a path of keys, through any lists on the way."""
    if isinstance(value, list):
        for item in value:
            yield from _follow(item, path)
    elif path and isinstance(value, Mapping):
        yield from _follow(value.get(path[0]), path[1:])
    elif value is not None and (not path or isinstance(value, str)):
        yield value


def _paths(value: Any, above: str = "", depth: int = 8) -> list[str]:
    """Each column as --text-column spells it, nested ones included."""
    below: Iterable[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        below = value.items()
    elif isinstance(value, list):
        below = [("", item) for item in value[:5]]
    found = (_paths(item, f"{above}.{key}".strip("."), depth - 1) for key, item in islice(below, 30) if depth)
    return list(dict.fromkeys(path for paths in found for path in paths)) or [above]


def _unclear(where: str, names: Sequence[str], missing: str | None = None) -> UserError:
    problem = f"there is no column {missing!r}" if missing else "it is not plain which column holds the text"
    return UserError(f"{where}: {problem}. Found: {_listing(names)}. Name one with --text-column.")


def _listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30]) or "none"


def _plain(name: str) -> str:
    return name.strip().strip('"').casefold()
