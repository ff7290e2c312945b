"""CVAT for images: one XML file that lists the labels, and each image with its shapes."""

import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element

from robustload._datasets.annotations import documents, geometry
from robustload._datasets.annotations.documents import LINE, as_number, finite
from robustload._datasets.annotations.model import Annotations, BadBox, Parsed
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, fold, label_error, tidy

_CORNERS = ("tl", "bl", "tr", "br")
_ATTRIBUTES: dict[str, Sequence[str]] = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
    "cuboid": [axis + corner + face for face, corner, axis in product("12", _CORNERS, "xy")],
}
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")


def read(root: str, path: str, decode: TextDecoder) -> Annotations:
    document = documents.parse_xml(Path(path).read_bytes(), path, decode)
    if document.tag == "annotation":
        raise label_error(f"{path} is one file. Give the folder of annotation files.")
    if document.tag != "annotations" or document.find("image") is None:
        raise label_error(f"{path} is not a CVAT file: it needs <image>s within <annotations>.")
    images = named_images(document.findall("image"), root, path)
    labels = [
        tidy(label.findtext("name", ""))
        for label in document.iterfind("meta/*/labels/label")
        if label.findtext("type", "").strip() not in _WITHOUT_AREA
    ]
    names, parsed = [name for name, _ in images], (_parse_image(one, path) for _, one in images)
    return Annotations("cvat", root, names, path, parsed, filter(None, labels))


def named_images(images: list[Element], root: str, path: str) -> list[tuple[str, Element]]:
    """The images of `root`, with their names there. A project has a folder for each subset."""
    named = [(image.get("subset", ""), image.get("name", "").strip(), image) for image in images]
    subsets = sorted({subset for subset, _, _ in named})
    if any(subset and os.path.isdir(os.path.join(root, subset)) for subset in subsets):
        return [(f"{subset}/{name}".lstrip("/"), image) for subset, name, image in named]
    folder = fold(os.path.basename(root))
    own = [(name, image) for subset, name, image in named if fold(subset) == folder]
    if own and len(own) < len(named):
        notice(f"{path}: {len(named) - len(own)} image(s) of other subsets are left out")
    elif len(subsets) > 1 and len({name for _, name, _ in named}) < len(named):
        raise label_error(
            f"{path}: the subsets {some(subsets)} have images of the same name. Give the folder "
            "that is named after one subset, or the folder above those."
        )
    return own or [(name, image) for _, name, image in named]


def _parse_image(image: Element, path: str) -> Parsed:
    shapes = [shape for shape in image if shape.tag in _ATTRIBUTES or shape.tag == "polygon"]
    boxes, bad = [], []
    for shape in shapes:
        group = shape.get("group_id") if shape.tag in ("polygon", "mask") else None
        try:
            boxes.append((_box(shape, path), group))
        except LabelError as error:
            bad.append(BadBox(str(error), documents.as_written(shape)))
    size = as_number(image.get("height")), as_number(image.get("width"))
    skipped = [shape.tag for shape in image if shape.tag in _WITHOUT_AREA]
    return Parsed(geometry.merge_groups(boxes), size, skipped, bad=bad)


def _box(shape: Element, path: str) -> geometry.Box:
    line = int(shape.attrib[LINE])
    where = f"{path}, line {line}"

    def attribute(name: str) -> str:
        if not (text := tidy(shape.get(name, ""))):
            raise label_error(f"{where}: this <{shape.tag}> has no {name}.")
        return text

    if shape.tag == "polygon":
        texts = re.split("[,;]", attribute("points").strip(";"))
    else:
        texts = list(map(attribute, _ATTRIBUTES[shape.tag]))
    corners = [finite(text, where) for text in texts]
    if len(corners) % 2:
        raise label_error(f"{where}: points must be pairs, as in x,y;x,y.")
    if shape.tag == "ellipse":
        corners = geometry.around_centre(*corners)
    elif shape.tag == "mask":
        corners[2:] = corners[0] + corners[2], corners[1] + corners[3]
    elif shape.tag != "box":
        corners = geometry.around_points(corners)
    degrees = finite(shape.get("rotation") or "0", where)
    box = geometry.Box(attribute("label"), corners, line)
    return geometry.turned(box, degrees, ellipse=shape.tag == "ellipse")
