"""YOLO: a line for each object, with its class id and shares of the image's sides.

The class names are in a file of their own, if anywhere.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from robustload._datasets.annotations.model import Box, Parsed, finite, rows
from robustload._datasets.files import is_litter
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._tables import decode, number, tidy

NAME_LISTS = frozenset({"classes.txt", "_classes.txt", "labels.txt", "obj.names.txt"})
_MOST_CLASSES = 100_000
_FURTHEST = 1.5


class Legend(NamedTuple):
    """A dataset's class names, and whether keypoints follow each box."""

    path: str = ""
    names: tuple[str, ...] = ()
    keypoints: bool = False


def parse(data: bytes, path: str, legend: Legend) -> Parsed:
    boxes = []
    for line, (label, *fields) in rows(data, path):
        where = f"{path}, line {line}"
        values = [finite(text, where) for text in (fields[:4] if legend.keypoints else fields)]
        boxes.append(Box(_class_id(label, legend, where), _corners(values, where), line))
    return Parsed(boxes)


def _class_id(text: str, legend: Legend, where: str) -> str:
    value = number(text)
    if value is None or not value.is_integer() or not 0 <= value < _MOST_CLASSES:
        raise LabelError(
            f"{where}: {text[:40]!r} is not a class id, a whole number from 0 to "
            f"{_MOST_CLASSES - 1}."
        )
    if legend.names and value >= len(legend.names):
        raise LabelError(
            f"{where}: class {text} is not in {legend.path}, which names the classes 0 to "
            f"{len(legend.names) - 1}."
        )
    return str(int(value))


def _corners(values: list[float], where: str) -> list[float]:
    """Those of a box, of a box with a score, or of an outline."""
    if len(values) in (4, 5):
        values = values[:4]
        x, y, width, height = values
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise LabelError(
            f"{where}: a YOLO line has 5 fields (class, x, y, width, height), but this one has "
            f"{len(values) + 1}."
        )
    if (largest := max(map(abs, values))) > _FURTHEST:
        raise LabelError(
            f"{where}: YOLO coordinates run from 0 to 1, but one is {largest:g}. If these are "
            "pixels, divide them by the image's width and height."
        )
    return corners


def find_legend(annotations: str, images: str) -> Legend:
    """The nearest one: with the labels, above them (`labels/train`, `train/labels`), or with
    the images."""
    folder = Path(annotations)
    depth = 2 if "labels" in (folder.name.lower(), folder.parent.name.lower()) else 1
    for place in (folder, *folder.parents[:depth], Path(images)):
        legends = [legend for path in _candidates(place) if (legend := _read_legend(path)).names]
        if len({legend.names for legend in legends}) > 1:
            paths = some([legend.path for legend in legends])
            notice(f"{paths} disagree on the class names, so none is used. Pass classes=[...].")
            break
        if legends:
            return max(legends, key=lambda legend: legend.keypoints)
    return Legend()


def _candidates(folder: Path) -> list[Path]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return sorted(
        folder / name
        for name in names
        if (name.lower() in NAME_LISTS or name.lower().endswith((".names", ".yaml", ".yml")))
        and not is_litter(name)
        and os.access(folder / name, os.R_OK)
    )


def _read_legend(path: Path) -> Legend:
    text = decode(path.read_bytes(), str(path))
    if path.suffix.lower() not in (".yaml", ".yml"):
        return Legend(str(path), tuple(filter(None, map(tidy, text.split("\n")))))
    if not re.search(r"^\W*names\b", text, re.IGNORECASE | re.MULTILINE):
        return Legend()
    try:
        # The base loader builds no objects, and keeps a class called "no" or "null" as text.
        document = yaml.load(text.replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise LabelError(f"{path} has the class names, but is not valid YAML: {error}") from None
    items = document.items() if isinstance(document, dict) else ()
    keys = {key.lower(): value for key, value in items}
    names = keys.get("names")
    if names is None:
        return Legend()
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise LabelError(f"{path}: `names` must list the class names, or number them from 0.")
    return Legend(str(path), tuple(map(tidy, names)), "kpt_shape" in keys)
