"""Which class id each name in a set of annotations gets. Id 0 is always the background."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets import class_names, splits
from robustload._datasets.annotations.model import Annotations
from robustload._datasets.annotations.read import has_same_names, read_annotations
from robustload._datasets.notices import muted, notice, some
from robustload._labels.boxes import BACKGROUND
from robustload._labels.table import ClassesArgument, Table, parse_whole
from robustload._tables import fold, label_error

LEFT_OUT = 0


class Numbering(NamedTuple):
    classes: list[Any]
    """The name of each id, from the background on."""
    ids: NDArray[np.int64]
    """The id for each of the annotations' names, or `LEFT_OUT`."""
    file_ids: dict[int, Any]
    """For each id, the one that the files use."""


def agreed_numbering(
    found: Annotations, images: str, annotations: str, encoding: str | None
) -> Numbering:
    """The numbering of these annotations, with the ids of the training split beside them."""
    theirs: list[Any] = []
    if other := splits.reference_for(annotations):
        their_images = splits.reference_for(images) or images
        # A YOLO line of any length has its class first.
        format = "yolo-pose" if found.format == "yolo" else found.format
        with muted(), suppress(OSError, ValueError):  # That split says so itself, when opened.
            if not has_same_names(found, their_images, other, encoding):
                reference = read_annotations(their_images, other, format, encoding)
                theirs = number_classes(reference, None, other).classes[1:]
    if theirs and (not len(found.boxes) or (_unnamed(found) and len(found.ids) <= len(theirs))):
        return number_classes(found, theirs, annotations)
    alone = number_classes(found, None, annotations)
    own = class_names.spelt_as(alone.classes[1:], theirs)
    agreed = splits.agreed_classes(own, theirs, annotations, other or "")
    return alone if agreed == alone.classes[1:] else number_classes(found, agreed, annotations)


def number_classes(found: Annotations, classes: ClassesArgument, source: str) -> Numbering:
    distinct = _distinct_names(found)
    counts: list[int] = np.bincount(found.codes, minlength=len(distinct)).tolist()
    for code, count in found.unread_codes.items():
        counts[code] += count
    used = Counter(dict(zip(distinct, counts, strict=True)))
    if classes is None:
        wanted = {name: id_ for id_, name in enumerate(_own_classes(found, used, source), 1)}
    else:
        wanted = _wanted(classes, distinct, found.format)
    if not wanted:
        raise label_error(f"There are no boxes in {source}, and no classes were given.")

    aliases = class_names.matches({*distinct, *found.names}, wanted)
    id_of = {name: wanted[alias] for name, alias in aliases.items()}
    # Unless `classes` tells them apart, a name stands for all the categories that have it.
    ids = [
        id_of.get(own, id_of.get(shared, LEFT_OUT))
        for own, shared in zip(distinct, found.names, strict=True)
    ]
    if found.ids and not any(ids):
        ids = _by_id(found, wanted)
    unwanted = [name for name, id_ in zip(distinct, ids, strict=True) if id_ == LEFT_OUT]
    if left_out := Counter({name: used[name] for name in unwanted if used[name]}):
        if left_out == used:
            raise label_error(
                f"None of the classes [{some(list(wanted), 100)}] is among the labels in "
                f"{source}, which are [{some(sorted(left_out), 100)}]. Pass those as classes=, or "
                "leave classes= out."
            )
        notice(f"boxes whose class is not in classes= are left out: {some(left_out.most_common())}")
    # Of two categories with one name, the way back leads to the one with more boxes.
    order = sorted(range(len(found.ids)), key=counts.__getitem__)
    file_ids = {ids[code]: found.ids[code] for code in order if ids[code] != LEFT_OUT}
    names = [BACKGROUND, *Table(wanted, first=1).raws()]
    return Numbering(names, np.array(ids, np.int64), dict(sorted(file_ids.items())))


def _distinct_names(found: Annotations) -> list[str]:
    """The annotations' names, with the id added to a name that another category has too.

    The first category that is no parent keeps the plain name, whatever the split.
    """
    owners: dict[str, int] = {}
    for code in sorted(range(len(found.names)), key=set(found.parents).__contains__):
        owners.setdefault(found.names[code], code)
    return [
        name if owners[name] == code else f"{name} (id {found.ids[code]})"
        for code, name in enumerate(found.names)
    ]


def _own_classes(found: Annotations, used: Counter[str], source: str) -> list[str]:
    """The classes in id order, where none are given. `used` counts each distinct name's boxes."""
    # Some tools list the background among the classes. In YOLO every name is a class.
    if found.format == "yolo":
        names = [name for name in used if name != BACKGROUND]
    else:
        names = [name for name in used if used[name] or not _is_background(name)]
    if not found.ids:
        return sorted({*class_names.spellings({n: used[n] for n in names}, source).values()})
    spare = [name for code, name in enumerate(used) if code in found.parents and not used[name]]
    if (real := [name for name in names if name not in spare]) != names:
        notice(
            f"{source}: {some(spare)} has no boxes and is only the parent of other categories, "
            f"but takes a class id. To drop it, pass classes={real}."
        )
    if renamed := sorted(set(used) - set(found.names) - set(spare)):
        notice(f"{source}: classes that share a name are kept apart, as {some(renamed)}")
    return names


def _unnamed(found: Annotations) -> bool:
    """Whether these are YOLO ids that no file gives names to."""
    return found.format == "yolo" and found.names == list(map(str, found.ids))


def _is_background(name: object) -> bool:
    return isinstance(name, str) and fold(name).strip("_") == "background"


def _wanted(classes: int | Iterable[Any], names: list[str], format: str) -> dict[Any, int]:
    """The user's classes with ids from 1, whether or not they had a background."""
    table = Table(classes)
    if not isinstance(classes, Iterable):
        if format != "yolo":
            raise TypeError("classes must list the class names; a count suits YOLO only")
        names = names + list(map(str, range(len(names), classes)))
        return {name: id_ for id_, name in enumerate(names[:classes], 1)}
    given = table.mapping or {id_: id_ for id_ in table.ids}
    given = {raw: id_ for raw, id_ in given.items() if id_ or not _is_background(raw)}
    shift = 0 in given.values()
    return {raw: id_ + shift for raw, id_ in given.items()}


def _by_id(found: Annotations, wanted: dict[Any, int]) -> list[int]:
    """The class id for each of the files' ids, where `wanted` matches none of the names.

    `wanted` then lists the files' own ids, or gives names to YOLO ids that have none.
    """
    numbers = {parse_whole(raw): id_ for raw, id_ in wanted.items()}
    if not _unnamed(found) or all(isinstance(raw, int) for raw in numbers):
        return [numbers.get(parse_whole(id_), LEFT_OUT) for id_ in found.ids]
    return [*wanted.values(), *[LEFT_OUT] * len(found.ids)][: len(found.ids)]
