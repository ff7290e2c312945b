"""From a table's file to its layout and its labels, under the arguments of one `CsvDataset`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from robustload._datasets import class_names, splits
from robustload._datasets.csv.columns import label_columns
from robustload._datasets.csv.label_lists import from_lists, refuse_unsplit
from robustload._datasets.csv.labels import Labels, from_column, from_columns
from robustload._datasets.csv.layout import Column, Layout, find_layout
from robustload._datasets.files import absolute
from robustload._datasets.notices import muted, some
from robustload._labels.table import ClassesArgument
from robustload._tables import TextDecoder, from_frame, label_error, read_table


@dataclass(frozen=True)
class TableReader:
    image_column: Column | None
    label_column: Column | Sequence[Column] | None
    missing: float | None
    separator: str | None
    encoding: str | None
    any_type: bool
    """Names may also be those of files that only the user's reader knows."""

    def layout(self, csv: Any, root: str | None) -> tuple[Layout, TextDecoder]:
        """The layout of a file or a DataFrame, and the decoder that read it."""
        decode = TextDecoder(self.encoding)
        if isinstance(csv, str | os.PathLike):
            path = absolute(csv)
            table = read_table(Path(path).read_bytes(), path, decode, self.separator)
        else:
            table = from_frame(csv)
        with decode.suspected():
            return find_layout(table, root, self.image_column, self.any_type), decode

    def agreed_labels(self, layout: Layout, decode: TextDecoder, root: str | None) -> Labels:
        """The labels, with the ids that they have in the training table beside this one, if any."""
        found, path = self.labels(layout, decode, None), layout.table.name
        if not found.classes or layout.table.is_frame or not (other := splits.reference_for(path)):
            return found
        theirs: list[Any] = []
        with muted():
            for place in dict.fromkeys((root and splits.reference_for(root), root, None)):
                with suppress(OSError, ValueError):  # That table says so itself, when it is opened.
                    theirs = theirs or self.labels(*self.layout(other, place), None).classes
            own = class_names.spelt_as(found.classes, theirs)
            agreed = splits.agreed_classes(own, theirs, path, other)
            return found if agreed == found.classes else self.labels(layout, decode, agreed)

    def labels(self, layout: Layout, decode: TextDecoder, classes: ClassesArgument) -> Labels:
        """The labels of this table alone."""
        table, source, separator = layout.table, layout.table.name, self.separator
        columns, several = self._columns(layout, decode, classes)
        cells = {title: table.column(column) for title, column in columns.items()}
        decode.confirm(chain(map(str, cells) if several else (), *cells.values()))
        overlong, delimiter = layout.overlong(), table.delimiter
        excess = f"the row has over {layout.width} cells. Quote any cell that holds {delimiter!r}"
        if 2 * len(overlong) > len(table):
            raise label_error(f"{source}, line {table.lines[overlong[0]]}: {excess}.")
        for values, row in product(cells.values(), overlong):
            values[row] = ""
        first = next(iter(cells.values()))
        if separator:
            found = from_lists(first, separator, classes, source)
        elif several:
            found = from_columns(cells, self.missing, source)
        elif self.missing is not None:
            raise ValueError("missing= fills columns of 0 and 1: give label_column as a list")
        else:
            if separator is None:
                refuse_unsplit(first, classes, source)
            found = from_column(first, classes, source)
        found.problems.update(dict.fromkeys(overlong, excess))
        return found

    def _columns(
        self, layout: Layout, decode: TextDecoder, classes: ClassesArgument
    ) -> tuple[dict[Column, int], bool]:
        """The label columns by their titles, and whether each is a target of its own."""
        wanted, separator, source = self.label_column, self.separator, layout.table.name
        if wanted is None and not separator and isinstance(classes, list) and len(classes) > 1:
            wanted = classes if set(classes) <= set(layout.header) else None
        with decode.suspected():
            columns = label_columns(layout, wanted)
        several = len(columns) > 1 or not isinstance(wanted, str | int | None)
        titles = some(list(map(layout.title, columns)), 50)
        if separator and (len(columns) != 1 or self.missing is not None):
            raise ValueError(
                "label_separator= splits the cells of one label_column, without missing="
            )
        if several and not separator and classes is not None:
            ordered = label_columns(layout, classes) if isinstance(classes, Sequence) else []
            if sorted(ordered) != sorted(columns):
                raise label_error(
                    f"{source}: classes must list the label columns, which are {titles}."
                )
            columns = ordered
        by_title = {layout.title(column): column for column in columns}
        if not 0 < len(by_title) == len(columns):
            raise label_error(f"{source}: the label columns need distinct names, not [{titles}].")
        return by_title, several
