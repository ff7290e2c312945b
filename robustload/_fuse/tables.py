"""Steps that turn each 8-bit value into another, such as `ToTensor` and `Normalize`, as one table.

The steps themselves make the table, from an image that has all 256 values in each channel. They
also run on the first sample of each shape, which shows the result's type and strides.
"""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from robustload._fuse.lazy_image import LazyImage, is_plain, real
from robustload._fuse.route import route

_MOST_PLANS = 1024


class _Plan(NamedTuple):
    table: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: type[torch.Tensor]


_plans: dict[Hashable, _Plan | None] = {}
_tables: dict[Hashable, torch.Tensor | None] = {}


def apply(steps: Sequence[Any], settings: Hashable, value: Any) -> Any:
    """What the steps give for a value. `settings` differs for steps that do something else."""
    if is_plain(value):
        value = LazyImage(value)
    if route.is_off or (form := _form(value)) is None:
        return _ordinary(steps, value)
    key = settings, torch.get_default_dtype(), form
    if (plan := _plans.get(key)) is None:
        result = _ordinary(steps, value)
        if key not in _plans and len(_plans) < _MOST_PLANS:
            _plans[key] = _learn(steps, (*key[:2], *form[:2]), value, result)
        return result
    if type(value) is LazyImage and not value.is_sound():
        return _ordinary(steps, value)
    out = torch.empty_strided(plan.shape, plan.strides, dtype=plan.table.dtype, device="cpu")
    _look_up(value, plan.table, out)
    if plan.kind is not torch.Tensor:
        out = out.as_subclass(plan.kind)
    return route.checked(id(plan.table), out, partial(_ordinary, steps, value))


def _ordinary(steps: Sequence[Any], value: Any) -> Any:
    value = real(value)
    for step in steps:
        value = step(value)
    return value


def _form(value: Any) -> tuple[Any, ...] | None:
    """An 8-bit image's kind, its channels, and all else that the result's layout depends on."""
    kind = type(value)
    if kind is LazyImage:
        return value.mode, len(value.mode), value.size
    if route.kernel is None:
        return None
    if kind is np.ndarray:
        usual = value.dtype == np.uint8 and value.ndim == 3 and value.flags.writeable
        return (kind, value.shape[2], value.shape, value.strides) if usual else None
    if _is_plain_tensor(value) and value.dtype is torch.uint8 and value.ndim == 3:
        return kind, value.shape[0], value.shape, value.stride()
    return None


def _is_plain_tensor(value: Any) -> bool:
    images = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)
    if type(value) not in (torch.Tensor, images):
        return False
    is_traced = torch._C._is_tracing() or not torch._C._has_storage(value)  # as under `vmap`
    return not is_traced and value.is_cpu and value.layout is torch.strided and not value.is_nested


def _learn(steps: Sequence[Any], key: tuple[Any, ...], value: Any, result: Any) -> _Plan | None:
    *_, kind, channels = key
    if isinstance(kind, str):
        shape = (channels, *value.size[::-1])
    else:
        shape = (channels, *value.shape[:2]) if kind is np.ndarray else tuple(value.shape)
    if not (_is_plain_tensor(result) and result.shape == shape and 0 < channels <= 4):
        return None
    if not isinstance(kind, str) and result.dtype is torch.uint8:
        return None  # it may share the input's memory
    if key not in _tables:
        _tables[key] = _tabulate(steps, kind, channels)
    table = _tables[key]
    return None if table is None else _Plan(table, shape, result.stride(), type(result))


def _tabulate(steps: Sequence[Any], kind: Any, channels: int) -> torch.Tensor | None:
    value: Any = np.arange(256, dtype=np.uint8).repeat(channels).reshape(16, 16, channels)
    if isinstance(kind, str):
        value = Image.frombytes(kind, (16, 16), value.tobytes())
    elif kind is not np.ndarray:
        value = torch.from_numpy(value).permute(2, 0, 1).as_subclass(kind)
    was_float = False
    for step in steps:
        is_float = isinstance(value := step(value), torch.Tensor) and value.is_floating_point()
        if was_float and not is_float:
            return None  # what a float out of range becomes depends on its place in a vector
        was_float = is_float
    table: torch.Tensor = value.as_subclass(torch.Tensor).reshape(channels, 256).contiguous()
    return table if table.element_size() <= 8 else None


def _look_up(value: Any, table: torch.Tensor, out: torch.Tensor) -> None:
    if route.kernel is None:
        _look_up_by_numpy(value.real(), table, out)
    elif type(value) is LazyImage:
        if value.resizing:
            value.real()
        route.kernel.look_up_image(value.core(), value.x, value.y, table, out)
    elif type(value) is np.ndarray:
        down, across, channel = value.strides
        route.kernel.look_up(0, value.ctypes.data, (channel, down, across), table, out)
    else:
        route.kernel.look_up(0, value.data_ptr(), value.stride(), table, out)


def _look_up_by_numpy(image: Image.Image, table: torch.Tensor, out: torch.Tensor) -> None:
    for band, values, plane in zip(image.getbands(), _bits(table), _bits(out), strict=True):
        pixels = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(plane.shape)
        values.take(pixels, out=plane, mode="wrap")


def _bits(tensor: torch.Tensor) -> Any:
    """A dense tensor as unsigned integers. `Tensor.numpy` would forbid it to be resized."""
    memory, size = (ctypes.c_char * 2**40).from_address(tensor.data_ptr()), tensor.element_size()
    strides = [size * stride for stride in tensor.stride()]
    return np.ndarray(tensor.shape, f"u{size}", memoryview(memory), strides=strides)
