"""Several labels in one cell of a table, as in `rust scab` or `['rust', 'scab']`."""

import re

import numpy as np

from robustload._datasets import csv_labels
from robustload._datasets.csv_columns import BLANK
from robustload._datasets.notices import notice
from robustload._faults.types import LabelError
from robustload._labels.binary import Binary
from robustload._labels.table import ClassesArgument
from robustload._tables import number

_USUAL_SEPARATORS = ",;|/+ "
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_MOST_TARGETS = 2**31


def from_column(
    cells: list[str], separator: str, classes: ClassesArgument, source: str
) -> csv_labels.Labels:
    """For each cell, a row with 1 for each class that the cell lists.

    The labels are numbered as they would be if each had a row of its own.
    """
    split = {cell: _split(cell, separator) for cell in set(cells)}
    rows = np.repeat(np.arange(len(cells)), [len(split[cell]) for cell in cells])
    labels = [label for cell in cells for label in split[cell]]
    single = csv_labels.from_column(labels, classes, source)
    if not single.classes:
        raise LabelError(f"{source}: the labels have fractions, so they are not classes.")
    if len(cells) * len(single.classes) > _MOST_TARGETS:
        raise LabelError(
            f"{source}: {len(cells):,} rows of {len(single.classes):,} classes are more than "
            f"{_MOST_TARGETS:,} targets. If the ids have gaps, list them in classes=."
        )
    targets = np.zeros((len(cells), len(single.classes)), np.float32)
    targets[rows, single.targets] = 1
    problems = [""] * len(cells)
    for at in np.flatnonzero(single.targets < 0).tolist():
        targets[rows[at]], problems[rows[at]] = np.nan, single.problems[at]
    if blank := sum(not split[cell] for cell in cells):
        notice(f"{source}: {blank} row(s) list no label, so all their targets are 0")
    return csv_labels.Labels(Binary(), single.classes, targets, problems)


def suggest_separator(cells: list[str], classes: ClassesArgument, source: str) -> None:
    """Warn if cells look like combinations of fewer labels, unless `classes` lists those cells."""
    given = set(map(str, classes)) if isinstance(classes, list | tuple | dict) else set()
    distinct = {cell for cell in set(cells) if not BLANK.fullmatch(cell)}
    text = sorted(cell for cell in distinct - given if number(cell) is None)
    for separator in _USUAL_SEPARATORS:
        split = {cell: _split(cell, separator) for cell in text if separator in cell}
        lists = {cell: labels for cell, labels in split.items() if len(labels) > 1}
        if lists and _are_combinations(lists, distinct - lists.keys()):
            notice(
                f"{source}: cells such as {min(lists, key=len)[:80]!r} look like several labels, "
                f"but each cell counts as one. To split them, pass label_separator={separator!r}."
            )
            return


def _are_combinations(lists: dict[str, list[str]], singles: set[str]) -> bool:
    """Whether the cells recombine a few labels. Long names have more words than names."""
    labels = singles.union(*lists.values())
    return len(labels) < len(lists) + len(singles) or any(
        _is_bracketed(cell) or singles.issuperset(parts) for cell, parts in lists.items()
    )


def _is_bracketed(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def _split(cell: str, separator: str) -> list[str]:
    if BLANK.fullmatch(cell):
        return []
    if _is_bracketed(cell):  # as pandas saves a list
        quoted = [single or double for single, double in _QUOTED.findall(cell)]
        parts = quoted or cell[1:-1].split("," if "," in cell else separator)
    else:
        parts = cell.split(None if separator == " " else separator)
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))
