"""labelme: a JSON file for each image, with a list of shapes in pixels of the upright image."""

import json
import math
from typing import Any

from robustload._datasets.annotations import geometry
from robustload._datasets.annotations.documents import as_number, parse_json
from robustload._datasets.annotations.model import BadBox, Parsed
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, fold, label_error, tidy

_NOT_CLASSES = ("__ignore__", "_background_")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RECTANGLES = ("rectangle", "oriented_rectangle", "rotation")
_OUTLINES = ("polygon", "circle", "mask")


def parse(path: str, decode: TextDecoder) -> Parsed:
    document = parse_json(decode.read(path), path)
    shapes = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise label_error(f"{path} is not a labelme file: it needs a list of objects at 'shapes'.")
    boxes, skipped, bad = [], [], []
    for place, shape in enumerate(shapes):
        where, label = f"{path}, shapes[{place}]", shape.get("label")
        name = tidy(str(label)) if isinstance(label, str | int) else ""
        kind = fold(str(shape.get("shape_type") or "polygon"))  # Early versions had only those.
        if kind in _WITHOUT_AREA or name in _NOT_CLASSES:
            skipped.append(name if name in _NOT_CLASSES else kind)
            continue
        group = shape.get("group_id") if kind in _OUTLINES else None
        try:
            if not name:
                raise label_error(f"{where}: this shape has no label.")
            box = geometry.Box(name, _corners(kind, shape.get("points"), where), place)
            boxes.append((box, None if group is None else str(group)))
        except LabelError as error:
            bad.append(BadBox(str(error), json.dumps(shape, ensure_ascii=False)[:300]))
    size = as_number(document.get("imageHeight")), as_number(document.get("imageWidth"))
    return Parsed(geometry.merge_groups(boxes), size, skipped, bad=bad)


def _corners(kind: str, points: Any, where: str) -> list[float]:
    if kind not in _RECTANGLES + _OUTLINES:
        raise label_error(f"{where}: the shape_type {kind[:40]!r} is not one of labelme's.")
    paired = isinstance(points, list) and all(isinstance(p, list) and len(p) == 2 for p in points)
    values = [as_number(value) for point in points for value in point] if paired else []
    if len(values) < 4 or any(map(math.isnan, values)):
        raise label_error(f"{where}: points is {str(points)[:80]}, not two or more of [x, y].")
    if kind == "circle":  # the centre, and a point on the rim
        radius = math.dist(values[:2], values[2:4])
        return geometry.around_centre(values[0], values[1], radius, radius)
    left, top, right, bottom = geometry.around_points(values)
    last = kind == "mask"  # A mask's second point is its last pixel, not that pixel's far corner.
    return [left, top, right + last, bottom + last]
