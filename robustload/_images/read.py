"""`read_image` and `open_image`: one path from stored samples to the pixels that were asked for."""

from collections.abc import Sequence
from enum import Enum
from functools import partial

import numpy as np
import torch
from PIL import Image

from robustload._faults import trace
from robustload._images import cached, chain, color, depth, options, pages, plain_png, resize
from robustload._images.depth import DatasetRange
from robustload._images.formats import ifd
from robustload._images.source import Source, refusal
from robustload._images.types import Array, Data, Decoded, Header

_BYTE = np.dtype(np.uint8)
_DTYPES: dict[torch.dtype | None, np.dtype[np.generic] | None] = {
    None: None,
    torch.uint8: _BYTE,
    torch.uint16: np.dtype(np.uint16),
    torch.float16: np.dtype(np.float32),
    torch.bfloat16: np.dtype(np.float32),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read_image(
    path: Source,
    mode: str | Enum = "UNCHANGED",
    apply_exif_orientation: bool = False,
    *,
    dtype: torch.dtype | None = torch.uint8,
    value_range: Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    background: options.Background | None = None,
    allow_truncated: bool = False,
    max_pixels: int | None = chain.MAX_PIXELS,
    page: options.Page = options.FIRST_PAGE,
) -> torch.Tensor:
    """Read an image as a C×H×W tensor, or raise `DecodeError`.

    Gamma, colour profiles and XMP are ignored. Dropping alpha shows what lies under it, but a
    drawing that would vanish is blended on white or black, as a repair. Bands that are not colours,
    and TIFF pages that ImageJ, OME or tifffile declares to be channels, need `"UNCHANGED"`. Extra
    bands beside a TIFF's palette or a JPEG XL's colours are not delivered. Leaving pages out gives
    a warning, unless `page` is chosen. Frames come as a viewer shows them; except in JPEG XL, later
    ones need 8 bits and follow Pillow's setting for truncation. HEIC gives its primary image,
    always upright. `allow_truncated` fills a JPEG with grey, and a PNG, TIFF, GIF, BMP or PNM with
    zeros.

    Damage goes unseen inside a strip of a fax, JPEG or YCbCr TIFF, and in one 8×8 block of a JPEG.
    So does a cut in an arithmetic-coded JPEG that keeps its end marker, while a whole one without
    that marker may be refused.

    Args:
        path: A path, bytes, a binary file or a uint8 tensor of a file's bytes.
        mode: `"UNCHANGED"`, `"GRAY"`, `"GRAY_ALPHA"`, `"RGB"`, `"RGBA"`, `"L"`, `"LA"` or an
            `ImageReadMode`. Unchanged, a palette gives its colours and CMYK gives RGB.
        apply_exif_orientation: Turn the image upright.
        dtype: `torch.uint8` or `torch.uint16` (scaled by the format's full range), a float type
            (0 to 1) or `None` (as stored). Fewer than 8 bits are always scaled.
        value_range: The stored values that become black and white; others are clipped.
        size: Resize to this shorter side, or to `(height, width)`.
        background: Blend transparent pixels on this colour (0 to 255, or a name) and drop alpha.
        allow_truncated: Fill in what a truncated file lacks, as a counted repair.
        max_pixels: Refuse a file whose header claims more. An image counts once for every four
            bands or stacked pages, and a TIFF's tile counts if it is larger. A GIF, animated WebP
            or run-length BMP of over 2²⁴ pixels, and over 4,096 for each byte, needs `None`.
        page: Which page of a TIFF or frame of an animation to read, from 0. `"all"` reads each
            page of the first one's size, but no thumbnail or pyramid level, and stacks them.
            By default the first is read, or all if the TIFF declares them to be its channels.
    """
    wanted = _Conversion(mode, apply_exif_orientation, dtype, value_range, size, background)
    choice = pages.Choice(options.page(page), allow_truncated, max_pixels)
    decode = partial(_array, wanted, choice)
    pixels = cached.read(path, chain.EAGER, (wanted, choice), "ARRAY", decode)
    image = torch.from_numpy(wanted.in_type(pixels).transpose(2, 0, 1))
    return image if dtype is None or image.dtype is dtype else image.to(dtype)


def open_image(
    path: Source,
    mode: str | Enum = "RGB",
    apply_exif_orientation: bool = False,
    *,
    value_range: Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    background: options.Background | None = None,
    allow_truncated: bool = False,
    max_pixels: int | None = chain.MAX_PIXELS,
    page: int = options.FIRST_PAGE,
) -> Image.Image:
    """Read an image as a loaded 8-bit Pillow image. See `read_image`."""
    if isinstance(page, str):
        raise ValueError(f"a Pillow image holds one page; for page={page!r}, use read_image")
    wanted = _Conversion(mode, apply_exif_orientation, torch.uint8, value_range, size, background)
    choice = pages.Choice(options.page(page), allow_truncated, max_pixels)
    decode = partial(_image, wanted, choice)
    return cached.read(path, chain.EAGER, (wanted, choice), "IMAGE", decode)


class _Conversion:
    """The checked arguments of a read that say what to make of the stored samples."""

    def __init__(
        self,
        mode: str | Enum,
        rotate: bool,
        dtype: torch.dtype | None,
        value_range: Sequence[float] | DatasetRange | None,
        size: int | Sequence[int] | None,
        background: options.Background | None,
    ) -> None:
        if dtype not in _DTYPES:
            raise ValueError(
                f"dtype must be torch.uint8, torch.uint16, a float type or None, not {dtype!r}"
            )
        self.dtype, self.channels, self.rotate = _DTYPES[dtype], options.channels(mode), rotate
        self.window = _window(value_range, self.dtype)
        self.behind = None if background is None else options.background(background, self.channels)
        self.size = None if size is None else options.size(size)

    def __repr__(self) -> str:
        """For the cache's key. A dtype's own `repr` is slow."""
        dtype = None if self.dtype is None else self.dtype.char
        return repr((dtype, self.channels, self.rotate, self.window, self.behind, self.size))

    def target(self, header: Header, path: str | None, limit: int | None) -> tuple[int, int] | None:
        """The height and width to resize to, before any rotation."""
        if (size := self.size) is None:
            return None
        if isinstance(size, int):
            target = resize.by_shorter_side(header.height, header.width, size)
        else:
            target = size[::-1] if self.rotate and header.orientation > 4 else size
        if limit is not None and target[0] * target[1] > limit:
            raise refusal(path, f"size={size} would make it {target}, above max_pixels")
        return target

    def apply(self, decoded: Decoded, target: tuple[int, int] | None, shrink: int) -> Array:
        """The H×W×C pixels. The decoder may have scaled the samples down by `shrink`.

        8-bit pixels are left for `in_type`: bytes are quickest to convert, to resize and to cache.
        """
        dtype, channels, window, behind = self.dtype, self.channels, self.window, self.behind
        if isinstance(window, DatasetRange):
            window = window.for_image(decoded)
        header = decoded.header
        pixels = color.expand(decoded.pixels, header)
        in_type = dtype is None or (dtype is _BYTE and header.depth <= 8 and header.kind == "u")
        if in_type and not (channels or target or behind or window or self.rotate):
            return np.ascontiguousarray(pixels)
        alpha = header.transparent
        if channels and pixels.shape[2] - alpha not in (1, 3):
            if header.color == "gray":
                raise _bands_refusal(header, decoded.path)
            pixels = pixels[..., :3]
        if dtype is None or (pixels.dtype == _BYTE and window is None):
            white = decoded.peak if header.kind == "u" else 1
        else:
            if dtype is _BYTE and self.window is None:  # No dataset vouches for the format's range.
                depth.warn_if_dark(pixels, decoded)
            pixels, white = depth.convert(pixels, decoded, dtype, window), depth.white_of(dtype)
        if alpha and channels % 2 and not behind and (behind := color.backdrop(pixels, white)):
            said = f"it is drawn in its alpha channel, so it was blended on background={behind[0]}"
            trace.repaired(said, decoded.path, kind="error", cause="channels")
        if alpha and behind:
            pixels, alpha = color.blend(pixels, behind, white), False
        elif alpha and channels % 2:
            pixels, alpha = color.widen(pixels, pixels.shape[2] - 1, white), False
        if 0 < channels < 3 <= pixels.shape[2]:
            pixels = color.luma(pixels)
        if target:
            unit = dtype is not None and pixels.dtype.kind == "f"
            shrunk = len(pixels) < header.height
            span = (header.height / shrink, header.width / shrink) if shrunk else None
            pixels = (resize.resize_unit if unit else resize.resize)(pixels, target, alpha, span)
        if self.rotate:
            pixels = color.upright(pixels, header.orientation)
        if channels > pixels.shape[2]:
            pixels = color.widen(pixels, channels, white)
        return np.ascontiguousarray(pixels)

    def in_type(self, pixels: Array) -> Array:
        """The result of `apply` in the type that was asked for."""
        if self.dtype is None or self.dtype is _BYTE or pixels.dtype != _BYTE:
            return pixels
        return depth.rescale(pixels, 255, self.dtype)


def _window(
    asked: Sequence[float] | DatasetRange | None, dtype: np.dtype[np.generic] | None
) -> tuple[float, float] | DatasetRange | None:
    """The checked `value_range`. The loader's option counts where the user gave no other."""
    free = asked is None or (isinstance(asked, DatasetRange) and asked.source != "given")
    if free and (context := trace.current.context) and context.value_range and dtype is _BYTE:
        return DatasetRange(context.value_range, "given")
    if asked is None:
        return None
    window = asked if isinstance(asked, DatasetRange) else options.value_range(asked)
    if dtype is None:
        raise ValueError("value_range rescales, and dtype=None keeps the stored values; give one")
    return window


def _read(
    wanted: _Conversion, choice: pages.Choice, data: Data, path: str | None
) -> tuple[Array, Header | None]:
    """The H×W×C pixels of the chosen pages, and their header unless `plain_png` read them."""
    if not choice.page and type(wanted.window) is not tuple and type(data) is bytes:
        asked = wanted.channels, wanted.dtype, wanted.size, choice.max_pixels
        if (plain := plain_png.read(data, path, *asked, wanted.window is None)) is not None:
            return plain, None
    header, data, path = chain.admit(data, path, choice.max_pixels)
    # A size above the limit is refused before any decoder runs.
    target = None if choice.page else wanted.target(header, path, choice.max_pixels)
    shrink = resize.shrink_factor(header, target) if target else 1
    stack = []
    for decoded in pages.decode(header, data, path, choice, shrink):
        header = decoded.header
        stack.append(wanted.apply(decoded, wanted.target(header, path, choice.max_pixels), shrink))
    if len(stack) == 1:
        return stack[0], header
    # Whole planes are quicker to join than pixels.
    planes = [np.ascontiguousarray(wanted.in_type(pixels).transpose(2, 0, 1)) for pixels in stack]
    if len({(page.dtype, page.shape[1:]) for page in planes}) > 1:
        raise refusal(path, "its pages differ in type or orientation; read them one by one")
    return np.concatenate(planes).transpose(1, 2, 0), header


def _array(wanted: _Conversion, choice: pages.Choice, data: Data, path: str | None) -> Array:
    return _read(wanted, choice, data, path)[0]


def _image(wanted: _Conversion, choice: pages.Choice, data: Data, path: str | None) -> Image.Image:
    pixels, header = _read(wanted, choice, data, path)
    height, width, channels = pixels.shape
    if header is None:
        return Image.frombytes(_PILLOW_MODES[channels], (width, height), pixels.data)
    if channels not in _PILLOW_MODES:
        raise _bands_refusal(header, path)
    if header.key and channels == 2 < len(header.key) and header.depth == 8:
        pixels[pixels[..., 1] == 0, 0] = header.key[0]  # Pillow leaves the key's red there.
    image = Image.frombytes(_PILLOW_MODES[channels], (width, height), pixels.data)
    if header.orientation != 1 and not wanted.rotate:
        exif = Image.Exif()  # so that ImageOps.exif_transpose still works on the result
        exif[ifd.ORIENTATION] = header.orientation
        image.info["exif"] = exif.tobytes()
    return image


def _bands_refusal(header: Header, path: str | None) -> Exception:
    return refusal(
        path,
        f"it has {header.samples} bands and does not say which are colours; "
        'use read_image with mode="UNCHANGED" and pick them',
    )
