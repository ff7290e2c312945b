"""A cheap checksum of a sample, to confirm that a restarted stream replays the same samples."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_VALUES = 1024
_ITEMS = 16
_DEPTH = 4


def fingerprint(sample: Any) -> int:
    return zlib.crc32(_bytes_of(sample, _DEPTH))


def _bytes_of(node: Any, depth: int) -> bytes:
    if isinstance(node, str | int | float | np.generic):
        return ascii(node).encode()
    if isinstance(node, bytes | bytearray):
        return bytes(node)
    if isinstance(node, torch.Tensor) or hasattr(type(node), "__array_interface__"):  # PIL's too
        with suppress(Exception):  # numpy has no view of a sparse or a bfloat16 tensor
            values = node.numpy(force=True) if isinstance(node, torch.Tensor) else np.asarray(node)
            if not values.dtype.hasobject:
                return values.reshape(-1)[:: values.size // _VALUES + 1].tobytes()
    if not isinstance(node, list | tuple):
        node = list((node if isinstance(node, Mapping) else getattr(node, "__dict__", {})).values())
    parts = node[:: len(node) // _ITEMS + 1] if depth else ()
    return b"".join([b"%d" % len(node), *(_bytes_of(part, depth - 1) for part in parts)])
