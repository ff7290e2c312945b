"""A mask stored as a table of numbers.

Titles, column names and row numbers are left out. No row of pixels ever is: a cell that is not a
number is an error that names its line.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustload._tables.messages import label_error
from robustload._tables.table import Table, read_table
from robustload._tables.text import number

_TRUTH = {"true": 1.0, "false": 0.0}


def read_grid(data: bytes, name: str) -> NDArray[Any]:
    """A 2-D array: int64 if every value is whole, else float64."""
    grid = _parse_plain(data)
    if grid is None:
        grid = _from_cells(read_table(data, name))
    if _has_numbered_columns(grid):
        grid = grid[1:]
    if grid.dtype.kind == "f" and (np.abs(grid) < 2**53).all() and (grid == grid.round()).all():
        return grid.astype(np.int64)
    return grid


def _parse_plain(data: bytes) -> NDArray[Any] | None:
    """The grid if numpy's parser, which is many times faster, can read the data."""
    first = data[: data.find(b"\n") + 1 or None]
    if not first.strip() or not data.isascii():
        return None
    delimiter = next((mark for mark in ";\t," if mark.encode() in first), None)
    dtype = np.float64 if b"." in data or b"e" in data else np.int64
    try:
        return np.loadtxt(io.BytesIO(data), dtype, None, delimiter, ndmin=2)
    except (ValueError, OverflowError):
        return None


def _has_numbered_columns(grid: NDArray[Any]) -> bool:
    """Whether row 0 is pandas' header 0, 1, 2...: far more values than the mask below has."""
    height, width = grid.shape
    counts = height > 1 and width >= 8 and np.array_equal(grid[0], np.arange(width))
    return counts and 2 * len(np.unique(grid[1:])) <= width


def _from_cells(table: Table) -> NDArray[np.float64]:
    texts = table.cells.ravel().tolist()
    values = {cell: _TRUTH.get(cell.strip().lower(), number(cell)) for cell in set(texts)}

    def spread(of: dict[str, Any], dtype: type) -> NDArray[Any]:
        return np.fromiter(map(of.__getitem__, texts), dtype).reshape(table.cells.shape)

    numeric = spread({cell: value is not None for cell, value in values.items()}, bool)
    filled = spread({cell: bool(cell.strip()) for cell in values}, bool)
    grid = spread({cell: value or 0.0 for cell, value in values.items()}, np.float64)
    if not numeric.any():
        raise label_error(f"{table.name} holds no grid of numbers: it starts {table.row(0)[:4]}.")

    # A row above the pixels has words in it, and is mostly words or is shorter than they are.
    numbers, words = numeric.sum(1), (filled & ~numeric).sum(1)
    short = filled.sum(1) < filled[-1].sum()
    top = int(np.argmin((words > 0) & ((numbers == 0) | (short & ~numeric[:, 0]))))
    left = 0
    headed = top > 0 or _counts_up(grid[0, 1:])
    if headed and not filled[0, 0] and _counts_up(grid[max(top, 1) :, 0]):
        top, left = max(top, 1), 1
    right = int(np.flatnonzero(filled[top:].any(0))[-1]) + 1

    if table.overflow:
        raise label_error(
            f"{table.name}, line {table.overflow[0]}: the row is longer than those "
            "above it. Every row of a mask needs the same number of cells."
        )
    if len(bad := np.argwhere(~numeric[top:, left:right])):
        row, column = bad[0] + (top, left)
        cell = table.row(row)[column]
        raise label_error(
            f"{table.name}, line {table.lines[row]}, column {column + 1}: "
            f"{repr(cell[:40]) + ' is not a number' if cell else 'a value is missing'}. "
            "A mask needs a number in every cell, and rows of one length."
        )
    return np.ascontiguousarray(grid[top:, left:right])


def _counts_up(values: NDArray[np.float64]) -> bool:
    """Whether these are row or column numbers, from 0 as in pandas or from 1 as in R."""
    return len(values) > 0 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
