"""torchcodec's image decoders, which give upright C×H×W tensors, by default RGB and 8-bit."""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
import torchcodec

from robustload._cache.forms import TENSOR
from robustload._images import color, depth
from robustload._images.types import Array
from robustload._readers.patching import Patch
from robustload._readers.read import Reader, Request, is_tensor_of_bytes, one_by_one
from robustload._readers.stored import Stored, as_rgb

_CHANNELS = {"UNCHANGED": 0, "GRAY": 1, "GRAY_ALPHA": 2, "RGB": 3, "RGB_ALPHA": 4, "RGBA": 4}
_DTYPES = {torch.uint8: np.uint8, torch.uint16: np.uint16, "auto": None}
_ANIMATED = ("WEBP", "GIF", "AVIF")


def _understand(
    name: str, /, source: Any, *, mode: Any = "RGB", output_dtype: Any = torch.uint8, **options: Any
) -> Request:
    usable = isinstance(source, str | os.PathLike | bytes | bytearray) or is_tensor_of_bytes(source)
    if name == "decode_jpeg" and str(options.get("device")) == "cpu":
        del options["device"]
    if name == "decode_avif":
        options.pop("num_threads", None)
    is_mode = isinstance(mode, str | torchcodec.decoders.ImageReadMode)
    channels = _CHANNELS.get(getattr(mode, "name", mode).upper()) if is_mode else None
    if not usable or options or channels is None or output_dtype not in _DTYPES:
        return Request()
    key = "torchcodec", torchcodec.__version__, name, channels, output_dtype
    answer = partial(_shaped, channels=channels, dtype=_DTYPES[output_dtype])
    # The HEIC decoder is the system's, whose version torchcodec does not tell.
    return Request(source, answer, None if name == "decode_heic" else repr(key).encode())


def _shaped(stored: Stored, channels: int, dtype: Any) -> torch.Tensor:
    header = stored.header
    if header.format in _ANIMATED and stored.has_more_frames():
        raise stored.beyond("several frames")
    if header.kind != "u" or header.depth > 16:
        raise stored.beyond("signed, float or 32-bit samples")
    pixels = _pixels(stored, channels)
    if dtype is not None:
        pixels = depth.rescale(pixels, np.iinfo(pixels.dtype).max, np.dtype(dtype))
    pixels = color.upright(pixels, header.orientation)
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def _pixels(stored: Stored, channels: int) -> Array:
    header = stored.header
    if not channels and header.format == "JPEG" and header.color == "cmyk":
        return stored.samples()
    pixels, alpha = stored.on_background() if header.format == "GIF" else stored.colors()
    if not channels:
        pixels = as_rgb(pixels) if header.format in _ANIMATED else pixels
        channels = pixels.shape[2] + (alpha is not None and header.key is None)
    if header.format == "GIF" and not channels % 2:
        painted = stored.painted(alpha)
        pixels, alpha = pixels * painted, painted * np.uint8(255)
    return stored.in_channels(pixels, alpha, channels)


def _patch(name: str) -> Patch:
    reader = Reader("torchcodec.decoders", "source", partial(_understand, name), TENSOR)
    handler = one_by_one(reader) if name == "decode_jpeg" else reader
    return Patch(f"torchcodec.decoders:{name}", handler)


_KINDS = ("image", "jpeg", "png", "webp", "gif", "avif", "heic")
PATCHES = tuple(_patch(f"decode_{kind}") for kind in _KINDS)
