"""YOLO: a line for each object, with its class id and shares of the image's sides.

After the id come a box, a box with a score, a box with keypoints, or the points of an outline.
"""

import math

import numpy as np

from robustload._datasets.annotations.documents import as_number, finite, rows
from robustload._datasets.annotations.geometry import REPEATED, Box, around_centre, around_points
from robustload._datasets.annotations.model import Annotations, BadBox, Parsed
from robustload._datasets.annotations.yolo_settings import ANY_KEYPOINTS, MOST_CLASSES, Settings
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, label_error, number

UNNAMED = "(blank line "
"""How the name of an id starts that has a blank line in the list of names."""
_FURTHEST = 1.5
_MARGIN = 0.02
"""How far a box may pass the image's edge, or a keypoint its box, and still look like a pose."""
_AS_POSES = "pass format='yolo-pose'"


def parse(path: str, decode: TextDecoder, settings: Settings) -> Parsed:
    """One label file's boxes, named by their ids until `name_ids` supplies the names."""
    boxes, bad, seen = [], [], set()
    for line, (label, *fields) in rows(decode.read(path)):
        where, values = f"{path}, line {line}", []
        try:
            values = [finite(text, where) for text in _shape_fields(fields, settings, where)]
            key = (name := _class_id(label, settings, where)), *values
            boxes.append(Box(name, _corners(values, where), line, REPEATED * (key in seen)))
            seen.add(key)
        except LabelError as error:
            in_range = values and max(map(abs, values)) <= _FURTHEST
            corners = _corners(values, where) if in_range else ()
            bad.append(BadBox(str(error), " ".join([label, *fields]), label, corners))
    return Parsed(boxes, bad=bad)


def name_ids(found: Annotations, settings: Settings) -> None:
    """Give the annotations a name for every id, whether or not this split has a box of that id."""
    used = np.array(list(map(int, found.names)), np.int64)
    count = settings.class_count or used.max(initial=-1) + 1
    names = list(settings.names or map(str, range(count)))
    if blank := [id_ for id_ in used.tolist() if not names[id_]]:  # Its tool skipped blank lines.
        names = list(filter(None, names))
        if used.max() >= len(names):
            raise label_error(
                f"{settings.path}, line {blank[0] + 1} is blank, but boxes have its id. Write the "
                "name of that class there."
            )
    found.names = [name or f"{UNNAMED}{line})" for line, name in enumerate(names, 1)]
    found.codes, found.ids, found.settings = used[found.codes], range(len(names)), settings.path


def keypoint_values(lines: list[tuple[str, list[str]]]) -> int:
    """How many keypoint values follow each box, judged by some lines and their places.

    Keypoints with a flag or a score can be told from an outline. Bare ones can not, and raise.
    """
    long = [(where, list(map(as_number, fields[1:]))) for where, fields in lines if len(fields) > 6]
    if len({len(values) for _, values in long}) != 1:
        return 0
    where, extra = long[0][0], len(long[0][1]) - 4

    def poses(each: int, count: int = extra) -> float:
        """The share of the lines that fit `count` values in keypoints of `each`."""
        fitting = (_is_pose(values[: 4 + count], each) for _, values in long)
        return 0 if count % each else sum(fitting) / len(long)

    odd = extra % 2  # No outline has an odd length.
    flags = {flag for _, values in long for flag in values[6::3]}
    if not extra % 3 and flags <= {0, 1, 2} and (odd or 2 in flags or poses(3) > 0.5):
        return extra
    if 2 * sum(_is_rectangle(values) for _, values in long) > len(long):
        return 0
    count = extra - (extra % 3 == 1)  # The box's own score may follow.
    bare, scored = poses(2), poses(3, count)
    if (scored > 0.5 and odd) or (scored > 0.9 and bare < 0.5):
        return count
    if max(bare, scored) > 0.5:
        raise label_error(
            f"{where}: lines like this could be boxes with keypoints, or outlines. Say which, with "
            "format='yolo-pose' or format='yolo-seg'."
        )
    return 0


def _is_rectangle(values: list[float]) -> bool:
    """Whether these are the four corners of a rotated box, whose diagonals halve each other."""
    return len(values) == 8 and all(
        abs(values[at] + values[at + 4] - values[at + 2] - values[at + 6]) < 1e-3 for at in (0, 1)
    )


def _is_pose(values: list[float], each: int) -> bool:
    """Whether the first four values are a box in the image that holds the points which follow."""
    x, y, width, height = values[:4]
    # A keypoint that was not marked is 0 or negative.
    points = [p for p in zip(values[4::each], values[5::each], strict=True) if max(p) > 0]
    # Any small outline would pass: its second point makes a large box around its first.
    reach = max((math.dist(point, (x, y)) for point in points), default=0)
    if math.dist((width, height), (x, y)) <= 1.5 * reach < 0.4 * max(width, height):
        return False
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _MARGIN and all(
        max(abs(across - x) - width / 2, abs(down - y) - height / 2) <= _MARGIN
        for across, down in points
    )


def _shape_fields(fields: list[str], settings: Settings, where: str) -> list[str]:
    """The fields of a line's box or outline, without its score and its keypoints."""
    extra, keypoints = len(fields) - 4, settings.keypoint_values
    if extra in (0, 1) or (extra > 0 and keypoints in (extra, extra - 1, ANY_KEYPOINTS)):
        return fields[:4]
    if keypoints > 0:
        raise label_error(
            f"{where}: this line has {len(fields) + 1} fields, but a box has 5, and a box with "
            f"this dataset's keypoints (kpt_shape) has {keypoints + 5}."
        )
    if extra < 0 or extra % 2:
        raise label_error(
            f"{where}: a YOLO line has 5 fields (class, x, y, width, height), but this one has "
            f"{len(fields) + 1}." + f" If the others are keypoints, {_AS_POSES}." * (extra > 0)
        )
    return fields


def _class_id(text: str, settings: Settings, where: str) -> str:
    value = number(text)
    if value is None or not value.is_integer() or not 0 <= value < MOST_CLASSES:
        raise label_error(
            f"{where}: {text[:40]!r} is not a class id, a whole number from 0 to "
            f"{MOST_CLASSES - 1}."
        )
    if 0 < settings.class_count <= value:
        raise label_error(
            f"{where}: class {text} is not in {settings.path}, which has the classes 0 to "
            f"{settings.class_count - 1}."
        )
    return str(int(value))


def _corners(values: list[float], where: str) -> list[float]:
    if (largest := max(map(abs, values))) > _FURTHEST:
        poses = f" If the line holds keypoints, {_AS_POSES}." if len(values) > 4 else ""
        raise label_error(
            f"{where}: YOLO coordinates run from 0 to 1, but one is {largest:g}. If these are "
            f"pixels, divide them by the image's width and height.{poses}"
        )
    if len(values) > 4:
        return around_points(values)
    x, y, width, height = values
    return around_centre(x, y, width / 2, height / 2)
