"""The format and header of an image, from its content and without decoding it."""

import re
import struct
from collections.abc import Callable
from functools import partial

from robustload._images import cached, diagnose
from robustload._images.formats import bmp, gif, heif, jpeg, jpeg2000, jxl, png, pnm, tiff, webp
from robustload._images.source import Source, load, refusal
from robustload._images.types import Damaged, Data, Header, Unsupported

EXTENSIONS = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".tif", ".tiff", ".btf"),
    *(".webp", ".gif", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".jxl", ".avif", ".heic", ".heif", ".hif"),
)

_FORMATS: dict[str, tuple[bytes, Callable[[Data], Header]]] = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", png.parse),
    "JPEG": (rb"\xff\xd8\xff|\A\xff\xd8(?=.{1,500}\xff\xe0..JFIF)", jpeg.parse),
    "TIFF": (rb"II[*+]\x00|MM\x00[*+]", tiff.parse),
    "WEBP": (rb"RIFF....WEBP", webp.parse),
    "GIF": (rb"GIF8[79]a", gif.parse),
    "BMP": (rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00", bmp.parse),
    "PNM": (rb"\AP[1-6]\s", pnm.parse),
    "JPEG2000": (rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51", jpeg2000.parse),
    "JXL": (rb"\A\xff\x0a|\x00\x00\x00\x0cJXL ", jxl.parse),
    "AVIF": (rb"....ftyp(?:....){0,8}?avi[fs]", partial(heif.parse, "AVIF")),
    "HEIC": (rb"....ftyp(?:....){0,8}?he[iv][cxms]", partial(heif.parse, "HEIC")),
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), magic) for name, (magic, _) in _FORMATS.items()), re.S
)
_HEAD = 4096
"""Bytes in which a signature is looked for."""
_HEADER_EAGER = 1 << 16


def identify(data: Data) -> str | None:
    """The format that these bytes hold, or `None`."""
    found = _locate(data)
    return found.lastgroup if found else None


def read_header(source: Source) -> Header:
    """The header of an image, reading little more of its file than that. Raises `DecodeError`."""
    return parse(*load(source, _HEADER_EAGER))[0]


def read_geometry(source: Source) -> tuple[int, int, int]:
    """An image's height, width and orientation as stored, which a loader's cache keeps too."""
    return cached.read(source, _HEADER_EAGER, "geometry", "RECORD", _geometry)[1:]


def _geometry(data: Data, path: str | None) -> tuple[bytes, int, int, int]:
    header = parse(data, path)[0]
    return b"", int(header.height), int(header.width), int(header.orientation)


def parse(data: Data, path: str | None) -> tuple[Header, Data]:
    """The header, and the data without any junk before it. Raises `DecodeError`."""
    found = _locate(data)
    if found is None:
        raise refusal(path, *diagnose.describe(data[:_HEAD]))
    name = str(found.lastgroup)
    if found.start():
        data = data[found.start() :]
    if name == "BMP" and (start := bmp.embedded_start(data)):
        inner = _SIGNATURE.match(data[start : start + 512])
        if inner and inner.lastgroup in ("JPEG", "PNG"):
            name, data = inner.lastgroup, data[start:]
    return checked_header(name, _FORMATS[name][1], data, path), data


def checked_header(
    name: str, parser: Callable[[Data], Header], data: Data, path: str | None
) -> Header:
    """What the parser of the format `name` gives, with its errors turned into `DecodeError`."""
    try:
        header = parser(data)
        if header.width <= 0 or header.height <= 0 or header.samples <= 0:
            raise Damaged("damaged: its header gives it no pixels")
    except Unsupported as error:
        raise refusal(path, f"this {name} has {error}, which is not supported") from None
    except Damaged as error:
        raise refusal(path, f"this {name} is {error}", error.cause) from None
    except (struct.error, LookupError):
        problem = f"this {name} is truncated or damaged in its header ({len(data):,} bytes in all)"
        raise refusal(path, problem, "truncated") from None
    return header


def _locate(data: Data) -> re.Match[bytes] | None:
    if found := _SIGNATURE.match(data[:512]):
        return found
    head = data[:_HEAD]
    found = None if diagnose.is_other_format(head) else _SIGNATURE.search(head)
    # What follows junk must be the image itself, never the thumbnail of one whose start is lost.
    if found is None or re.search(rb"Exif\0|JFIF\0|Photoshop 3", head[: found.start()]):
        return None
    if found.lastgroup == "JPEG" and jpeg.is_embedded(data[found.start() :]):
        return None
    return found
