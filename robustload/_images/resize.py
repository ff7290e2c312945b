"""Resizing as torchvision's `Resize` does it: bilinear, antialiased, the same output size."""

from functools import lru_cache

import numpy as np
import torch
from torch.nn.functional import interpolate

from robustload._images.color import cast
from robustload._images.types import Array, Header

Size = int | tuple[int, int]
Span = tuple[float, float]
"""The rows and columns that the picture fills, where a decoder rounded its scaled size up."""

_LONGEST_SIDE = 256
_MOST_PRODUCTS = 1 << 18
"""Up to these, two matrix products beat the set-up of torch's filter, and BLAS starts no thread."""


def by_shorter_side(height: int, width: int, size: int) -> tuple[int, int]:
    if height <= width:
        return size, int(size * width / height)
    return int(size * height / width), size


def shrink_factor(header: Header, wanted: tuple[int, int]) -> int:
    """By how much the decoder may scale down and still leave `wanted` pixels or more."""
    if header.format != "JPEG":
        return 1
    room = min(header.height // max(wanted[0], 8), header.width // max(wanted[1], 8))
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


def resize(pixels: Array, size: tuple[int, int], alpha: bool, span: Span | None) -> Array:
    """H×W×C pixels at a new size. Colours count by their opacity, so hidden ones do not bleed."""
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and not alpha:
        return _interpolate(pixels, size, span)
    exact = pixels.dtype == np.float32 or pixels.itemsize <= 2
    values: Array = pixels.astype(np.float32 if exact else np.float64, copy=alpha)
    if alpha:
        values[..., :-1] *= values[..., -1:]
    values = _interpolate(values, size, span)
    if alpha:
        colors, opacity = values[..., :-1], values[..., -1:]
        np.divide(colors, opacity, out=colors, where=opacity > 0)
    return cast(values, pixels.dtype)


def resize_unit(pixels: Array, size: tuple[int, int], alpha: bool, span: Span | None) -> Array:
    """`resize` for floats from 0 to 1, which rounding must not take past 1: BCE refuses that."""
    height, width, channels = pixels.shape
    products = size[0] * width * max(height, size[1])
    small = products <= _MOST_PRODUCTS and max(height, width, *size) <= _LONGEST_SIDE
    if small and channels == 1 and span is None:
        down = _weights(height, size[0], pixels.dtype).T
        across = _weights(width, size[1], pixels.dtype)
        resized = down.dot(pixels.reshape(height, width)).dot(across).reshape(*size, 1)
    else:
        resized = resize(pixels, size, alpha, span)
    limited: Array = np.minimum(resized, 1.0, out=resized)
    return limited


@lru_cache(512)
def _weights(old: int, new: int, dtype: np.dtype[np.generic]) -> Array:
    """The filter along one side, as an old×new matrix."""
    return _interpolate(np.eye(old, dtype=dtype)[..., None], (old, new), None)[..., 0].copy()


def _interpolate(pixels: Array, size: tuple[int, int], span: Span | None) -> Array:
    # The reshape gives the batch the strides by which torch knows to keep channels last.
    stacked = np.ascontiguousarray(pixels).reshape(1, *pixels.shape)
    batch = torch.from_numpy(stacked.transpose(0, 3, 1, 2))
    if span is None:
        batch = interpolate(batch, size, mode="bilinear", antialias=True)
    else:  # the nudge keeps the output's size from rounding down
        scales = [(new + 1e-6) / old for new, old in zip(size, span, strict=True)]
        batch = interpolate(batch, scale_factor=scales, mode="bilinear", antialias=True)
    resized: Array = batch.numpy()
    return resized[0, :, : size[0], : size[1]].transpose(1, 2, 0)
