"""The upright box, as left, top, right and bottom, around each kind of shape."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

TURNED, REPEATED = 1, 2
"""Marks for a box that stands for a rotated one, and for a box that its file has listed before."""


class Box(NamedTuple):
    name: str
    """The box's class as its file gives it, by name or by id."""
    corners: Sequence[float]
    place: int
    """The box's line or, in JSON, its position in its list."""
    mark: int = 0


def around_points(coordinates: Sequence[float]) -> list[float]:
    """The box around points whose x and y alternate in `coordinates`."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def around_centre(x: float, y: float, half_width: float, half_height: float) -> list[float]:
    return [x - half_width, y - half_height, x + half_width, y + half_height]


def turned(box: Box, degrees: float, ellipse: bool = False) -> Box:
    """The box around a box, or around the ellipse in a box, rotated about its centre.

    CVAT stores a shape as it was before the rotation, in each format that it exports.
    A box of negative size stays so, to be refused later.
    """
    left, top, right, bottom = box.corners
    if not (degrees % 180 > 0 and left <= right and top <= bottom):
        return box
    across, down = (right - left) / 2, (bottom - top) / 2
    cos, sin = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
    reaches = (across * cos, down * sin), (across * sin, down * cos)
    halves = (math.hypot(*reach) if ellipse else sum(reach) for reach in reaches)
    return box._replace(corners=around_centre(left + across, top + down, *halves), mark=TURNED)


def merge_groups(shapes: Iterable[tuple[Box, Hashable]]) -> list[Box]:
    """One box for the outlines that share a name and a group: the pieces of one object.

    Each box comes with its group, which is `None` for a box that stands alone.
    """
    merged: dict[Hashable, Box] = {}
    for position, (box, group) in enumerate(shapes):
        key = position if group is None else (box.name, group)
        if first := merged.get(key):
            box = first._replace(corners=around_points([*first.corners, *box.corners]))
        merged[key] = box
    return list(merged.values())
