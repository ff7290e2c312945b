"""The splits that lie beside a dataset on disk, and the class ids that they must share.

The training split is the reference: it keeps the ids that it has alone, and a validation or test
split beside it takes them over.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustload._datasets.files import subfolders
from robustload._datasets.notices import some
from robustload._faults.types import LabelError
from robustload._tables.messages import printable

ROLE_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_GLUED = re.compile(r"(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(set|data|images|annot)")
_DEPTH = 3
"""How many of a path's last parts may name its split, as in `val/labels/boxes.json`."""


class SplitsDisagree(LabelError):
    """A split has a class that the reference lacks, which would shift the ids of the others."""

    classes: list[Any]
    """The classes of both, with the reference's first."""


def words(path: str) -> list[str]:
    """`trainSet_2017` gives `train` and `set`."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", os.path.basename(path))
    return " ".join(_GLUED.sub(r"\1 \2", word.lower()) for word in found).split()


def role_of(path: str) -> str | None:
    """`"train"`, `"val"` or `"test"`, if a word in the name stands for that split."""
    return next((ROLE_OF_WORD[word] for word in words(path) if word in ROLE_OF_WORD), None)


def reference_for(path: str) -> str | None:
    """The file or folder that is to the training split what `path` is to its own, if one exists.

    A test split without a training split refers to the validation split.
    """
    parts = Path(os.path.abspath(path)).parts
    start = max(len(parts) - _DEPTH, 1)
    for role in ("train", "val"):
        found = Path(*parts[:start])
        for name in parts[start:]:
            later = role_of(name) in {"val", "test"} - {role}
            found /= _counterpart(found, name, role) if later else name
        if found.parts != parts and os.path.exists(found):
            return str(found)
    return None


def _counterpart(folder: Path, name: str, role: str) -> str:
    """The entry of `folder` that is named like `name` but for its split, or else `name`."""

    def rest(entry: str) -> list[str]:
        return [word for word in words(entry) if word not in ROLE_OF_WORD]

    def distance(entry: str) -> tuple[bool, int, str]:
        return re.findall(r"\d+", entry) != re.findall(r"\d+", name), len(entry), entry

    with suppress(OSError):
        entries = [entry for entry in os.listdir(folder) if role_of(entry) == role]
        return min((e for e in entries if rest(e) == rest(name)), key=distance, default=name)
    return name


def folder_classes(root: str) -> list[str]:
    """The classes of a folder with a folder for each class, in agreement with its reference."""
    own, theirs = subfolders(root), []
    if other := reference_for(root):
        with suppress(OSError):
            theirs = subfolders(other)
    return agreed_classes(own, theirs, root, other) if other else own


def agreed_classes(own: Sequence[Any], theirs: Sequence[Any], path: str, other: str) -> list[Any]:
    """The classes under which the split at `path` has the ids of its reference, at `other`.

    A split that shares no class with its reference, such as an unlabelled one, keeps its own.
    """
    known = set(theirs)
    extra = [name for name in own if name not in known]
    if not extra:
        return list(theirs)
    apart = {str(name).casefold() for name in own}.isdisjoint(str(n).casefold() for n in theirs)
    if apart or list(own[: len(theirs)]) == list(theirs):
        return list(own)
    both = [*theirs, *extra]
    argument = f"classes={both}" if len(both) <= 100 else "one list of them all, as classes="
    error = SplitsDisagree(
        printable(
            f"{path} has the class(es) {some(extra)}, which {other} lacks, so the two would "
            f"number their classes differently. Spell them alike, or give both {argument}."
        )
    )
    error.classes = both
    raise error
