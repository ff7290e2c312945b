"""`read_mask`: labels as they are stored, never scaled and never converted between colours."""

import io
import math
import re

import numpy as np
import torch

from robustload._images import cached, chain, diagnose, pages, sniff
from robustload._images.source import Source, label, refusal
from robustload._images.types import Array, Data, Header

_GRID_SUFFIXES = (".csv", ".tsv", ".txt")
_GRID = re.compile(rb"(\xef\xbb\xbf)?[\s\d,;.\"eE+-]*\d[\s\d,;.\"eE+-]*\Z")


def read_mask(path: Source) -> torch.Tensor:
    """Read the labels that a mask stores, as int64; fractional values stay float.

    The result is H×W for palette indices, grey levels, 1-bit images, grey saved as RGB, `.npy`
    arrays and CSV grids, and 3×H×W for a colour mask. A mask in which only alpha varies is
    refused. `path` is as for `read_image`.
    """
    labels = cached.read(path, chain.EAGER, "mask", "ARRAY", _labels)
    floats = labels.dtype.kind == "f"
    return torch.from_numpy(labels if floats else labels.astype(np.int64, copy=False))


def _labels(data: Data, name: str | None) -> Array:
    """Ids of up to 16 bits keep their type, in which they take less room in a cache."""
    if data[:6] == b"\x93NUMPY":
        labels = _from_npy(data[:], name)
    elif sniff.identify(data) is None and _is_grid(data[:1024], name):
        from robustload._tables import read_grid

        labels = read_grid(data[:], name or label(None))
    else:
        labels = _from_image(*chain.admit(data, name, chain.MAX_PIXELS))
    return _as_ids(labels, name)


def _is_grid(head: bytes, path: str | None) -> bool:
    if path is not None and path.lower().endswith(_GRID_SUFFIXES):
        return not diagnose.is_other_format(head)
    return _GRID.match(head) is not None


def _from_image(header: Header, data: bytes, path: str | None) -> Array:
    [decoded] = pages.decode(header, data, path, pages.Choice())
    samples = decoded.pixels
    if header.color == "palette":
        return samples[..., 0]
    if header.color == "cmyk":
        raise refusal(path, "a CMYK image stores no labels; save the mask as grey, palette or RGB")
    if header.depth == 1 and "inverted" in header.traits:
        samples = 1 - samples  # white is 1, as in every other 1-bit format
    if header.alpha:
        samples, opacity = samples[..., :-1], samples[..., -1]
        if (samples == samples[0, 0]).all() and (opacity != opacity[0, 0]).any():
            raise refusal(
                path,
                "its colour is the same everywhere and only its alpha varies, so it is not clear "
                "what the labels are; if they are the alpha, use read_image(path)[-1]",
            )
    return _planes(samples)


def _planes(samples: Array) -> Array:
    """H×W×C as H×W where the channels only repeat each other, else as C×H×W."""
    first = samples[..., 0]
    if all(np.array_equal(first, samples[..., at]) for at in range(1, samples.shape[2])):
        return first
    return samples.transpose(2, 0, 1)


def _from_npy(data: bytes, path: str | None) -> Array:
    file = io.BytesIO(data)
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:
        raise refusal(path, f"this .npy has a damaged header ({error})", "damaged") from None
    if dtype.kind not in "buif":
        raise refusal(path, f"this .npy holds {dtype}, not numbers, and is never unpickled")
    count = math.prod(shape)
    if min(shape, default=0) < 0 or file.tell() + count * dtype.itemsize > len(data):
        raise refusal(path, f"this .npy is truncated: too short for {shape}", "truncated")
    array: Array = np.ndarray(shape, dtype, data, file.tell(), order="F" if fortran else "C")
    while array.ndim > 3 and len(array) == 1:  # as a batch of one
        array, shape = array[0], shape[1:]
    if count and array.ndim == 2:
        return array
    if count and array.ndim == 3 and shape[2] in (1, 3):
        return _planes(array)
    if count and array.ndim == 3 and shape[0] in (1, 3):
        return _planes(array.transpose(1, 2, 0))
    raise refusal(path, f"this .npy has the shape {shape}; a mask is H×W, or H×W×3 colours")


def _as_ids(labels: Array, path: str | None) -> Array:
    if labels.dtype.kind == "f":
        if not ((labels == np.rint(labels)).all() and float(np.abs(labels).max()) < 2.0**63):
            return labels.astype(np.float64 if labels.itemsize > 4 else np.float32, order="C")
    elif labels.dtype.kind == "u" and labels.itemsize == 8 and labels.max() >= 2**63:
        raise refusal(path, f"its label {labels.max()} does not fit int64")
    elif labels.itemsize <= 2:
        return np.ascontiguousarray(labels)
    return labels.astype(np.int64, order="C")
