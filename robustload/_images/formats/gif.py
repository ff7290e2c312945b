"""GIF: the first frame, on a canvas that is large enough for it."""

import struct

import numpy as np

from robustload._images.types import Damaged, Data, Header

_EXTENSION, _IMAGE, _CONTROL = 0x21, 0x2C, 0xF9


def parse(data: Data) -> Header:
    width, height, flags = struct.unpack("<HHB", data[6:11])
    colors = data[13 : 13 + _table_size(flags)]
    at, transparent = 13 + len(colors), None
    while (block := data[at : at + 1][0]) != _IMAGE:
        if block == ord(";"):
            raise Damaged("damaged: it has no pixel data")
        if block != _EXTENSION:
            at += 1
            continue
        label, flags, index = struct.unpack("<xBxB2xB", data[at : at + 7])
        if label == _CONTROL:
            transparent = index if flags & 1 else None
        at = _skip_blocks(data, at + 2) + 1
    left, top, across, down, flags = struct.unpack("<4HB", data[at + 1 : at + 10])
    colors = data[at + 10 : at + 10 + _table_size(flags)] or colors
    if not colors:
        colors = bytes(level for level in range(256) for _ in "rgb")
    palette = np.frombuffer(colors.ljust(768, b"\0"), np.uint8).reshape(256, 3)
    if transparent is not None:
        opacity = np.where(np.arange(256) == transparent, 0, 255).astype(np.uint8)
        palette = np.column_stack([palette, opacity])
    size = max(width, left + across), max(height, top + down)
    header = Header("GIF", *size, 8, "palette", 1)
    header.palette, header.canvas = palette, True
    header.extent = _skip_blocks(data, at + 11 + _table_size(flags))
    if (across, down) == size:
        header.traits = ("plain",)
    return header


def tidy(data: bytes, header: Header) -> bytes:
    """The first frame alone, so that later ones can neither fail it nor enlarge it."""
    return data[: header.extent] + b"\0;"


def _skip_blocks(data: Data, at: int) -> int:
    """Where a run of blocks has its terminator."""
    while (length := data[at : at + 1]) not in (b"", b"\0"):
        at += length[0] + 1
    return at


def _table_size(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
