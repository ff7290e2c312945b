"""The first tag directory of a TIFF structure, which is also how EXIF is stored."""

import struct
from collections.abc import Container

from robustload._images.types import Data

ORIENTATION = 274
_INTEGERS = {
    1: ("B", 1),
    3: ("H", 2),
    4: ("I", 4),
    16: ("Q", 8),
    6: ("B", 1),
    8: ("H", 2),
    9: ("I", 4),
    17: ("Q", 8),
}


def read_tags(data: Data, wanted: Container[int]) -> dict[int, tuple[int, ...]]:
    """The values of the wanted integer tags. Raises `struct.error` where the data ends early."""
    order = "<" if data[:2] == b"II" else ">"
    if b"+" in data[2:4]:
        word, counter, size = order + "Q", order + "Q", 8
    else:
        word, counter, size = order + "I", order + "H", 4
    (at,) = struct.unpack(word, data[size : 2 * size])
    first = at + struct.calcsize(counter)
    (entries,) = struct.unpack(counter, data[at:first])
    table = data[first : first + min(entries, 4096) * (4 + 2 * size)]
    tags = {}
    for tag, kind, count, value in struct.iter_unpack(f"{order}HH{word[1]}{size}s", table):
        if tag in wanted and kind in _INTEGERS and count and tag not in tags:
            code, width = _INTEGERS[kind]
            if count * width > size:
                (at,) = struct.unpack(word, value)
                value = data[at : at + count * width]
            tags[tag] = struct.unpack_from(f"{order}{count}{code}", value)
    return tags


def orientation(tags: dict[int, tuple[int, ...]]) -> int:
    """The orientation among these tags; upright if it is absent or not valid."""
    value = tags.get(ORIENTATION, (1,))[0]
    return value if 1 <= value <= 8 else 1


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block; upright if the block is broken."""
    try:
        return orientation(read_tags(exif.removeprefix(b"Exif\0\0"), (ORIENTATION,)))
    except struct.error:
        return 1
