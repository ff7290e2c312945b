"""JPEG 2000, as a JP2 file or a bare codestream. The codestream's own size is what counts."""

import struct

from robustload._images.formats import boxes
from robustload._images.types import Color, Damaged, Data, Header, Unsupported

_CODESTREAM, _END, _TILE_PART = b"\xff\x4f\xff\x51", b"\xff\xd9", 0xFF90
_CMYK, _YCC = b"\x01\0\0\0\0\0\x0c", b"\x01\0\0\0\0\0\x12"


def parse(data: Data) -> Header:
    at, described = 0, {}
    if data[:4] != _CODESTREAM:
        for name, at, end in boxes.walk(data):
            if name == b"jp2h":
                described = boxes.children(data[at:end])
            elif name == b"jp2c":
                break
    if data[at : at + 4] != _CODESTREAM:
        raise Damaged("truncated or damaged: it has no pixel data")
    right, bottom, left, top, count = struct.unpack(">4I16xH", data[at + 8 : at + 42])
    components = data[at + 42 : at + 42 + 3 * count]
    depth, signed = (components[0] & 0x7F) + 1, components[0] > 0x7F
    if b"pclr" in described or len(set(components[::3])) > 1 or depth > 32:
        raise Unsupported("a palette, channels of unequal depth or more than 32 bits")
    color: Color = "rgb" if count in (3, 4) else "gray"
    if described.get(b"colr") == _CMYK and count == 4:
        color = "cmyk"
    header = Header("JPEG2000", right - left, bottom - top, depth, color, count)
    header.alpha = count in (2, 4) and color != "cmyk"
    header.kind = "i" if signed else "u"
    if described.get(b"colr") != _YCC and set(components[1::3] + components[2::3]) == {1}:
        header.traits = ("plain",)
    header.extent = _extent(data, at)
    return header


def _extent(data: Data, at: int) -> int:
    """Where the tiles end or, if some are missing, about where they would."""
    right, bottom, across, down, left, top = struct.unpack(">II8x4I", data[at + 8 : at + 40])
    tiles = -((left - right) // (across or 1)) * -((top - bottom) // (down or 1))
    at, finished = at + 2, 0
    while at + 12 <= len(data):
        marker, length, size, part, parts = struct.unpack(">HH2xIBB", data[at : at + 12])
        if marker == _TILE_PART:
            finished += part + 1 == (parts or 1) and size > 0
            at += size or max(len(data) - 2 - at, 12)  # a size of 0 reaches to the end marker
        elif finished or marker < 0xFF00 or marker == 0xFFD9:
            break
        else:
            at += 2 + length
    if finished >= tiles or data[at : at + 2] == _END:
        return at
    return max(at * tiles // (finished or 1), len(data) + 1)


def tidy(data: bytes, header: Header) -> bytes:
    """The file with its end marker, which OpenJPEG insists on."""
    return data[: header.extent] + _END if 0 <= len(data) - header.extent < 2 else data
