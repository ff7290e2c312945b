"""`Boxes`: every box that comes out has an area, and a label that is a foreground class."""

import re
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch

from robustload._faults import trace
from robustload._labels.advice import INFER, about_ids
from robustload._labels.arrays import (
    Array,
    InvalidLabel,
    as_array,
    as_numbers,
    is_tv_tensor,
    listing,
)
from robustload._labels.fields import named
from robustload._labels.lookup import Lookup
from robustload._labels.spec import TableSpec
from robustload._labels.summary import Summary
from robustload._labels.table import Table, parse_whole
from robustload._tree import replaced

BACKGROUND = "__background__"

_OF_THE_IMAGE = re.compile(
    r"\b(image|img|im|ori|orig|shape|size|scale|pad|padding|hw|crop|mean|std|metas?|file|path)\b"
)
_OF_A_BOX = re.compile(
    r"\b(b?box(es)?|masks|areas?|(is)?crowd|keypoints|kpts|segmentations?|segments|polygons|scores?"
    r"|labels|class(es)?|cls|categor(y|ies)|ids|instances?|tracks?|difficult(y|ies)?|occlu[a-z]+"
    r"|truncat[a-z]+|ignored?|visib[a-z]+|angles?|attributes|annotations|names|notes|texts)\b"
)


class Boxes(TableSpec):
    """torchvision's detection target: `boxes` as float32 `N×4` xyxy, `labels` as int64 `N`.

    Plain boxes are xyxy in pixels; `tv_tensors.BoundingBoxes` are converted by their format.
    A count `n` means foreground classes: it accepts 1 to `n` (0 to `n - 1` without `background`)
    and shifts nothing. Raw values are numbered from 1 (from 0 without `background`). A box without
    area is dropped with its label, which counts as a repair. So are its rows in the fields that
    `per_box` names or, by default, in those with a usual name, such as `masks` and `area`.
    """

    __module__ = "robustload"

    def __init__(
        self,
        classes: int | Iterable[Any] | Mapping[Any, int],
        *,
        background: bool = True,
        per_box: Iterable[str] | None = None,
    ) -> None:
        if classes is None:
            raise TypeError("Boxes needs its classes: a count, a list or a {raw: id} dict")
        if background and isinstance(classes, list | tuple) and BACKGROUND in classes[:1]:
            classes = classes[1:]
        self._table = Table(classes, first=1 if background else 0)
        if self._table.colours:
            raise TypeError("Boxes takes numbers or names as classes")
        names = [per_box] if isinstance(per_box, str) else per_box
        self._per_box = None if names is None else tuple(names)

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments() | ({} if self._table.first else {"background": False})
        return arguments | ({} if self._per_box is None else {"per_box": self._per_box})

    def _convert(self, label: Any) -> Any:
        fields = named(label)
        if fields is None:
            raise InvalidLabel(
                f"the target is a {type(label).__name__}, not a dict of boxes and labels"
            )
        # torchvision's COCO wrapper gives only the id of an image that has no objects.
        if not fields.keys() <= {"image_id"} and not fields.keys() >= {"boxes", "labels"}:
            raise InvalidLabel(f"the target needs 'boxes' and 'labels', but has {list(fields)}")
        given = fields.get("boxes", ())
        boxes = _corners(given)
        raw = as_array(fields.get("labels", ())).ravel()
        if len(raw) != len(boxes):
            raise InvalidLabel(f"the target has {len(boxes)} box(es) but {len(raw)} label(s)")
        ids, _ = Lookup(self._table)(raw)
        keep = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        changes = {"boxes": torch.from_numpy(boxes[keep]), "labels": torch.from_numpy(ids[keep])}
        if is_tv_tensor(given, "BoundingBoxes"):
            from torchvision.tv_tensors import BoundingBoxFormat, wrap

            changes["boxes"] = wrap(changes["boxes"], like=given, format=BoundingBoxFormat.XYXY)
        if not keep.all():
            for name in self._fields_of_boxes(fields, len(keep)):
                changes[name] = _kept(fields[name], keep)
            trace.repaired(f"{(~keep).sum()} box(es) without area were dropped with their labels")
        return replaced(label, changes)

    def _fields_of_boxes(self, fields: Mapping[Any, Any], count: int) -> list[Any]:
        """The other fields that have a row for each box. Being as long does not prove that."""
        as_long = [
            name
            for name, value in fields.items()
            if (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
            and len(value) == count
            and name not in ("boxes", "labels")
        ]
        if self._per_box is not None:
            return [name for name in as_long if name in self._per_box]
        kinds = {name: _is_per_box(name, fields[name]) for name in as_long}
        known = tuple(name for name in as_long if kinds[name])
        if unclear := tuple(name for name in as_long if kinds[name] is None):
            raise InvalidLabel(
                f"a box without area must be dropped, but {listing(unclear)} may or may not have "
                f"a row for each box. Name the fields that do, as in per_box={known + unclear} or "
                f"per_box={known}"
            )
        return list(known)

    def _advise(self, summary: Summary) -> str:
        table = self._table
        if summary.form != "boxes" or table.holds(summary.values):
            return ""
        if table.mapping is not None:
            return about_ids(self, summary)
        values = set(map(parse_whole, summary.values))
        seen = f"The labels hold {listing(values)}."
        count = len(table.ids)
        if all(value in range(1 - table.first, count + 1 - table.first) for value in values):
            other = self._replace(background=not table.first)
            if not table.first:
                return f"{seen} They look 1-based. If id 0 is the background, use labels={other!r}."
            return (
                f"{seen} They look 0-based, but id 0 is the background. To number them from 1, use "
                f"labels={self._replace(classes=range(count))!r}. For a model without a background "
                f"class, use labels={other!r}."
            )
        return f"{seen} List the raw values in id order, as in Boxes([...]). {INFER}"


def _corners(given: Any) -> Array:
    """The boxes as float32 `N×4` xyxy."""
    boxes = as_numbers(given)
    if not boxes.size:
        return np.zeros((0, 4), np.float32)
    if boxes.shape[-1:] != (4,) or boxes.squeeze().ndim > 2:
        raise InvalidLabel(f"the boxes have shape {boxes.shape}, not N×4")
    boxes = boxes.reshape(-1, 4).astype(np.float64)
    layout = given.format.name if is_tv_tensor(given, "BoundingBoxes") else "XYXY"
    with np.errstate(over="ignore", invalid="ignore"):
        if layout == "CXCYWH":
            boxes[:, :2] -= boxes[:, 2:] / 2
        if layout != "XYXY":
            boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.astype(np.float32)
    if not np.isfinite(boxes).all():
        raise InvalidLabel("a box holds NaN or infinity")
    if (inverted := boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)]).size:
        raise InvalidLabel(
            f"the box {inverted[0].tolist()} ends before it starts. If the last two numbers are "
            "width and height, convert with torchvision.ops.box_convert(boxes, 'xywh', 'xyxy'), "
            "or from 'cxcywh' for YOLO's centres"
        )
    return boxes


def _is_per_box(name: object, value: Any) -> bool | None:
    """Whether a field has a row for each box, as far as its name or its type tells."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]", " ", str(name)).lower()
    if is_tv_tensor(value, "Mask"):
        return bool(value.ndim > 2)
    if _OF_THE_IMAGE.search(words) and "box" not in words:
        return False
    return True if _OF_A_BOX.search(words) else None


def _kept(field: Any, keep: Array) -> Any:
    """A field without the rows of dropped boxes."""
    if isinstance(field, list):
        return list(compress(field, keep))
    if is_tv_tensor(field, "TVTensor"):
        from torchvision.tv_tensors import wrap

        return wrap(field[keep], like=field)
    return field[keep]
