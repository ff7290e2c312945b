"""The checksum of a loader's `state_dict`. Saved states hold it, so it must never change."""

import array
import zlib
from typing import Any

_OURS = ("rank", "initial_seed", "epoch", "loader", "rng", "dtypes", "position")
"""Frameworks add keys of their own, which do not count."""
_USERS_OWN = ("samplers", "sampler_iterator", "dataset", "iterator")
"""What other code gave may hold anything, and frameworks may convert it."""


def checksum(state: dict[str, Any]) -> int:
    return _crc({name: state[name] for name in _OURS}, 0)


def _crc(node: Any, so_far: int) -> int:
    if isinstance(node, dict):
        for key in sorted((key for key in node if key not in _USERS_OWN), key=str):
            so_far = _crc(node[key], _crc(key, so_far))
        return so_far
    if isinstance(node, list | tuple):
        so_far = zlib.crc32(b"[", so_far)
        if set(map(type, node)) == {int} and min(node) >= 0 and max(node) < 2**64:
            return zlib.crc32(array.array("Q", node), so_far)
        for part in node:
            so_far = _crc(part, so_far)
        return so_far
    if isinstance(node, bytes):
        return zlib.crc32(node, so_far)
    plain = type(node) in (str, int, float, bool) or node is None
    return zlib.crc32(ascii(node).encode(), so_far) if plain else so_far
