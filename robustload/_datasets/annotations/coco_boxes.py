"""What the four numbers of a COCO file's `bbox` mean, checked against `area` and the outline.

COCO has the top left corner and the size there. Some converters write two corners, or the centre.
"""

from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.annotations.geometry import around_points
from robustload._datasets.annotations.model import as_number
from robustload._datasets.notices import notice
from robustload._tables import label_error

Record = dict[str, Any]

_SIZES, _CORNERS, _CENTRES = "[x, y, width, height]", "[x1, y1, x2, y2]", "[cx, cy, width, height]"
_CHANCE = 0.02
"""The share of the annotations that may fit another reading by accident."""


class OutlineSampler:
    """A JSON object hook that drops most outlines, which would take most of the memory."""

    def __init__(self) -> None:
        self._seen = 0

    def keep_some(self, record: Record) -> Record:
        if "segmentation" in record:
            if self._seen % _stride(self._seen):
                del record["segmentation"]
            self._seen += 1
        return record


def _stride(count: int) -> int:
    """A step that samples up to 256 of `count`. It divides the step for any larger count."""
    return 1 << (count >> 8).bit_length()


def as_corners(boxes: NDArray[np.float64], records: list[Record], path: str) -> NDArray[np.float64]:
    """Left, top, right and bottom, by the reading of `boxes` that the file itself bears out."""
    places = list(range(0, len(records), _stride(len(records))))
    proofs = {place: _proven(_readings(boxes[place]), records[place]) for place in places}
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
    elif not votes[_SIZES] and _only_corners_fit(boxes[places], [records[at] for at in places]):
        reading = _CORNERS
    if reading != _SIZES:
        notice(f"{path}: bbox is read as {reading}, as the areas or outlines show it to be")
    return _readings(boxes)[reading]


def _readings(boxes: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    first, second = boxes[..., :2], boxes[..., 2:]
    with np.errstate(invalid="ignore", over="ignore"):
        return {
            _SIZES: np.concatenate([first, first + second], -1),
            _CORNERS: boxes,
            _CENTRES: np.concatenate([first - second / 2, first + second / 2], -1),
        }


def _proven(readings: dict[str, NDArray[np.float64]], record: Record) -> str | None:
    """The only reading whose box is the outline's or, without an outline, has the stated area."""
    if outline := _outline_box(record.get("segmentation")):
        slack = 2 + 0.05 * max(outline[2] - outline[0], outline[3] - outline[1])
        fits = [name for name, box in readings.items() if np.abs(box - outline).max() <= slack]
    else:
        area = as_number(record.get("area"))
        sides = {name: (readings[name][2:] - readings[name][:2]) for name in (_SIZES, _CORNERS)}
        fits = [
            name
            for name, (w, h) in sides.items()
            if w > 0 < h and abs(w * h - area) <= 0.002 * area
        ]
    return fits[0] if len(fits) == 1 else None


def _outline_box(polygons: Any) -> list[float] | None:
    if type(polygons) is not list or set(map(type, polygons)) != {list}:  # none, or run lengths
        return None
    values = list(map(as_number, chain.from_iterable(polygons)))
    return around_points(values) if len(values) >= 6 and not len(values) % 2 else None


def _only_corners_fit(boxes: NDArray[np.float64], records: list[Record]) -> bool:
    """Whether the areas, of masks, fill every box as corners and would leave most nearly empty."""
    areas = np.array([as_number(record.get("area")) for record in records], np.float64)
    usable = (areas > 0) & (np.abs(boxes) < 1e30).all(1) & (boxes[:, 2:] > 0).all(1)
    boxes, areas = boxes[usable], areas[usable]
    sides = boxes[:, 2:] - boxes[:, :2]
    if len(boxes) < 10 or not (sides > 0).all():
        return False
    filled = areas / (sides + 1).prod(1)
    plausible = filled.max() <= 1 and np.median(filled) > 0.4
    return bool(plausible and np.median(areas / boxes[:, 2:].prod(1)) < 0.3)
