"""Turn whatever a dataset returns as a label into a numpy array, without changing a value.

The arrays may share memory with the dataset's objects, so nothing ever writes to them.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]

_MOST_UNKNOWN = 256


class InvalidLabel(Exception):
    """What is wrong with one label. The spec adds the diagnosis and raises a `LabelError`."""

    def __init__(self, problem: str, unknown: Iterable[Hashable] = ()) -> None:
        super().__init__(problem)
        self.unknown = tuple(unknown)[:_MOST_UNKNOWN]


def plain(value: Any) -> Any:
    """A raw value as a Python int, float, str or tuple, so that equal values look alike."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def as_array(label: Any) -> Array:
    """The label as an array of booleans, numbers or text. `None` and masked cells are NaN."""
    array: Array
    try:
        if isinstance(label, torch.Tensor):
            if label.dtype is torch.bfloat16:
                label = label.float()
            array = label.numpy(force=True)
        elif isinstance(label, np.ma.MaskedArray):
            array = np.ma.filled(label.astype(np.float64), np.nan)
        else:
            array = np.asarray(label)
        if array.dtype.kind in "OS":
            cells = [np.nan if cell is None else plain(cell) for cell in array.flat]
            text = any(isinstance(cell, str) for cell in cells)
            array = np.array(cells, dtype=str if text else np.float64).reshape(array.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidLabel(
            f"the label is a {type(label).__name__} that is no array: {error}"
        ) from None
    if array.dtype.kind not in "biufU":
        raise InvalidLabel(f"the label has dtype {array.dtype}, which holds no real numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_numbers(label: Any) -> Array:
    """The label as an array of booleans or numbers. Text is parsed, and a blank is NaN."""
    array = as_array(label)
    if array.dtype.kind != "U":
        return array
    try:
        return np.array([float(cell.strip() or "nan") for cell in array.flat]).reshape(array.shape)
    except ValueError:
        raise InvalidLabel(f"the label holds text, not numbers: {listing(array.flat)}") from None


def as_planes(label: Any) -> Array:
    """A mask as `H×W`, or as `C×H×W` where its channels differ. Opaque alpha is dropped."""
    array = as_numbers(label)
    while array.ndim > 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and array.size:
        return array
    if array.ndim != 3 or not array.size:
        raise InvalidLabel(f"the mask has shape {array.shape}, not H×W")
    first, _, last = array.shape
    if isinstance(label, Image.Image) or _channels_last(first, last, torch.is_tensor(label)):
        array = np.moveaxis(array, -1, 0)
    opaque = 1 if array.dtype.kind == "f" else 255
    if len(array) in (2, 4) and (array[-1] == opaque).all() and not is_one_hot(array):
        array = array[:-1]
    # A sparse grid of pixels is enough to show that most colour masks are not grey.
    grey = len(array) == 3 and all((p[1:] == p[0]).all() for p in (array[:, ::16, ::16], array))
    return array[0] if grey or len(array) == 1 else array


def _channels_last(first: int, last: int, tensor: bool) -> bool:
    if 1 in (first, last):
        return first != 1
    if (first == 3) != (last == 3):
        return last == 3
    return not tensor and last <= first


def is_one_hot(array: Array) -> bool:
    """Whether there is exactly one 1 along the first axis, and zeros otherwise."""
    if array.ndim == 0 or len(array) < 2 or array.dtype.kind == "U":
        return False
    ones = array == 1
    return bool((ones.sum(axis=0) == 1).all() and (ones | (array == 0)).all())


def is_tv_tensor(value: object, name: str) -> bool:
    """Whether `value` is torchvision's `tv_tensors.<name>`, without importing torchvision."""
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and isinstance(value, getattr(module, name))


def in_order(values: Iterable[Any]) -> list[Any]:
    """Raw values sorted, those of one kind together."""
    return sorted(values, key=lambda v: (isinstance(v, str), isinstance(v, tuple), v))


def listing(values: Iterable[Any] | Mapping[Any, Any], most: int = 40) -> str:
    """Raw values for a message, with the middle of a long list left out."""
    ordered = in_order(set(map(plain, values)))
    shown = [f"{v:.6g}" if isinstance(v, float) else repr(v) for v in ordered]
    if len(shown) <= most:
        return ", ".join(shown)
    return f"{', '.join(shown[:8])}, ..., {', '.join(shown[-3:])} ({len(shown)} values)"
