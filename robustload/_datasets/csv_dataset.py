"""`CsvDataset`: a table of file names and labels. A bad row costs that row alone."""

import os
import re
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from robustload._datasets.csv.columns import split_cells
from robustload._datasets.csv.labels import Labels
from robustload._datasets.csv.layout import Column, Layout, home_of, word
from robustload._datasets.csv.reading import TableReader
from robustload._datasets.files import PathArray, absolute
from robustload._datasets.matching import namesakes
from robustload._datasets.notices import MAX_BAD, Casualties, charge, notice, some
from robustload._datasets.pixels.readers import is_ours, suited_reader
from robustload._images import options
from robustload._labels.table import ClassesArgument
from robustload._tables import label_error

if TYPE_CHECKING:
    from pandas import DataFrame

_IDS = np.dtype(np.int64)
_BOX_COLUMN = re.compile(r"xmin|xmax|xtl|xcenter|b?box(es)?[xywh\d]?")


class CsvDataset(Dataset[tuple[Any, Any]]):
    """Images named in a table, with their labels. Yields a uint8 tensor and its target.

    Args:
        csv: The table: a file, or a pandas DataFrame, whose row `i` is sample `i`.
        root: The folder that its names start from. By default it is looked for beside the table,
            in the folders beside it, and in the current directory.
        image_column: A name or a position. By default, the column that names existing files.
        label_column: A name or a position, or a list of them for several targets to an image.
        classes: The labels in id order, `{label: id}` or a count. By default whole numbers are
            their own ids, and names are numbered in sorted order or, for `val.csv` or `test.csv`
            beside `train.csv`, as there.
        mode: As for `read_image`.
        size: The shorter side, or `(height, width)`.
        transform: Applied to the image.
        reader: Called with a path in place of `read_image`. A `mode` other than RGB is
            passed on to robustload's own readers; any other reader chooses its channels itself.
        missing: With several columns of 0 and 1, the target that a blank or -1 stands for.
        encoding: The file's encoding, if that is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        label_separator: What parts several labels in one cell, such as `" "` or `"|"`. The target
            is then a float32 row with 1 for each of those classes. `""`: each cell is one label.
        value_range: The stored values that are black and white in images deeper than 8 bits.
        max_bad: How many images may have rows of different classes, as for `DataLoader`.
    """

    __module__ = "robustload"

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
        value_range: Sequence[float] | None = None,
        max_bad: float | None = MAX_BAD,
    ) -> None:
        if not isinstance(label_separator, str | None):
            raise ValueError(f"label_separator must be text such as ' ', not {label_separator!r}")
        options.channels(mode)
        sides = None if size is None else options.size(size)
        # Our readers tell the loader of each file before they open it.
        self._announces_reads = ours = is_ours(reader)
        self.transform = transform
        image_column, label_column, classes = map(as_builtin, (image_column, label_column, classes))
        root = None if root is None else absolute(root)
        tables = TableReader(
            image_column, label_column, missing, label_separator, encoding, any_type=not ours
        )

        layout, decode = tables.layout(csv, root)
        self._csv, self._unit = layout.table.name, "row" if layout.table.is_frame else "line"
        self._finder, names = layout.finder, layout.table.column(layout.image)
        self._names, self._lines = PathArray(names), layout.table.lines
        self._splits = PathArray(split_cells(layout))  # for a scan, which looks for leaks
        decode.confirm(names)
        repeated = namesakes.keep_spellings_apart(self._finder, names)
        fix = "Pass root=, the folder that holds the images of all the rows."
        searched = None if root else home_of(layout.table)
        namesakes.check_dropped_folders(self._finder, names, self._csv, fix, searched)

        # A split with values in place of classes has an empty list of them.
        if classes is None or (isinstance(classes, Sized) and not len(classes)):
            found = tables.agreed_labels(layout, decode, root)
        else:
            found = tables.labels(layout, decode, classes)
        self._casualties = list(_conflicts(layout, names, repeated, found))
        charge(self._casualties, max_bad)
        self.labels, self.classes, self.targets = found.spec, found.classes, found.targets
        self._problems = found.problems
        if bad := len(found.problems):
            first = self._problem(min(found.problems))
            if 2 * bad > len(self):
                raise label_error(f"{bad} of {len(self)} rows have no usable label. {first}")
            notice(f"{bad} row(s) have no usable label and will fail. {first}", itemized=True)
        self._read = suited_reader(
            reader, mode, sides, len(names), lambda row: layout.finder.path(names[row]), value_range
        )

    def __len__(self) -> int:
        return len(self._names)

    def sample_path(self, index: int) -> str:
        """The image's file."""
        return self._finder.path(self._names[index])

    def _paths_read(self, index: int) -> tuple[str, ...]:
        """For reading ahead. Unlike `sample_path`, this does not wait for the storage."""
        return (self._finder.written(self._names[index]),)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        index = range(len(self._names))[index]
        if index in self._problems:
            raise label_error(self._problem(index))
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


def _conflicts(
    layout: Layout, names: list[str], repeated: list[int], found: Labels
) -> Iterator[Casualties]:
    """The images that have rows of different classes. `repeated` are the rows to look at."""
    ids: dict[str, set[int]] = {}
    for row in repeated if found.targets.dtype == _IDS else ():
        ids.setdefault(names[row], set()).update({int(found.targets[row])} - {-1})
    if torn := [name for name in ids if len(ids[name]) > 1]:
        boxes = any(_BOX_COLUMN.fullmatch(word(title)) for title in layout.header)
        yield Casualties(
            len(torn),
            0 if boxes else len(names) - len(repeated) + len(ids),
            f"{layout.table.name}: {len(torn)} image(s) have rows of different classes; "
            f"{torn[0]!r} has {some([found.classes[id_] for id_ in sorted(ids[torn[0]])])}",
            "For several labels to an image, list them in one cell and pass label_separator=. "
            "For boxes, convert the table to a format of DetectionDataset.",
        )
