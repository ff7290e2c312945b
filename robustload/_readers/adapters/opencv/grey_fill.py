"""Find a JPEG whose missing pixels OpenCV has made up. It gives no error for one.

libjpeg fills with grey from the damage to the next restart marker, or else to the last pixel, which
EXIF rotation can put in any corner. A progressive file that is cut off only comes out blurred.
Quick tests pick the suspects, and the decoder chain judges them.
"""

from typing import Any

from robustload._images.types import Array
from robustload._readers.stored import problem_with

_FILLS = frozenset({128, 64, 65})
"""The level of a block without data: in grey or RGB, and after conversion from YCCK or CMYK."""
_BLOCK = 8
_START, _SCAN, _END, _RESTARTS = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9", b"\xff\xdd\x00\x04"


def is_whole(data: bytes) -> bool:
    """Whether these bytes are a JPEG that ends as it should."""
    return data.startswith(_START) and data.endswith(_END)


def check(image: Any, source: Any, path: str | None) -> None:
    """Raise `DecodeError` if `image` is what OpenCV made of a JPEG that lacks pixels. A `source`
    that is a path is opened only if a corner of the image is grey."""
    if getattr(image, "dtype", None) != "uint8" or not image.size:  # None, or a UMat
        return
    if type(source) is bytes:
        suspect = source.startswith(_START) and _is_suspect(image, source)
    else:
        suspect = bool(_grey_corners(image))
    if suspect and (error := problem_with(source, path, only="JPEG")) and error._damaged:
        error.add_note("OpenCV would make up the missing pixels. rescue=False lets it.")
        raise error


def _is_suspect(image: Array, data: bytes) -> bool:
    if not data.endswith(_END) and data.rfind(_END) < data.rfind(_SCAN):  # not a camera's trailer
        return True
    corners = _grey_corners(image)
    if corners == 4 and not _is_fill(image[len(image) // 2]):
        return False  # A set of letterboxed images is not decoded twice.
    if corners:
        return True
    # The interval is stated just before the first scan. A thumbnail's scan may come earlier.
    run = b"\x80" * (_BLOCK * image[0, 0].size)
    return data.find(_RESTARTS, 0, 1 << 17) > 0 and run in image[_BLOCK // 2 :: _BLOCK].tobytes()


def _grey_corners(image: Array) -> int:
    item, row = image.item, image.size // len(image)
    if _FILLS.isdisjoint((item(0), item(row - 1), item(-row), item(-1))):
        return 0
    ends = slice(None, 2), slice(-2, None)
    return sum(_is_fill(image[rows, columns]) for rows in ends for columns in ends)


def _is_fill(pixels: Array) -> bool:
    levels = set(pixels.tobytes())
    return len(levels) == 1 and levels <= _FILLS
