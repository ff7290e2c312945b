"""A pandas DataFrame as a `Table`, so that it is read by the same rules as a file."""

from typing import Any

import numpy as np

from robustload._tables.messages import label_error
from robustload._tables.table import Table

_NAME = "the DataFrame"


def from_frame(frame: Any) -> Table:
    """A table of the column titles and every row. A named or text index is the last column."""
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        raise TypeError(f"the table must be a path or a pandas DataFrame, not {type(frame)}")
    if frame.empty:
        raise label_error(f"{_NAME} is empty.")
    columns = [[str(title), *_cells(values)] for title, values in frame.items()]
    index = frame.index
    if index.nlevels == 1 and (index.name is not None or isinstance(index[0], str)):
        columns.append([str(index.name or ""), *_cells(index)])
    return Table(_NAME, np.array(columns, object).T, np.arange(-1, len(frame)), is_frame=True)


def _cells(values: Any) -> list[str]:
    pairs = zip(values.tolist(), values.isna().tolist(), strict=True)
    return ["" if missing else _text(value) for value, missing in pairs]


def _text(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():  # One blank makes a column of ids float.
        value = int(value)
    return str(list(value) if isinstance(value, tuple | set) else value)
