"""Refuse names that would be read from another file of the same name.

A `Finder` drops the leading folders of paths that were written on another machine, and overlooks
letter case. That is safe only where neither tells two files apart.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat
from pathlib import Path

import numpy as np

from robustload._datasets.files import subfolders
from robustload._datasets.matching.finder import Finder, parts_of
from robustload._datasets.splits import role_of, words
from robustload._tables import fold, label_error

_MOST_FOLDERS = 200


def keep_spellings_apart(finder: Finder, names: Sequence[str]) -> list[int]:
    """Have names such as `a.png` and `A.png` found only as they are spelt, if both are listed.

    Returns the rows whose name another row has too, in any spelling.
    """
    loose = map(str.lower, names)
    if finder.unpadded:
        loose = map(str.lstrip, loose, repeat("0"))
    keys = np.fromiter(map(hash, loose), np.int64, len(names))
    ordered = np.sort(keys)
    if not len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        return []
    rows = [row for row in np.flatnonzero(np.isin(keys, twice)).tolist() if names[row]]
    spellings: dict[int, set[str]] = {}
    for row in rows:
        spellings.setdefault(keys.item(row), set()).add(names[row])
    finder.exact = frozenset().union(*(group for group in spellings.values() if len(group) > 1))
    return rows


def check_dropped_folders(
    finder: Finder, names: Sequence[str], source: str, fix: str, searched: str | None = None
) -> None:
    """Raise if `finder` may give any of the names a namesake. `fix` ends the message.

    `searched` is the folder in which the finder's root was looked for, if the user gave none.
    """
    if not finder.parts:
        return
    owners: dict[str, str] = {}
    examples: dict[tuple[str, ...], str] = {}  # a name for each last two dropped folders
    for name in filter(None, names):
        parts = parts_of(name)
        other = owners.setdefault("/".join(parts[-finder.parts :]), name)
        if other != name and parts_of(other) != parts:
            problem = f"{other!r} and {name!r} would both be read from {finder.written(name)!r}"
            raise label_error(f"{source}: {problem}. {fix}")
        examples.setdefault(tuple(parts[-finder.parts - 2 : -finder.parts]), name)
    home = fold(os.path.basename(finder.root))
    named = any(fold(dropped[-1]) == home for dropped in examples if dropped)
    for dropped, name in islice(examples.items(), _MOST_FOLDERS if named else 3):
        if dropped and (doubt := _doubt(finder, dropped, name, named, searched)):
            problem = f"{name!r} would be read from {finder.written(name)!r}, but {doubt}"
            raise label_error(f"{source}: {problem}. {fix}")


def _doubt(
    finder: Finder, dropped: tuple[str, ...], name: str, named: bool, searched: str | None
) -> str:
    """Why a name's file may not be the finder's. `named`: some paths lead through its root."""
    root = Path(finder.root)
    if named and fold(dropped[-1]) != fold(root.name):
        return f"other paths name that folder, and this one names {dropped[-1]!r}"
    theirs, ours = _role(dropped), _role(root.parts[-2:])
    other_split = theirs is not None and theirs != (ours or "train")
    if other_split and searched:
        return f"it is of the {theirs} split, and that folder is not"
    rivals: Iterable[str] = ()
    if other_split:
        rivals = [str(up.joinpath(*dropped[-n:])) for n, up in enumerate(root.parents[:2], 1)]
    elif searched and not named:
        rivals = islice(_folders_in(searched), _MOST_FOLDERS)
    for folder in rivals:
        found = Finder(folder, finder.parts, finder.unpadded, finder.any_type).matches(name)
        if found and not os.path.samefile(folder, root):
            return f"there is {found[0]!r} too"
    return ""


def _role(folders: Sequence[str]) -> str | None:
    """The split that the last folder is named for or, as in `test/images`, the one before it."""
    plain = (name for name in folders[:-1] if len(words(name)) == 1)
    return next(filter(None, map(role_of, [folders[-1], *plain])), None)


def _folders_in(top: str) -> Iterator[str]:
    """`top` and the folders in it, the nearest first."""
    found = [top]
    for folder in found:
        yield folder
        with suppress(OSError):
            found += [os.path.join(folder, name) for name in subfolders(folder)]
