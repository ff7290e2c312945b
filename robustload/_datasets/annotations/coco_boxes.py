"""What the four numbers of a COCO file's `bbox` mean, checked against `area` and the outline.

COCO has the top left corner and the size there. Some converters write two corners, or the centre.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from robustload._datasets.annotations.documents import as_number
from robustload._datasets.annotations.geometry import around_centre, around_points
from robustload._datasets.notices import notice
from robustload._tables import label_error

_SIZES, _CORNERS, _CENTRES = "[x, y, width, height]", "[x1, y1, x2, y2]", "[cx, cy, width, height]"
_Reading = Callable[[float, float, float, float], list[float]]
_READINGS: dict[str, _Reading] = {
    _SIZES: lambda x, y, width, height: [x, y, x + width, y + height],
    _CORNERS: lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    _CENTRES: lambda x, y, width, height: around_centre(x, y, width / 2, height / 2),
}
_SAMPLES = 256
_CHANCE = 0.02
"""The share of the annotations that may fit another reading by accident."""


class Record(msgspec.Struct, gc=False):
    """One of a COCO file's `annotations`. A field may hold anything, and costs only its image."""

    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: tuple[Any, ...] | dict[str, Any] | str | int | float | bool | None = None
    """Any JSON value, but a tuple for a list, which the garbage collector would keep visiting."""
    area: Any = None
    iscrowd: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    """Left as JSON, since parsed outlines would take most of the time and the memory."""

    def numbers(self) -> Sequence[float]:
        """The `bbox`, or nothing if that is not four numbers."""
        if type(self.bbox) is not tuple or len(self.bbox) != 4:
            return ()
        try:
            return self.bbox if math.hypot(*self.bbox) < 1e30 else ()
        except (TypeError, OverflowError):  # Some tools write numbers as text.
            values = list(map(as_number, self.bbox))
            return () if math.isnan(sum(values)) else values


def choose_reading(records: list[Record], path: str) -> _Reading:
    """The function from a `bbox` to left, top, right and bottom that the file itself bears out."""
    places = range(0, len(records), len(records) // _SAMPLES + 1)
    proofs = {place: _proven(records[place]) for place in places}
    votes, reading = Counter(proofs.values()), _SIZES
    other = max((_CORNERS, _CENTRES), key=votes.__getitem__)
    most = 2 * votes[other] >= len(places) > 0
    if most and votes[_SIZES] <= _CHANCE * len(places):
        reading = other
    elif most or votes[other] > max(_CHANCE * len(places), 1):
        example = next(place for place in places if proofs[place] == other)
        raise label_error(
            f"{path}: the area or outline of annotations[{example}] shows that its bbox is "
            f"{other}, but that is so for only {votes[other]} of {len(places)} that were checked. "
            f"Write every bbox as {_SIZES}."
        )
    elif not votes[_SIZES] and _only_corners_fit([records[place] for place in places]):
        reading = _CORNERS
    if reading != _SIZES:
        notice(f"{path}: bbox is read as {reading}, as the areas or outlines show it to be")
    return _READINGS[reading]


def _proven(record: Record) -> str | None:
    """The only reading whose box is the outline's or, without an outline, has the stated area."""
    if not (numbers := record.numbers()):
        return None
    boxes = {name: np.array(reading(*numbers), float) for name, reading in _READINGS.items()}
    if outline := _outline_box(record):
        slack = 2 + 0.05 * max(outline[2] - outline[0], outline[3] - outline[1])
        fits = [name for name, box in boxes.items() if np.abs(box - outline).max() <= slack]
    else:
        area = as_number(record.area)
        sides = {name: boxes[name][2:] - boxes[name][:2] for name in (_SIZES, _CORNERS)}
        areas = {name: both.prod() for name, both in sides.items() if both.min() > 0}
        fits = [name for name in areas if abs(areas[name] - area) <= 0.002 * area]
    return fits[0] if len(fits) == 1 else None


def _outline_box(record: Record) -> list[float] | None:
    try:
        polygons = msgspec.json.decode(record.segmentation, type=list[list[Any]])
    except (ValueError, RecursionError):  # none, or run lengths
        return None
    values = list(map(as_number, chain.from_iterable(polygons)))
    return around_points(values) if len(values) >= 6 and not len(values) % 2 else None


def _only_corners_fit(records: list[Record]) -> bool:
    """Whether the areas, of masks, fill every box as corners and would leave most nearly empty."""
    rows = [[*record.numbers(), as_number(record.area)] for record in records if record.numbers()]
    table = np.array(rows, float).reshape(-1, 5)
    x1, y1, x2, y2, areas = table[(table[:, 2:] > 0).all(axis=1)].T
    if len(areas) < 10 or (x2 <= x1).any() or (y2 <= y1).any():
        return False
    filled = areas / ((x2 - x1 + 1) * (y2 - y1 + 1))
    plausible = filled.max() <= 1 and np.median(filled) > 0.4
    return bool(plausible and np.median(areas / (x2 * y2)) < 0.3)
