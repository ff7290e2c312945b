"""What imageio's `imread` gives for a stored image: tifffile's array, or else Pillow's."""

import numpy as np

from robustload._images import color
from robustload._images.formats import ifd
from robustload._images.types import Array
from robustload._rescue import like_pillow
from robustload._rescue.stored import Stored

_PLANAR = 284


def imread(stored: Stored, mode: str | None, rotate: bool, index: int | None, plugin: str) -> Array:
    """`index` is 0 or, for every frame that the file has, `None`."""
    header = stored.header
    through_tifffile = header.format == "TIFF" and plugin != "pillow" and mode is None
    stacked = index is None and header.format in ("GIF", "PNG")
    if (stacked or through_tifffile) and stored.has_more_frames():
        raise stored.beyond("several frames")
    if through_tifffile:
        pixels = stored.samples()
        pixels = pixels.astype(bool) if header.depth == 1 else pixels
        if header.samples == 1:
            return pixels[..., 0]
        planar = ifd.read_tags(stored.data, {_PLANAR}).get(_PLANAR) == (2,)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)) if planar else pixels

    image = like_pillow.opened(stored)
    if mode is None and image.mode == "P":
        mode = "RGB"
    pixels = np.array(image if mode is None else image.convert(mode))
    if rotate and header.format != "TIFF":
        pixels = color.upright(pixels, header.orientation)
    return pixels[None] if stacked and header.format == "GIF" else pixels
