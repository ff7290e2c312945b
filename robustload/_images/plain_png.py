"""A fast path for small, sound grey and RGB PNGs, with exactly the decoder chain's result.

Anything unusual, in the file or in the request, is left to `chain`: nothing is refused here.
"""

import struct
from functools import cache
from types import ModuleType

import numpy as np

from robustload._faults import trace
from robustload._images import color, decoders, depth, resize
from robustload._images.formats import png
from robustload._images.types import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_LARGEST = 1 << 18
"""Bytes of a file, past which there is nothing to gain."""

_DECODER = "imagecodecs"
_SHAPE = struct.Struct(">II5s").unpack_from
_LAYOUTS = {
    bytes([bits, color_type, 0, 0, 0]): (bits, samples)
    for bits in (8, 16)
    for color_type, samples in ((0, 1), (2, 3))
}
_IGNORED = frozenset(b"IEND pHYs tIME tEXt zTXt iTXt gAMA cHRM sRGB iCCP bKGD sBIT".split())
_MOST_PIXELS = 1 << 20


@cache
def _codec() -> ModuleType | None:
    if isinstance(decoders.load(_DECODER, "PNG"), str):
        return None
    from robustload._images.decoders import with_imagecodecs

    return with_imagecodecs


def read(
    data: bytes,
    path: str | None,
    channels: int,
    dtype: np.dtype[np.generic] | None,
    size: resize.Size | None,
    max_pixels: int | None,
    deep_too: bool = True,
) -> Array | None:
    """H×W×C pixels as `read_image` is asked for them, except that bytes stay bytes; or `None` if
    the chain is needed. Without `deep_too`, that is so for every 16-bit file."""
    if not data.startswith(_SIGNATURE) or len(data) > _LARGEST:
        return None
    try:
        width, height, layout = _SHAPE(data, 16)
        bits, samples = _LAYOUTS[layout]
    except (struct.error, KeyError):
        return None
    pieces = []
    for name, start, end in png.chunks(data):
        if name == b"IDAT":
            pieces.append(data[start:end])
        elif name not in _IGNORED:
            return None
    if (
        not 0 < width * height <= _MOST_PIXELS
        or (max_pixels is not None and max_pixels < _MOST_PIXELS)
        or (channels and channels != samples and channels != 3)
        or (bits == 16 and not deep_too)
        or (bits == 16 and dtype is not None and dtype.itemsize == 1)  # which may need a warning
    ):
        return None
    if isinstance(size, int):
        size = resize.by_shorter_side(height, width, size)
    if size and size[0] * size[1] > _MOST_PIXELS:
        return None
    context = trace.current.context
    if context is not None:
        if _DECODER in context.banned(path):
            return None
        context.reading(path, _DECODER)
    try:
        if (codec := _codec()) is None:
            return None
        stride = width * samples * bits // 8 + 1
        rows = codec.inflate(b"".join(pieces), height * stride)
        filters = rows[::stride]
        if len(rows) != height * stride or filters.strip(b"\0\1\2\3\4"):
            return None
        pixels = codec.unfilter(rows, filters, width, samples, bits)
    except Exception:
        return None
    finally:
        if context is not None:
            context.reading(path, None)

    # The order of the steps is the chain's.
    white = 65535 if bits == 16 else 255
    if bits == 16 and dtype is not None:
        pixels = depth.rescale(pixels, white, dtype)
    if size:
        scale = resize.resize_unit if pixels.dtype.kind == "f" else resize.resize
        pixels = scale(pixels, size, False, None)
    if channels > samples:
        pixels = color.widen(pixels, channels, white)
    return np.ascontiguousarray(pixels)
