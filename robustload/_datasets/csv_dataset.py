"""`CsvDataset`: a table of file names and labels. A bad row costs that row alone."""

import os
from collections.abc import Callable, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from robustload._datasets import csv_label_lists, csv_labels, pictures
from robustload._datasets.csv_columns import label_columns, split_cells
from robustload._datasets.csv_layout import Column, Layout, find_layout
from robustload._datasets.files import PathArray, absolute
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._images import options
from robustload._labels.table import ClassesArgument
from robustload._tables import TextDecoder, from_frame, read_table

if TYPE_CHECKING:
    from pandas import DataFrame

_IDS = np.dtype(np.int64)


class CsvDataset(Dataset[tuple[Any, Any]]):
    """Images named in a table, with their labels. Yields a uint8 tensor and its target.

    Args:
        csv: The table: a file, or a pandas DataFrame, whose row `i` is sample `i`.
        root: The folder that its names start from. By default it is looked for beside the table
            or, for a DataFrame, in the current directory.
        image_column: A name or a position. By default, the column that names existing files.
        label_column: A name or a position, or a list of them for several targets to an image.
        classes: The labels in id order, `{label: id}` or a count. By default whole numbers are
            their own ids, and names are numbered in sorted order.
        mode: As for `read_image`.
        size: The shorter side, or `(height, width)`.
        transform: Applied to the image.
        reader: Called with a path in place of `read_image`. A `mode` other than RGB is
            passed on to robustload's own readers; any other reader chooses its channels itself.
        missing: With several columns of 0 and 1, the target that a blank or -1 stands for.
        encoding: The file's encoding, if that is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        label_separator: What parts several labels in one cell, such as `" "` or `"|"`. The target
            is then a float32 row with 1 for each of those classes.
    """

    def __init__(
        self,
        csv: "str | os.PathLike[str] | DataFrame",
        root: str | os.PathLike[str] | None = None,
        *,
        image_column: Column | None = None,
        label_column: Column | Sequence[Column] | None = None,
        classes: ClassesArgument = None,
        mode: str = "RGB",
        size: int | Sequence[int] | None = None,
        transform: Callable[[Any], Any] | None = None,
        reader: Callable[[str], Any] | None = None,
        missing: float | None = None,
        encoding: str | None = None,
        label_separator: str | None = None,
    ) -> None:
        if label_separator == "" or not isinstance(label_separator, str | None):
            raise ValueError(f"label_separator must be text such as ' ', not {label_separator!r}")
        options.channels(mode)
        sides = None if size is None else options.size(size)
        self._read = pictures.sized_reader(reader, mode, sides)
        # Our readers tell the loader of each file before they open it.
        self._announces_reads = pictures.is_ours(reader)
        self.transform = transform
        image_column, label_column, classes = map(as_builtin, (image_column, label_column, classes))
        decode = TextDecoder(encoding)
        if isinstance(csv, str | os.PathLike):
            path = absolute(csv)
            table = read_table(Path(path).read_bytes(), path, decode, label_separator)
        else:
            table = from_frame(csv)
        self._csv, self._unit = table.name, "row" if table.is_frame else "line"
        root = None if root is None else absolute(root)
        layout = find_layout(table, root, image_column, any_type=not pictures.is_ours(reader))
        self._finder = layout.finder
        self._names = PathArray(layout.column(layout.image))
        self._lines = layout.lines()
        self._splits = PathArray(split_cells(layout))  # for a scan, which looks for leaks

        found = _read_labels(layout, label_column, classes, missing, label_separator)
        self.labels, self.classes, self.targets = found.spec, found.classes, found.targets
        self._problems = PathArray(found.problems)
        if bad := len(self) - found.problems.count(""):
            first = self._problem(next(row for row, text in enumerate(found.problems) if text))
            if 2 * bad > len(self):
                raise LabelError(f"{bad} of {len(self)} rows have no usable label. {first}")
            notice(f"{bad} row(s) have no usable label and will fail. {first}")

    def __len__(self) -> int:
        return len(self._names)

    def sample_path(self, index: int) -> str:
        """The image's file."""
        return self._finder.path(self._names[index])

    def _paths_read(self, index: int) -> tuple[str, ...]:
        """For reading ahead. Unlike `sample_path`, this does not wait for the storage."""
        return (self._finder.written(self._names[index]),)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self._problems[index]:
            raise LabelError(self._problem(index))
        path = self._finder.written(name := self._names[index])
        if not os.path.isfile(path):  # Opening a pipe would wait for ever.
            path = self._finder.require(name, self._where(index))
        image = self._read(path)
        target = self.targets[index]
        return (
            image if self.transform is None else self.transform(image),
            int(target) if self.targets.dtype == _IDS else self.labels(target),
        )

    def _where(self, index: int) -> str:
        return f"{self._csv}, {self._unit} {self._lines[index]}"

    def _problem(self, index: int) -> str:
        return f"{self._where(index)}: {self._problems[index]}."


def as_builtin(argument: Any) -> Any:
    """numpy's and pandas' numbers and arrays, such as `frame.columns[1:]`, as plain Python."""
    return argument.tolist() if hasattr(argument, "tolist") else argument


def _read_labels(
    layout: Layout,
    wanted: Column | Sequence[Column] | None,
    classes: ClassesArgument,
    missing: float | None,
    separator: str | None,
) -> csv_labels.Labels:
    source = layout.table.name
    if isinstance(classes, Sized) and not len(classes):
        classes = None  # those of a split with values in place of classes
    if wanted is None and not separator and isinstance(classes, list) and len(classes) > 1:
        wanted = classes if set(classes) <= set(layout.header or ()) else None
    columns = label_columns(layout, wanted)
    several = len(columns) > 1 or not isinstance(wanted, str | int | None)
    if separator and (len(columns) != 1 or missing is not None):
        raise ValueError("label_separator= splits the cells of one label_column, without missing=")
    if several and not separator and classes is not None:
        ordered = label_columns(layout, classes) if isinstance(classes, Sequence) else []
        if sorted(ordered) != sorted(columns):
            titles = some(list(map(layout.title, columns)), 50)
            raise LabelError(f"{source}: classes must list the label columns, which are {titles}.")
        columns = ordered
    cells = {layout.title(column): layout.column(column) for column in columns}
    if not 0 < len(cells) == len(columns):
        titles = some(list(map(layout.title, columns)), 50)
        raise LabelError(f"{source}: the label columns need distinct names, not [{titles}].")
    overlong = layout.overlong()
    for values in cells.values():
        for row in overlong:
            values[row] = ""
    delimiter = layout.table.delimiter
    excess = f"the row has over {layout.width} cells. Quote any cell that holds {delimiter!r}"
    if 2 * len(overlong) > len(lines := layout.lines()):
        raise LabelError(f"{source}, line {lines[overlong[0]]}: {excess}.")
    if separator:
        found = csv_label_lists.from_column(cells.popitem()[1], separator, classes, source)
    elif several:
        found = csv_labels.from_columns(cells, missing, source)
    elif missing is None:
        column = cells.popitem()[1]
        csv_label_lists.suggest_separator(column, classes, source)
        found = csv_labels.from_column(column, classes, source)
    else:
        raise ValueError("missing= fills columns of 0 and 1: give label_column as a list")
    for row in overlong:
        found.problems[row] = excess
    return found
