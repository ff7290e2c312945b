"""JPEG 2000, as a JP2 file or a bare codestream."""

import struct

from robustload._images.formats import boxes
from robustload._images.types import Color, Damaged, Data, Header, Incomplete, Unsupported

_CODESTREAM, _END, _TILE_PART = b"\xff\x4f\xff\x51", b"\xff\xd9", 0xFF90
_CMYK, _YCC = 12, 18
_UNCONVERTED = frozenset((1, 3, 4, 9, 11, 13, 14, 19, 22, 23, 24))
"""Lab, CMY and the other kinds of luma and chroma, which the decoders hand over as if RGB."""


def parse(data: Data) -> Header:
    at, described, space = 0, {}, None
    if data[:4] != _CODESTREAM:
        for name, at, end in boxes.walk(data):
            if name == b"jp2h":
                described, space = boxes.children(data[at:end]), _color_space(data[at:end])
            elif name == b"jp2c":
                break
    if data[at : at + 4] != _CODESTREAM:
        raise Incomplete("truncated or damaged: it has no pixel data")
    right, bottom, left, top, count = struct.unpack(">4I16xH", data[at + 8 : at + 42])
    stated = struct.unpack(">II", described[b"ihdr"][:8]) if b"ihdr" in described else (0, 0)
    if all(stated) and stated != (bottom - top, right - left):  # Pillow would allocate that much.
        raise Damaged("damaged: it states two different sizes")
    components = data[at + 42 : at + 42 + 3 * count]
    depth, signed = (components[0] & 0x7F) + 1, components[0] > 0x7F
    if b"pclr" in described or len(set(components[::3])) > 1 or depth > 32:
        raise Unsupported("a palette, channels of unequal depth or more than 32 bits")
    if space in _UNCONVERTED and count > 2:
        raise Unsupported(f"colours of colour space {space}")
    color: Color = "rgb" if count in (3, 4) else "gray"
    if space == _CMYK and count == 4:
        color = "cmyk"
    header = Header("JPEG2000", right - left, bottom - top, depth, color, count)
    header.alpha = count in (2, 4) and color != "cmyk"
    header.kind = "i" if signed else "u"
    if space != _YCC and set(components[1::3] + components[2::3]) == {1}:
        header.traits = ("plain",)
    elif _uneven(struct.unpack(">8I", data[at + 8 : at + 40]), components):
        if count != 3 or space not in (None, _YCC):
            raise Unsupported("subsampled channels that do not divide its size")
        header.traits = ("uneven",)
    if header.alpha and 2 in described.get(b"cdef", b"")[5::6]:  # the type of each channel
        header.traits += ("premultiplied",)
    header.extent = _extent(data, at)
    header.spans = [(at, header.extent)]
    return header


def _color_space(described: bytes) -> int | None:
    """The number of the colour space, from the first box that gives one."""
    for name, start, _ in boxes.walk(described):
        if name == b"colr" and described[start] == 1:
            return int.from_bytes(described[start + 3 : start + 7])
    return None


def _uneven(grid: tuple[int, ...], components: bytes) -> bool:
    """An edge of the image or of a tile falls between the samples of a channel."""
    for axis in (0, 1):
        end, start, tile, first_tile = grid[axis::2]
        edges = (start, end) if first_tile + tile >= end else (start, end, tile, first_tile)
        if any(edge % (step or 1) for edge in edges for step in components[axis + 1 :: 3]):
            return True
    return False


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
    """The file with its end marker, which OpenJPEG insists on, and with no profile to apply."""
    if 0 <= len(data) - header.extent < 2:
        data = data[: header.extent] + _END
    start = header.spans[0][0]
    # imagecodecs would convert to sRGB. OpenJPEG passes over a profile of the third method.
    return data[:start].replace(b"colr\2", b"colr\3") + data[start:]
