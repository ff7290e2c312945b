"""Several labels in one cell of a table, as in `rust scab` or `['rust', 'scab']`."""

import re

import numpy as np

from robustload._datasets.csv.columns import BLANK
from robustload._datasets.csv.labels import Labels, from_column
from robustload._datasets.notices import notice
from robustload._labels.binary import Binary
from robustload._labels.table import ClassesArgument
from robustload._tables import label_error, number

_USUAL_SEPARATORS = ",;|/+ "
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_MOST_TARGETS = 2**31


def from_lists(cells: list[str], separator: str, classes: ClassesArgument, source: str) -> Labels:
    """For each cell, a row with 1 for each class that the cell lists.

    The labels are numbered as they would be if each had a row of its own.
    """
    split = {cell: _split(cell, separator) for cell in set(cells)}
    rows = np.repeat(np.arange(len(cells)), [len(split[cell]) for cell in cells])
    labels = [label for cell in cells for label in split[cell]]
    single = from_column(labels, classes, source)
    if not single.classes:
        raise label_error(f"{source}: the labels have fractions, so they are not classes.")
    if len(cells) * len(single.classes) > _MOST_TARGETS:
        raise label_error(
            f"{source}: {len(cells):,} rows of {len(single.classes):,} classes are more than "
            f"{_MOST_TARGETS:,} targets. If the ids have gaps, list them in classes=."
        )
    targets = np.zeros((len(cells), len(single.classes)), np.float32)
    targets[rows, single.targets] = 1
    problems = {int(rows[at]): problem for at, problem in single.problems.items()}
    targets[list(problems)] = np.nan
    if blank := sum(not split[cell] for cell in cells):
        notice(f"{source}: {blank} row(s) list no label, so all their targets are 0")
    return Labels(Binary(), single.classes, targets, problems)


def refuse_unsplit(cells: list[str], classes: ClassesArgument, source: str) -> None:
    """Raise if cells look like combinations of fewer labels, unless `classes` lists those cells."""
    given = set(map(str, classes)) if isinstance(classes, list | tuple | dict) else set()
    distinct = {cell for cell in set(cells) if not BLANK.fullmatch(cell)}
    text = sorted(cell for cell in distinct - given if number(cell) is None)
    for separator in _USUAL_SEPARATORS:
        split = {cell: _split(cell, separator) for cell in text if separator in cell}
        lists = {cell: labels for cell, labels in split.items() if len(labels) > 1}
        if lists and _are_combinations(lists, distinct - lists.keys(), separator):
            raise label_error(
                f"{source}: cells such as {min(lists, key=len)[:80]!r} look like several labels. "
                f"To split them, pass label_separator={separator!r}. If each cell is one class, "
                "pass label_separator=''."
            )


def _are_combinations(lists: dict[str, list[str]], singles: set[str], separator: str) -> bool:
    """Whether the cells recombine a few labels.

    Long names have more words than there are names, and names such as `red oak` all have as many.
    """
    labels = singles.union(*lists.values())
    of_singles = sum(map(singles.issuperset, lists.values()))
    if any(map(_is_bracketed, lists)) or 2 * of_singles >= len(lists):
        return True
    if separator in ";|":
        return len(labels) < len(singles) + sum(map(len, lists.values()))
    recombined = len(labels) < len(lists) + len(singles)
    if separator != " ":
        return recombined or of_singles > 0
    varied = bool(singles) or len(set(map(len, lists.values()))) > 1
    return recombined and varied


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
