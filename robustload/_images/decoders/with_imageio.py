"""imageio's OpenCV plugin, where OpenCV is installed. Its default plugin is only Pillow again."""

import cv2
import imageio.v3

from robustload._images.formats import webp
from robustload._images.types import Array, Header


def _read(data: bytes, header: Header) -> Array:
    with imageio.v3.imopen(data, "r", plugin="opencv") as file:
        flags = cv2.IMREAD_UNCHANGED if header.alpha else cv2.IMREAD_COLOR
        return file.read(index=0, flags=flags | cv2.IMREAD_IGNORE_ORIENTATION)


def decode_webp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _read(webp.tidy(data, header), header)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _read(data.ljust(header.extent + 3, b"\0"), header)
