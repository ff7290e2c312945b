"""Call the compiled kernel on the memory of Pillow's images and of tensors, without a copy."""

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

RADIUS = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2}
"""The filters that the kernel has."""
_PIXEL = {"L": 1, "P": 1, "RGB": 4}
"""Bytes of a pixel in Pillow's memory."""
_VECTOR = 32
_LONGEST = 2**24
"""Pillow holds a side's length in a float."""
_RESIZE, _LOOK_UP = struct.Struct("22q"), struct.Struct("14q")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Axis(NamedTuple):
    """What crops, flips and one resize do to the columns, or to the rows, of an image."""

    source: range
    """The lines that go into the resize."""
    resized: int
    """How many it makes of them."""
    kept: range
    """The lines of those that are the result."""


class Kernel(NamedTuple):
    """The compiled code, with what it must know of the installed Pillow."""

    run: Callable[[int, bytes], object]
    rows_at: int
    """Where a Pillow image has the address of its list of rows."""
    vertical_first: Callable[[int, int, int, int], bool]
    """From the old and the new width and height, whether Pillow resizes vertically first."""

    def rows(self, core: Any) -> int:
        field = _capsule_pointer(core.ptr, b"Pillow Imaging") + self.rows_at
        return ctypes.c_int64.from_address(field).value

    def resized(self, core: Any, x: Axis, y: Axis, resample: Any) -> Any:
        """A new core for that of an L or RGB image, or `None` where the kernel does not serve."""
        pixel, radius = _PIXEL[core.mode], RADIUS.get(resample)
        old, new = (len(x.source), len(y.source)), (len(x.kept), len(y.kept))
        narrow = min(core.size[0], new[0]) * pixel < _VECTOR
        if radius is None or narrow or max(*old, x.resized, y.resized) >= _LONGEST:
            return None
        x_pitch = 4 * (3 + 2 * math.ceil(radius * max(old[0] / x.resized, 1)))
        y_pitch = 4 * (3 + 2 * math.ceil(radius * max(old[1] / y.resized, 1)))
        vertical_first = self.vertical_first(*old, x.resized, y.resized)
        columns, rows = (old[0] + _VECTOR, new[1]) if vertical_first else (new[0], old[1])
        taps, between = new[0] * x_pitch + new[1] * y_pitch, rows * (8 + columns * pixel)
        strips = (old[0] + _VECTOR + new[0]) * (8 + _VECTOR)
        scratch = np.empty(taps + between + 64 + strips, np.uint8)
        out = Image.core.new(core.mode, new)  # type: ignore[attr-defined]
        images = self.rows(core), self.rows(out), pixel, radius, vertical_first
        memory = scratch.ctypes.data, x_pitch, y_pitch
        self.run(0, _RESIZE.pack(*images, *memory, *_numbers(x), *_numbers(y)))
        return out

    def look_up_image(self, core: Any, x: range, y: range, table: Any, out: torch.Tensor) -> None:
        """Fill `out` from some columns and rows of an image. `table` has 256 values a channel."""
        pixel = _PIXEL[core.mode]
        rows = self.rows(core) + 8 * y.start
        self.look_up(rows, x.start * pixel, (1, y.step, x.step * pixel), table, out)

    def look_up(self, rows: int, origin: int, strides: Any, table: Any, out: torch.Tensor) -> None:
        """With `rows` as 0, `origin` is the address of the first byte of a strided array."""
        memory = out.element_size(), rows, origin, table.data_ptr(), out.data_ptr()
        self.run(1, _LOOK_UP.pack(*memory, *out.shape, *strides, *out.stride()))


def _numbers(axis: Axis) -> tuple[int, ...]:
    source, resized, kept = axis
    return source.start, source.step, len(source), resized, kept.start, kept.step, len(kept)


def find_rows() -> int | None:
    """`Kernel.rows_at`. Pillow hands out its `struct ImagingMemoryInstance` for C extensions, but
    has changed the fields before `xsize`. The others are recognised by their values."""
    core = Image.new("RGB", (1234, 3)).im
    head = ctypes.string_at(_capsule_pointer(core.ptr, b"Pillow Imaging"), 112)
    if (size_at := head.find(struct.pack("2i", 1234, 3), 0, 40)) < 0:
        return None
    palette_at = (size_at + 15) // 8 * 8
    _, rows_8, rows_32, rows, _, _, *sizes = struct.unpack_from("6q2i", head, palette_at)
    known = rows_8 == 0 and rows == rows_32 != 0 and sizes == [4, 4 * 1234]
    return palette_at + 24 if known and ctypes.sizeof(ctypes.c_void_p) == 8 else None
