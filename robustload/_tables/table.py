"""Split delimited text into cells.

Every row that holds anything is kept, as text, with its line number. Which rows are titles or
headers is for the caller to say, since only the caller knows what data looks like.
"""

import csv
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustload._tables.messages import label_error
from robustload._tables.text import TextDecoder

HEAD = 200
"""The number of leading rows from which a table's layout is judged."""

_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """Rows that all have the same number of cells, as text."""

    name: str
    cells: NDArray[np.object_]
    lines: NDArray[np.integer]
    """The line on which each row starts or, in a DataFrame, the row's position."""
    delimiter: str = ","
    overflow: tuple[int, ...] = ()
    """The lines of the rows that held more cells, and were cut."""
    is_frame: bool = False
    """The table comes from a DataFrame: its first row is the header, and all others are data."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def width(self) -> int:
        return int(self.cells.shape[1])

    def row(self, index: int) -> list[str]:
        return list(map(str.strip, self.cells[index]))

    def column(self, index: int) -> list[str]:
        return list(map(str.strip, self.cells[:, index]))

    def select(self, rows: Any) -> "Table":
        """The table of some rows, given as numpy takes them: by a slice, positions or flags."""
        return replace(self, cells=self.cells[rows], lines=self.lines[rows])

    def head(self, count: int = HEAD) -> list[list[str]]:
        return list(map(self.row, range(len(self))[:count]))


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
        return _split(text, name, delimiter, width)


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
                        overflow.append(line)
                    row = (row + [""] * width)[:width]
                cells += row
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise label_error(
            f"{name}, line {line}: a quotation mark is not closed at the end of its cell "
            f'({error}). Close it, and write a quotation mark inside a cell as "".'
        ) from None
    if not cells:
        raise label_error(f"{name} is empty.")
    rows = np.fromiter(cells, object, len(cells)).reshape(-1, width)
    return Table(name, rows, np.array(lines), delimiter, tuple(overflow))
