"""What `torchvision.io.decode_image` gives for a stored image: C×H×W, at its own depth."""

import numpy as np
import torch

from robustload._images import color
from robustload._images.types import Array
from robustload._rescue.stored import Stored, as_rgb


def decoded(stored: Stored, channels: int, rotate: bool) -> torch.Tensor:
    """`channels` is the value of an `ImageReadMode`, in which 0 leaves them unchanged."""
    header = stored.header
    if header.format == "GIF":
        if stored.has_more_frames():
            raise stored.beyond("several frames")
        channels = 3
    elif header.format == "WEBP" and channels < 3:
        channels = 0
    pixels = _converted(stored, channels) if channels else _unchanged(stored)
    # torchvision reads no EXIF in a WebP, and none that follows a PNG's pixels.
    late = header.format == "PNG" and b"eXIf" not in stored.before_pixels()
    if rotate and header.format != "WEBP" and not late:
        pixels = color.upright(pixels, header.orientation)
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def _unchanged(stored: Stored) -> Array:
    header = stored.header
    if header.format == "PNG" and header.palette is not None:
        return stored.samples()
    if header.format == "JPEG" and header.color == "cmyk":
        return 255 - stored.samples()  # As Adobe's programs store it.
    pixels, alpha = stored.colors()
    return np.dstack([pixels, alpha]) if header.alpha and alpha is not None else pixels


def _converted(stored: Stored, channels: int) -> Array:
    pixels, alpha = stored.on_background() if stored.header.format == "GIF" else stored.colors()
    pixels = stored.gray(pixels, 0.2989) if channels < 3 else as_rgb(pixels)
    if channels % 2:
        return pixels
    if alpha is None or stored.header.key is not None:
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        alpha = np.full_like(pixels[..., :1], white)
    return np.dstack([pixels, alpha])
