"""AVIF and HEIC: the primary image.

An AVIF's rotation and mirroring count as its orientation. libheif applies them while it decodes,
so a HEIC is described as it comes out: cropped and upright.
"""

import struct
from collections.abc import Iterator

from robustload._images.formats import boxes
from robustload._images.types import Data, Header, Incomplete

_ORIENTATIONS = {None: (1, 8, 3, 6), 0: (4, 5, 2, 7), 1: (2, 7, 4, 5)}
"""By the axis of mirroring, then by quarter turns anticlockwise."""
_ALPHA = (b"auxiliary:alpha", b"hevc:2015:auxid:1")


def parse_avif(data: Data) -> Header:
    header, own, every = _parse(data, "AVIF")
    flags = (own.get(b"av1C") or every[b"av1C"])[2]
    header.depth = (12 if flags & 0x20 else 10) if flags & 0x40 else 8
    _set_color(header, gray=bool(flags & 0x10))
    return header


def parse_heic(data: Data) -> Header:
    header, own, every = _parse(data, "HEIC")
    config = own.get(b"hvcC") or every[b"hvcC"]
    header.depth = 8 + (config[17] & 7)
    _set_color(header, gray=config[16] & 3 == 0)
    if b"clap" in own:
        width, across, height, down = struct.unpack_from(">4I", own[b"clap"])
        header.width, header.height = width // (across or 1), height // (down or 1)
    header.height, header.width = header.upright_size
    header.orientation = 1
    return header


def _set_color(header: Header, gray: bool) -> None:
    header.color, header.samples = ("gray", 1) if gray else ("rgb", 3)
    header.samples += header.alpha


def _parse(data: Data, name: str) -> tuple[Header, dict[bytes, bytes], dict[bytes, bytes]]:
    """The header so far, the primary image's properties, and the first of each in the file."""
    meta: dict[bytes, bytes] = {}
    extent = 0
    for box, start, end in boxes.walk(data):
        if box == b"meta" and not meta:
            meta = boxes.children(data[start:end], 4)
        elif box == b"mdat":
            extent = end
    if b"iprp" not in meta:
        raise Incomplete("truncated or damaged: it describes no image")
    primary = int.from_bytes(meta[b"pitm"][4:8])
    tables = boxes.children(meta[b"iprp"])
    listed = [(box, tables[b"ipco"][start:end]) for box, start, end in boxes.walk(tables[b"ipco"])]
    own = dict(listed[index - 1] for index in _associated(tables[b"ipma"], primary) if index)
    width, height = struct.unpack_from(">4xII", own[b"ispe"])
    header = Header(name, width, height, 8, "rgb", 3)
    header.extent, header.tile, header.lossy = extent, width * height, True
    header.alpha = any(
        box == b"auxC" and body.rstrip(b"\0").endswith(_ALPHA) for box, body in listed
    )
    if name == "HEIC" and header.alpha and _premultiplied(meta.get(b"iref", b""), primary):
        header.traits = ("premultiplied",)  # libavif makes such colours straight; libheif does not
    axis = own[b"imir"][0] & 1 if b"imir" in own else None
    header.orientation = _ORIENTATIONS[axis][own.get(b"irot", b"\0")[0] & 3]
    return header, own, dict(reversed(listed))


def _premultiplied(references: bytes, item: int) -> bool:
    size = 4 if any(references[:1]) else 2
    return any(
        box == b"prem" and int.from_bytes(references[start : start + size]) == item
        for box, start, _ in boxes.walk(references, 4)
    )


def _associated(table: bytes, item: int) -> Iterator[int]:
    """The numbers, from 1, of an item's properties."""
    entry = struct.Struct(">IB" if table[0] else ">HB")
    code, size, mask = ("H", 2, 0x7FFF) if table[3] & 1 else ("B", 1, 0x7F)
    at = 8
    while at < len(table):
        owner, count = entry.unpack_from(table, at)
        at += entry.size
        if owner == item:
            yield from (index & mask for index in struct.unpack_from(f">{count}{code}", table, at))
        at += count * size
