"""A cheap checksum of a sample, to confirm that a restarted stream replays the same samples."""

import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from robustload import _tree

_VALUES = 1024


def fingerprint(sample: Any) -> int:
    checksum = 0
    for _, leaf in _tree.leaves(sample):
        checksum = zlib.crc32(_bytes_of(leaf), checksum)
    return checksum


def _bytes_of(leaf: Any, depth: int = 0) -> bytes:
    if isinstance(leaf, str | int | float | np.generic):
        return ascii(leaf).encode()
    if isinstance(leaf, bytes | bytearray):
        return bytes(leaf)
    if isinstance(leaf, torch.Tensor) or hasattr(type(leaf), "__array_interface__"):  # PIL's too
        with suppress(Exception):  # numpy has no view of a sparse or a bfloat16 tensor
            values = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
            if not values.dtype.hasobject:
                return values.reshape(-1)[:: values.size // _VALUES + 1].tobytes()
    parts = _tree.leaves(getattr(leaf, "__dict__", {})) if depth == 0 else ()
    return type(leaf).__name__.encode() + b"".join(_bytes_of(part, 1) for _, part in parts)
