"""What every annotation format is read into.

Boxes lie in arrays, as the files give them: unclipped, and with the place that each came from.
An annotation that cannot be read is a message kept with its image, so it costs that image alone.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.files import PathArray
from robustload._datasets.matching import namesakes
from robustload._datasets.matching.finder import Finder, locate
from robustload._datasets.notices import Casualties, notice, some
from robustload._tables import label_error, number

TURNED, REPEATED = 1, 2
"""Marks for a box that stands for a rotated one, and for a box that its file has listed before."""

MOST_UNREAD = 1000
_PLACES = {"coco": "annotations[{}]", "labelme": "shapes[{}]"}


class Box(NamedTuple):
    name: str
    corners: Sequence[float]
    place: int
    """The box's line or, in JSON, its position in its list."""
    mark: int = 0


class BadBox(NamedTuple):
    """A box that cannot be read, and what a scan's page can still show of it."""

    problem: str
    text: str
    """The annotation's own words."""
    name: str = "?"
    corners: Sequence[float] = ()


class Parsed(NamedTuple):
    """One image's annotation."""

    boxes: list[Box]
    size: tuple[float, float] = (0, 0)
    skipped: Sequence[str] = ()
    """The kind of each shape that gives no box, such as a point."""
    problem: str = ""
    """Why the whole annotation cannot be read."""
    bad: Sequence[BadBox] = ()


@dataclass(frozen=True)
class Annotations:
    format: str
    finder: Finder
    images: PathArray
    """Names for `finder`."""
    sources: PathArray | str
    """Each image's annotation file (empty if it has none), or the one file that they share."""
    problems: PathArray
    """For each image, why its annotation cannot be used. Empty if it can."""
    sizes: NDArray[np.float32]
    """The height and width that each annotation states, or zeros."""
    starts: NDArray[np.int64]
    """Image `i` has the boxes from `starts[i]` to `starts[i + 1]`."""
    boxes: NDArray[np.float32]
    """Left, top, right, bottom: in pixels or, for YOLO, as shares of the sides."""
    codes: NDArray[np.int64]
    """Each box's position in `names`."""
    places: NDArray[np.int64]
    """Each box's line or, in JSON, its position in its list."""
    names: list[str]
    ids: list[Any] = field(default_factory=list)
    """The id that the files use for each name. Empty where they use the names themselves."""
    image_ids: NDArray[Any] | None = None
    casualties: tuple[Casualties, ...] = ()
    """The files or annotations that are left out."""
    marks: NDArray[np.uint8] | None = None
    """For each box 0, `TURNED` or `REPEATED`."""
    parents: tuple[int, ...] = ()
    """The positions in `names` of the COCO categories that others give as their supercategory."""
    settings: str = ""
    """The file that names YOLO's classes."""
    unread: dict[int, Parsed] = field(default_factory=dict)
    """For the first images with a bad box, the boxes that the arrays lack. A scan shows them."""

    def __len__(self) -> int:
        return len(self.images)

    def span(self, index: int) -> slice:
        return slice(*self.starts[index : index + 2].tolist())

    def stated_size(self, index: int) -> list[float] | None:
        """The height and width on which an image's boxes were drawn, if its annotation says."""
        stated: list[float] = self.sizes[index].tolist()
        return stated if all(0 < side < np.inf for side in stated) else None

    def image_path(self, index: int) -> str:
        return self.finder.path(self.images[index])

    def own_source(self, index: int) -> str:
        """The annotation file that belongs to this image alone, if there is one."""
        return "" if isinstance(self.sources, str) else self.sources[index]

    def entry(self, index: int) -> str:
        """The place of an image's annotation, for a message."""
        if isinstance(self.sources, str):
            return f"{self.sources}, images[{index}]"
        return self.sources[index] or self.finder.root

    def where(self, index: int, box: int) -> str:
        """The place of one of an image's boxes, for a message."""
        place = _PLACES.get(self.format, "line {}").format(self.places[self.starts[index] + box])
        return f"{self.own_source(index) or self.sources}, {place}"

    def counts(self) -> NDArray[np.int64]:
        """The number of boxes for each name."""
        return np.bincount(self.codes, minlength=len(self.names))


def collect(
    format: str,
    finder: Finder,
    images: PathArray,
    sources: PathArray | str,
    annotations: Iterable[Parsed],
    names: Iterable[str] = (),
) -> Annotations:
    """Pack each image's annotation into arrays. `names` are classes that may have no box."""
    sizes, corners, codes, places = array("f"), array("f"), array("q"), array("q")
    marks, starts, problems, skipped = array("B"), [0], list[str](), Counter[str]()
    known = {name: code for code, name in enumerate(dict.fromkeys(names))}
    unread: dict[int, Parsed] = {}
    for parsed in annotations:
        if parsed.bad:
            if len(unread) < MOST_UNREAD:
                unread[len(problems)] = parsed
            parsed = Parsed([], problem=parsed.bad[0].problem)
        for box in parsed.boxes:
            corners.extend(box.corners)
            codes.append(known.setdefault(box.name, len(known)))
            places.append(box.place)
            marks.append(box.mark)
        sizes.extend(parsed.size)
        starts.append(len(codes))
        problems.append(parsed.problem)
        if parsed.skipped:
            skipped.update(parsed.skipped)
    if skipped:
        notice(f"shapes that outline no object are left out: {some(skipped.most_common())}")
    return Annotations(
        format=format,
        finder=finder,
        images=images,
        sources=sources,
        problems=PathArray(problems),
        sizes=np.array(sizes, np.float32).reshape(-1, 2),
        starts=np.array(starts, np.int64),
        boxes=np.array(corners, np.float32).reshape(-1, 4),
        codes=np.array(codes, np.int64),
        places=np.array(places, np.int64),
        names=list(known),
        marks=np.array(marks, np.uint8),
        unread=unread,
    )


def find_images(names: Sequence[str], root: str, path: str) -> Finder:
    """The finder for the images that the one annotation file at `path` lists."""
    if (finder := locate(names, root)) is None:
        raise label_error(
            f"{root} holds none of the images that {path} lists by name: {some(names, 5)}. "
            "Give the folder that those names start from."
        )
    namesakes.keep_spellings_apart(finder, names)
    fix = "Give the folder that holds the images of all those names."
    namesakes.check_dropped_folders(finder, names, path, fix)
    return finder


def rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is neither blank nor a comment."""
    for position, line in enumerate(text.split("\n"), 1):
        fields = line.replace(";", " ").replace(", ", " ").split()
        if len(fields) < 5:
            fields = " ".join(fields).replace(",", " ").split()
        if fields and not fields[0].startswith("#"):
            yield position, fields


def as_number(value: object) -> float:
    """A number or its text as a number of a usable size, and anything else as NaN."""
    parsed = number(value) if isinstance(value, str) else value
    return parsed if isinstance(parsed, int | float) and abs(parsed) < 1e30 else np.nan


def finite(text: str, where: str) -> float:
    """The number in `text`, or an error that begins with `where`."""
    value = number(text)
    if value is None or not abs(value) < 1e30:
        raise label_error(f"{where}: {text[:40]!r} is not a finite number.")
    return value
