"""Each kind of decoded image as plain values and raw bytes, and back. Nothing is pickled.

What comes back has memory of its own, and the type, shape and strides of what went in.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from robustload._cache.store import LARGEST

Packed = tuple[Any, bytes | memoryview]
Blank = tuple[memoryview, Callable[[], Any]]


class Form(NamedTuple):
    pack: Callable[[Any], Packed | None]
    """Gives a description that JSON can hold, and the payload; or `None` for a value that would
    not come back the same."""
    blank: Callable[[Any], Blank]
    """From a description: a buffer for the payload, and a call that gives the value afterwards."""
    again: Callable[[bytes | memoryview], Any] | None = None
    """With `PIXELS` or `IMAGE`: decodes a file's bytes later. A read may then give a `Deferred`."""


def _pack_array(array: Any) -> Packed | None:
    plain = type(array) is np.ndarray and array.dtype.kind in "buif"
    if not (plain and array.size):
        return None
    stored = array if array.flags.c_contiguous else array.transpose(np.argsort(array.strides)[::-1])
    if not stored.flags.c_contiguous:
        return None
    return [array.dtype.str, array.shape, array.strides, array.flags.writeable], _bytes_in(stored)


def _blank_array(description: Any) -> Blank:
    dtype, shape, strides, writeable = description
    if np.dtype(dtype).kind not in "buif":
        raise ValueError(dtype)
    array = np.empty(shape, dtype)
    buffer = _bytes_in(array)
    # Even the stride of a side of 1 matters, since torch chooses its kernels by it.
    if array.strides != tuple(strides):
        array = np.ndarray(shape, dtype, array, strides=strides)
    array.flags.writeable = writeable
    return buffer, lambda: array


def _bytes_in(array: Any) -> memoryview:
    buffer: memoryview = array.reshape(-1).view(np.uint8).data
    return buffer


_TENSOR_TYPES = (torch.uint8, torch.uint16)
_ANY_MEMORY = ctypes.c_ubyte * LARGEST


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a dense CPU tensor, which the caller must keep alive. `Tensor.numpy` would
    forbid the tensor to be resized from then on."""
    return memoryview(_ANY_MEMORY.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def bytes_in(source: Any) -> bytes | memoryview | None:
    """Without a copy, the content of bytes or of a plain 1-D uint8 tensor or array."""
    if type(source) is torch.Tensor:
        return tensor_bytes(source) if source.is_contiguous() and source.nbytes <= LARGEST else None
    if type(source) is np.ndarray:
        return source.data if source.flags.c_contiguous else None
    return source if type(source) is bytes else None


def tensor_of(data: bytes | memoryview) -> torch.Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    tensor_bytes(tensor)[:] = data
    return tensor


def _pack_tensor(tensor: Any) -> Packed | None:
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype in _TENSOR_TYPES
    if not (plain and _is_dense(tensor)):
        return None
    return [_TENSOR_TYPES.index(tensor.dtype), tensor.shape, tensor.stride()], tensor_bytes(tensor)


def _blank_tensor(description: Any) -> Blank:
    kind, shape, strides = description
    tensor = torch.empty_strided(shape, strides, dtype=_TENSOR_TYPES[kind], device="cpu")
    if not _is_dense(tensor):
        raise ValueError(strides)
    return tensor_bytes(tensor), lambda: tensor


def _is_dense(tensor: torch.Tensor) -> bool:
    return 0 < tensor.nbytes == tensor.untyped_storage().nbytes() <= LARGEST


def _mapped(mode: str, size: tuple[int, int]) -> tuple[Any, memoryview]:
    """This is Pillow's own layout, with four bytes for a pixel of several bands, so neither a read
    nor a write needs a pass over the pixels."""
    stride = size[0] * (1 if mode in ("L", "P") else 2 if mode.startswith("I;16") else 4)
    buffer = np.empty(stride * size[1], np.uint8).data
    core = sys.modules["PIL.Image"].core
    return core.map_buffer(buffer, size, "raw", 0, (mode, stride, 1)), buffer


def _pack_pixels(core: Any) -> Packed:
    """Pillow holds a byte for each pixel of the mode "1", but will not map such an image."""
    source = core.convert("L") if core.mode == "1" else core
    copy, buffer = _mapped(source.mode, core.size)
    copy.paste(source, (0, 0, *core.size))
    return [core.mode, *core.size], buffer


def _blank_pixels(description: Any) -> Blank:
    mode, width, height = description
    core, buffer = _mapped("L" if mode == "1" else mode, (width, height))
    if mode == "1":
        return buffer, lambda: core.convert("1", False)  # without dithering
    # Earlier versions of Pillow crash when an image on a buffer is exported to Arrow.
    is_safe = int(sys.modules["PIL"].__version__.partition(".")[0]) >= 13
    return buffer, (lambda: core) if is_safe else core.copy


def _pack_image(image: Any) -> Packed:
    description, payload = _pack_pixels(image.im)
    return [description, image.info.get("exif", b"").hex()], payload


def _blank_image(description: Any) -> Blank:
    buffer, pixels = _blank_pixels(description[0])
    return buffer, lambda: image_of(pixels(), bytes.fromhex(description[1]))


def image_of(core: Any, exif: bytes) -> Any:
    image = sys.modules["PIL.Image"].Image()._new(core)
    if exif:
        image.info["exif"] = exif
    return image


def _pack_record(record: Any) -> Packed | None:
    return None if record is None else ([len(record[0]), *record[1:]], record[0])


def _blank_record(description: Any) -> Blank:
    data = bytearray(description[0])
    return memoryview(data), lambda: (bytes(data), *description[1:])


ARRAY = Form(_pack_array, _blank_array)
TENSOR = Form(_pack_tensor, _blank_tensor)
PIXELS = Form(_pack_pixels, _blank_pixels)
"""The `im` of a Pillow image, without any palette."""
IMAGE = Form(_pack_image, _blank_image)
"""A Pillow image that has no palette, and no metadata but EXIF."""
RECORD = Form(_pack_record, _blank_record)
"""A tuple of bytes and then numbers."""
