"""Which columns of a table are its labels. Where that is not plain, the error lists the choices."""

import re
from collections.abc import Sequence

from robustload._datasets.csv.layout import LABEL_WORDS, Column, Layout, column_index, word
from robustload._datasets.files import is_image
from robustload._datasets.notices import some
from robustload._tables import label_error, number
from robustload._tables.table import HEAD

BLANK = re.compile(r"|nan|null|n/a|<na>|#(n/a|div/0!|value!|ref!|name\?|num!|null!)", re.I)
NA = "NA"
"""R writes this for a missing value. Among codes such as EU it is a name."""
_BOOKKEEPING = re.compile(
    r"|unnamed\d+|id|index|idx|row|split|set|subset|usage|k?fold|isvalid|date|time|timestamp|url"
    r"|license|notes?|comments?|remarks?"
)
_FEWEST_SERIALS = 8
_SPLIT = re.compile(r"(data)?(split|set)|subset|usage|partition|phase")


def label_columns(layout: Layout, wanted: Column | Sequence[Column] | None) -> list[int]:
    """The positions of the label columns: the `wanted` ones, or else the only plausible ones."""
    table = layout.table
    if wanted is not None:
        head = [layout.header] if layout.header else []
        several = [wanted] if isinstance(wanted, str | int) else wanted
        return [column_index(table, head, column) for column in several]

    cells = table.select(slice(HEAD)).column
    others = [column for column in range(layout.width) if column != layout.image]
    words = {column: word(str(layout.title(column))) for column in others}
    if layout.header:
        others = [column for column in others if layout.header[column]]
    sizes = {"width", "height"} if {"width", "height"} <= set(words.values()) else set()
    plausible = [c for c in others if not (_BOOKKEEPING.fullmatch(words[c]) or words[c] in sizes)]
    plausible = [c for c in plausible if not any(map(is_image, cells(c)))]
    # Numbers that never recur are no classes. Unless they count up, they may be measurements.
    vague = [c for c in plausible if words[c].endswith("id") or not LABEL_WORDS.fullmatch(words[c])]
    unique = [c for c in vague if _never_recur(cells(c)) and _never_recur(table.column(c))]
    plausible = [c for c in plausible if c not in unique or not _count_up(table.column(c))]
    named = [c for c in plausible if LABEL_WORDS.fullmatch(words[c]) and c not in unique]
    flags = [c for c in plausible if _is_flag(cells(c))]
    if len(named) == 1 or (len(plausible) == 1 and plausible[0] not in unique):
        return named or plausible
    if flags and flags == plausible:
        return flags
    if not others:
        raise label_error(f"{table.name} has no column of labels beside its images.")
    titles = list(map(layout.title, named or plausible or others))
    several_hint = f" or label_column={list(map(layout.title, flags))}" if len(flags) > 1 else ""
    raise label_error(
        f"{table.name}: the label column could be {some(titles, 50)}. "
        f"Say which, as in label_column={titles[0]!r}{several_hint}."
    )


def split_cells(layout: Layout) -> list[str]:
    """Each row's split, if a column has a title such as `split`, or fastai's `is_valid`."""
    for column, title in enumerate(map(word, layout.header)):
        if title == "isvalid":
            return ["valid" if flag(cell) else "train" for cell in layout.table.column(column)]
        if _SPLIT.fullmatch(title):
            return layout.table.column(column)
    return []


def _never_recur(cells: list[str]) -> bool:
    """Whether each row has a whole number of its own."""
    return len(set(cells)) == len(cells) >= _FEWEST_SERIALS and all(map(str.isdecimal, cells))


def _count_up(cells: list[str]) -> bool:
    numbers = [int(cell[-18:]) for cell in cells]
    return max(numbers) - min(numbers) < 2 * len(numbers)


def _is_flag(cells: list[str]) -> bool:
    """Whether a column holds mostly 0 and 1, with blanks and -1 for the unknown."""
    filled = [cell for cell in cells if not is_missing(cell)]
    flags = [cell for cell in filled if flag(cell) in (0, 1, -1)]
    return 4 * len(flags) >= 3 * len(filled)


def is_missing(cell: str) -> bool:
    """Whether a cell in a column of numbers says that there is none."""
    return cell == NA or BLANK.fullmatch(cell) is not None


def flag(cell: str) -> float | None:
    """The number in a cell, or the 0 or 1 for which a spreadsheet's word stands."""
    return {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}.get(cell.lower(), number(cell))
