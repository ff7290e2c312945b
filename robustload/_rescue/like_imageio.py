"""What imageio's `imread` gives for a stored image: tifffile's array, or else Pillow's."""

import copy
import io
import math

import numpy as np
from imageio.config import known_extensions
from PIL import ExifTags

from robustload._faults import trace
from robustload._images import chain, color
from robustload._images.formats import ifd
from robustload._images.types import Array
from robustload._rescue import like_pillow
from robustload._rescue.stored import Stored

_COMPRESSION, _PLANAR, _SUBSAMPLING = 259, 284, 530
_OLD_JPEG = 6


def plugin_for(extension: str) -> str | None:
    """imageio goes by the name, not the content: bytes and open files meet Pillow first."""
    formats = known_extensions.get(extension)
    return "tifffile" if formats and formats[0].priority[:1] == ["tifffile"] else None


def imread(
    stored: Stored, mode: str | None, rotate: bool, index: int | None, plugin: str | None
) -> Array:
    """`index` is 0 or, for every frame that the file has, `None`."""
    header = stored.header
    tifffile = plugin == "tifffile" or (plugin is None and stored.in_pillow is None)
    if header.format == "TIFF" and tifffile and mode is None and not rotate:
        return _series(stored)

    stacked = index is None and (header.format == "GIF" or stored.is_apng())
    if stacked and stored.has_more_frames():
        raise stored.beyond("several frames")
    image = like_pillow.opened(stored)
    if mode is None and image.mode == "P":
        mode = "RGB"
    pixels = np.array(image if mode is None else image.convert(mode))
    if rotate:
        pixels = color.upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
    return pixels[None] if stacked else pixels


def _series(stored: Stored) -> Array:
    header = stored.header
    pixels = _luma_and_chroma(stored) if "ycbcr" in header.traits else stored.samples()
    pixels = pixels.astype(bool) if header.depth == 1 else pixels
    if header.samples == 1:
        pixels = pixels[..., 0]
    elif ifd.read_tags(stored.data, {_PLANAR}).get(_PLANAR) == (2,):
        pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    try:
        from tifffile import TiffFile

        shape = TiffFile(io.BytesIO(stored.data)).series[0].shape  # A description can add axes.
    except Exception:  # What cannot be found cannot be read either.
        return pixels
    if math.prod(shape) != pixels.size:
        raise stored.beyond("several frames")
    return pixels.reshape(shape)


def _luma_and_chroma(stored: Stored) -> Array:
    """tifffile leaves them as stored. A file that it cannot read at all gives RGB."""
    tags = ifd.read_tags(stored.data, {_COMPRESSION, _SUBSAMPLING})
    if tags.get(_COMPRESSION) == (_OLD_JPEG,) or tags.get(_SUBSAMPLING, (1, 1)) != (1, 1):
        return stored.samples()
    if "tifffile" in trace.banned(stored.path):
        raise stored.beyond("YCbCr samples")
    header = copy.copy(stored.header)
    header.traits = tuple(trait for trait in header.traits if trait != "ycbcr")
    return chain.run(header, stored.data, stored.path, only="tifffile").pixels
