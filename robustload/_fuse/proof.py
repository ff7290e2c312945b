"""Prove the compiled kernel against the installed Pillow, on noise, before it is used."""

from collections.abc import Callable
from hashlib import shake_128
from itertools import product

import PIL
from PIL import Image

from robustload._fuse.machine_code import NoKernel
from robustload._fuse.pixels import RADIUS, Axis, Kernel, find_rows

_ORDERS: tuple[Callable[[int, int, int, int], bool], ...] = (
    lambda w, h, new_w, new_h: h - new_h > max(2 * (w - new_w), 0),  # Pillow 13
    lambda w, h, new_w, new_h: h > 100 * w and new_h < h,  # 12.2 and 12.3
    lambda w, h, new_w, new_h: False,
)
"""When Pillow resizes vertically first. The order matters, since each pass rounds its result."""
_SIZES = (
    (40, 53, 33, 39),
    (40, 54, 33, 39),
    (8, 800, 9, 70),
    (8, 801, 9, 70),
    (8, 801, 9, 802),
    (33, 20, 70, 19),
    (33, 20, 70, 45),
    (170, 40, 32, 7),
    (64, 64, 32, 32),
    (45, 9, 45, 30),
)
"""Old and new widths and heights, with some on each side of every bound in `_ORDERS`."""


def proven(run: Callable[[int, bytes], object]) -> Kernel:
    if (rows_at := find_rows()) is None:
        raise NoKernel(f"it does not know how Pillow {PIL.__version__} holds an image")
    cases, noise = [], shake_128().digest(3 * 8 * 1024)
    wide = [size for size in _SIZES if size[0] >= 32]
    for mode, sizes in (("RGB", _SIZES), ("L", wide)):
        for (w, h, *new), resample in product(sizes, RADIUS):
            image = Image.frombytes(mode, (w, h), noise)
            x, y = (Axis(range(old), n, range(n)) for old, n in zip((w, h), new, strict=True))
            cases.append((image, x, y, resample, _memory(image.resize(new, resample))))
    for order in _ORDERS:
        kernel = Kernel(run, rows_at, order)
        if all(
            _memory(image._new(kernel.resized(image.im, x, y, resample))) == expected
            for image, x, y, resample, expected in cases
        ):
            return kernel
    raise NoKernel(f"its resize differs from that of Pillow {PIL.__version__}")


def _memory(image: Image.Image) -> bytes:
    return image.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode)
