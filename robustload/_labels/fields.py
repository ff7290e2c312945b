"""Find the label in a sample: by its position, by its key, or in the usual place."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from robustload._faults.types import LabelError

LABEL_KEYS = ("label", "labels", "target", "mask")
WHOLE = ...
"""The key of a label that is the sample itself: a flat record with `boxes` and `labels`."""


def named(record: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, named tuple or dataclass, by name."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record, strict=True))
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return None


def find(sample: Any, key: Hashable, *, boxes: bool = False) -> tuple[Any, Any]:
    """The label's key and the label. `key=None` asks for the usual place.

    With `boxes`, a sample that has `boxes` and `labels` of its own is the label.
    """
    positional = isinstance(sample, tuple | list)
    if key is None and positional:
        key = 1
    if positional and isinstance(key, int):
        if -len(sample) <= key < len(sample):
            return key, sample[key]
        raise _fatal(f"there is no label at position {key}: the sample has {len(sample)} item(s)")
    fields = named(sample)
    if fields is None:
        wanted = "label" if key is None else f"label {key!r}"
        raise _fatal(f"the sample is a {type(sample).__name__}, which has no {wanted}")
    if key is None:
        if boxes and "boxes" in fields and "labels" in fields:
            return WHOLE, sample
        found = [name for name in LABEL_KEYS if name in fields]
        if len(found) != 1:
            raise _fatal(f"the label could be any of the sample's keys {found or list(fields)}")
        key = found[0]
    if key not in fields:
        raise _fatal(f"there is no label {key!r}: the sample's keys are {list(fields)}")
    return key, fields[key]


def _fatal(problem: str) -> LabelError:
    error = LabelError(f"{problem}. Say where the label is with labels={{position or key: spec}}.")
    vars(error)["_fatal"] = True
    return error
