"""CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from minigpt.data.columns import Reading, choose_column, matching_columns
from minigpt.data.textfile import read_lines
from minigpt.support.errors import UserError, warn

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # a table of one column has none, so its commas are text
HEADER_WITHIN_LINES = 30
LONGEST_CELL = 100_000_000
# After so many rows whose line breaks are plainly text, the file's quotes are taken to be meant.
TRUSTED_AFTER = 10
# A program that quotes its cells doubles each quotation mark inside them. One that does not leaves it alone.
DOUBLED_QUOTE = re.compile(r'\t"[^\t"]*""')
LONE_QUOTE = re.compile(r'"(?<=[^\t"]")(?<!\t ")[^\t"\n]')
NUMBER = re.compile(r"-?\d[\d.]*")
LABEL = re.compile(r"\w[\w ./:@-]*")  # such as a class, a name, a date or a path

Rows = Iterator[tuple[str, list[str]]]  # the place of each row, and its cells


@dataclass(frozen=True)
class Dialect:
    header: list[str]
    header_line: int
    delimiter: str
    quotes_header: bool  # as a program does that quotes all text
    quoting: bool = True  # if not, a quotation mark is a character like any other

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in `id, text`."""
        return any(name.startswith(" ") for name in self.header)


def read_delimited(path: Path, how: Reading) -> Iterator[tuple[str, str]]:
    """(place, text) for each row below the header."""
    csv.field_size_limit(LONGEST_CELL)
    dialect = _find_dialect(path, how)
    if dialect is None:
        return
    column = choose_column(dialect.header, how.text_column, f"{path}, line {dialect.header_line}")
    if dialect.delimiter == "\t":
        dialect = replace(dialect, quoting=_tsv_is_quoted(path, how, dialect))
    rows = _refuse_joined_rows(_rows(path, how, dialect), dialect)
    for where, row in _refuse_split_cells(rows, dialect, column):
        yield where, row[column]


def _rows(path: Path, how: Reading, dialect: Dialect) -> Rows:
    """The rows below the header, without the empty ones."""
    reader = csv.reader(
        islice(read_lines(path, how.encoding), dialect.header_line, None),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE,
        skipinitialspace=dialect.is_spaced,
        strict=True,
    )
    line = dialect.header_line + 1
    try:
        for row in reader:
            if any(map(str.strip, row)) and row != dialect.header:  # joined files repeat their header
                yield f"{path}, line {line}", row
            line = dialect.header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). "
            'Close the quotes, and write a quotation mark inside them as "".'
        ) from error


def _refuse_split_cells(rows: Rows, dialect: Dialect, column: int) -> Rows:
    """Pass the rows on, unless a delimiter or a line break outside quotes may have cut a cell in two."""
    width = len(dialect.header)
    first_place: dict[int, str] = {}  # for each number of cells that a row has had
    cut_place = ""
    for where, row in rows:
        # Empty cells at the end are often left out. A row that stops at its text may be half of one.
        if len(row) < min(width, column + 2) or any(map(str.strip, row[width:])):
            raise _misfit(where, f"{len(row)} cell(s) where the header has {width}", dialect)

        # Some programs end every row with a delimiter. If only some rows have one, it came from a cell.
        first_place.setdefault(len(row), where)
        most = max(first_place)
        if most > width and len(first_place) > 1:
            raise _misfit(first_place[most], f"{most} cell(s) where the header has {width}", dialect)

        # Where the cells of a row cannot be counted on, the space in `Hello, world` is the only sign.
        if not cut_place and column + 1 < len(row) and row[column + 1].startswith(" "):
            cut_place = where
        if cut_place and first_place.keys() != {_width(dialect.header)}:
            raise _misfit(cut_place, "the text seems to run on into the next cell", dialect)
        yield where, row


def _misfit(where: str, problem: str, dialect: Dialect) -> UserError:
    return UserError(
        f"{where}: {problem}. Correct or remove the line. Text that holds {dialect.delimiter!r} or a line "
        "break belongs in double quotes, and every row should have as many cells as the header."
    )


def _refuse_joined_rows(rows: Rows, dialect: Dialect) -> Rows:
    """Pass the rows on, unless a stray quotation mark may have joined several. They would be valid CSV."""
    if dialect.quoting and not dialect.quotes_header and len(dialect.header) > 1:
        long_rows = 0
        for where, row in rows:
            if "\n" in "".join(row):
                if _looks_like_several(row, dialect):
                    raise UserError(
                        f"{where}: a quotation mark opens a cell that takes in the next lines, which look "
                        'like rows. If the mark is text, write it as "" and put its cell in double quotes. '
                        "If the lines are one cell, save the table with every cell quoted, or as JSON Lines."
                    )
                long_rows += 1
            yield where, row
            if long_rows == TRUSTED_AFTER:
                break
    yield from rows


def _looks_like_several(row: list[str], dialect: Dialect) -> bool:
    """Whether most of the lines that a row takes up would pass for rows themselves."""
    if any('"' in cell and "\n" in cell for cell in row):  # the file doubled that mark, so it quotes
        return False
    delimiter = re.escape(dialect.delimiter)
    if dialect.is_spaced:
        delimiter += " *"
    elif dialect.delimiter != "\t":
        delimiter += "(?![ '’”—]|--)"  # what follows a comma in prose
    other = 0  # a column that the long cell does not fill
    if "\n" in row[0]:
        other = 1 - len(row)  # the second, counted from the end since the first may hold delimiters

    def is_row(cells: list[str]) -> bool:
        has_cells = len(cells) >= len(row) and cells[0] != "" and _width(cells) > 1
        return has_cells and _kind(cells[other]) == _kind(row[other])

    lines = [re.split(delimiter, line) for line in dialect.delimiter.join(row).split("\n") if line]
    return sum(map(is_row, lines)) > max(1, len(lines) / 2)


def _kind(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return "number"
    if LABEL.fullmatch(cell):
        return "label"
    return "other"


def _tsv_is_quoted(path: Path, how: Reading, dialect: Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV file, and most programs do not. The file's own marks tell."""
    if dialect.quotes_header:
        return True
    doubled, lone, is_row_a_line = 0, 0, True
    for line in islice(read_lines(path, how.encoding), dialect.header_line, None):
        if '"' in line:
            doubled += bool(DOUBLED_QUOTE.search("\t" + line))
            lone += bool(LONE_QUOTE.search(line))
        if line.count("\t") != len(dialect.header) - 1 and not line.isspace():
            is_row_a_line = False
    if doubled > lone:
        return True
    if lone > doubled and is_row_a_line:
        return False
    try:
        lengths = {len(row) for _, row in _rows(path, how, dialect)}
    except UserError:
        return False
    quotes_join_cells = is_row_a_line and lengths != {len(dialect.header)}
    return not quotes_join_cells


def _find_dialect(path: Path, how: Reading) -> Dialect | None:
    """The header is the first line, or one that names the text column and has only titles above it."""
    dialects = []
    for number, line in enumerate(islice(read_lines(path, how.encoding), HEADER_WITHIN_LINES), 1):
        if line.strip(DELIMITERS + '" \n') not in ("", "sep="):  # which Excel may write first
            is_quoted = line.startswith('"') and line.endswith('"\n')
            readings = [Dialect(_cells(line, mark), number, mark, is_quoted) for mark in DELIMITERS]
            dialects += sorted(readings, key=lambda dialect: -len(dialect.header))
    if not dialects:
        return None
    for dialect in dialects:
        above = [other.header for other in dialects if other.header_line < dialect.header_line]
        may_be_header = all(_is_title(cells, dialect.header) for cells in above)
        if may_be_header and matching_columns(dialect.header, how.text_column):
            if above:
                warn(f"{path}: the header is on line {dialect.header_line}. The lines above it are left out.")
            if len(dialect.header) == 1:
                return replace(dialect, delimiter=NO_DELIMITER)
            return dialect
    for dialect in dialects:  # a hint to go with the refusal that follows
        if matching_columns(dialect.header, how.text_column or "text"):
            warn(f"{path}: if line {dialect.header_line} is the header, delete the lines above it.")
            break
    return dialects[0]


def _is_title(cells: list[str], header: list[str]) -> bool:
    """It cannot be the header itself: it is far too narrow, has a number for a name, or is a phrase."""
    spaced = [all(cell.startswith(" ") for cell in row[1 : _width(row)]) for row in (cells, header)]
    numbers = [any(cell.strip()[:1].isdigit() for cell in row) for row in (cells, header)]
    is_phrase = spaced == [True, False] and len(" ".join(cells).split()) > _width(cells)
    return _width(cells) <= max(1, _width(header) - 2) or numbers == [True, False] or is_phrase


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.removesuffix("\n")], delimiter=delimiter))


def _width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
