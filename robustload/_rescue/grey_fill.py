"""Count a JPEG whose missing pixels OpenCV has filled with grey. The pixels are left as they are.

libjpeg fills from the damage to the last pixel, which EXIF rotation can put in any corner. So a
read costs a look at four pixels, and the file is opened again only if a corner is grey.
"""

from typing import Any

from robustload._faults import trace
from robustload._faults.types import DecodeError

_FILLS = frozenset({128, 64, 65})
"""The level of a block without data: in grey or RGB, and after conversion from YCCK or CMYK."""

_EAGER = 1 << 16
"""Bytes of a file that are read before it is known to be a JPEG."""

_SMALLEST = 8
"""libjpeg's greatest reduction. All of the coded data is still read."""


def has_grey_corner(image: Any) -> bool:
    """A quick test of what OpenCV returned, which nearly every sound image fails."""
    try:
        item, row = image.item, image.size // len(image)
        return (
            item(-1) in _FILLS
            or item(0) in _FILLS
            or item(row - 1) in _FILLS
            or item(-row) in _FILLS
        )
    except (AttributeError, IndexError, ZeroDivisionError):  # None, a UMat or an empty array
        return False


def report(image: Any, source: Any, path: str | None) -> None:
    """Count a repair if the decoder chain confirms that this JPEG lacks pixels."""
    ends = slice(None, 2), slice(-2, None)
    corners = [_is_fill(image[rows, columns]) for rows in ends for columns in ends]
    if not any(corners):
        return
    from robustload._images import chain, sniff
    from robustload._images.formats import jpeg
    from robustload._images.source import load

    try:
        data, _ = load(source.reshape(-1) if hasattr(source, "reshape") else source, _EAGER)
        if sniff.identify(data) != "JPEG":
            return
        padded = all(corners) and not _is_fill(image[len(image) // 2])
        if padded and data[-2:] == jpeg.END:  # A set of letterboxed images is not decoded twice.
            return
        chain.run(*chain.admit(data, path, None), shrink=_SMALLEST)
    except DecodeError as error:
        if (cause := error._cause) in ("truncated", "damaged"):
            message = f"this JPEG is {cause}, and OpenCV filled the missing pixels with grey"
            trace.repaired(f"{message}. Copy or download it again", path, "error", cause)
    except (OSError, TypeError):  # The source cannot be read a second time, so nothing is known.
        return


def _is_fill(pixels: Any) -> bool:
    levels = set(pixels.tobytes())
    return len(levels) == 1 and levels <= _FILLS
