"""YOLO: a line for each object, with its class id and shares of the image's sides.

After the id come a box, a box with a score, a box with keypoints, or the points of an outline.
"""

from dataclasses import replace

import numpy as np

from robustload._datasets.annotations.geometry import around_centre, around_points
from robustload._datasets.annotations.model import (
    REPEATED,
    Annotations,
    Box,
    Parsed,
    as_number,
    finite,
    rows,
)
from robustload._datasets.annotations.yolo_settings import MOST_CLASSES, Settings
from robustload._datasets.notices import notice
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, number

_FURTHEST = 1.5
_MARGIN = 0.02
"""How far a box may pass the image's edge, or a keypoint its box, and still look like a pose."""
_KPT_SHAPE = "add kpt_shape: [the number of keypoints, 2 or 3] to the dataset's YAML file"


def parse(data: bytes, path: str, decode: TextDecoder, settings: Settings) -> Parsed:
    """One label file's boxes, named by their ids until `with_ids` supplies the names."""
    boxes, seen = [], set()
    for line, (label, *fields) in rows(decode(data, path)):
        where = f"{path}, line {line}"
        values = [finite(text, where) for text in _shape_fields(fields, settings, where)]
        key = (name := _class_id(label, settings, where)), *values
        boxes.append(Box(name, _corners(values, where), line, REPEATED * (key in seen)))
        seen.add(key)
    return Parsed(boxes)


def with_ids(found: Annotations, settings: Settings) -> Annotations:
    """The annotations with a name for every id, whether or not this split has a box of that id."""
    used = np.array(list(map(int, found.names)), np.int64)
    ids = list(range(settings.class_count or used.max(initial=-1) + 1))
    names = list(settings.names or map(str, ids))
    return replace(found, codes=used[found.codes], names=names, ids=ids, settings=settings.path)


def guess_keypoints(lines: list[tuple[str, list[str]]]) -> int:
    """How many keypoint values follow each box, judged by some lines and their places.

    Keypoints with visibility flags can be told from an outline. Those without can not: such lines
    are read as outlines, as Ultralytics does, with a warning.
    """
    long = [(where, list(map(as_number, fields[1:]))) for where, fields in lines if len(fields) > 6]
    if len({len(values) for _, values in long}) != 1:
        return 0
    where, extra = long[0][0], len(long[0][1]) - 4

    def look_like_poses(each: int) -> bool:
        return not extra % each and sum(_is_pose(v, each) for _, v in long) >= 0.9 * len(long)

    flags = {flag for _, values in long for flag in values[6::3]}
    if not extra % 3 and flags <= {0, 1, 2} and (extra % 2 or 2 in flags or look_like_poses(3)):
        notice(f"{where}: lines like this are read as a box and {extra // 3} unused keypoint(s)")
        return extra
    if look_like_poses(2):
        notice(
            f"{where}: lines like this could be outlines, or boxes with {extra // 2} keypoint(s). "
            f"They are read as outlines. If they hold keypoints, {_KPT_SHAPE}."
        )
    return 0


def _is_pose(values: list[float], each: int) -> bool:
    """Whether the first four values are a box in the image that holds the points which follow."""
    x, y, width, height = values[:4]
    points = zip(values[4::each], values[5::each], strict=True)
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _MARGIN and all(
        max(abs(across - x) - width / 2, abs(down - y) - height / 2) <= _MARGIN
        for across, down in points
        if across > 0 or down > 0  # A keypoint that was not marked is 0 or negative.
    )


def _shape_fields(fields: list[str], settings: Settings, where: str) -> list[str]:
    """The fields of a line's box or outline, without its score and its keypoints."""
    extra, keypoints = len(fields) - 4, settings.keypoint_values
    if extra in (0, 1, keypoints, keypoints + 1):
        return fields[:4]
    if keypoints:
        raise LabelError(
            f"{where}: this line has {len(fields) + 1} fields, but a box has 5, and a box with "
            f"this dataset's keypoints (kpt_shape) has {keypoints + 5}."
        )
    if extra < 0 or extra % 2:
        raise LabelError(
            f"{where}: a YOLO line has 5 fields (class, x, y, width, height), but this one has "
            f"{len(fields) + 1}." + f" If the others are keypoints, {_KPT_SHAPE}." * (extra > 0)
        )
    return fields


def _class_id(text: str, settings: Settings, where: str) -> str:
    value = number(text)
    if value is None or not value.is_integer() or not 0 <= value < MOST_CLASSES:
        raise LabelError(
            f"{where}: {text[:40]!r} is not a class id, a whole number from 0 to "
            f"{MOST_CLASSES - 1}."
        )
    if 0 < settings.class_count <= value:
        raise LabelError(
            f"{where}: class {text} is not in {settings.path}, which has the classes 0 to "
            f"{settings.class_count - 1}."
        )
    return str(int(value))


def _corners(values: list[float], where: str) -> list[float]:
    if (largest := max(map(abs, values))) > _FURTHEST:
        raise LabelError(
            f"{where}: YOLO coordinates run from 0 to 1, but one is {largest:g}. If these are "
            "pixels, divide them by the image's width and height."
            + f" If the line holds keypoints, {_KPT_SHAPE}."
            * (len(values) > 4)
        )
    if len(values) > 4:
        return around_points(values)
    x, y, width, height = values
    return around_centre(x, y, width / 2, height / 2)
