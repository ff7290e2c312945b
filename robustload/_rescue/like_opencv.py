"""What `cv2.imread` gives for a stored image: H×W or H×W×C, blue first."""

import cv2
import numpy as np

from robustload._images import color, depth
from robustload._images.types import Array
from robustload._rescue.stored import Stored, as_rgb, high_bytes

_COLOR_RGB = getattr(cv2, "IMREAD_COLOR_RGB", 0)
_REDUCED = {
    cv2.IMREAD_REDUCED_GRAYSCALE_2: 2,
    cv2.IMREAD_REDUCED_GRAYSCALE_4: 4,
    cv2.IMREAD_REDUCED_GRAYSCALE_8: 8,
}


def imread(stored: Stored, flags: int) -> Array:
    pixels = _unchanged(stored) if flags == cv2.IMREAD_UNCHANGED else _converted(stored, flags)
    # OpenCV's TIFF decoder rotates whatever the flags say. IMREAD_UNCHANGED has every bit set.
    kind = stored.header.format
    if kind == "TIFF" or (kind != "AVIF" and not flags & cv2.IMREAD_IGNORE_ORIENTATION):
        pixels = color.upright(pixels, stored.header.orientation)
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _unchanged(stored: Stored) -> Array:
    pixels, alpha = stored.colors()
    if alpha is None or (pixels.shape[2] == 1 and not _gray_keeps_alpha(stored)):
        return pixels[..., ::-1]
    return np.dstack([as_rgb(pixels)[..., ::-1], alpha])


def _gray_keeps_alpha(stored: Stored) -> bool:
    return stored.header.alpha and stored.header.format != "TIFF"


def _converted(stored: Stored, flags: int) -> Array:
    header = stored.header
    shrink = next((factor for flag, factor in _REDUCED.items() if flags & flag), 1)
    jpeg = header.format == "JPEG"
    pixels, _ = stored.colors(shrink if jpeg else 1)
    any_color = flags & cv2.IMREAD_ANYCOLOR and (pixels.shape[2] > 1 or _gray_keeps_alpha(stored))
    if flags > 0 and flags & _COLOR_RGB:
        pixels = as_rgb(pixels)
    elif flags & cv2.IMREAD_COLOR or any_color:
        pixels = as_rgb(pixels)[..., ::-1]
    else:
        pixels = stored.gray(pixels, 0.299)
    if not flags & cv2.IMREAD_ANYDEPTH:
        pixels = _eight_bits(stored, pixels)

    spare = shrink - 1 if jpeg else 0  # libjpeg rounds up, and OpenCV down.
    height, width = (max((side + spare) // shrink, 1) for side in (header.height, header.width))
    if pixels.shape[:2] != (height, width):
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR_EXACT)
    return pixels.reshape(height, width, -1)


def _eight_bits(stored: Stored, pixels: Array) -> Array:
    if pixels.dtype not in (np.uint8, np.uint16):
        raise stored.beyond(f"{pixels.dtype} samples and no IMREAD_ANYDEPTH")
    if pixels.dtype == np.uint16 and (stored.header.format, stored.header.color) == ("TIFF", "rgb"):
        return depth.rescale(pixels, 65535, np.dtype(np.uint8))  # libtiff rounds.
    return high_bytes(pixels)
