"""imagecodecs: libdeflate with libpng, and libjpeg, libtiff, libwebp, giflib, OpenJPEG, libavif."""

import struct
import zlib

import imagecodecs
import numpy as np

from robustload._images.formats import jpeg, png, webp
from robustload._images.types import Array, Header, Unsupported

_PNG_LAYOUTS = {1: (8, 0), 2: (8, 4), 3: (8, 2), 4: (8, 6), 6: (16, 2), 8: (16, 6)}
"""Bytes per pixel, to a bit depth and colour type that have as many."""
_PNG_START = struct.Struct(">12s17sII4s")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_IDAT_CRC = zlib.crc32(b"IDAT")


def decode_png(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return png.decode(data, header, partial, _unfilter, _inflate)


def _inflate(stream: bytes, size: int) -> bytes | None:
    try:
        return bytes(imagecodecs.deflate_decode(stream, out=size))
    except imagecodecs.DeflateError:
        return None


def _unfilter(filtered: bytes, rows: int, columns: int, size: int) -> Array:
    """Hand libpng the rows stored uncompressed: libdeflate inflates twice as fast as its zlib."""
    stored = imagecodecs.deflate_encode(filtered, 0)
    shape = struct.pack(">4sIIBB3x", b"IHDR", columns, rows, *_PNG_LAYOUTS[size])
    start = _PNG_START.pack(
        b"\x89PNG\r\n\x1a\n\0\0\0\r", shape, zlib.crc32(shape), len(stored), b"IDAT"
    )
    checksum = imagecodecs.deflate_crc32(stored, _IDAT_CRC).to_bytes(4)
    image = imagecodecs.png_decode(b"".join((start, stored, checksum, _PNG_END)))
    return image.reshape(rows, columns, -1)


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return jpeg.inks(jpeg.decode(data, header, partial, imagecodecs.jpeg8_decode), header)


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.tiff_decode(data, 0)


def decode_webp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.webp_decode(webp.tidy(data, header), hasalpha=header.alpha)


def decode_gif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.gif_decode(data, 0, asrgb=False)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return imagecodecs.bmp_decode(data.ljust(header.extent + 3, b"\0"))


def decode_jpeg2000(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.jpeg2k_decode(data, planar=False)


def decode_avif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return np.asarray(imagecodecs.avif_decode(data, 0, numthreads=1))


def _whole_only(partial: bool) -> None:
    if partial:
        raise Unsupported("it reads only whole files")
