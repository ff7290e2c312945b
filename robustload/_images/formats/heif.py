"""AVIF and HEIC: the primary image.

An AVIF's rotation and mirroring count as its orientation. libheif applies them while it decodes,
so a HEIC is described as it comes out: cropped and upright.
"""

import struct
from collections.abc import Iterator

from robustload._images.formats import boxes
from robustload._images.types import Color, Data, Header, Incomplete

_ORIENTATIONS = {None: (1, 8, 3, 6), 0: (4, 5, 2, 7), 1: (2, 7, 4, 5)}
"""By the axis of mirroring, then by quarter turns anticlockwise."""
_ALPHA = (b"auxiliary:alpha", b"hevc:2015:auxid:1")


def parse(name: str, data: Data) -> Header:
    """The header of a file whose format has this `name`: AVIF or HEIC."""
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
    alpha = any(box == b"auxC" and body.rstrip(b"\0").endswith(_ALPHA) for box, body in listed)
    earliest = dict(reversed(listed))  # A grid leaves the coding's properties to its tiles.
    if name == "AVIF":
        flags = (own.get(b"av1C") or earliest[b"av1C"])[2]
        depth, gray = (12 if flags & 0x20 else 10) if flags & 0x40 else 8, bool(flags & 0x10)
    else:
        config = own.get(b"hvcC") or earliest[b"hvcC"]
        depth, gray = 8 + (config[17] & 7), config[16] & 3 == 0
    color: Color = "gray" if gray else "rgb"
    header = Header(name, width, height, depth, color, (1 if gray else 3) + alpha, alpha)
    header.extent, header.tile, header.lossy = extent, width * height, True
    axis = own[b"imir"][0] & 1 if b"imir" in own else None
    header.orientation = _ORIENTATIONS[axis][own.get(b"irot", b"\0")[0] & 3]
    if name == "HEIC":
        if alpha and _premultiplied(meta.get(b"iref", b""), primary):
            header.traits = ("premultiplied",)  # Only libavif makes such colours straight.
        if b"clap" in own:
            width, across, height, down = struct.unpack_from(">4I", own[b"clap"])
            header.width, header.height = width // (across or 1), height // (down or 1)
        header.height, header.width = header.upright_size
        header.orientation = 1
    return header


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
