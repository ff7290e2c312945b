"""The tag directories of a TIFF structure, one for each page. EXIF is stored in the same way."""

import struct
from collections.abc import Container, Iterator

from robustload._images.types import Data

ORIENTATION = 274
_TEXT, _LONGEST_TEXT = 2, 1 << 16
_INTEGERS = {1: "B", 3: "H", 4: "I", 6: "B", 8: "H", 9: "I", 16: "Q", 17: "Q"}
_Layout = tuple[struct.Struct, struct.Struct, struct.Struct, dict[int, struct.Struct]]
"""How an offset, the number of entries, an entry and each kind of integer are stored."""


def _layout(order: str, counter: str, word: str) -> _Layout:
    size = struct.calcsize(order + word)
    return (
        struct.Struct(order + word),
        struct.Struct(order + counter),
        struct.Struct(f"{order}HH{word}{size}s"),
        {kind: struct.Struct(order + code) for kind, code in _INTEGERS.items()},
    )


_LAYOUTS = {
    b"II*\0": _layout("<", "H", "I"),
    b"MM\0*": _layout(">", "H", "I"),
    b"II+\0": _layout("<", "Q", "Q"),
    b"MM\0+": _layout(">", "Q", "Q"),
}


def directories(data: Data) -> Iterator[int]:
    """Where each directory starts. A link that leaves the data or leads back ends the chain."""
    offset, counter, entry, _ = _LAYOUTS[data[:4]]
    link, seen = offset.size, {0}
    while link + offset.size <= len(data):
        (at,) = offset.unpack(data[link : link + offset.size])
        if at in seen or at + counter.size > len(data):
            return
        seen.add(at)
        yield at
        link = at + counter.size + counter.unpack(data[at : at + counter.size])[0] * entry.size


def is_cut(data: Data, last: int) -> bool:
    """Whether the last directory that `directories` finds links to one past the end of the data."""
    offset, counter, entry, _ = _LAYOUTS[data[:4]]
    link = last + counter.size + counter.unpack(data[last : last + counter.size])[0] * entry.size
    following = data[link : link + offset.size]
    return len(following) < offset.size or offset.unpack(following)[0] + counter.size > len(data)


def read_tags(data: Data, wanted: Container[int], at: int = 0) -> dict[int, tuple[int, ...]]:
    """The values of the wanted integer tags in the directory at `at`, or else in the first.

    Bad data raises `struct.error` or `KeyError`.
    """
    offset, _, _, integers = _LAYOUTS[data[:4]]
    tags = {}
    for tag, kind, count, value in _entries(data, at):
        if tag in wanted and tag not in tags and (integer := integers.get(kind)):
            if count * integer.size > offset.size:
                (at,) = offset.unpack(value)
                value = data[at : at + count * integer.size]
            if count == 1:
                tags[tag] = integer.unpack_from(value)
            elif count:
                order, code = integer.format[0], integer.format[1]
                tags[tag] = struct.unpack_from(f"{order}{count}{code}", value)
    return tags


def read_text(data: Data, wanted: int) -> bytes:
    """The start of a text tag in the first directory. Empty if it is absent or of a few letters."""
    offset = _LAYOUTS[data[:4]][0]
    for tag, kind, count, value in _entries(data, 0):
        if (tag, kind) == (wanted, _TEXT) and count > offset.size:
            (at,) = offset.unpack(value)
            return data[at : at + min(count, _LONGEST_TEXT)]
    return b""


def _entries(data: Data, at: int) -> Iterator[tuple[int, int, int, bytes]]:
    """The tag, type, count and value or offset of each entry in a directory."""
    offset, counter, entry, _ = _LAYOUTS[data[:4]]
    at = at or offset.unpack(data[offset.size : 2 * offset.size])[0]
    first = at + counter.size
    (entries,) = counter.unpack(data[at:first])
    return entry.iter_unpack(data[first : first + min(entries, 4096) * entry.size])


def orientation(tags: dict[int, tuple[int, ...]]) -> int:
    """The orientation among these tags; upright if it is absent or not valid."""
    value = tags.get(ORIENTATION, (1,))[0]
    return value if 1 <= value <= 8 else 1


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block; upright if the block is broken."""
    try:
        return orientation(read_tags(exif.removeprefix(b"Exif\0\0"), (ORIENTATION,)))
    except (struct.error, KeyError):
        return 1
