"""Colour on H×W×C arrays of any depth. On 8 bits every step equals Pillow's, bit for bit."""

import numpy as np

from robustload._images.types import Array, Header

_LUMA = (19595, 38470, 7471)
"""ITU-R 601 weights, in 65536ths."""
_BLACK = np.array([0, 0, 0, 255], np.uint8)


def expand(samples: Array, header: Header) -> Array:
    """Stored samples as grey or RGB of at least 8 bits, with alpha where there is transparency."""
    if header.palette is not None:
        # An index past the palette is opaque black, as in Pillow.
        table = np.vstack([header.palette, _BLACK[: header.palette.shape[1]]])
        colors = table.take(samples[..., 0], axis=0, mode="clip")
        return np.dstack([colors, samples[..., -1]]) if header.alpha else colors
    white = header.peak if header.kind == "u" else 1
    pixels = samples
    if "inverted" in header.traits or "premultiplied" in header.traits:
        pixels = _straighten(pixels, header, white)
    if header.color == "cmyk":
        paper = (white - _wide(pixels[..., :3])) * (white - _wide(pixels[..., 3:4])) / white
        pixels = np.dstack([cast(paper, pixels.dtype), pixels[..., 4:]])
    if header.key is not None:
        opaque = (samples != np.array(header.key, samples.dtype)).any(axis=2)
        pixels = np.dstack([pixels, opaque.astype(pixels.dtype) * white])
    if white < 255 and header.kind == "u":
        levels = cast(np.arange(white + 1) / white * 255, np.dtype(np.uint8))
        pixels = levels.take(pixels, mode="clip")
    return pixels


def _straighten(samples: Array, header: Header, white: int) -> Array:
    pixels = samples.copy()
    colors = pixels[..., :-1] if header.alpha else pixels
    if "premultiplied" in header.traits:
        opacity = np.where(pixels[..., -1:] > 0, pixels[..., -1:], white)
        straight = _wide(colors) * white / opacity
        colors[...] = np.minimum(straight, white) if header.kind == "u" else straight
    if "inverted" in header.traits and header.kind == "u":
        colors[...] = white - colors
    return pixels


def _wide(pixels: Array) -> Array:
    """Floats in which the product of two samples is exact, or as good as the samples are."""
    return pixels.astype(np.float32 if pixels.itemsize == 1 else np.float64)


def cast(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Floats as `dtype`, rounded if that is an integer type."""
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype, copy=False)


def luma(pixels: Array) -> Array:
    """RGB as grey; a fourth channel is kept."""
    if pixels.dtype == np.uint8:
        red, green, blue = (pixels[..., at].astype(np.uint32) * _LUMA[at] for at in range(3))
        gray = ((red + green + blue + 0x8000) >> 16).astype(np.uint8)
    else:
        gray = cast(pixels[..., :3] @ (np.array(_LUMA) / 65536), pixels.dtype)
    return np.dstack([gray, pixels[..., 3:]])


def blend(pixels: Array, background: tuple[float, ...], white: float) -> Array:
    """Pixels with alpha, laid over a colour of one or three values from 0 to 255."""
    opacity = _wide(pixels[..., -1:]) / white
    behind = np.array(background, opacity.dtype) * (white / 255)
    return cast(pixels[..., :-1] * opacity + behind * (1 - opacity), pixels.dtype)


def backdrop(pixels: Array, white: float) -> tuple[float] | None:
    """White or black, to blend on, if most of a drawing would vanish with its alpha.

    That is so where the ink has the colour that the transparent sheet hides, as a canvas saves it.
    """
    opacity = pixels[..., -1]
    clearest = int(opacity.argmin())
    if 2.0 * opacity.flat[clearest] >= opacity.max():
        return None
    sheet = pixels[divmod(clearest, pixels.shape[1])][:-1]
    like_sheet = np.logical_and.reduce([pixels[..., at] == level for at, level in enumerate(sheet)])
    hidden = 2 * opacity.sum(where=like_sheet, dtype=float) >= opacity.sum(dtype=float)
    if like_sheet.all() or (hidden and 2 * opacity.mean(dtype=float) < white):
        return (255,) if 2 * sheet.mean() < white else (0,)
    return None


def widen(pixels: Array, channels: int, white: float) -> Array:
    """Grey repeated as RGB, and alpha added or dropped, as `channels` asks.

    It copies plane by plane, which numpy does several times faster than pixel by pixel.
    """
    height, width, have = pixels.shape
    wide = np.empty((height, width, channels), pixels.dtype)
    for at in range(3 if channels > 2 else 1):
        wide[..., at] = pixels[..., at if have > 2 else 0]
    if channels % 2 == 0:
        wide[..., -1] = white if have % 2 else pixels[..., -1]
    return wide


def upright(pixels: Array, orientation: int) -> Array:
    """The pixels as an EXIF orientation says to show them."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels if orientation == 1 else pixels.copy()
