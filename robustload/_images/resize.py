"""Resizing as torchvision's `Resize` does it: bilinear, antialiased, the same output size."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from robustload._images.color import cast
from robustload._images.types import Array, Header

Size = int | tuple[int, int]


def output_size(height: int, width: int, size: Size) -> tuple[int, int]:
    """Height and width for `size`, which gives them or the shorter side."""
    if not isinstance(size, int):
        return size
    if height <= width:
        return size, int(size * width / height)
    return int(size * height / width), size


def shrink_factor(header: Header, stored: tuple[int, int], wanted: tuple[int, int]) -> int:
    """By how much the decoder may scale down and still leave `wanted` pixels or more."""
    if header.format != "JPEG":
        return 1
    room = min(stored[0] // wanted[0], stored[1] // wanted[1], min(stored) // 8)
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


def resize(pixels: Array, size: tuple[int, int], alpha: bool) -> Array:
    """H×W×C pixels at a new size. Colours count by their opacity, so hidden ones do not bleed."""
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and not alpha:
        return _interpolate(pixels, size)
    exact = pixels.dtype == np.float32 or pixels.itemsize <= 2
    values = pixels.astype(np.float32 if exact else np.float64, copy=alpha)
    if alpha:
        values[..., :-1] *= values[..., -1:]
    values = _interpolate(values, size)
    if alpha:
        colors, opacity = values[..., :-1], values[..., -1:]
        np.divide(colors, opacity, out=colors, where=opacity > 0)
    return cast(values, pixels.dtype)


def _interpolate(pixels: Array, size: tuple[int, int]) -> Array:
    batch = torch.from_numpy(np.ascontiguousarray(pixels)[None].transpose(0, 3, 1, 2))
    resized: Array = interpolate(batch, size, mode="bilinear", antialias=True).numpy()
    return resized[0].transpose(1, 2, 0)
