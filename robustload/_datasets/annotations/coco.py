"""COCO: one JSON file that lists images, categories and annotations.

An annotation that cannot be read costs the image that it belongs to. Crowd regions are not
objects, and are left out.
"""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from robustload._datasets.annotations.coco_boxes import Record, choose_reading
from robustload._datasets.annotations.documents import as_number, parse_json
from robustload._datasets.annotations.geometry import Box, turned
from robustload._datasets.annotations.model import Annotations, BadBox, Parsed
from robustload._datasets.notices import Casualties, notice, some
from robustload._tables import TextDecoder, label_error, tidy

_Item = dict[str, Any]
"""An image or a category."""
_TRUE = (1, "1", "true")


class _Categories(msgspec.Struct):
    categories: list[_Item]


class _Document(_Categories):
    images: list[_Item]
    annotations: list[Record]


def read(root: str, path: str, decode: TextDecoder) -> Annotations:
    document = _load(path, decode)
    images, records = _by_id(document.images, "images", path), document.annotations
    categories = _by_id(sorted(document.categories, key=_rank), "categories", path)
    labels = {key: str(category["id"]) for key, category in categories.items()}
    places = defaultdict(list)
    for place, record in enumerate(records):
        places[id_key(record.image_id)].append(place)
    orphans = {key: len(own) for key, own in places.items() if key not in images}
    unknown = some(list(orphans))
    if records and len(orphans) == len(places):
        raise label_error(f"{path}: no annotation has the image_id of a listed image: {unknown}.")
    if crowds := sum(record.iscrowd in _TRUE for record in records):
        notice(f"{path}: {crowds} crowd region(s) are left out")
    as_corners = choose_reading(records, path)

    def parse(key: object, image: _Item) -> Parsed:
        boxes, bad = [], []
        for place in places[key]:
            record = records[place]
            if record.iscrowd in _TRUE:
                continue
            label, numbers = labels.get(id_key(record.category_id)), record.numbers()
            box = Box(label or "", numbers and as_corners(*numbers), place)
            if numbers and type(record.attributes) is dict:
                box = turned(box, as_number(record.attributes.get("rotation")))
            if numbers and label is not None:
                boxes.append(box)
            else:
                bad.append(_bad(record, box, path))
        size = as_number(image.get("height")), as_number(image.get("width"))
        return Parsed(boxes, size, bad=bad)

    names = list(map(_file_name, images.values()))
    parsed = map(parse, images, images.values())
    found = Annotations("coco", root, names, path, parsed, labels.values())
    found.names = list(map(_name, categories.values()))
    found.ids = [category["id"] for category in categories.values()]
    found.image_ids = np.array([image["id"] for image in images.values()])
    found.parents = _parents(list(categories.values()))
    lost = f"{path}: {sum(orphans.values())} annotation(s) are left out, for unknown image_id "
    total = len(orphans) + len(images)
    found.casualties = [Casualties(len(orphans), total, lost + unknown, itemized=False)]
    return found


def category_names(path: str) -> list[str] | None:
    """The names that `read` gives, many times sooner. `None` for any but a plain UTF-8 file."""
    with suppress(OSError, ValueError, KeyError, RecursionError):
        found = msgspec.json.decode(Path(path).read_bytes(), type=_Categories).categories
        return list(map(_name, sorted(found, key=_rank)))
    return None


def _load(path: str, decode: TextDecoder) -> _Document:
    text = decode.read(path)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text, type=_Document)
    # Python's own parser is slower, but it reads NaN, and names the line of a mistake.
    document = parse_json(text, path)
    if not isinstance(document, dict):
        document = {}
    if "shapes" in document and "images" not in document:
        raise label_error(f"{path} is one labelme file. Give the folder of annotation files.")
    if document.get("annotations") is None:  # A test split has only its images.
        document = {"categories": [], **document, "annotations": []}
    for key in ("images", "categories", "annotations"):
        items = document.get(key)
        if not isinstance(items, list) or set(map(type, items)) - {dict}:
            raise label_error(f"{path} is not a COCO file: it needs a list of objects at {key!r}.")
    records = list(map(_record, document["annotations"]))
    return _Document(document["categories"], document["images"], records)


def _record(fields: _Item) -> Record:
    known = {name: fields[name] for name in Record.__struct_fields__ if name in fields}
    known["segmentation"] = msgspec.Raw(json.dumps(fields.get("segmentation")).encode())
    if type(box := known.get("bbox")) is list:
        known["bbox"] = tuple(box)
    return Record(**known)


def id_key(value: object) -> object:
    """A key under which the ids 7, 7.0 and "7" are equal."""
    if isinstance(value, (int, float)):
        return value
    text = value.strip() if isinstance(value, str) else None
    return int(text) if text and text.isdecimal() else text


def _rank(category: _Item) -> tuple[bool, Any]:
    key = id_key(category.get("id"))
    return isinstance(key, str), 0 if key is None else key


def _by_id(items: list[_Item], kind: str, path: str) -> dict[object, _Item]:
    found: dict[object, _Item] = {}
    for item in items:
        if (key := id_key(item.get("id"))) is None:
            raise label_error(f"{path}: one of the {kind} has no id: {str(item)[:200]}")
        if found.setdefault(key, item) is not item:
            raise label_error(f"{path}: two {kind} have the id {key!r}. Give each its own.")
    return found


def _name(category: _Item) -> str:
    return tidy(str(category.get("name") or category["id"]))


def _file_name(image: _Item) -> str:
    """An image's name or, as in LVIS, its address, whose last parts are the path."""
    return str(image.get("file_name") or image.get("coco_url") or "").strip()


def _parents(categories: list[_Item]) -> list[int]:
    """The positions of the categories that are another's supercategory, and not their own."""
    above = {str(category.get("supercategory")) for category in categories}
    return [
        position
        for position, category in enumerate(categories)
        if category.get("supercategory") != category.get("name")
        and str(category.get("name")) in above
    ]


def _bad(record: Record, box: Box, path: str) -> BadBox:
    where = f"{path}, annotations[{box.place}]" + f" (id {record.id})" * (record.id is not None)
    problem = f"category_id {record.category_id!r} is not among the categories"
    if box.name:
        problem = f"bbox is {json.dumps(record.bbox)[:80]}, not [x, y, width, height]"
    fields = {"id": record.id, "category_id": record.category_id, "bbox": record.bbox}
    text = json.dumps({key: value for key, value in fields.items() if value is not None})
    return BadBox(f"{where}: {problem}.", text, str(record.category_id), box.corners)
