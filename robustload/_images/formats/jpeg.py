"""JPEG. A file that lacks pixels is told from one that lacks only its end marker.

libjpeg fills what is missing with grey and at most warns, so its output alone proves nothing.
"""

import re
import struct
from collections.abc import Callable, Container, Iterator

import numpy as np

from robustload._images.formats.ifd import exif_orientation
from robustload._images.types import (
    Array,
    Color,
    Damaged,
    Data,
    Header,
    Incomplete,
    Truncated,
    Unsupported,
)

END = b"\xff\xd9"
_EOI, _SOS, _INTERVAL, _JFIF, _EXIF = 0xD9, 0xDA, 0xDD, 0xE0, 0xE1
_FRAMES = {
    0xC0: (),
    0xC1: (),
    0xC2: ("progressive",),
    0xC3: ("lossless",),
    0xC9: ("arithmetic",),
    0xCA: ("progressive", "arithmetic"),
    0xF7: ("JPEG-LS",),
}
_NEEDED = {*_FRAMES, 0xC4, 0xCC, 0xDB, _INTERVAL, _JFIF, 0xEE}
"""Frames, tables, the restart interval, and the JFIF and Adobe segments that fix the colours."""
_COLORS: dict[int, Color] = {1: "gray", 3: "rgb", 4: "cmyk"}
_SEGMENT = struct.Struct(">HH")
_CODES = frozenset((*range(0xFFC0, 0xFFD0), *range(0xFFD9, 0xFFFF)))
_NOT_HEADER = frozenset((0xFFC4, 0xFFDB, 0xFFE0, *range(0xFFE2, 0xFFF0)))
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART = re.compile(rb"(?<!\xff)\xff++([\xd0-\xd7])(?!\Z)")
_NOISE = b"\x5a\x96\xc3\x69" * 16
_PROBE = _NOISE + b"".join(bytes([0xFF, 0xD0 + restart]) + _NOISE for restart in range(8))
"""More scan data. It changes the pixels only if the decoder was still waiting for some."""


def _segments(data: Data, skip: Container[int] = ()) -> Iterator[tuple[int, int, int]]:
    """Marker, start and end of each segment, passing over scan data and junk between them."""
    at, last, unpack = 2, len(data) - 4, _SEGMENT.unpack
    while at <= last:
        code, length = unpack(data[at : at + 4])
        if code in skip:
            at += 2 + length
        elif code in _CODES:
            yield code & 0xFF, at, at + 2 + length
            at += 2 + length
        else:
            found = _MARKER.search(data[at + 1 : at + 16386])
            at += 1 + found.start() if found else 16384


def parse(data: Data) -> Header:
    header, orientation = None, 0
    for marker, start, end in _segments(data, _NOT_HEADER):
        if marker in _FRAMES:
            header = _frame(marker, data[start + 4 : start + 22])
        elif marker == _EXIF and not orientation and data[start + 4 : start + 9] == b"Exif\0":
            orientation = exif_orientation(data[start + 10 : end])
        elif marker == _SOS and header:
            header.orientation = orientation or 1
            if "progressive" in header.traits or data[start + 4 : start + 5][0] < header.samples:
                header.traits += ("scans",)
            # Huffman coding spends a bit or more per block.
            if "arithmetic" not in header.traits and "JPEG-LS" not in header.traits:
                header.extent = header.width * header.height // 512
            return header
        elif marker in (0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF):
            raise Unsupported("hierarchical or arithmetic lossless coding")
        elif marker in (_SOS, _EOI):
            raise Damaged("damaged: it has no frame header before its pixel data")
    raise Incomplete("truncated or damaged: it ends before its pixel data begins")


def _frame(marker: int, fields: bytes) -> Header:
    depth, height, width, count = struct.unpack_from(">BHHB", fields)
    if not (1 <= count <= 4 and 2 <= depth <= 16):
        raise Damaged("damaged: its frame header is not valid")
    if count not in _COLORS or (count == 4 and _FRAMES[marker] == ("JPEG-LS",)):
        raise Unsupported(f"{count} channels of no known colours")
    if width and not height:
        raise Unsupported("its height stated after its pixel data (DNL)")
    if count > 1 and len(set(sampling := fields[7 : 6 + 3 * count : 3])) > 1:
        for factors in zip(*(divmod(both, 16) for both in sampling), strict=True):
            if all(0 < n <= 4 for n in factors) and any(max(factors) % n for n in factors):
                raise Unsupported("channels subsampled by a fraction")
    header = Header("JPEG", width, height, depth, _COLORS[count], count)
    header.traits = _FRAMES[marker]
    header.lossy = "lossless" not in header.traits and "JPEG-LS" not in header.traits
    return header


def is_embedded(data: bytes) -> bool:
    """Whether this JPEG is the thumbnail of another, whose start is lost and whose scans follow."""
    end = next((start for marker, start, _ in _segments(data) if marker == _EOI), len(data))
    return b"\xff\xda" in data[end:].partition(b"\xff\xd8\xff")[0]


def tidy(data: bytes, header: Header, partial: bool) -> bytes:
    """The first image without metadata, junk or end marker. Raises if whole scans are missing.

    libjpeg reports only its first warning, so fields that it warns of and then ignores are mended.
    """
    parts, scan = [data[:2]], None
    missing = 64 * header.samples
    for marker, start, end in _segments(data):
        if scan is not None:
            parts.append(data[scan:start])
            scan = None
        if marker == _EOI or end > len(data) or missing <= 0:
            break
        if marker == _SOS:
            scan = start
            missing -= _finished_coefficients(data[start + 4 : end], header)
            if "progressive" not in header.traits and "lossless" not in header.traits:
                parts.append(data[start : end - 3] + b"\0\x3f\0")  # all coefficients, all bits
                scan = end
        elif marker == _JFIF and "lossless" in header.traits:
            continue  # JFIF implies YCbCr, but lossless files store RGB, and libjpeg refuses that.
        elif marker == _JFIF and end > start + 9 and data[start + 4 : start + 9] == b"JFIF\0":
            parts.append(data[start : start + 9] + b"\1" + data[start + 10 : end])  # the version
        elif marker in _NEEDED:
            parts.append(data[start:end])
    if scan is not None:
        last = data[scan:].removesuffix(END)
        # An unfinished copy may be zeros up to its full size, and zeros decode without complaint.
        parts.append(last if data.endswith(END) else last[: len(last.rstrip(b"\0")) + 8])
    if missing > 0 and not partial:
        raise Truncated()
    return b"".join(parts).rstrip(b"\xff")


def _finished_coefficients(scan_header: bytes, header: Header) -> int:
    if len(scan_header) < 6:
        raise Damaged("damaged: the header of a scan is not valid")
    first, last, precision = scan_header[-3:]
    if "progressive" not in header.traits:
        return 64 * scan_header[0]
    return 0 if precision & 15 else (last - first + 1) * scan_header[0]


def decode(data: bytes, header: Header, partial: bool, lenient: Callable[[bytes], Array]) -> Array:
    """Decode with a decoder that would invent missing pixels, and raise if it did."""
    body = tidy(data, header, partial)
    pixels = lenient(body + END)
    # An arithmetic coder leaves out its last zeros, so a whole scan may want more data too.
    arithmetic = "arithmetic" in header.traits
    if partial or (arithmetic and data.rfind(END) > data.rfind(b"\xff\xda")):
        return pixels

    def probe(stream: bytes) -> Array:
        changed: Array = np.atleast_3d(pixels != lenient(stream + _PROBE + END))
        return changed

    padded = body if arithmetic else _padded(body, header)
    if not (anywhere := probe(padded)).any():
        return pixels
    rows: Array = (anywhere if padded == body else probe(body)).max(axis=(1, 2))
    if rows.any():
        raise Truncated(None if "scans" in header.traits else rows.argmax() / len(rows))
    # The last bits of a single block may be missing: nothing is left grey for that.
    if anywhere.any(axis=2).mean() * header.width * header.height > 64:
        raise Damaged("damaged: a part of its pixel data is lost")
    return pixels


def _padded(body: bytes, header: Header) -> bytes:
    """The JPEG with noise added after each run of scan data. Raises if a restart is lost."""
    parts: list[bytes] = []
    at, scanning, components, interval, needed = 0, False, b"", 0, 0
    for marker, start, end in (*_segments(body), (_EOI, len(body), len(body))):
        if scanning:
            scan = body[at:start].rstrip(b"\xff")
            restarts = _RESTART.findall(scan)[:needed]  # any others lie in padding
            if any(code[0] != 0xD0 + n % 8 for n, code in enumerate(restarts)):
                raise Damaged("damaged: a part of its pixel data is lost")
            parts += _RESTART.sub(lambda found: _NOISE + found[0], scan), _NOISE * (marker != _EOI)
        parts.append(body[start if scanning else at : end])
        at, scanning = end, marker == _SOS
        if marker in _FRAMES:
            components = body[start + 10 : end]
        elif marker == _INTERVAL:
            interval = int.from_bytes(body[start + 4 : start + 6])
        elif scanning:
            needed = (
                interval and (_units(header, components, body[start + 4 : end]) - 1) // interval
            )
    return b"".join(parts)


def _units(header: Header, components: bytes, scan_header: bytes) -> int:
    """The minimum coded units of a scan, in which its restart interval is counted."""
    factors = [divmod(both, 16) for both in components[1::3]]
    across, down = 1, 1
    if scan_header[0] == 1:  # a component on its own is coded block by block
        across, down = factors[max(components[::3].find(scan_header[1]), 0)]
    side = 1 if "lossless" in header.traits else 8
    wide, high = side * max(n for n, _ in factors), side * max(n for _, n in factors)
    return -(header.width * across // -wide) * -(header.height * down // -high)


def inks(pixels: Array, header: Header) -> Array:
    """libjpeg's output with CMYK as amounts of ink: files store it inverted, as Adobe does."""
    return header.peak - pixels if header.color == "cmyk" else pixels
