"""From a table's label cells to targets.

What the labels are (ids, names, values or flags) is decided once for the whole table. A cell
that does not fit is kept as a message, and costs its row alone, unless most rows have one or a
whole class would be lost.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustload._datasets import class_names
from robustload._datasets.csv.columns import BLANK, NA, flag, is_missing
from robustload._datasets.notices import some
from robustload._labels.binary import Binary
from robustload._labels.classes import Classes
from robustload._labels.spec import Spec
from robustload._labels.table import ClassesArgument
from robustload._labels.values import Values
from robustload._tables import label_error, number

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MOST_IDS = 2**22
_RECURRING = 3


@dataclass(frozen=True)
class Labels:
    spec: Spec
    classes: list[Any]
    targets: NDArray[Any]
    """A row with a problem holds -1 or NaN."""
    problems: dict[int, str]
    """What is wrong with the label of each row that has a bad one."""


def from_column(cells: list[str], classes: ClassesArgument, source: str) -> Labels:
    """The targets for one column: class ids from ids or names, or else fractional values."""
    counts = Counter(cells)
    filled = {cell: count for cell, count in counts.items() if not BLANK.fullmatch(cell)}
    if not filled:
        raise label_error(f"{source}: the label column is empty.")
    numbers = {cell: value for cell in filled if (value := _finite(cell)) is not None}
    numeric = 2 * sum(map(filled.__getitem__, numbers)) > sum(filled.values()) - counts[NA]
    codes = all(len(cell) <= 3 and cell.isupper() for cell in filled)
    if numeric or not (NA in classes if isinstance(classes, Collection) else codes):
        filled.pop(NA, None)
    whole = {
        cell: int(cell if cell.isdecimal() else value)  # a float is too short for a long id
        for cell, value in numbers.items()
        if value.is_integer() and not _THOUSANDS.fullmatch(cell)
    }
    if classes is None:
        fractions = [filled[cell] for cell in numbers if cell not in whole]
        if numeric and (len(fractions) > 1 or 3 * sum(fractions) > len(cells)):
            return Labels(Values(), [], *_numbers(cells, "the label", source))
        classes = _count(whole, source) if numeric else None
    inferred = None
    if classes is None:
        inferred = class_names.spellings(filled, source)
        classes = sorted(set(inferred.values()))

    spec = Classes(classes)
    known = list(classes) if isinstance(classes, Mapping) else spec._raw_classes()
    named, table = inferred or class_names.matches(counts, known), spec._table
    if numeric and not named and all(isinstance(name, str) for name in known):
        table = Classes(len(spec._raw_classes()))._table  # `classes` gives names to the ids.
    raws = whole | named
    ids = {cell: id_ for cell, raw in raws.items() if (id_ := table.id_of(raw)) is not None}
    unknown = {cell: count for cell, count in filled.items() if cell not in ids}
    one_based = min(whole.values(), default=0) == 1 and [*map(whole.get, unknown)] == [len(known)]
    if unknown and (not ids or one_based or max(unknown.values()) >= _RECURRING):
        labels = {whole.get(cell, cell) for cell in filled}
        found = sorted(labels, key=lambda label: (type(label) is str, label))
        advice = f"classes={found}" if len(found) <= 100 else "a list of them all as classes="
        raise label_error(
            f"{source}: the label(s) {some(list(unknown))} are not among the classes "
            f"{some(known, 20)}.{' The labels look 1-based.' * one_based} Mend those rows or, "
            f"to number the table's labels in order, pass {advice}."
        )
    among = f"is not among the classes {some(known)}"
    wrong = dict.fromkeys(counts.keys() - ids.keys(), "the label is missing")
    wrong |= {cell: f"the label {cell[:80]!r} {among}" for cell in unknown}
    targets = _spread(cells, dict.fromkeys(wrong, -1) | ids, np.int64)
    return Labels(spec, spec._raw_classes(), targets, _problems(cells, wrong))


def from_columns(columns: Mapping[Any, list[str]], missing: float | None, source: str) -> Labels:
    """The targets for several columns: flags from 0 to 1 or, if most lie outside, values."""
    arrays = []
    problems: dict[int, str] = {}
    for title, cells in columns.items():
        values, wrong = _numbers(cells, f"column {title!r}", source, blanks=True)
        arrays.append(values)
        problems = wrong | problems
    targets = np.stack(arrays, axis=1)
    unit, unsure = (targets >= 0) & (targets <= 1), targets == -1
    binary = 4 * (unit | unsure).sum() >= 3 * np.isfinite(targets).sum()
    usable = unit if binary else np.isfinite(targets)
    if binary and missing is not None:
        targets[unsure] = np.nan
        usable |= np.isnan(targets)
    titles = list(columns)
    for row in np.flatnonzero(~usable.all(axis=1)).tolist():
        title = titles[column := int(usable[row].argmin())]
        fillable = binary and not abs(targets[row, column] + 1) > 0
        fix = ". To count blanks and -1 as negative, pass missing=0" if fillable else ""
        wanted, cell = "0 or 1" if binary else "a number", columns[title][row]
        problems.setdefault(row, f"column {title!r} holds {cell!r}, not {wanted}{fix}")
    return Labels(Binary(missing=missing) if binary else Values(), titles, targets, problems)


def _finite(cell: str) -> float | None:
    value = number(cell)
    return value if value is not None and abs(value) < 1e38 else None


def _count(whole: dict[str, int], source: str) -> int:
    """The number of classes. Ids are never renumbered, so the largest id decides."""
    largest = max(whole.values(), default=0)
    if largest >= _MOST_IDS:
        raise label_error(
            f"{source}: the label {largest} is too large for a class id (the limit is "
            f"{_MOST_IDS - 1}). To number the labels from 0, list them in classes=."
        )
    return max(largest, 0) + 1


def _numbers(
    cells: list[str], what: str, source: str, blanks: bool = False
) -> tuple[NDArray[np.float32], dict[int, str]]:
    """The cells as numbers, and the problem of each. `blanks` are left to the caller."""
    distinct = dict.fromkeys(cells)
    values = {cell: v for cell in distinct if (v := flag(cell)) is not None and abs(v) < 1e38}
    commas = [cell for cell in values if "," in cell and "." not in cell]
    points = [cell for cell in values if "." in cell and "," not in cell]
    if commas and (points or all(map(_THOUSANDS.fullmatch, commas))):
        raise label_error(
            f"{source}: {what} holds {some([*commas[:2], *points[:2]])}, so a comma could mark "
            "decimals or thousands. Save the numbers with a decimal point and no other separator."
        )
    wrong = {
        cell: f"{what} holds {cell[:80]!r}, not a number"
        for cell in distinct
        if cell not in values and not (blanks and is_missing(cell))
    }
    numbers = dict.fromkeys(distinct, math.nan) | values
    return _spread(cells, numbers, np.float32), _problems(cells, wrong)


def _spread(cells: list[str], values: Mapping[str, float], dtype: type) -> NDArray[Any]:
    return np.fromiter(map(values.__getitem__, cells), dtype, len(cells))


def _problems(cells: list[str], wrong: dict[str, str]) -> dict[int, str]:
    return {row: wrong[cell] for row, cell in enumerate(cells) if cell in wrong} if wrong else {}
