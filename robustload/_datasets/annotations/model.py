"""What every annotation format is read into.

Boxes lie in arrays, as the files give them: unclipped, and with the place that each came from.
An annotation that cannot be read is a message kept with its image, so it costs that image alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.files import PathArray
from robustload._datasets.finder import Finder
from robustload._datasets.pairing import Pairing
from robustload._faults.types import LabelError
from robustload._tables import decode, number


class Box(NamedTuple):
    name: str
    corners: Sequence[float]
    line: int


class Parsed(NamedTuple):
    """One image's annotation file."""

    boxes: list[Box]
    size: tuple[float, float] = (0, 0)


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
    """Each box's line or, for COCO, its position in the list of annotations."""
    names: list[str]
    ids: list[Any] = field(default_factory=list)
    """The id that the files use for each name. Empty where they use the names themselves."""
    image_ids: NDArray[Any] | None = None
    pairing: Pairing | None = None

    def __len__(self) -> int:
        return len(self.images)

    def span(self, index: int) -> slice:
        return slice(*self.starts[index : index + 2].tolist())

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
        place = self.places[self.starts[index] + box]
        if isinstance(self.sources, str):
            return f"{self.sources}, annotations[{place}]"
        return f"{self.sources[index]}, line {place}"

    def counts(self) -> NDArray[np.int64]:
        """The number of boxes for each name."""
        return np.bincount(self.codes, minlength=len(self.names))


def rows(data: bytes, path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is neither blank nor a comment."""
    for position, line in enumerate(decode(data, path).split("\n"), 1):
        fields = line.replace(";", " ").replace(", ", " ").split()
        if len(fields) < 5:
            fields = " ".join(fields).replace(",", " ").split()
        if fields and not fields[0].startswith("#"):
            yield position, fields


def finite(text: str, where: str) -> float:
    value = number(text)
    if value is None or not abs(value) < 1e30:
        raise LabelError(f"{where}: {text[:40]!r} is not a finite number.")
    return value
