"""Split delimited text into cells.

Every row that holds anything is kept, as text, with its line number. Which rows are titles or
headers is for the caller to say, since only the caller knows what data looks like.
"""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from robustload._tables.messages import label_error
from robustload._tables.text import TextDecoder

HEAD = 200
"""The number of leading rows from which a table's layout is judged."""

_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """Rows of `width` cells each, as text."""

    name: str
    delimiter: str
    width: int
    cells: list[str]
    lines: Sequence[int]
    """The line on which each row starts or, in a DataFrame, the row's position."""
    overflow: list[int] = field(default_factory=list)
    """The rows that held more than `width` cells, and were cut."""
    multiline: list[int] = field(default_factory=list)
    """The rows in which a quoted cell runs over several lines."""
    is_frame: bool = False
    """The table comes from a DataFrame: row 0 is the header, and every other row is data."""

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        return [cell.strip() for cell in self.cells[index * self.width : (index + 1) * self.width]]

    def column(self, index: int, start: int = 0, stop: int | None = None) -> list[str]:
        end = None if stop is None else stop * self.width
        return list(map(str.strip, self.cells[start * self.width + index : end : self.width]))


def read_table(
    data: bytes, name: str, decode: TextDecoder | None = None, within_cells: str | None = None
) -> Table:
    """Split a file at its commas, semicolons, tabs, bars or spaces. Short rows are padded.

    `within_cells` is known to occur inside cells, so it is the delimiter only if no other fits.
    """
    text = (decode or TextDecoder())(data, name)
    with _long_fields(len(text)):
        if declared := _SEPARATOR_LINE.match(text):
            delimiter, text = declared[1], "\n" * declared[0].count("\n") + text[declared.end() :]
        else:
            delimiter = _delimiter(text, within_cells)
        width = max(map(len, _head(text, delimiter)), default=1)
        table = _split(text, name, delimiter, width)
    if not len(table):
        raise label_error(f"{name} is empty.")
    return table


@contextmanager
def _long_fields(length: int) -> Iterator[None]:
    """Raise the csv module's process-wide limit on a cell, which run-length masks exceed."""
    before = csv.field_size_limit()
    csv.field_size_limit(max(before, min(length, 2**31 - 1)))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _head(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text[: 2**20]), delimiter=delimiter, skipinitialspace=True)
    return list(islice((row for row in rows if "".join(row).strip()), HEAD))


def _delimiter(text: str, within_cells: str | None) -> str:
    """The delimiter that splits most rows into equally many cells. Spaces are the last resort."""

    def agreement(delimiter: str) -> float:
        rows = _head(text, delimiter)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    shares = {delimiter: agreement(delimiter) for delimiter in "\t;,|"}
    best = max(shares, key=lambda mark: (shares[mark], mark != within_cells))
    if shares[best] < 0.3 and agreement(" ") > 0.5:
        return " "
    return best if shares[best] else ","


def _split(text: str, name: str, delimiter: str, width: int) -> Table:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    lines = array("i")
    overflow = []
    line = 1
    try:
        for row in reader:
            if (row and row[0].strip()) or "".join(row).strip():
                if len(row) != width:
                    if "".join(row[width:]).strip():
                        overflow.append(len(lines))
                    row = (row + [""] * width)[:width]
                cells += row
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise label_error(
            f"{name}, line {line}: a quotation mark is not closed at the end of its cell "
            f'({error}). Close it, and write a quotation mark inside a cell as "".'
        ) from None
    broken = (at // width for at, cell in enumerate(cells) if "\n" in cell)
    multiline = sorted(set(broken)) if '"' in text else []
    return Table(name, delimiter, width, cells, lines, overflow, multiline)
