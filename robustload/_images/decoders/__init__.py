"""Which decoders may see which files, in order: by rightness, then by speed.

A decoder is never listed for something that it gets wrong in silence. Each is a module here with a
function per format, `(data, header, shrink, partial) -> samples`, which gives what the file stores:
palette indices, unscaled levels, amounts of ink. It may divide the size by `shrink`, rounding up,
and under `partial` it fills in the pixels that a truncated file lacks, or raises.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from robustload._images.types import Header

OPTIONAL = frozenset({"imageio"})
"""Decoders that need a package which robustload does not install, for formats that others cover."""

CHECKED_ALIKE = frozenset({"PNG", "JPEG"})
"""Formats whose decoders share one check for truncation, which therefore runs only once."""


def _always(header: Header) -> bool:
    return True


def _plain(header: Header) -> bool:
    return "plain" in header.traits


def _eight_bit(header: Header) -> bool:
    rare_jpeg = "lossless" in header.traits or "JPEG-LS" in header.traits
    return header.depth == 8 and header.kind == "u" and not rare_jpeg


def _still(header: Header) -> bool:
    return "animated" not in header.traits


def _rare_bmp(header: Header) -> bool:
    return "runs" in header.traits or "masks" in header.traits


def _pillow_tiff(header: Header) -> bool:
    """Whether Pillow reads a TIFF right. It cuts deep colour, drops bands and misreads signs."""
    if "big-endian BigTIFF" in header.traits:
        return False
    if header.samples == 1:
        usual = (header.kind, header.depth) in (("u", 1), ("u", 8), ("u", 16))
        return usual and (header.depth < 16 or "inverted" not in header.traits)
    bands = header.samples - header.alpha - {"rgb": 3, "cmyk": 4}.get(header.color, 1)
    return _eight_bit(header) and not bands and "premultiplied" not in header.traits


def _pillow_jpeg2000(header: Header) -> bool:
    """Whether Pillow reads a JPEG 2000 right. It rounds a subsampled channel's size wrongly."""
    if "uneven" in header.traits:
        return False
    deep_gray = (header.depth, header.samples, header.kind) == (16, 1, "u")
    return deep_gray or (_eight_bit(header) and header.samples <= 4)


ORDER: dict[str, dict[str, Callable[[Header], bool]]] = {
    "PNG": {"imagecodecs": _always, "pillow": _always},
    "JPEG": {"simplejpeg": _eight_bit, "pillow": _eight_bit, "imagecodecs": _always},
    "TIFF": {
        "numpy": lambda header: "raw" in header.traits,
        "imagecodecs": _plain,
        "tifffile": lambda header: "ycbcr" not in header.traits,
        "pillow": _pillow_tiff,
    },
    "WEBP": {
        # imagecodecs 2026.5.10 puts a lone frame in the corner, and leaves the rest unwritten.
        "imagecodecs": lambda header: "inset" not in header.traits,
        "pillow": _always,
        "imageio": _still,
    },
    "GIF": {"pillow": _always, "imagecodecs": _plain},
    "BMP": {
        "numpy": _rare_bmp,
        "imagecodecs": _plain,
        # Before Pillow 13, an odd number of 4-bit pixels among the runs loses its last.
        "pillow": lambda header: not _rare_bmp(header),
        "imageio": _plain,
    },
    "PNM": {"numpy": _always, "pillow": lambda header: header.maxval == 255 or header.depth == 1},
    "JPEG2000": {
        "imagecodecs": lambda header: _plain(header) or "uneven" in header.traits,
        "pillow": _pillow_jpeg2000,
    },
    "JXL": {"imagecodecs": _always},
    "AVIF": {"pillow": _eight_bit, "imagecodecs": _always},
    "HEIC": {"pillow-heif": _always},
}
NAMES = tuple(dict.fromkeys(name for order in ORDER.values() for name in order))

OF_FRAMES = dict.fromkeys(("GIF", "PNG", "WEBP", "AVIF", "JPEG"), "pillow") | {"JXL": "imagecodecs"}
"""Whose `decode_frames(data, header)` gives the samples and header of each later frame."""


def suited(header: Header) -> list[str]:
    """The decoders for this image in the order in which they are tried, installed or not."""
    return [name for name, suits in ORDER[header.format].items() if suits(header)]


@cache
def load(name: str, format: str) -> Callable[..., Any] | str:
    """A decoder's function for a format or for "frames", or the reason why it cannot be loaded."""
    try:
        module = import_module(f"{__name__}.with_{name.replace('-', '_')}")
    except MemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    decoder: Callable[..., Any] = getattr(module, f"decode_{format.lower()}")
    return decoder
