"""TIFF and BigTIFF: the header of one page, and where the other pages are."""

import re
import struct
from contextlib import suppress
from itertools import islice
from operator import add

import numpy as np

from robustload._images.formats import ifd, jpeg
from robustload._images.types import Color, Damaged, Data, Header, Unsupported

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER = 256, 257, 258, 259, 262, 266
_STRIP_OFFSETS, _SAMPLES, _STRIP_BYTES, _PLANAR, _PREDICTOR = 273, 277, 279, 284, 317
_COLOR_MAP, _TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_BYTES = 320, 322, 323, 324, 325
_STRIP_ROWS, _EXTRA, _SAMPLE_FORMAT, _VOLUME, _DNG = 278, 338, 339, 32997, 50706
_SUBFILE, _DESCRIPTION, _MAX_SAMPLE, _SUBSAMPLING = 254, 270, 281, 530
_REDUCED_OR_MASK = 0b101
_WANTED = frozenset(
    (
        *(_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER, ifd.ORIENTATION),
        *(_STRIP_OFFSETS, _SAMPLES, _STRIP_BYTES, _PLANAR, _PREDICTOR, _COLOR_MAP, _TILE_WIDTH),
        *(_TILE_HEIGHT, _TILE_OFFSETS, _TILE_BYTES, _EXTRA, _SAMPLE_FORMAT, _VOLUME, _DNG),
        *(_STRIP_ROWS, _MAX_SAMPLE, _SUBSAMPLING),
    )
)
_COLORS: dict[int, tuple[Color, int]] = {
    0: ("gray", 1),
    1: ("gray", 1),
    2: ("rgb", 3),
    3: ("palette", 1),
    5: ("cmyk", 4),
    6: ("rgb", 3),
}
_OTHER_COLORS = {
    **dict.fromkeys((8, 9, 10), "Lab colours"),
    **dict.fromkeys((32803, 34892), "a camera's raw data"),
    **dict.fromkeys((32844, 32845), "LogLuv colours"),
}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}
_NONE, _JPEG, _OLD_JPEG = 1, 7, 6
_JPEGS = (_JPEG, _OLD_JPEG)
_FAX = (2, 3, 4)
_COMMON = (_NONE, 5, 8, 32773, 32946)  # LZW, Deflate, PackBits
_CHANNEL_COUNT = re.compile(
    rb'(?m)^channels=(\d{1,6})$|\bSizeC="(\d{1,6})"|\A{"shape": \[(\d{1,6}),.*"axes": "CYX"'
)
"""How ImageJ, OME-XML and tifffile state the number of channels."""


def parse(data: Data) -> Header:
    header = parse_page(data, 0)
    header.other_pages = len(later_pages(data, header)[0])
    if header.other_pages and header.samples == 1 and header.palette is None:
        stated = _CHANNEL_COUNT.search(ifd.read_text(data, _DESCRIPTION))
        count = int(stated[stated.lastindex or 0]) if stated else 0
        header.channel_pages = count == header.other_pages + 1
    return header


def parse_page(data: Data, at: int) -> Header:
    """The header of the page whose directory starts at `at`, or of the first page for 0."""
    tags = ifd.read_tags(data, _WANTED, at)
    first = {tag: values[0] for tag, values in tags.items()}
    samples, depth = first.get(_SAMPLES, len(tags.get(_BITS, (1,)))), first.get(_BITS, 1)
    usual = 2 if samples > 2 else 0 if first.get(_COMPRESSION) in _FAX else 1
    photometric = first.get(_PHOTOMETRIC, usual)
    kind = _KINDS.get(first.get(_SAMPLE_FORMAT, 1))
    if _DNG in tags or data[8:11] == b"CR\x02":
        raise Unsupported("a camera's raw data")
    if photometric not in _COLORS:
        named = _OTHER_COLORS.get(photometric)
        raise Unsupported(named or f"colours of photometric interpretation {photometric}")
    if photometric == 5 and (samples < 4 or kind == "i"):
        raise Unsupported("inks that are signed or are not CMYK")
    in_planes = first.get(_PLANAR) == 2 and samples > 1 and first.get(_COMPRESSION) not in _JPEGS
    if photometric == 6 and in_planes and tags.get(_SUBSAMPLING) != (1, 1):
        raise Unsupported("subsampled YCbCr in separate planes")
    if kind is None or len(set(tags.get(_BITS, ())[:samples])) > 1 or first.get(_VOLUME, 1) > 1:
        raise Unsupported("complex samples, channels of unequal depth or a volume in one page")
    color, needed = _COLORS[photometric]
    if photometric == 6 and samples == 1:
        color, needed, photometric = "gray", 1, 1
    if samples < needed or not 1 <= depth <= 64:
        raise Damaged("damaged: its samples do not fit its colours")
    header = Header("TIFF", first[_WIDTH], first[_HEIGHT], depth, color, samples)
    header.kind, header.lossy = kind, first.get(_COMPRESSION) in _JPEGS
    header.orientation = ifd.orientation(tags)
    stated = first.get(_MAX_SAMPLE, 0)  # Some writers give the image's own largest value there.
    if kind == "u" and 255 <= stated < header.peak and (stated + 1).bit_count() == 1:
        header.stated_peak = stated
    header.tile = first.get(_TILE_WIDTH, 0) * first.get(_TILE_HEIGHT, 0)
    # Writers often leave the alpha of RGBA undeclared; a declared extra band is data.
    extra = tags.get(_EXTRA, (2 if color == "rgb" else 0,))[-1]
    header.alpha = samples == needed + 1 and extra in (1, 2)
    if color == "palette":
        if kind != "u" or depth > 16 or (samples > 1 and depth != 8):
            raise Unsupported("a palette with signed, packed or wide indices")
        table = np.array(tags[_COLOR_MAP][: len(tags[_COLOR_MAP]) // 3 * 3], np.uint64)
        table >>= 8 if table.max(initial=0) > 255 else 0
        header.palette = np.ascontiguousarray(table.reshape(3, -1).T, np.uint8)
    _lay_out(header, tags, first, photometric)
    if "raw" not in header.traits and (share := _share_present(data, header, tags, first)) < 1:
        header.extent = max(header.extent, int(len(data) / max(share, 0.01)) + 1)
    if header.alpha and extra == 1:
        header.traits += ("premultiplied",)
    if data[:4] == b"MM\0+":
        header.traits += ("big-endian BigTIFF",)
    return header


def later_pages(data: Data, first: Header) -> tuple[list[int], list[int]]:
    """The numbers of the further pages that have the first page's size, and of those that do not.

    A page that is marked as a thumbnail, a pyramid level or a transparency mask is in neither list.
    """
    same: list[int] = []
    unlike: list[int] = []
    with suppress(struct.error):  # a broken directory does not fail the pages before it
        for number, at in islice(enumerate(ifd.directories(data)), 1, None):
            tags = ifd.read_tags(data, (_SUBFILE, _WIDTH, _HEIGHT), at)
            if not tags.get(_SUBFILE, (0,))[0] & _REDUCED_OR_MASK:
                size = tags.get(_WIDTH), tags.get(_HEIGHT)
                (same if size == ((first.width,), (first.height,)) else unlike).append(number)
    return same, unlike


def _lay_out(
    header: Header, tags: dict[int, tuple[int, ...]], first: dict[int, int], photometric: int
) -> None:
    compression = first.get(_COMPRESSION, _NONE)
    offsets = tags.get(_TILE_OFFSETS) or tags[_STRIP_OFFSETS]
    lengths = tags.get(_TILE_BYTES) or tags.get(_STRIP_BYTES, ())
    header.extent = max(map(add, offsets, lengths), default=0)
    planar = first.get(_PLANAR, 1) == 2 and header.samples > 1
    size = header.height * ((header.width * header.samples * header.depth + 7) // 8)
    if compression == _NONE and len(offsets) == 1 and not header.tile and photometric != 6:
        header.extent = offsets[0] + size  # some writers misstate a lone strip's length
    if photometric == 0:
        header.traits += ("inverted",)
    old_colors = compression == _OLD_JPEG and header.samples > 1
    if old_colors or (photometric == 6 and (compression != _JPEG or planar)):
        header.traits += ("ycbcr",)
    elif (
        compression in _COMMON
        and header.depth in (8, 16, 32, 64)
        and photometric in (1, 2, 3)
        and first.get(_FILL_ORDER, 1) == 1
        and not planar
        and all(lengths)
    ):
        header.traits += ("plain",)
        if compression == _NONE and not header.tile and first.get(_PREDICTOR, 1) == 1:
            gapless = tuple(map(add, offsets[:-1], lengths)) == offsets[1:]
            if gapless and header.extent >= offsets[0] + size:
                header.traits += ("raw",)
                header.spans = [(offsets[0], offsets[0] + size)]


def _share_present(
    data: Data, header: Header, tags: dict[int, tuple[int, ...]], first: dict[int, int]
) -> float:
    """The share of the strips or tiles that hold their pixels. tifffile leaves the others blank.

    One with neither an offset nor a length is blank on purpose, as in a sparse GeoTIFF.
    """
    compression = first.get(_COMPRESSION, _NONE)
    offsets = tags.get(_TILE_OFFSETS) or tags[_STRIP_OFFSETS]
    lengths = tags.get(_TILE_BYTES) or tags.get(_STRIP_BYTES) or offsets
    lone = len(offsets) == 1 and not header.tile
    if compression == _OLD_JPEG or (compression == _NONE and lone):
        return 1
    if lone and not lengths[0] and offsets[0]:  # Some scanners never fill the length in.
        rest = data[offsets[0] :]
        lengths = (len(rest) if compression != _JPEG or jpeg.END in rest else 0,)
    across = first.get(_TILE_WIDTH) or header.width or 1
    down = first.get(_TILE_HEIGHT) or first.get(_STRIP_ROWS) or header.height or 1
    planes = header.samples if first.get(_PLANAR) == 2 else 1
    needed = max(-(header.width // -across) * -(header.height // -down) * planes, 1)
    pieces = list(zip(offsets[:needed], lengths, strict=False))
    present = sum(bool(at) == bool(length) for at, length in pieces)
    if present < len(pieces) and _gapless(data, pieces):
        present = len(pieces)
    if compression == _JPEG and lengths is not offsets:
        # An unfinished copy may be zeros up to its full size, and libjpeg decodes them.
        at, length = max(pieces)
        if data[at + max(length - 16, 0) : at + length] == bytes(16):
            present -= jpeg.END not in data[at : at + length]
    return present / needed


def _gapless(data: Data, pieces: list[tuple[int, int]]) -> bool:
    """There is some data, and no room for more where the pieces of no length are said to lie.

    Older versions of tifffile give an empty tile the offset that its data would have had.
    """
    offsets, lengths = zip(*pieces, strict=True)
    if not (offsets[0] and any(lengths)) or tuple(map(add, offsets[:-1], lengths)) != offsets[1:]:
        return False
    end = offsets[-1]
    if lengths[-1] or not lengths[-2] or end + 1 >= len(data):
        return True
    # What follows a lone empty piece at the end is its data, unless a second pointer claims it.
    head, little = data[: min(offsets[0], 1 << 24)], data[:2] == b"II"
    size = 4 if end + 1 < 1 << 32 else 8
    pointers = (at.to_bytes(size, "little" if little else "big") for at in (end, end + 1))
    return sum(map(head.count, pointers)) > 1
