"""JPEG 2000, as a JP2 file or a bare codestream. The codestream's own size is what counts."""

import struct

from robustload._images.formats import boxes
from robustload._images.types import Color, Damaged, Data, Header, Unsupported

_CODESTREAM, _TILE_PART = b"\xff\x4f\xff\x51", 0xFF90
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
    header.extent = _end_of_tiles(data, at + 2)
    return header


def _end_of_tiles(data: Data, at: int) -> int:
    in_tiles = False
    while at + 10 <= len(data):
        marker, length, _, part = struct.unpack(">HHHI", data[at : at + 10])
        if marker == _TILE_PART:
            in_tiles = True
            at += part or len(data) - at
        elif in_tiles or marker < 0xFF00:
            break
        else:
            at += 2 + length
    return at
