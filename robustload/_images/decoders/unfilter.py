"""Undo PNG's row filters with imagecodecs, by wrapping rows that are already inflated as a PNG.

libdeflate inflates twice as fast as the zlib inside the PNG libraries, and a stream that is stored
uncompressed costs them next to nothing.
"""

import struct
import zlib
from functools import lru_cache

import numpy as np
from imagecodecs import deflate_adler32, deflate_crc32, png_decode, spng_decode

from robustload._images.types import Array

_LAYOUTS = {1: (8, 0), 2: (8, 4), 3: (8, 2), 4: (8, 6), 6: (16, 2), 8: (16, 6)}
"""Bytes per pixel, to a bit depth and colour type that have as many."""
_BLOCK = 65535
_PAETH = 4
_SHORT, _BIG_SHORT = np.dtype("u2"), np.dtype(">u2")
_END = b"\0\0\0\0\0\0\0\0IEND\xaeB`\x82"
"""Room for the checksum of the pixel data, then the last chunk."""
_FIRST_BLOCK = 43


def unfilter(filtered: bytes, filters: bytes, columns: int, samples: int, depth: int) -> Array:
    """H×W×`samples` pixels from a PNG's inflated rows. `filters` has each row's filter."""
    rows, size = len(filters), samples * depth // 8
    if size == 2 and filters.count(_PAETH) * 3 >= rows and columns * 3 < _BLOCK:
        image = _widened(filtered, filters, columns, _BIG_SHORT if depth == 16 else _SHORT)
        return image if depth == 16 else image.view(np.uint8)
    image = png_decode(_wrapped(filtered, rows, columns, size)).reshape(rows, columns, -1)
    return image.view(_BIG_SHORT).astype(_SHORT) if depth > 8 * image.itemsize else image


@lru_cache(256)
def _start(rows: int, columns: int, size: int, length: int) -> bytes:
    """A PNG up to its deflate blocks, which take `length` bytes."""
    shape = struct.pack(">4sIIBB3x", b"IHDR", columns, rows, *_LAYOUTS[size])
    numbers = struct.pack(">II", zlib.crc32(shape), length + 6)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + shape + numbers + b"IDAT\x78\x01"


def _block(length: int, last: bool) -> bytes:
    return struct.pack("<?HH", last, length, length ^ 0xFFFF)


def _wrapped(filtered: bytes, rows: int, columns: int, size: int) -> bytearray:
    total = len(filtered)
    parts: list[bytes | memoryview]
    if total <= _BLOCK:
        parts = [_start(rows, columns, size, total + 5), _block(total, True), filtered]
    else:
        starts, view = range(0, total, _BLOCK), memoryview(filtered)
        parts = [_start(rows, columns, size, total + 5 * len(starts))]
        for at in starts:
            part = view[at : at + _BLOCK]
            parts += _block(len(part), at + _BLOCK >= total), part
    file = bytearray().join([*parts, deflate_adler32(filtered).to_bytes(4), _END])
    checksum = deflate_crc32(memoryview(file)[37:-16])  # type: ignore[arg-type]
    file[-16:-12] = checksum.to_bytes(4)
    return file


def _widened(filtered: bytes, filters: bytes, columns: int, stored: np.dtype[np.uint16]) -> Array:
    """Pixels of two bytes padded to three, for only then is Paeth undone with vector instructions.

    Each row is a block of its own, so the pixels are one strided copy. No checksum is needed: spng
    ignores a chunk's, and a spare byte after the last row keeps it from reaching the stream's.
    """
    rows, stride = len(filters), 6 + 3 * columns
    start, row, end = _blank(rows, columns)
    file = bytearray().join((start, row * rows, end))
    file[_FIRST_BLOCK + 5 : -len(end) : stride] = filters
    narrow = np.ndarray((rows, columns), stored, filtered, 1, (1 + 2 * columns, 2))
    np.ndarray((rows, columns), _SHORT, file, _FIRST_BLOCK + 6, (stride, 3))[...] = narrow
    return np.ndarray((rows, columns, 1), _SHORT, spng_decode(file), 0, (3 * columns, 3, 2)).copy()


@lru_cache(256)
def _blank(rows: int, columns: int) -> tuple[bytes, bytes, bytes]:
    """The start, one row and the end of a black RGB PNG."""
    length = 1 + 3 * columns
    row = _block(length, False) + bytes(length)
    end = _block(1, True) + bytes(5) + _END
    return _start(rows, columns, 3, rows * len(row) + 6), row, end
