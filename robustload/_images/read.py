"""`read_image` and `open_image`: one path from stored samples to the pixels that were asked for."""

from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from robustload import _cache
from robustload._faults import trace
from robustload._images import cached, chain, color, depth, options, pages, plain_png, resize
from robustload._images.depth import DatasetRange
from robustload._images.source import Source, load, refusal
from robustload._images.types import Array, Data, Decoded, Header

if TYPE_CHECKING:
    from PIL import Image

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
_ORIENTATION_TAG = 274


class _Request(NamedTuple):
    """The arguments of a read, checked."""

    dtype: np.dtype[np.generic] | None
    channels: int
    rotate: bool
    window: tuple[float, float] | DatasetRange | None
    sides: resize.Size | None
    behind: tuple[float, ...] | None
    allow_truncated: bool
    max_pixels: int | None
    page: options.Page
    page_is_chosen: bool

    def key(self, result: str) -> object:
        """For the cache, which takes its `repr`. A dtype's is slow."""
        return result, None if self.dtype is None else self.dtype.char, self[1:]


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
    if dtype not in _DTYPES:
        raise ValueError(
            f"dtype must be torch.uint8, torch.uint16, a float type or None, not {dtype!r}"
        )
    wanted = _DTYPES[dtype]
    request = _request(
        mode,
        apply_exif_orientation,
        wanted,
        value_range,
        size,
        background,
        allow_truncated,
        max_pixels,
        page,
    )
    if (reads := _cache.in_use()) is None:
        pixels = _array(request, *load(path, chain.EAGER))
    else:
        key, decode = request.key("array"), partial(_array, request)
        pixels = cached.read(reads, path, chain.EAGER, key, "ARRAY", decode)
    image = torch.from_numpy(_in_type(pixels, wanted).transpose(2, 0, 1))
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
) -> "Image.Image":
    """Read an image as a loaded 8-bit Pillow image. See `read_image`."""
    if isinstance(page, str):
        raise ValueError(f"a Pillow image holds one page; for page={page!r}, use read_image")
    request = _request(
        mode,
        apply_exif_orientation,
        _BYTE,
        value_range,
        size,
        background,
        allow_truncated,
        max_pixels,
        page,
    )
    if (reads := _cache.in_use()) is None:
        return _image(request, *load(path, chain.EAGER))
    key, decode = request.key("image"), partial(_image, request)
    return cached.read(reads, path, chain.EAGER, key, "IMAGE", decode)


def _array(request: _Request, data: Data, path: str | None) -> Array:
    return _read(request, data, path)[0]


def _image(request: _Request, data: Data, path: str | None) -> "Image.Image":
    from PIL import Image

    pixels, decoded = _read(request, data, path)
    height, width, channels = pixels.shape
    if decoded is None:
        return Image.frombytes(_PILLOW_MODES[channels], (width, height), pixels.data)
    if channels not in _PILLOW_MODES:
        raise _bands_refusal(decoded)
    key = decoded.header.key
    if key and channels == 2 < len(key) and decoded.header.depth == 8:
        pixels[pixels[..., 1] == 0, 0] = key[0]  # Pillow leaves the key's red under no opacity
    image = Image.frombytes(_PILLOW_MODES[channels], (width, height), pixels.data)
    if decoded.header.orientation != 1 and not request.rotate:
        exif = Image.Exif()  # so that ImageOps.exif_transpose still works on the result
        exif[_ORIENTATION_TAG] = decoded.header.orientation
        image.info["exif"] = exif.tobytes()
    return image


def _request(
    mode: str | Enum,
    rotate: bool,
    dtype: np.dtype[np.generic] | None,
    value_range: Sequence[float] | DatasetRange | None,
    size: int | Sequence[int] | None,
    background: options.Background | None,
    allow_truncated: bool,
    max_pixels: int | None,
    page: options.Page,
) -> _Request:
    channels = options.channels(mode)
    window: tuple[float, float] | DatasetRange | None
    if value_range is None or isinstance(value_range, DatasetRange):
        window = value_range
    else:
        window = options.value_range(value_range)
    given = window and not (isinstance(window, DatasetRange) and window.source != "given")
    if (context := trace.current.context) and context.value_range and dtype is _BYTE and not given:
        window = DatasetRange(context.value_range, "given")  # the loader's option
    if window and dtype is None:
        raise ValueError("value_range rescales, and dtype=None keeps the stored values; give one")
    behind = None if background is None else options.background(background, channels)
    sides = None if size is None else options.size(size)
    chosen = page is not options.FIRST_PAGE
    if chosen:
        page = options.page(page)
    return _Request(
        dtype, channels, rotate, window, sides, behind, allow_truncated, max_pixels, page, chosen
    )


def _read(request: _Request, data: Data, path: str | None) -> tuple[Array, Decoded | None]:
    """The H×W×C pixels and, unless `plain_png` has read the file, what they were made from.

    8-bit pixels are left for `_in_type`: bytes are quickest to convert, to resize and to cache.
    """
    dtype, channels, rotate, window, sides, _, allow_truncated, max_pixels, page, chosen = request
    if not page and type(window) is not tuple and type(data) is bytes:
        plain = plain_png.read(data, path, channels, dtype, sides, max_pixels, window is None)
        if plain is not None:
            return plain, None
    header, data, path = chain.admit(data, path, max_pixels)
    if not page:
        target = _target(header, path, sides, rotate, max_pixels)
        shrink = resize.shrink_factor(header, target) if target else 1
        if chosen:
            decoded = chain.run(header, data, path, shrink, allow_truncated)
        else:
            decoded = pages.whole_image(header, data, path, shrink, allow_truncated, max_pixels)
            if decoded.header.other_pages:
                pages.warn_of_other_pages(header, path)
        return _convert(decoded, request, target, shrink), decoded
    stack = []
    for decoded in pages.decode(header, data, path, page, allow_truncated, max_pixels):
        target = _target(decoded.header, path, sides, rotate, max_pixels)
        stack.append(_in_type(_convert(decoded, request, target, 1), dtype))
    if len({(pixels.dtype, pixels.shape[:2]) for pixels in stack}) > 1:
        raise refusal(path, "its pages differ in type or orientation; read them one by one")
    if len(stack) == 1:
        return stack[0], decoded
    # Whole planes are quicker to join than pixels.
    planes = np.concatenate([np.ascontiguousarray(pixels.transpose(2, 0, 1)) for pixels in stack])
    return planes.transpose(1, 2, 0), decoded


def _target(
    header: Header,
    path: str | None,
    size: resize.Size | None,
    rotate: bool,
    max_pixels: int | None,
) -> tuple[int, int] | None:
    """The height and width to resize to, before any rotation."""
    if size is None:
        return None
    target = resize.output_size(header, size, rotate)
    if max_pixels is not None and target[0] * target[1] > max_pixels:
        raise refusal(path, f"size={size} would make it {target}, above max_pixels")
    return target


def _convert(
    decoded: Decoded, request: _Request, target: tuple[int, int] | None, shrink: int
) -> Array:
    """Stored samples as they were asked for. The decoder may have scaled them by `shrink`."""
    dtype, channels, rotate, asked, _, behind = request[:6]
    window = asked.for_image(decoded) if isinstance(asked, DatasetRange) else asked
    header = decoded.header
    pixels = color.expand(decoded.pixels, header)
    if not (channels or target or behind or window or rotate) and (
        dtype is None or (dtype is _BYTE and header.depth <= 8 and header.kind == "u")
    ):
        return np.ascontiguousarray(pixels)
    alpha = header.transparent
    if channels and pixels.shape[2] - alpha not in (1, 3):
        if header.color == "gray":
            raise _bands_refusal(decoded)
        pixels = pixels[..., :3]

    late = pixels.dtype == _BYTE and window is None
    if dtype is None or late:
        white = decoded.peak if header.kind == "u" else 1
    else:
        pixels = depth.convert(pixels, decoded, alpha, dtype, window, alone=asked is None)
        white = depth.white_of(dtype)
    if alpha and channels % 2 and not behind and (behind := color.backdrop(pixels, white)):
        message = f"it is drawn in its alpha channel, so it was blended on background={behind[0]}"
        trace.repaired(message, decoded.path, kind="error", cause="channels")
    if alpha and behind:
        pixels, alpha = color.blend(pixels, behind, white), False
    elif alpha and channels % 2:
        pixels, alpha = color.widen(pixels, pixels.shape[2] - 1, white), False
    if 0 < channels < 3 <= pixels.shape[2]:
        pixels = color.luma(pixels)
    if target:
        unit = dtype is not None and pixels.dtype.kind == "f"
        span = resize.span(header, pixels, shrink)
        pixels = (resize.resize_unit if unit else resize.resize)(pixels, target, alpha, span)
    if rotate:
        pixels = color.upright(pixels, header.orientation)
    if channels > pixels.shape[2]:
        pixels = color.widen(pixels, channels, white)
    return np.ascontiguousarray(pixels)


def _in_type(pixels: Array, dtype: np.dtype[np.generic] | None) -> Array:
    if dtype is None or dtype is _BYTE or pixels.dtype != _BYTE:
        return pixels
    return depth.rescale(pixels, 255, dtype)


def _bands_refusal(decoded: Decoded) -> Exception:
    return refusal(
        decoded.path,
        f"it has {decoded.header.samples} bands and does not say which are colours; "
        'use read_image with mode="UNCHANGED" and pick them',
    )
