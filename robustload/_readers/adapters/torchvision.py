"""The readers of `torchvision.io`, which give C×H×W tensors at the file's own depth.

Each function here that gives a `Request` takes the arguments of the readers that it describes.
"""

import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision.io import ImageReadMode

from robustload._cache import forms
from robustload._faults.trace import current
from robustload._images import color
from robustload._images.types import Array
from robustload._readers import read
from robustload._readers.patching import Patch, is_original
from robustload._readers.read import Reader, Request, is_path, is_tensor_of_bytes
from robustload._readers.stored import Stored, locate


def _decode(
    name: str, /, input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False
) -> Request:
    """`decode_image` and `decode_png`."""
    return _request(name, input, mode, apply_exif_orientation)


def _read_image(path: Any, *options: Any, **named: Any) -> Request:
    return _decode("decode_image", path, *options, **named) if is_path(path) else Request()


def _decode_jpeg(
    input: Any, mode: Any = "UNCHANGED", device: Any = "cpu", apply_exif_orientation: Any = False
) -> Request:
    on_cpu = str(device) == "cpu"
    return _request("decode_jpeg", input, mode, apply_exif_orientation) if on_cpu else Request()


def _decode_webp(input: Any, mode: Any = "UNCHANGED") -> Request:
    return _request("decode_webp", input, mode)


def _decode_gif(input: Any) -> Request:
    return _request("decode_gif", input)


def _request(name: str, source: Any, *options: Any) -> Request:
    usable = (name == "decode_image" and is_path(source)) or is_tensor_of_bytes(source)
    known = usable and _answer_and_key(torchvision.__version__, name, *options)
    return Request(source, *known) if known else Request()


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
        content = reads and reads.content_of(path, read=True)
        data = forms.tensor_of(content.data) if content else function(*args)
    except RuntimeError as error:
        if outermost:
            context.failed(path, error)
            if context.fallback and os.path.isfile(path) and not os.path.getsize(path):
                locate(path, path)  # Raises the DecodeError that says that the file is empty.
        raise
    if outermost:
        read.remember_origin(data, path)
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
    return stored.in_channels(pixels, None if stored.header.key else alpha, channels)


_reader = partial(Reader, "torchvision.io", form=forms.TENSOR)
PATCHES = (
    Patch("torchvision.io:read_file", _read_file),
    Patch("torchvision.io:read_image", _reader("path", _read_image)),
    Patch("torchvision.io:decode_image", _reader("input", partial(_decode, "decode_image"))),
    Patch("torchvision.io:decode_png", _reader("input", partial(_decode, "decode_png"))),
    Patch("torchvision.io:decode_jpeg", read.one_by_one(_reader("input", _decode_jpeg))),
    Patch("torchvision.io:decode_webp", _reader("input", _decode_webp)),
    Patch("torchvision.io:decode_gif", _reader("input", _decode_gif)),
)
