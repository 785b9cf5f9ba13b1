"""Rows of results as tables that line up in a terminal and paste into Markdown."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
# Control characters but the tab and the line feed, what XML forbids, and a path's bytes that are not Unicode.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text with Python's escape for each character that would spoil a file or steer a terminal."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def table(header: list[str], rows: list[list[str]], prose: bool = False) -> str:
    """Every column but the first holds numbers, and is aligned to the right, unless the table is `prose`."""
    header, *rows = [[printable(re.sub(r"[\t\n]", " ", cell)) for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(text_width, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ("-" if prose else ":") for width in widths[1:])]

    def padded(cell: str, column: int) -> str:
        padding = " " * (widths[column] - text_width(cell))
        if prose or column == 0:
            return cell + padding
        return padding + cell

    def line(cells: list[str]) -> str:
        return "| " + " | ".join(padded(cell, column) for column, cell in enumerate(cells)) + " |"

    return "\n".join(map(line, [header, rule, *rows]))


def text_width(text: str) -> int:
    """In a terminal, a character of Chinese or Japanese takes two columns."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def grouped(rows: list[Row], key: str = "label") -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def number(value: float, form: str) -> str:
    return f"{value:.1e}" if abs(value) >= 1e6 else f"{value:z{form}}"


def shown(row: Row, metric: str, form: str, interval: bool = True) -> str:
    """A metric, with its interval if the row has METRIC_low and METRIC_high."""
    if row.get(metric) is None:
        return "n/a"
    low, high = row.get(f"{metric}_low"), row.get(f"{metric}_high")
    if low is None or high is None or not interval:
        return number(row[metric], form)
    return f"{number(row[metric], form)} ({number(low, form)} to {number(high, form)})"


def pivot(
    rows: list[Row],
    metric: str,
    form: str,
    across: str,
    down: str = "label",
    head: Callable[[Any], str] = str,
    interval: bool = True,
) -> tuple[list[str], list[list[str]]]:
    """The header and cells of a table of one metric."""
    columns = list(grouped(rows, across))
    columns = sorted(columns) if all(isinstance(column, int | float) for column in columns) else columns
    lines = {name: {row[across]: row for row in line} for name, line in grouped(rows, down).items()}
    cells = [
        [str(name), *(shown(line.get(column, {}), metric, form, interval) for column in columns)]
        for name, line in lines.items()
    ]
    return [f"{across} →", *map(head, columns)], cells


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def listing(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def change(ratio: float) -> str:
    if ratio >= 2:
        return f"{number(ratio, ',.1f')} times higher"
    if (size := abs(ratio - 1)) < 0.0005:
        return "no higher or lower"
    return f"{size:.{0 if size >= 0.1 else 1}%} {'lower' if ratio < 1 else 'higher'}"


def inert(value: Any) -> Any:
    """For a CSV file. A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(tuple("=+-@")):
        value = "'" + value
    return printable(value)
