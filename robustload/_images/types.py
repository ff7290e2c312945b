"""What passes between the header parsers, the decoders and their callers."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec
from numpy.typing import NDArray

from robustload._faults.types import Cause

Array = NDArray[Any]
Color = Literal["gray", "rgb", "palette", "cmyk"]


class Data(Protocol):
    """A file's bytes, in memory or not."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class Header(msgspec.Struct):
    """What a file says about its first image or a later page, before any rotation or expansion."""

    format: str
    """PNG, JPEG, TIFF, WEBP, GIF, BMP, PNM, JPEG2000, JXL, AVIF or HEIC."""
    width: int
    height: int
    depth: int
    """Bits per sample."""
    color: Color
    samples: int
    """Samples per pixel, with alpha and any further bands. A palette index is one."""
    alpha: bool = False
    """The last sample is opacity."""
    orientation: int = 1
    """EXIF's, from 1 to 8."""
    kind: str = "u"
    """The samples' numpy kind: `u`, `i` or `f`."""
    maxval: int = 0
    """The value of white, where the file states one."""
    stated_peak: int = 0
    """The white of a lower depth that a deep file claims to hold. Its values may still have been
    scaled up to the full range, as PNG asks."""
    palette: Array | None = None
    """N×3 uint8, or N×4 where entries are transparent."""
    key: tuple[int, ...] | None = None
    """The grey level or colour that stands for transparent."""
    traits: tuple[str, ...] = ()
    """Features of the encoding that decide which decoders suit it."""
    spans: Sequence[tuple[int, int]] = ()
    """Where the pixel data starts and ends, in one piece or several."""
    extent: int = 0
    """The bytes that the file needs to hold all its pixels, where the header tells."""
    tile: int = 0
    """Pixels in a buffer that a decoder allocates whatever the image's size."""
    other_pages: int = 0
    """A TIFF's further pages of the first page's size, which reading one page leaves out.
    Thumbnails, pyramid levels and transparency masks do not count."""
    channel_pages: bool = False
    """A TIFF declares that this page and its `other_pages` are the channels of one image."""
    page: int = 0
    """Which page of a TIFF this header describes."""
    canvas: bool = False
    """The pixel data need not cover the image, so a tiny file can claim any size."""
    lossy: bool = False
    """The compression may have shifted the values."""

    @property
    def peak(self) -> int:
        """The full range of an unsigned sample."""
        return self.maxval or (1 << self.depth) - 1

    @property
    def channels(self) -> int:
        """Channels after a palette, a transparent colour or CMYK is expanded."""
        if self.palette is not None:
            return int(self.palette.shape[1]) + self.alpha
        return self.samples + (self.key is not None) - (self.color == "cmyk")

    @property
    def transparent(self) -> bool:
        """Whether the last of the `channels` is alpha."""
        in_palette = self.palette is not None and self.palette.shape[1] == 4
        return self.alpha or in_palette or self.key is not None

    @property
    def upright_size(self) -> tuple[int, int]:
        """Height and width once the orientation is applied."""
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


class Decoded(msgspec.Struct):
    """H×W×C pixels in native byte order, writable and the caller's own, not yet rotated."""

    pixels: Array
    header: Header
    decoder: str
    path: str | None

    @property
    def peak(self) -> int:
        """The value of white in expanded, unsigned pixels."""
        return 255 if self.header.palette is not None else max(self.header.peak, 255)


class Damaged(Exception):
    """Proof that the bytes do not hold the image. Any decoder's pixels are then ignored."""

    cause: Cause = "damaged"


class Incomplete(Damaged):
    """The file ends, or seems to end, before all that its format requires."""

    cause = "truncated"


class Truncated(Incomplete):
    """The pixel data stops early, at `share` of the image if that is known."""

    def __init__(self, share: float | None = None) -> None:
        percent = min(max(round((share or 0) * 100), 1), 99)
        where = "before its last pixel" if share is None else f"at about {percent}%"
        super().__init__(f"truncated, cut off {where}")


class Unsupported(Exception):
    """The file may be sound, but uses a feature that cannot be read."""


class Unavailable(Unsupported):
    """A decoder, or a codec that the decoder needs, is not installed or does not load."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"not available ({reason})")
