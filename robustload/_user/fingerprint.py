"""A checksum of a sample, to confirm that a restarted stream replays the same samples."""

import os
import pickle
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from robustload._user.attributes import own_attributes

_VALUES = 2**16
_ITEMS = 256
_DEPTH = 6


def digest(sample: Any, depth: int = _DEPTH) -> int:
    if isinstance(sample, str | int | float | np.generic | None):
        return zlib.crc32(ascii(sample).encode())
    if isinstance(sample, bytes | bytearray):
        return zlib.crc32(sample)
    if isinstance(sample, os.PathLike):
        return zlib.crc32(os.fsencode(sample))
    with suppress(Exception):
        if (values := _values(sample)) is not None:
            return zlib.crc32(values)
    if isinstance(sample, set | frozenset):
        return sum(digest(part, depth - 1) for part in sample) % 2**32
    parts = _parts(sample)
    if parts is None:  # an object made in C, such as a date
        with suppress(Exception):
            return zlib.crc32(pickle.dumps(sample, 4))
    chosen = (parts or [])[:: len(parts or ()) // _ITEMS + 1] if depth else ()
    return zlib.crc32(repr([digest(part, depth - 1) for part in chosen]).encode())


def _values(sample: Any) -> bytes | None:
    """The bytes of a tensor, an array or a Pillow image; of a large one, evenly spaced values."""
    if isinstance(sample, torch.Tensor):
        dense = sample.detach().as_subclass(torch.Tensor).to_dense().reshape(-1)
        dense = dense[:: dense.numel() // _VALUES | 1].contiguous()
        return dense.view(torch.uint8).numpy(force=True).tobytes()
    if hasattr(type(sample), "__array_interface__"):
        array = np.asarray(sample).reshape(-1)
        return None if array.dtype.hasobject else array[:: array.size // _VALUES | 1].tobytes()
    return None


def _parts(sample: Any) -> list[Any] | None:
    if isinstance(sample, np.ndarray):
        return list(sample.reshape(-1))
    if isinstance(sample, list | tuple | deque):
        return list(sample)
    if isinstance(sample, dict):
        return list(sample.values())
    return list(own_attributes(sample).values()) or None


def first_release_digest(sample: Any) -> int:
    """What states saved by the first release hold. It is blind to many types of sample."""
    return zlib.crc32(_first_release_bytes(sample, 4))


def _first_release_bytes(node: Any, depth: int) -> bytes:
    if isinstance(node, str | int | float | np.generic):
        return ascii(node).encode()
    if isinstance(node, bytes | bytearray):
        return bytes(node)
    if isinstance(node, torch.Tensor) or hasattr(type(node), "__array_interface__"):
        with suppress(Exception):
            values = node.numpy(force=True) if isinstance(node, torch.Tensor) else np.asarray(node)
            if not values.dtype.hasobject:
                return values.reshape(-1)[:: values.size // 1024 + 1].tobytes()
    if not isinstance(node, list | tuple):
        node = list((node if isinstance(node, Mapping) else getattr(node, "__dict__", {})).values())
    parts = node[:: len(node) // 16 + 1] if depth else ()
    return b"".join([b"%d" % len(node), *(_first_release_bytes(p, depth - 1) for p in parts)])
