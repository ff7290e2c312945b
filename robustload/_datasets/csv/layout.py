"""Which rows of a table are data, and which column names its images.

The files on disk decide: the image column is the one that names them, and the data runs from the
first row that names a file to the last. Where two columns could be meant, the error lists them.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from robustload._datasets.files import is_image, subfolders
from robustload._datasets.matching.finder import Finder, locate, probes
from robustload._datasets.notices import notice, some
from robustload._tables import Table, fold, label_error, number

Column = str | int

_IMAGE = re.compile(r"(image|img|file|photo|picture)s?(file)?(name|path|id)?s?|fname|path")
LABEL_WORDS = re.compile(r"(label|class|target|category)(e?s)?(name|id|index|idx)?")
# Files called 0.png, 1.png... are named by labels and row numbers too. These tell columns apart.
_TIE_BREAKERS: tuple[Callable[[list[str]], bool], ...] = (
    lambda cells: any(_IMAGE.fullmatch(word(cell)) for cell in cells[:10]),
    lambda cells: not any(LABEL_WORDS.fullmatch(word(cell)) for cell in cells[:10]),
    lambda cells: any(map(is_image, cells)),
    lambda cells: bool(cells[0]),
    lambda cells: len(set(cells)) == len(cells) or not cells[-1].isdecimal(),
)
_IMAGE_FOLDERS = ("images", "imgs", "img", "jpegimages")


@dataclass(frozen=True)
class Layout:
    table: Table
    """The rows of data, without titles, header and totals."""
    header: list[str]
    """Empty if there is none."""
    image: int
    finder: Finder

    def title(self, index: int) -> Column:
        """What the user calls the column."""
        return self.header[index] if self.header and self.header[index] else index

    @cached_property
    def width(self) -> int:
        """The number of cells in the header or, without one, in most rows."""
        if self.table.is_frame:
            return self.table.width
        rows = [self.header] if self.header else self.table.head()
        widths = Counter(max(compress(range(len(row)), row)) + 1 for row in rows)
        return max(widths.most_common(1)[0][0], self.image + 1)

    def overlong(self) -> list[int]:
        """The rows with too many cells, whose values may lie in the wrong columns."""
        extra = np.isin(self.table.lines, self.table.overflow)
        for index in range(self.width, self.table.width):
            extra |= np.fromiter(map(bool, self.table.column(index)), bool)
        return list(map(int, np.flatnonzero(extra)))


def find_layout(table: Table, root: str | None, column: Column | None, any_type: bool) -> Layout:
    """Find the header, the data rows and, unless `column` gives it, the image column.

    With `any_type`, names may also be those of files that only the user's reader knows.
    """
    sample, top = table.select(probes(len(table))), table.head(1 if table.is_frame else 30)
    columns = range(table.width) if column is None else [column_index(table, top, column)]
    names = {index: sample.column(index) for index in columns}
    finders = _finders(table, root, _worth_trying(names), any_type)
    hits = {
        index: len({path for name in _names(names[index]) for path in finder.matches(name)})
        for index, finder in finders.items()
    }
    likely = [index for index in hits if 2 * hits[index] > max(hits.values())]
    for clue in _TIE_BREAKERS:
        likely = [index for index in likely if clue(names[index])] or likely
    if len(likely) > 1:
        titles = [at if finders[at].matches(top[0][at]) else top[0][at] or at for at in likely]
        raise label_error(
            f"{table.name}: the image column could be {some(titles)}. "
            f"Say which, as in image_column={titles[0]!r}."
        )
    image, finder = likely[0], finders[likely[0]]
    finder.any_type = any_type
    if table.is_frame:
        return Layout(table.select(slice(1, None)), top[0], image, finder)
    layout = _rows(table, finder, image, names[image])
    _refuse_joined_rows(table, layout)
    return layout


def _refuse_joined_rows(whole: Table, layout: Layout) -> None:
    """Raise if two stray quotation marks have made one cell of the rows between them."""

    def is_row(line: str) -> bool:
        cells = line.split(whole.delimiter)
        name = cells[layout.image].strip() if len(cells) >= layout.width else ""
        return bool(name) and (is_image(name) or bool(layout.finder.matches(name)))

    # Only the last row, and those after which a line is skipped, can run over several lines.
    for row in [*np.flatnonzero(np.diff(whole.lines) > 1).tolist(), -1]:
        line, (first, *others) = whole.lines[row], whole.delimiter.join(whole.row(row)).split("\n")
        if any(map(is_row, others)) and (line < layout.table.lines[0] or is_row(first)):
            raise label_error(
                f"{whole.name}, line {line}: a quotation mark joins the lines up to "
                f"{line + len(others)} into one row. Close it at the end of its cell, or remove it."
            )


def _names(cells: list[str]) -> list[str]:
    """The cells that may name files. Looking up a blank or a header would list a folder."""
    return [cell for cell in cells if cell and not _IMAGE.fullmatch(word(cell))]


def _worth_trying(columns: dict[int, list[str]]) -> dict[int, list[str]]:
    """The columns with an image's extension or, failing that, all but recurring numbers."""
    varied = max(len(set(cells)) for cells in columns.values())
    chosen = [column for column, cells in columns.items() if any(map(is_image, cells))] or [
        column
        for column, cells in columns.items()
        if 4 * len(set(cells)) > varied or number(cells[-1]) is None
    ]
    return {column: _names(columns[column]) for column in chosen}


def home_of(table: Table) -> str:
    """The folder in which a table's images are looked for, unless the user names one."""
    return os.path.dirname(table.name) or os.getcwd()


def _finders(
    table: Table, root: str | None, names: dict[int, list[str]], any_type: bool
) -> dict[int, Finder]:
    """A finder for each column that names images or, failing that, files of another type."""
    home = root or home_of(table)
    examples = some([cells[-1][:100] for cells in names.values() if cells])
    problem = f"{table.name}: no column names an image in {home} (one row has {examples})."
    fix = "If the table has rows of images, pass root=, the folder that their names start from."
    for other_types in (False, True):
        for folders in _likely_folders(table.name, home, beside=root is None):
            found = {at: _in_folder(os.path.join(home, at), names, other_types) for at in folders}
            holding = [folder for folder in folders if found[folder]]
            if len(holding) > 1:
                raise label_error(
                    f"{table.name}: the images could be in {some(holding)}. Pass root= or, if "
                    "they are spread over those folders, begin each name with its folder."
                )
            if holding and (any_type or not other_types):
                return found[holding[0]]
            if holding:
                column, finder = next(iter(found[holding[0]].items()))
                file = next(filter(None, map(finder.matches, names[column])))[0]
                fix = f"To read files such as {file}, pass a reader= that knows them. {fix}"
                raise label_error(f"{problem} {fix}")
    raise label_error(f"{problem} {fix}")


def _likely_folders(path: str, home: str, beside: bool) -> Iterator[list[str]]:
    """Groups of folders in or at `home`, the likeliest first."""
    yield [home]
    inner = subfolders(home)
    stem = fold(os.path.splitext(os.path.basename(path))[0])
    parts = {stem, *re.split(r"[\W_]+", stem)}
    own = {part + ending for part in parts for ending in ("", "_images", "images")}
    yield [name for name in inner if fold(name) in own]
    yield [name for name in inner if fold(name) in _IMAGE_FOLDERS]
    if beside:
        yield [os.getcwd()]
    yield inner[:50]


def _in_folder(folder: str, names: dict[int, list[str]], any_type: bool) -> dict[int, Finder]:
    finders = {column: locate(cells, folder, any_type) for column, cells in names.items()}
    return {column: finder for column, finder in finders.items() if finder}


def _rows(table: Table, finder: Finder, image: int, sample: list[str]) -> Layout:
    names = table.column(image)
    lengths = {len(name) for name in _names(sample) if not is_image(name) and finder.matches(name)}

    def filled(row: int) -> list[str]:
        return list(filter(None, table.row(row)))

    def is_data(row: int) -> bool:
        """Tells a file's name, even a missing file's, from a title or a total."""
        name = names[row]
        if is_image(name) or any(map(finder.matches, _names([name]))):
            return True
        alike = (len(name) in lengths and re.search(r"\d", name)) or (lengths and name.isdecimal())
        return bool(alike) and len(filled(row)) > 1

    start = next(filter(is_data, range(len(names))))
    stop = next(filter(is_data, reversed(range(len(names))))) + 1

    def header_score(row: int) -> tuple[int, bool, int]:
        words = list(map(word, filled(row)))
        known = sum(bool(_IMAGE.fullmatch(w) or LABEL_WORDS.fullmatch(w)) for w in words)
        return known, len(words) >= len(filled(start)), row

    headers = [row for row in range(start) if len(filled(row)) >= min(2, len(filled(start)))]
    top = max(headers, key=header_score, default=None)
    unused = [*range(start if top is None else top + 1, start), *range(stop, len(names))]
    if lines := table.lines[unused].tolist():
        notice(f"{table.name}: line(s) {some(lines)} name no image and are left out")
    header, data = [] if top is None else table.row(top), table.select(slice(start, stop))
    if header and header[image] and header[image] in names[start:stop]:  # tables that were joined
        data = data.select([name != header[image] for name in names[start:stop]])
    return Layout(data, header, image, finder)


def column_index(table: Table, head: list[list[str]], column: Column) -> int:
    """The position of a column that the user named. Any row of `head` may be the header."""
    if isinstance(column, int):
        if not -table.width <= column < table.width:
            raise label_error(f"{table.name} has no column {column}: it has {table.width}.")
        return column % table.width
    for spelling in (str, word):
        for row in head:
            found = [index for index, cell in enumerate(row) if spelling(cell) == spelling(column)]
            if len(found) > 1:
                raise label_error(
                    f"{table.name}: the columns {found} are all called {column!r}. Give a number."
                )
            if found:
                return found[0]
    titles = max(head, key=lambda row: sum(map(bool, row)), default=None)
    has = f"Its columns are {some(titles, 50)}" if titles else "It has no header, so give a number"
    raise label_error(f"{table.name} has no column {column!r}. {has}.")


def word(title: str) -> str:
    return re.sub(r"[\W_]+", "", fold(title))
