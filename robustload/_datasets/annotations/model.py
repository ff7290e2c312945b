"""What every annotation format is read into.

Boxes lie in arrays, as the files give them: unclipped, and with the place that each came from.
An annotation that cannot be read is a message kept with its image, so it costs that image alone.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.annotations.geometry import Box
from robustload._datasets.files import PathArray
from robustload._datasets.matching import namesakes
from robustload._datasets.matching.finder import Finder, locate
from robustload._datasets.notices import Casualties, notice, some
from robustload._tables import label_error

_MOST_UNREAD = 1000
_PLACES = {"coco": "annotations[{}]", "labelme": "shapes[{}]"}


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


class Annotations:
    """The annotations of `images`, which are names in the folder `root`, packed into arrays.

    `sources` has each image's annotation file (empty if it has none), or is the one file that they
    share. `names` are classes that may have no box.
    """

    ids: Sequence[Any] = ()
    """The id that the files use for each name. Empty where they use the names themselves."""
    image_ids: NDArray[Any] | None = None
    casualties: Sequence[Casualties] = ()
    """The files or annotations that are left out."""
    parents: Sequence[int] = ()
    """The positions in `names` of the COCO categories that others give as their supercategory."""
    settings = ""
    """The file that names YOLO's classes."""

    def __init__(
        self,
        format: str,
        root: str,
        images: list[str],
        sources: list[str] | str,
        annotations: Iterable[Parsed],
        names: Iterable[str] = (),
    ) -> None:
        self.format, self.images = format, PathArray(images)
        self.sources = sources if isinstance(sources, str) else PathArray(sources)
        self.finder = _finder(images, root, sources) if isinstance(sources, str) else Finder(root)
        self.unread: dict[int, Parsed] = {}
        """For the first images with a bad box, the boxes that the arrays lack, for a scan."""
        self.unread_codes = Counter[int]()
        """The sound boxes of all such images, which count when the classes are numbered."""
        sizes, corners, codes, places = array("f"), array("f"), array("q"), array("q")
        marks, starts, problems, skipped = array("B"), [0], list[str](), list[str]()
        known = {name: code for code, name in enumerate(dict.fromkeys(names))}
        for index, parsed in enumerate(annotations):
            if parsed.bad:
                if len(self.unread) < _MOST_UNREAD:
                    self.unread[index] = parsed
                self.unread_codes.update(known[box[0]] for box in parsed.boxes if box[0] in known)
                parsed = Parsed([], problem=parsed.bad[0].problem)
            for name, box, place, mark in parsed.boxes:
                corners.extend(box)
                codes.append(known.setdefault(name, len(known)))
                places.append(place)
                marks.append(mark)
            sizes.extend(parsed.size)
            starts.append(len(codes))
            problems.append(parsed.problem)
            skipped += parsed.skipped
        if kinds := Counter(skipped).most_common():
            notice(f"shapes that outline no object are left out: {some(kinds)}")
        self.names = list(known)
        self.problems = PathArray(problems)
        """For each image, why its annotation cannot be used. Empty if it can."""
        self.sizes = np.array(sizes, np.float32).reshape(-1, 2)
        """The height and width that each annotation states, or zeros."""
        self.starts = np.array(starts, np.int64)
        """Image `i` has the boxes from `starts[i]` to `starts[i + 1]`."""
        self.boxes = np.array(corners, np.float32).reshape(-1, 4)
        """Left, top, right, bottom: in pixels or, for YOLO, as shares of the sides."""
        self.codes = np.array(codes, np.int64)
        """Each box's position in `names`."""
        self.places, self.marks = np.array(places, np.int64), np.array(marks, np.uint8)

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


def _finder(names: Sequence[str], root: str, path: str) -> Finder:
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
