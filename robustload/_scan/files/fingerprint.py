"""An image's fingerprint: the picture at 16×16, which resizing and re-encoding barely change.

Workers take it from the pixels that they have decoded anyway. `lookalikes.py` compares them.
"""

from functools import lru_cache

import numpy as np
import torch

from robustload._images import color
from robustload._images.types import Array, Decoded
from robustload._scan.files.lookalikes import COLOR_SIDE, SIDE

SMALLEST_DECODE = (2 * SIDE, 2 * SIDE)
"""The height and width below which a JPEG must not be scaled down, for a steady fingerprint."""

_ROWS = 4 * SIDE
_CENTRES = np.arange(0.5, SIDE, dtype=np.float32)[:, None]
_SHARPNESS = 1.6
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BLOCK = np.eye(COLOR_SIDE, dtype=np.float32).repeat(SIDE // COLOR_SIDE, axis=1) * COLOR_SIDE / SIDE
_TO_COLOR_GRID = np.kron(_BLOCK, _BLOCK)
_ONE_THREAD = 1 << 14
"""Values up to which numpy's BLAS starts no threads. torch keeps to one in a worker."""


def fingerprint(decoded: Decoded, shrink: int) -> bytes:
    """`SIDE`² bytes of brightness, and then red, green and blue on a grid of `COLOR_SIDE`².

    `decoded` has the stored samples, which its decoder may have scaled down by `shrink`.
    """
    header = decoded.header
    pixels = color.expand(decoded.pixels, header)
    shrink = shrink if len(pixels) < header.height else 1
    small = _reduced(pixels, header.height / shrink, header.width / shrink)
    small = small[:, :3] if small.shape[1] >= 3 else small[:, :1].repeat(3, axis=1)
    if pixels.dtype != np.uint8:
        small = _on_byte_scale(small, decoded)
    brightness, colors = small.dot(_LUMA), _TO_COLOR_GRID.dot(small)
    return bytes(brightness.astype(np.uint8).tobytes() + colors.astype(np.uint8).tobytes())


def _reduced(pixels: Array, height: float, width: float) -> Array:
    """The part of H×W×C pixels that the picture fills, as `SIDE`² rows of C floats."""
    step = min(len(pixels) // _ROWS, 256)
    if step > 1:  # adding rows up first is several times quicker than weighing each
        groups = pixels[: len(pixels) // step * step].reshape(-1, step, *pixels.shape[1:])
        pixels = groups.sum(axis=1, dtype=np.uint16 if pixels.dtype == np.uint8 else np.float32)
    rows, columns, channels = pixels.shape
    values = pixels.astype(np.float32, copy=False).reshape(rows, -1)
    weights = _weights(rows, height / step) / step if step > 1 else _weights(rows, height)
    if values.size <= _ONE_THREAD:
        strips = weights.dot(values)
    else:
        strips = torch.mm(torch.from_numpy(weights), torch.from_numpy(values)).numpy()
    small: Array = _weights(columns, width) @ strips.reshape(SIDE, columns, channels)
    return small.reshape(-1, channels)


@lru_cache(512)
def _weights(count: int, extent: float) -> Array:
    """A smooth filter from `count` pixels, of which the picture fills `extent`, to `SIDE`.

    A pixel weighs as much as the filter does over its width, so that one pixel of a JPEG that was
    decoded at an eighth counts like the eight that it stands for.
    """
    edges = np.arange(count + 1, dtype=np.float32) * np.float32(SIDE / extent)
    edges[-1] = SIDE
    weights: Array = np.diff(np.tanh((edges - _CENTRES) * _SHARPNESS))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _on_byte_scale(small: Array, decoded: Decoded) -> Array:
    """Deep samples from 0 to 255: by their format's range or, if they ignore it, by their own."""
    small = np.nan_to_num(small, posinf=0, neginf=0)
    low, high = float(small.min()), float(small.max())
    white = decoded.peak if decoded.header.kind == "u" else 1
    if low >= 0 and white / 16 < high <= white:
        return small * (255 / white)
    return (small - low) * (255 / (high - low or 1))
