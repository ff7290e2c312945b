"""COCO: one JSON file that lists images, categories and annotations.

An annotation that cannot be read costs the image that it belongs to. Crowd regions are not
objects, and are left out.
"""

import gc
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from robustload._datasets.annotations.coco_boxes import OutlineSampler, Record, as_corners
from robustload._datasets.annotations.documents import parse_json
from robustload._datasets.annotations.geometry import around_turned, is_turned
from robustload._datasets.annotations.model import (
    MOST_UNREAD,
    TURNED,
    Annotations,
    BadBox,
    Parsed,
    as_number,
    find_images,
)
from robustload._datasets.files import PathArray
from robustload._datasets.notices import Casualties, notice, some
from robustload._tables import TextDecoder, label_error, tidy


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep the garbage collector from searching millions of new JSON objects for cycles."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def read(root: str, path: str, decode: TextDecoder) -> Annotations:
    images, categories, records = _load(path, decode)
    categories.sort(key=lambda category: _rank(category.get("id")))
    owners = _positions(records, "image_id", images, "images", path)
    codes = _positions(records, "category_id", categories, "categories", path)
    boxes = _boxes([record.get("bbox") for record in records])

    crowd = np.array([record.get("iscrowd") in (1, "1", "true") for record in records], bool)
    usable = (codes >= 0) & (np.abs(boxes) < 1e30).all(1)
    orphans = [records[place].get("image_id") for place in np.flatnonzero(owners < 0).tolist()]
    unknown = list(dict.fromkeys(map(id_key, orphans)))
    if records and len(orphans) == len(records):
        raise label_error(
            f"{path}: no annotation has the image_id of a listed image: {some(unknown)}."
        )
    left_out = Casualties(
        len(unknown),
        len(unknown) + len(images),
        f"{path}: {len(orphans)} annotation(s) are left out, for unknown image_id {some(unknown)}",
        itemized=False,
    )
    if crowd.any():
        notice(f"{path}: {crowd.sum()} crowd region(s) are left out")

    places = np.flatnonzero((owners >= 0) & usable & ~crowd)
    places = places[np.argsort(owners[places], kind="stable")]
    boxes = as_corners(boxes, records, path)
    marks = _turn(records, boxes)
    problems, bad = [""] * len(images), defaultdict[int, list[BadBox]](list)
    for place in np.flatnonzero((owners >= 0) & ~usable & ~crowd).tolist():
        owner, box = int(owners[place]), _bad(records[place], codes[place] >= 0, path, place)
        problems[owner] = problems[owner] or box.problem
        if len(bad) < MOST_UNREAD:
            drawable = (np.abs(boxes[place]) < 1e30).all()
            bad[owner].append(box._replace(corners=boxes[place].tolist()) if drawable else box)
    names = [_file_name(image) for image in images]
    sizes = [[as_number(image.get("height")), as_number(image.get("width"))] for image in images]
    return Annotations(
        format="coco",
        finder=find_images(names, root, path),
        images=PathArray(names),
        sources=path,
        problems=PathArray(problems),
        sizes=np.array(sizes, np.float32),
        starts=np.searchsorted(owners[places], np.arange(len(images) + 1)),
        boxes=boxes[places].astype(np.float32),
        codes=codes[places],
        places=places,
        names=list(map(_name, categories)),
        ids=[category["id"] for category in categories],
        image_ids=np.array([image["id"] for image in images]),
        marks=marks[places],
        parents=_parents(categories),
        casualties=(left_out,),
        unread={owner: Parsed([], bad=own) for owner, own in bad.items()},
    )


class _Categories(msgspec.Struct):
    categories: list[Record]


def category_names(path: str) -> list[str] | None:
    """The names that `read` gives, many times sooner. `None` for any but a plain UTF-8 file."""
    with suppress(OSError, ValueError, KeyError, RecursionError):
        found = msgspec.json.decode(Path(path).read_bytes(), type=_Categories).categories
        return list(map(_name, sorted(found, key=lambda category: _rank(category.get("id")))))
    return None


def _name(category: Record) -> str:
    return tidy(str(category.get("name") or category["id"]))


def _load(path: str, decode: TextDecoder) -> list[list[Record]]:
    """The images, the categories and the annotations."""
    document = parse_json(decode(Path(path).read_bytes(), path), path, OutlineSampler().keep_some)
    if not isinstance(document, dict):
        document = {}
    if "shapes" in document and "images" not in document:
        raise label_error(f"{path} is one labelme file. Give the folder of annotation files.")
    if document.get("annotations") is None:  # A test split has only its images.
        document = {"categories": [], **document, "annotations": []}
    lists = []
    for key in ("images", "categories", "annotations"):
        items = document.get(key)
        if not isinstance(items, list) or set(map(type, items)) - {dict}:
            raise label_error(f"{path} is not a COCO file: it needs a list of objects at {key!r}.")
        lists.append(items)
    return lists


def _turn(records: list[Record], boxes: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Put upright boxes around the rotated ones, in place, and return each box's mark.

    CVAT stores such a box as it was before the rotation, and the angle among its attributes.
    """
    marks = np.zeros(len(records), np.uint8)
    for place in [place for place, record in enumerate(records) if "attributes" in record]:
        attributes = records[place]["attributes"]
        if type(attributes) is dict and (rotation := attributes.get("rotation")):
            corners, degrees = boxes[place].tolist(), as_number(rotation)
            if is_turned(corners, degrees):
                boxes[place], marks[place] = around_turned(corners, degrees), TURNED
    return marks


def _parents(categories: list[Record]) -> tuple[int, ...]:
    """The positions of the categories that are another's supercategory, and not their own."""
    above = {str(category.get("supercategory")) for category in categories}
    return tuple(
        position
        for position, category in enumerate(categories)
        if category.get("supercategory") != category.get("name")
        and str(category.get("name")) in above
    )


def id_key(value: object) -> object:
    """A key under which the ids 7, 7.0 and "7" are equal."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value.strip()
    return value if isinstance(value, int | float) else None


def _rank(value: object) -> tuple[bool, Any]:
    key = id_key(value)
    return isinstance(key, str), key or ("" if isinstance(key, str) else 0)


def _positions(
    records: list[Record], key: str, items: list[Record], kind: str, path: str
) -> NDArray[np.int64]:
    """The position in `items` of the one that each record refers to, or -1."""
    known: dict[object, int] = {}
    for position, item in enumerate(items):
        if (identity := id_key(item.get("id"))) is None:
            raise label_error(f"{path}: one of the {kind} has no id: {str(item)[:200]}")
        if known.setdefault(identity, position) != position:
            raise label_error(f"{path}: two {kind} have the id {identity!r}. Give each its own.")
    ids = [record.get(key) for record in records]
    if set(map(type, ids)) != {int}:
        ids = list(map(id_key, ids))
    return np.array([known.get(identity, -1) for identity in ids], np.int64)


def _boxes(values: list[Any]) -> NDArray[np.float64]:
    """Left, top, width and height, with NaN for whatever is not four numbers."""
    values = [box if type(box) is list and len(box) == 4 else [np.nan] * 4 for box in values]
    try:
        flat = np.fromiter(chain.from_iterable(values), np.float64, 4 * len(values))
    except (TypeError, ValueError, OverflowError):
        flat = np.fromiter(map(as_number, chain.from_iterable(values)), np.float64)
    return flat.reshape(-1, 4)


def _file_name(image: Record) -> str:
    """An image's name or, as in LVIS, its address, whose last parts are the path."""
    return str(image.get("file_name") or image.get("coco_url") or "").strip()


def _bad(record: Record, has_category: bool, path: str, place: int) -> BadBox:
    where = f"{path}, annotations[{place}]" + (f" (id {record['id']})" if "id" in record else "")
    category = record.get("category_id")
    problem = f"category_id {category!r} is not among the categories"
    if has_category:
        problem = f"bbox is {str(record.get('bbox'))[:80]}, not [x, y, width, height]"
    shown = {key: record[key] for key in ("id", "category_id", "bbox") if key in record}
    return BadBox(f"{where}: {problem}.", json.dumps(shown), str(category))
