"""Copies of samples, which the user's code can edit without touching the originals."""

import copy
import datetime
import enum
import numbers
import os
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from robustload._faults.event import Incident

_Sample = TypeVar("_Sample")
NO_COPY = object()
_PLAIN = {str, bytes, int, float, bool, type(None)}
_FROZEN = (numbers.Number, np.generic, os.PathLike, enum.Enum, datetime.date, datetime.timedelta)


class _Cloning(TorchFunctionMode):
    """A deep copy of a tensor copies its whole storage, which for a row may be the dataset."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        clone = args[0].clone()
        vars(clone).update(copy.deepcopy(vars(args[0])))
        return clone


def copied(sample: _Sample) -> _Sample:
    """A deep copy. A sample that holds a lock or an open file, say, is copied shallowly."""
    try:
        with _Cloning():
            return copy.deepcopy(sample)
    except Exception:
        return copy.copy(sample) if isinstance(sample, dict | list) else sample


def plain_copy(sample: Any) -> Any:
    """A deep copy that is cheap enough to take of every sample, and leaves the sample as it is.
    `NO_COPY` if it holds more than containers, plain values, arrays and loaded images."""
    try:
        return _plain_copy(sample)
    except TypeError:
        return NO_COPY


def _plain_copy(part: Any) -> Any:
    kind = type(part)
    if kind in _PLAIN:
        return part
    if kind is dict:
        return {key: _plain_copy(value) for key, value in part.items()}
    if kind is list or kind is tuple:
        return kind(part if _PLAIN.issuperset(map(type, part)) else map(_plain_copy, part))
    if isinstance(part, torch.Tensor):
        return part.clone()
    if isinstance(part, np.ndarray) and not part.dtype.hasobject:
        return part.copy("K")
    if isinstance(part, Image.Image) and not getattr(part, "tile", None):
        twin = object.__new__(kind)  # `copy()` alone would lose the format and the file's name
        vars(twin).update(vars(part) | vars(part.copy()) | {"_exif": None})
        return twin
    if isinstance(part, _FROZEN) or kind is Incident:
        return part
    raise TypeError
