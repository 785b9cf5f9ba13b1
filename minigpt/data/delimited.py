"""CSV and TSV files, as programs and spreadsheets write them.

The `csv` module parses them. This module finds the header and the dialect, and refuses a file that would
parse as other text than was meant, because a stray delimiter cuts a cell or a stray quote joins rows.
As in columns.py, `wanted` is the value of --text-column, and `where` is a row's place, for messages.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from minigpt.data.columns import Rows, matching_columns, only_column
from minigpt.data.textfile import read_lines
from minigpt.support.errors import UserError, warn

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # a table of one column has none, so its commas are text
HEADER_WITHIN_LINES = 30
LONGEST_CELL = 100_000_000  # characters
# After so many rows whose line breaks are plainly text, the file's quotes are taken to be meant.
TRUSTED_AFTER = 10
# A program that quotes its cells doubles each quotation mark inside them. One that does not leaves it alone.
DOUBLED_QUOTE = re.compile(r'(^|\t)"[^\t"]*""')  # as in: "she said ""no"""
LONE_QUOTE = re.compile(r'"(?<=[^\t"]")(?<!\t ")[^\t"\n]')  # as in: she said "no"
# A cell is a number, or else a label such as a class, a name, a date or a path, or else anything.
KINDS_OF_CELL = (r"-?\d[\d.]*", r"\w[\w ./:@-]*", r"(?s).*")


@dataclass
class Table:
    """A table is one way to read a file: with this line as its header, and with this delimiter."""

    path: Path
    encoding: str | None
    header: list[str]
    header_line: int  # counted from 1
    delimiter: str
    quotes_header: bool  # whether the header is in quotes, as it is from a program that quotes all text
    quotes: bool = True  # if not, a quotation mark is a character like any other

    @property
    def is_spaced(self) -> bool:
        """A spaced table has a space after each delimiter, as in `id, text`."""
        return any(name.startswith(" ") for name in self.header)

    def lines(self) -> Iterator[str]:
        """Give the lines below the header."""
        return islice(read_lines(self.path, self.encoding), self.header_line, None)

    def rows(self) -> Rows:
        """Give the cells of each row below the header. Empty rows are left out."""
        reader = csv.reader(
            self.lines(),
            delimiter=self.delimiter,
            quotechar='"' if self.quotes else None,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        while True:
            where = f"{self.path}, line {self.header_line + reader.line_num + 1}"
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(
                    f"{where}: a quoted cell does not end properly ({error}). "
                    'Close the quotes, and write a quotation mark inside them as "".'
                ) from error
            if any(map(str.strip, row)) and row != self.header:  # joined files repeat their header
                yield where, row


def read_delimited(path: Path, wanted: str | None, encoding: str | None) -> Rows:
    """Give the place and the text of each row."""
    csv.field_size_limit(LONGEST_CELL)
    table = _find_header(path, wanted, encoding)
    if table is None:
        return
    matches = matching_columns(table.header, wanted)
    name = only_column(matches, dict.fromkeys(table.header), wanted, f"{path}, line {table.header_line}")
    if len(table.header) == 1:
        table.delimiter = NO_DELIMITER
    if table.delimiter == "\t" and not table.quotes_header:
        table.quotes = _tsv_is_quoted(table)
    yield from _whole_cells(_separate_rows(table), table, table.header.index(name))


def _find_header(path: Path, wanted: str | None, encoding: str | None) -> Table | None:
    """Try each of the first lines as the header, with each delimiter. A blank file gives None.

    The header is a line that names the text column and has only titles above it, or else the first line.
    """
    tables = []
    for number, line in enumerate(islice(read_lines(path, encoding), HEADER_WITHIN_LINES), 1):
        if line.strip(DELIMITERS + '" \n') not in ("", "sep="):  # Excel may write `sep=;` first
            is_quoted = line.startswith('"') and line.endswith('"\n')
            for delimiter in DELIMITERS:
                [cells] = csv.reader([line.removesuffix("\n")], delimiter=delimiter)
                tables.append(Table(path, encoding, cells, number, delimiter, is_quoted))
    tables.sort(key=lambda table: (table.header_line, -len(table.header)))
    for table in tables:
        above = [other.header for other in tables if other.header_line < table.header_line]
        if matching_columns(table.header, wanted) and all(_is_title(cells, table.header) for cells in above):
            if above:
                warn(f"{path}: the header is on line {table.header_line}. The lines above it are left out.")
            return table
    for table in tables:  # a hint to go with the refusal that follows
        if matching_columns(table.header, wanted or "text"):
            warn(f"{path}: if line {table.header_line} is the header, delete the lines above it.")
            break
    return next(iter(tables), None)


def _is_title(cells: list[str], header: list[str]) -> bool:
    """Say whether a line above the header is a mere title: it is far narrower, has a number, or is prose."""

    def is_spaced(row: list[str]) -> bool:
        return all(cell.startswith(" ") for cell in row[1 : _width(row)])

    def has_number(row: list[str]) -> bool:
        return any(cell.strip()[:1].isdigit() for cell in row)

    is_narrow = _width(cells) <= max(1, _width(header) - 2)
    is_phrase = is_spaced(cells) and not is_spaced(header) and len(" ".join(cells).split()) > _width(cells)
    return is_narrow or is_phrase or (has_number(cells) and not has_number(header))


def _tsv_is_quoted(table: Table) -> bool:
    """Say whether a TSV file quotes its cells, as spreadsheets do and most programs do not."""
    doubled = lone = 0
    each_line_is_a_row = True
    for line in table.lines():
        if '"' in line:
            doubled += bool(DOUBLED_QUOTE.search(line))
            lone += bool(LONE_QUOTE.search(line))
        if line.count("\t") != len(table.header) - 1 and not line.isspace():
            each_line_is_a_row = False
    if doubled > lone:
        return True
    if lone > doubled and each_line_is_a_row:
        return False
    try:
        lengths = {len(row) for _, row in table.rows()}
    except UserError:
        return False
    return not each_line_is_a_row or lengths == {len(table.header)}  # or else the quotes would join cells


def _separate_rows(table: Table) -> Rows:
    """Pass on the rows, but refuse several that a stray quote has joined, which `csv` would accept."""
    multiline_rows = 0
    may_be_stray = not table.quotes_header and len(table.header) > 1
    for where, row in table.rows():
        if may_be_stray and multiline_rows < TRUSTED_AFTER and "\n" in "".join(row):
            multiline_rows += 1
            if _looks_like_several(row, table):
                raise UserError(
                    f"{where}: a quotation mark opens a cell that takes in the next lines, which look "
                    'like rows. If the mark is text, write it as "" and put its cell in double quotes. '
                    "If the lines are one cell, save the table with every cell quoted, or as JSON Lines."
                )
        yield where, row


def _looks_like_several(row: list[str], table: Table) -> bool:
    """A row looks like several if most of the lines that it takes up would pass for rows themselves."""
    if any('"' in cell and "\n" in cell for cell in row):  # it was doubled, so the quotes are meant
        return False
    delimiter = re.escape(table.delimiter)
    if table.is_spaced:
        delimiter += " *"
    elif table.delimiter != "\t":
        delimiter += "(?![ '’”—]|--)"  # a comma before any of these is prose
    other = 0  # a column without the line breaks. Real rows would all have one kind of cell there
    if "\n" in row[0]:
        other = 1 - len(row)  # the second, counted from the end since the first may hold delimiters

    def is_row(line: str) -> bool:
        cells = re.split(delimiter, line)
        has_cells = len(cells) >= len(row) and cells[0] != "" and _width(cells) > 1
        return has_cells and _kind(cells[other]) == _kind(row[other])

    lines = re.findall(".+", table.delimiter.join(row))
    return sum(map(is_row, lines)) > max(1, len(lines) / 2)


def _kind(cell: str) -> str:
    return next(kind for kind in KINDS_OF_CELL if re.fullmatch(kind, cell))


def _whole_cells(rows: Rows, table: Table, column: int) -> Rows:
    """Give one column, but refuse a cell that a delimiter or a line break outside quotes may have cut."""

    def refusal(where: str, problem: str) -> UserError:
        return UserError(
            f"{where}: {problem}. Correct or remove the line. Text that holds {table.delimiter!r} or a line "
            "break belongs in double quotes, and every row should have as many cells as the header."
        )

    width = len(table.header)
    first_place: dict[int, str] = {}  # for each number of cells, the place of the first row with that many
    runs_on = ""  # the place of the first row in which the cell after the text starts with a space
    for where, row in rows:
        # Empty cells at the end are often left out. A row that stops at its text may be half of one.
        if len(row) < min(width, column + 2) or any(map(str.strip, row[width:])):
            raise refusal(where, f"{len(row)} cell(s) where the header has {width}")

        # Some programs end every row with a delimiter. If only some rows have one, it came from a cell.
        first_place.setdefault(len(row), where)
        most = max(first_place)
        if most > width and len(first_place) > 1:
            raise refusal(first_place[most], f"{most} cell(s) where the header has {width}")

        # If rows vary in width, a count shows no cut. The space in `Hello, world` is then the only sign.
        if not runs_on and column + 1 < len(row) and row[column + 1].startswith(" "):
            runs_on = where
        if runs_on and first_place.keys() != {_width(table.header)}:
            raise refusal(runs_on, "the text seems to run on into the next cell")
        yield where, row[column]


def _width(cells: list[str]) -> int:
    """Count the cells up to the last that is not empty."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
