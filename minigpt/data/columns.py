"""Find the text in a record, whichever format the record came from.

A record is one row of a table, as a dict from the names of the columns to their values.
A column is chosen only by its name, or where no other column could hold text. Otherwise the user is asked.
In this module `wanted` is the value of --text-column, and `where` is a record's place, for messages.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from minigpt.support.errors import UserError

USUAL_NAMES = ("text", "content", "body", "document", "article", "story", "sentence")

Record = dict[str, Any]
Rows = Iterator[tuple[str, Any]]  # the place of each row of a table, and what it holds


def matching_columns(names: list[str], wanted: str | None) -> list[str]:
    """Find the columns that are called `wanted`, or else by a usual name for text, in any letter case."""
    if wanted in names:
        return [name for name in names if name == wanted]
    matches = [name for name in names if _bare_name(name) == _bare_name(wanted or "text")]
    if matches or wanted:
        return matches
    return [name for name in names if _bare_name(name) in USUAL_NAMES]


def matching_paths(names: list[str], wanted: str | None) -> tuple[list[str], list[str]]:
    """Return the matching columns, and the keys that lead from such a column down to the text.

    For `messages.content` these are ["messages"] and ["content"], unless a column has that whole name.
    """
    matches = matching_columns(names, wanted)
    if matches or not wanted or wanted.startswith("."):
        return matches, []
    column, *keys = wanted.split(".")
    return matching_columns(names, column), keys


def only_column(matches: list[str], record: Record, wanted: str | None, where: str) -> str:
    """Take the one column that matches, or refuse the table, and show the columns of this record."""
    if len(matches) == 1:
        return matches[0]
    if len(set(matches)) == 1:
        raise UserError(f"{where}: several columns are called {matches[0]!r}. Rename all but one.")
    if wanted and not matches:
        raise _ask_for_column(where, record, f"there is no column {wanted!r}")
    raise _ask_for_column(where, record)


def record_texts(records: Rows, wanted: str | None) -> Rows:
    """Take the text from each record. All of them must keep it under the same key."""
    names: list[str] = []  # the last record's keys. The column is chosen again only when they change
    column = ""
    for where, record in records:
        if not isinstance(record, dict):
            yield where, record
        elif record:
            if list(record) != names:
                names = list(record)
                matches, keys = matching_paths(names, wanted)
                is_guess = not matches and not wanted
                if is_guess:
                    matches = [name for name in names if isinstance(record[name], str)]
                previous = column
                column = only_column(matches, record, wanted, where)
                if previous and _bare_name(previous) != _bare_name(column):
                    raise UserError(
                        f"{where}: the text seems to be in {column!r} here, but in {previous!r} before. "
                        "Give every record the same key, and name it with --text-column."
                    )
            if is_guess and any(_may_hold_text(record[name]) for name in names if name != column):
                raise _ask_for_column(where, record)
            value = record[column]
            if keys or isinstance(value, list | dict):
                value = _nested_text(value, keys, record, wanted, where)
            yield where, value


def _nested_text(value: Any, keys: list[str], record: Record, wanted: str | None, where: str) -> str:
    """Join the strings that the keys lead to, such as the turns of a chat. This needs --text-column."""
    parts = list(_follow(value, keys))
    is_absent = value and not parts and wanted not in _paths(record)
    is_text = all(isinstance(part, str) for part in parts)
    if not wanted or isinstance(value, str) or is_absent or not is_text:
        raise _ask_for_column(where, record)
    return "\n\n".join(parts)


def as_text(where: str, value: Any) -> str:
    """Check that a row's value is text, and give it line feeds for line endings. A null counts as empty."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(
            f"{where}: expected text, found {type(value).__name__} {value!r:.40}. "
            "Correct it, or name a column of text with --text-column."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {value[error.start]!r} is half of a character (a lone surrogate). Remove it."
        ) from error
    return value.replace("\r\n", "\n").replace("\r", "\n")


def list_columns(record: Record) -> str:
    """Name a record's columns for a message."""
    return ", ".join(repr(path[:60]) for path in _paths(record)[:30])


def _ask_for_column(
    where: str, record: Record, problem: str = "it is not plain which column holds the text"
) -> UserError:
    return UserError(f"{where}: {problem}. Found: {list_columns(record)}. Name one with --text-column.")


def _may_hold_text(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict) and len(value) > 0


def _follow(value: Any, keys: list[str]) -> Iterator[Any]:
    """Give what lies at the end of these keys, through any lists on the way."""
    if isinstance(value, list):
        for item in value:
            yield from _follow(item, keys)
    elif keys and isinstance(value, dict):
        yield from _follow(value.get(keys[0]), keys[1:])
    elif isinstance(value, str) or (value is not None and not keys):
        yield value


def _paths(value: Any, above: str = "", depth: int = 8) -> list[str]:
    """List the columns as --text-column spells them, nested ones included. A large record gives only some."""
    children: Iterable[tuple[str, Any]] = []
    if depth and isinstance(value, dict):
        children = islice(value.items(), 30)
    elif depth and isinstance(value, list):
        children = [("", item) for item in value[:5]]
    paths = []
    for key, child in children:
        paths += _paths(child, f"{above}.{key}".strip("."), depth - 1)
    return list(dict.fromkeys(paths)) or [above]


def _bare_name(name: str) -> str:
    return name.strip().strip('"').casefold()
