"""The readers of `torchvision.io`, which give C×H×W tensors at the file's own depth.

Each function here that gives a `Request` has the signature of the reader that it describes.
"""

import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision.io import ImageReadMode

from robustload._faults.trace import current
from robustload._images import color
from robustload._images.types import Array
from robustload._readers.patching import Patch, is_original
from robustload._readers.read import Reader, Request, is_path, one_by_one, remember_origin
from robustload._readers.stored import Stored, as_rgb, locate


def _read_image(
    path: Any, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False
) -> Request | None:
    return _decode_image(path, mode, apply_exif_orientation) if is_path(path) else None


def _decode_image(
    input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False
) -> Request | None:
    if is_path(input) or _is_encoded(input):
        return _request(input, "decode_image", mode, apply_exif_orientation)
    return None


def _decode_png(
    input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False
) -> Request | None:
    usable = _is_encoded(input)
    return _request(input, "decode_png", mode, apply_exif_orientation) if usable else None


def _decode_jpeg(
    input: Any, mode: Any = "UNCHANGED", device: Any = "cpu", apply_exif_orientation: Any = False
) -> Request | None:
    usable = _is_encoded(input) and str(device) == "cpu"
    return _request(input, "decode_jpeg", mode, apply_exif_orientation) if usable else None


def _decode_webp(input: Any, mode: Any = "UNCHANGED") -> Request | None:
    return _request(input, "decode_webp", mode) if _is_encoded(input) else None


def _decode_gif(input: Any) -> Request | None:
    return _request(input, "decode_gif") if _is_encoded(input) else None


def _is_encoded(data: Any) -> bool:
    plain = isinstance(data, torch.Tensor) and data.dtype is torch.uint8
    return plain and data.ndim == 1 and data.is_cpu


def _request(source: Any, *call: Any) -> Request | None:
    known = _answer_and_key(torchvision.__version__, *call)
    return known and Request(source, *known)


@lru_cache(64, typed=True)
def _answer_and_key(version: str, name: str, *options: Any) -> tuple[Any, bytes] | None:
    """`options` are the mode and whether to rotate, as far as the function takes them."""
    mode, rotate = options[0] if options else "RGB", len(options) > 1 and options[1]
    mode = ImageReadMode.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if not isinstance(mode, ImageReadMode) or rotate not in (False, True):
        return None
    key = f"{version} {_libjpeg()}", name, *(mode.value, rotate)[: len(options)]
    return partial(_decoded, channels=mode.value, rotate=rotate), repr(key).encode()


@cache
def _libjpeg() -> str:
    """Builds of one torchvision come with libjpeg or libjpeg-turbo, whose pixels differ."""
    try:
        return f"{torch.ops.image._jpeg_version()} {torch.ops.image._is_compiled_against_turbo()}"
    except (AttributeError, RuntimeError):
        return ""


def _read_file(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep a quarantined file out, give the bytes that the cache has, and let the decoding of
    these bytes name their file."""
    context, outermost = current.context, not current.in_reader
    needed = context is not None and (outermost or context.cache is not None)
    if context is None or not needed or len(args) != 1 or kwargs or not is_path(args[0]):
        return function(*args, **kwargs)
    path = os.fsdecode(args[0])
    if outermost:
        context.reading(path, None)
    reads = context.cache if is_original(function) else None
    try:
        if reads is None or (data := reads.tensor_of(path)) is None:
            data = function(*args)
    except RuntimeError as error:
        if outermost:
            context.failed(path, error)
            if context.fallback and os.path.isfile(path) and not os.path.getsize(path):
                locate(path, path)  # Raises the DecodeError that says that the file is empty.
        raise
    if outermost:
        remember_origin(data, path)
    return data


def _decoded(stored: Stored, channels: int, rotate: bool) -> torch.Tensor:
    """`channels` is the value of an `ImageReadMode`, in which 0 leaves them unchanged."""
    header = stored.header
    if header.format == "GIF":
        if stored.has_more_frames():
            raise stored.beyond("several frames")
        channels = 3
    elif header.format == "WEBP" and channels < 3:
        channels = 0
    pixels = _converted(stored, channels) if channels else _unchanged(stored)
    # torchvision reads no EXIF in a WebP, and none that follows a PNG's pixels.
    late = header.format == "PNG" and b"eXIf" not in stored.before_pixels()
    if rotate and header.format != "WEBP" and not late:
        pixels = color.upright(pixels, header.orientation)
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def _unchanged(stored: Stored) -> Array:
    header = stored.header
    if header.format == "PNG" and header.palette is not None:
        return stored.samples()
    if header.format == "JPEG" and header.color == "cmyk":
        return 255 - stored.samples()  # As Adobe's programs store it.
    pixels, alpha = stored.colors()
    return np.dstack([pixels, alpha]) if header.alpha and alpha is not None else pixels


def _converted(stored: Stored, channels: int) -> Array:
    pixels, alpha = stored.on_background() if stored.header.format == "GIF" else stored.colors()
    pixels = stored.gray(pixels, 0.2989) if channels < 3 else as_rgb(pixels)
    if channels % 2:
        return pixels
    if alpha is None or stored.header.key is not None:
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        alpha = np.full_like(pixels[..., :1], white)
    return np.dstack([pixels, alpha])


_reader = partial(Reader, "torchvision.io", form="TENSOR")
PATCHES = (
    Patch("torchvision.io:read_file", _read_file),
    Patch("torchvision.io:read_image", _reader("path", _read_image)),
    Patch("torchvision.io:decode_image", _reader("input", _decode_image)),
    Patch("torchvision.io:decode_png", _reader("input", _decode_png)),
    Patch("torchvision.io:decode_jpeg", one_by_one(_reader("input", _decode_jpeg))),
    Patch("torchvision.io:decode_webp", _reader("input", _decode_webp)),
    Patch("torchvision.io:decode_gif", _reader("input", _decode_gif)),
)
