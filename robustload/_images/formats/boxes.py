"""The nested boxes that JPEG 2000, AVIF and HEIC files are made of."""

import struct
from collections.abc import Iterator

from robustload._images.types import Data


def walk(data: Data, at: int = 0) -> Iterator[tuple[bytes, int, int]]:
    """Name, start and end of each box's content. The last may claim to end past the data."""
    while at + 8 <= len(data):
        length, name = struct.unpack(">I4s", data[at : at + 8])
        start = at + 8
        if length == 1:
            (length,) = struct.unpack(">Q", data[start : start + 8])
            start += 8
        end = at + length if length else len(data)
        if end < start:
            return
        yield name, start, end
        at = end


def children(data: bytes, at: int = 0) -> dict[bytes, bytes]:
    """The content of the boxes within one, by name."""
    return {name: data[start:end] for name, start, end in walk(data, at)}
