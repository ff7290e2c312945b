"""PNG. Pixels are delivered only from a stream that a checksum confirms.

The stream is inflated and checked here, and a decoder only undoes the row filters. So no decoder
sees an ancillary chunk, an interlaced image or a palette, and all of them give the same samples.
"""

import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from robustload._images.formats.ifd import exif_orientation
from robustload._images.types import Array, Color, Damaged, Data, Header, Incomplete, Truncated

Unfilter = Callable[[bytes, bytes, int, int, int], Array]
"""From filtered rows, the filter of each, the width, the samples per pixel and their depth (8 or
16), to H×W×samples."""
Inflate = Callable[[bytes, int], bytes]
"""From a zlib stream and its expected size, to the content, or to no bytes if it is not sound."""

_COLORS: dict[int, tuple[Color, int, tuple[int, ...]]] = {
    0: ("gray", 1, (1, 2, 4, 8, 16)),
    2: ("rgb", 3, (8, 16)),
    3: ("palette", 1, (1, 2, 4, 8)),
    4: ("gray", 2, (8, 16)),
    6: ("rgb", 4, (8, 16)),
}
_ADAM7 = (  # top, left, row step, column step
    *((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)),
    *((2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)),
)
_CHUNK = struct.Struct(">I4s")
_IHDR = struct.Struct(">4sIIBBxxB")
_BEST_RATIO = 1032
"""Deflate cannot expand a byte to more than this."""
_SURPLUS = 1 << 24
"""Bytes past the last row that are inflated in search of the checksum."""


def chunks(data: Data) -> Iterator[tuple[bytes, int, int]]:
    """The name of each chunk after IHDR, and the start and end of the chunk's content.

    The walk stops after IEND or before junk. The last chunk may claim to end past the data.
    """
    at, last, name = 33, len(data) - 8, b""
    while at <= last and name != b"IEND":
        length, name = _CHUNK.unpack(data[at : at + 8])
        if not name.isalpha():
            return
        yield name, at + 8, at + 8 + length
        at += length + 12


def parse(data: Data) -> Header:
    name, width, height, depth, color_type, interlaced = _IHDR.unpack(data[12:29])
    color, samples, depths = _COLORS.get(color_type, ("gray", 0, ()))
    if name != b"IHDR" or depth not in depths or interlaced > 1:
        raise Damaged("damaged: its header is not valid")
    spans: list[tuple[int, int]] = []
    header = Header("PNG", width, height, depth, color, samples, color_type > 3)
    header.spans = spans
    if interlaced:
        header.traits = ("interlaced",)
    for name, start, end in chunks(data):
        if name == b"IDAT":
            spans.append((start, end))
        elif name == b"eXIf":
            header.orientation = exif_orientation(data[start:end])
        elif name == b"sBIT" and depth == 16:
            bits = max(data[start : start + samples - header.alpha], default=0)
            header.stated_peak = (1 << bits) - 1 if 8 <= bits < 16 else 0
        elif name in (b"PLTE", b"tRNS") and not spans and end + 12 <= len(data):
            _read_colors(header, name, data, start, end)
    if not spans:
        raise Incomplete("truncated or damaged: it has no pixel data")
    if color == "palette" and header.palette is None:
        raise Damaged("damaged: it has no palette")
    return header


def _read_colors(header: Header, name: bytes, data: Data, start: int, end: int) -> None:
    if header.alpha or (name == b"PLTE" and header.color != "palette"):
        return
    if not intact(data, start, end):
        raise Damaged(f"damaged: the checksum of its {name.decode()} colours is wrong")
    body = data[start:end]
    if name == b"PLTE":
        header.palette = np.frombuffer(body, np.uint8, len(body) // 3 * 3).reshape(-1, 3)
    elif header.palette is not None:
        count = len(header.palette)
        opacity = np.frombuffer(body[:count].ljust(count, b"\xff"), np.uint8)
        header.palette = np.column_stack([header.palette[:, :3], opacity])
    elif header.color != "palette" and len(body) >= 2 * header.samples:
        header.key = tuple(v & header.peak for v in struct.unpack_from(f">{header.samples}H", body))


def intact(data: Data, start: int, end: int) -> bool:
    """Whether the chunk whose content lies from `start` to `end` has the right checksum."""
    return zlib.crc32(data[start - 4 : end]).to_bytes(4) == data[end : end + 4]


def decode(
    data: bytes, header: Header, partial: bool, unfilter: Unfilter, inflate: Inflate | None = None
) -> Array:
    """A PNG's H×W×C samples. Without `inflate`, or where that fails, zlib inflates them."""
    if "interlaced" not in header.traits:
        rows, columns = header.height, header.width
        filtered = _inflate(data, header, _size(rows, columns, header), partial, inflate)
        return _samples(filtered, rows, columns, header, unfilter)
    passes = [
        (slice(top, None, down), slice(left, None, across), rows, columns)
        for top, left, down, across in _ADAM7
        if (rows := len(range(top, header.height, down)))
        and (columns := len(range(left, header.width, across)))
    ]
    sizes = [_size(rows, columns, header) for _, _, rows, columns in passes]
    filtered = _inflate(data, header, sum(sizes), partial, inflate)
    dtype = np.uint16 if header.depth > 8 else np.uint8
    image, at = np.empty((header.height, header.width, header.samples), dtype), 0
    for (ys, xs, rows, columns), size in zip(passes, sizes, strict=True):
        image[ys, xs] = _samples(filtered[at : at + size], rows, columns, header, unfilter)
        at += size
    return image


def _size(rows: int, columns: int, header: Header) -> int:
    """The bytes that so many rows take, with the filter byte that starts each row."""
    return rows * ((columns * header.depth * header.samples + 15) // 8)


def _inflate(data: bytes, header: Header, size: int, partial: bool, quick: Inflate | None) -> bytes:
    view = memoryview(data)
    stream = b"".join([view[start:end] for start, end in header.spans])
    if quick and size <= len(stream) * _BEST_RATIO and len(filtered := quick(stream, size)) == size:
        return filtered
    inflater = zlib.decompressobj()
    try:
        filtered = inflater.decompress(stream, min(size + _SURPLUS, len(stream) * _BEST_RATIO + 1))
    except zlib.error as error:
        raise Damaged(f"damaged: its pixel data is corrupt ({error})") from None
    if len(filtered) != size and not intact(data, 16, 29):
        raise Damaged("damaged: the checksum of its header is wrong, and the size does not fit")
    whole_chunks = (span for span in header.spans if span[1] + 4 <= len(data))
    if not inflater.eof and not all(intact(data, *span) for span in whole_chunks):
        raise Damaged("damaged: its pixel data is corrupt or truncated (a checksum is wrong)")
    if len(filtered) < size and not partial:
        raise Truncated(len(filtered) / size)
    if len(filtered) < size and not header.traits:  # a half row would smear; blank all of it
        filtered = filtered[: len(filtered) - len(filtered) % (size // header.height)]
    return filtered[:size].ljust(size, b"\0")


def _samples(filtered: bytes, rows: int, columns: int, header: Header, unfilter: Unfilter) -> Array:
    depth, stride = header.depth, len(filtered) // rows
    filters = filtered[::stride]
    if filters.strip(b"\0\1\2\3\4"):
        raise Damaged("damaged: a row of its pixel data has an unknown filter")
    if depth >= 8:
        return unfilter(filtered, filters, columns, header.samples, depth)
    packed = unfilter(filtered, filters, stride - 1, 1, 8)
    if depth == 1:
        levels: Array = np.unpackbits(packed, axis=2)
    else:
        levels = (packed >> np.arange(8 - depth, -1, -depth, dtype=np.uint8)) & header.peak
    return np.ascontiguousarray(levels.reshape(rows, -1, 1)[:, :columns])
