"""imageio's OpenCV plugin, where OpenCV is installed. Its default plugin is only Pillow again."""

from typing import Any

import cv2
import imageio.v3

from robustload._images.formats import bmp, webp
from robustload._images.types import Array, Header


def _read(data: bytes, header: Header) -> Array:
    file: Any = imageio.v3.imopen(data, "r", plugin="opencv")
    with file:
        flags = cv2.IMREAD_UNCHANGED if header.alpha else cv2.IMREAD_COLOR
        pixels: Array = file.read(index=0, flags=flags | cv2.IMREAD_IGNORE_ORIENTATION)
    return pixels


def decode_webp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _read(webp.tidy(data, header), header)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _read(bmp.tidy(data, header, partial), header)
