"""WebP: a still image, or the first frame of an animation."""

import struct

from robustload._images.formats.ifd import exif_orientation
from robustload._images.types import Data, Header, Incomplete


def parse(data: Data) -> Header:
    header = Header("WEBP", 0, 0, 8, "rgb", 3)
    at, size = 12, min(len(data), int.from_bytes(data[4:8], "little") + 8)
    while at + 8 <= size:
        name, length = struct.unpack("<4sI", data[at : at + 8])
        start, at = at + 8, at + 8 + length + length % 2
        if name == b"VP8X":
            flags, width, height = struct.unpack("<B3x3s3s", data[start : start + 10])
            header.width, header.height = (int.from_bytes(n, "little") + 1 for n in (width, height))
            header.alpha = bool(flags & 0x10)
        elif name == b"EXIF":
            header.orientation = exif_orientation(data[start : start + length])
        elif name == b"ALPH":
            header.alpha = True
        elif name in (b"VP8 ", b"VP8L", b"ANMF") and not header.extent:
            header.extent = start + length
            _read_frame(header, name, data[start : start + 12])
    if not header.extent:
        raise Incomplete("truncated or damaged: it has no pixel data")
    header.samples += header.alpha
    return header


def _read_frame(header: Header, name: bytes, head: bytes) -> None:
    if name == b"ANMF":
        size = [int.from_bytes(n, "little") + 1 for n in struct.unpack("<6x3s3s", head)]
        inset = size != [header.width, header.height]
        header.traits = ("animated", "inset") if inset else ("animated",)
        header.canvas = inset
        return
    header.tile = header.width * header.height
    if name == b"VP8L":
        (bits,) = struct.unpack_from("<I", head, 1)
        header.width, header.height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        header.alpha = bool(bits >> 28 & 1)
    else:
        header.lossy = True
        header.width, header.height = (n & 0x3FFF for n in struct.unpack_from("<6xHH", head))


def tidy(data: bytes, header: Header) -> bytes:
    """The file up to the end of its first frame, so that what follows cannot fail it."""
    body = data[8 : header.extent] + bytes(header.extent % 2)
    return b"RIFF" + struct.pack("<I", len(body)) + body
