"""An image as its file stores it, from which each reader's own result can be made."""

import io
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import takewhile
from typing import Any

import numpy as np

from robustload._faults.types import DecodeError
from robustload._images import chain, color, sniff
from robustload._images.formats import png
from robustload._images.source import Source, load, refusal
from robustload._images.types import Array, Header

_PLUGINS = {"BMP": "Bmp", "GIF": "Gif", "JPEG": "Jpeg", "PNG": "Png", "TIFF": "Tiff"}
"""Pillow's plugins that read a header in Python alone, and so cannot crash on it."""


@dataclass
class Stored:
    """The first image of a file."""

    header: Header
    data: bytes
    path: str | None

    def samples(self, shrink: int = 1) -> Array:
        """H×W×C palette indices, unscaled levels or amounts of ink, not rotated."""
        return chain.run(self.header, self.data, self.path, shrink).pixels

    def levels(self) -> tuple[Array, Array | None]:
        """Grey or RGB exactly as stored, and the band after them, be it opacity or not."""
        samples, count = self.samples(), 3 if self.header.color == "rgb" else 1
        extra = samples[..., count : count + 1]
        return samples[..., :count], extra if extra.size else None

    def colors(self, shrink: int = 1) -> tuple[Array, Array | None]:
        """Grey or RGB on the full range of its type, and the opacity where there is any."""
        header = self.header
        pixels = color.expand(self.samples(shrink), header)
        if header.format in ("JPEG2000", "AVIF", "HEIC") and 8 < header.depth < 16:
            pixels = color.cast(pixels / header.peak * 65535, pixels.dtype)
        indexed = header.palette is not None and header.palette.shape[1] == 4
        if header.alpha or indexed or header.key is not None:
            return pixels[..., :-1], pixels[..., -1:]
        if pixels.shape[2] not in (1, 3):
            raise self.beyond(f"{header.samples} bands")
        return pixels, None

    def painted(self, alpha: Array | None) -> Array:
        """H×W×1: where a GIF's first frame paints its canvas. `alpha` is that of `colors`."""
        size = self.header.height, self.header.width, 1
        painted: Array = np.ones(size, bool) if alpha is None else alpha > 0
        if self.in_pillow is not None:
            left, top, right, bottom = self.in_pillow.dispose_extent
            painted[:top] = painted[bottom:] = painted[:, :left] = painted[:, right:] = False
        return painted

    def on_background(self) -> tuple[Array, Array | None]:
        """A GIF's `colors`, with its background colour wherever its frame paints nothing."""
        pixels, alpha = self.colors()
        flags, index = self.data[10:12]
        listed = flags & 0x80 and index < 2 << (flags & 7)
        background = self.data[13 + 3 * index : 16 + 3 * index] if listed else bytes(3)
        return np.where(self.painted(alpha), pixels, np.frombuffer(background, np.uint8)), alpha

    def in_channels(self, pixels: Array, alpha: Array | None, channels: int) -> Array:
        """As torch's decoders give grey or RGB, with alpha if `channels` is even."""
        pixels = self.gray(pixels, 0.2989) if channels < 3 else as_rgb(pixels)
        if channels % 2:
            return pixels
        if alpha is None:
            white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
            alpha = np.full_like(pixels[..., :1], white)
        return np.dstack([pixels, alpha])

    def gray(self, pixels: Array, red: float) -> Array:
        """Colours as grey. A PNG's are mixed as libpng does it, with this weight for red."""
        if pixels.shape[2] == 1:
            return pixels
        if self.header.format != "PNG":
            return color.luma(pixels)
        weights = np.array([int(red * 32768), int(0.587 * 32768), 0])
        weights[2] = 32768 - weights.sum()
        if abs((gamma := self._gamma()) - 1) > 0.05:
            white = np.iinfo(pixels.dtype).max
            light = np.rint((pixels / white) ** (1 / gamma) * white) @ weights / 32768
            mixed = np.rint((np.rint(light) / white) ** gamma * white)
            gray = np.where(np.ptp(pixels, axis=2) == 0, pixels[..., 0], mixed)
        else:
            gray = (pixels @ weights + (16384 if pixels.itemsize == 2 else 0)) >> 15
        return gray.astype(pixels.dtype)[..., None]

    def _gamma(self) -> float:
        chunks = self.before_pixels()
        if b"sRGB" in chunks:
            return 1 / 2.2
        return int.from_bytes(chunks.get(b"gAMA", b"")[:4]) / 100_000 or 1

    def before_pixels(self) -> dict[bytes, bytes]:
        """The content of each chunk that precedes a PNG's pixel data, by the chunk's name."""
        leading = takewhile(lambda chunk: chunk[0] != b"IDAT", png.chunks(self.data))
        return {name: self.data[start:end] for name, start, end in leading}

    @cached_property
    def in_pillow(self) -> Any:
        """The file as Pillow opens it, not loaded, or `None`."""
        if (name := _PLUGINS.get(self.header.format)) is None:
            return None
        plugin = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
        try:
            return plugin(io.BytesIO(self.data))
        except Exception:
            return None

    def is_apng(self) -> bool:
        return self.header.format == "PNG" and b"acTL" in self.before_pixels()

    def has_more_frames(self) -> bool:
        if self.is_apng():  # An image with no fcTL before it is not among the counted frames.
            chunks = self.before_pixels()
            return int.from_bytes(chunks[b"acTL"][:4]) + (b"fcTL" not in chunks) > 1
        if self.header.format == "AVIF":
            return self.data[8:12] == b"avis"
        try:
            return "animated" in self.header.traits or getattr(self.in_pillow, "is_animated", False)
        except Exception:  # What cannot be found cannot be read either.
            return False

    def beyond(self, feature: str) -> DecodeError:
        """The error for a sound file whose reader cannot be imitated."""
        return refusal(
            self.path,
            f"the dataset's reader failed on this {self.header.format}, and with {feature} no "
            "fallback decoder gives what that reader would. Read it with robustload.read_image",
        )


def locate(source: Source, path: str | None) -> Stored:
    """Read the file and its header. `path` names a source that is only bytes."""
    data, _ = load(source, chain.EAGER)
    return Stored(*chain.admit(data, path, chain.MAX_PIXELS))


def problem_with(source: Source, path: str | None, only: str | None = None) -> DecodeError | None:
    """Why the decoder chain refuses an image, if it does. With `only`, other formats pass."""
    try:
        data, _ = load(source, chain.EAGER)
        if only is None or sniff.identify(data) == only:
            header, data, path = chain.admit(data, path, chain.MAX_PIXELS)
            # At libjpeg's greatest reduction, all of the coded data is still read.
            chain.run(header, data, path, shrink=8 if only == "JPEG" else 1)
    except DecodeError as error:
        return error
    except (OSError, TypeError, ValueError):  # The source cannot be read, so nothing is known.
        pass
    return None


def high_bytes(pixels: Array) -> Array:
    """16-bit samples cut to 8 bits, as libpng and Pillow do it."""
    return (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels


def as_rgb(pixels: Array) -> Array:
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
