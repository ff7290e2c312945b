"""Find the images that show the same picture, from their fingerprints, without comparing all pairs.

A perceptual hash is the signs of 64 fixed random projections of a fingerprint, so a copy's hash
differs from its original's in a bit or two. The images are sorted by hash, and each is compared
only with its neighbours. A bit that differs early in the hash would part the two, so this is done
with several hashes. The time grows as n log n, whatever the pictures are.
"""

from array import array
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from robustload._images.color import upright
from robustload._images.types import Array

_Image = TypeVar("_Image")
SIDE, COLOR_SIDE = 16, 4
_BRIGHTNESS = SIDE**2
_LENGTH = _BRIGHTNESS + 3 * COLOR_SIDE**2
_HASHES = 8
_NEIGHBOURS = (-2, -1, 0, 1)
_MOST_BITS = 8
"""Hashes that differ in more bits are not worth a comparison of their fingerprints."""
_LEAST_CONTRAST = 4.0
"""The standard deviation of brightness below which a picture is too plain to be recognised."""
_REENCODED, _RESIZED = 1.3, 2.2
"""The largest `distance` of a copy with as many pixels as its original, and of any other."""
_CHUNK = 1 << 10
_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Lookalikes(Generic[_Image]):
    """The fingerprints of a scan's images, one to a row. A rotated image has two rows."""

    def __init__(self) -> None:
        self._bytes, self._upright, self._areas = bytearray(), bytearray(), array("q")
        self._images: list[_Image] = []

    def add(self, image: _Image, fingerprint: bytes, orientation: int, area: int) -> None:
        """`fingerprint` is of the pixels as they are stored, and `area` is their number."""
        views = (
            [fingerprint] if orientation == 1 else [_turned(fingerprint, orientation), fingerprint]
        )
        for number, view in enumerate(views):
            self._bytes += view
            self._images.append(image)
            self._areas.append(area)
            self._upright.append(number == 0)

    @cached_property
    def _prints(self) -> Array:
        return np.frombuffer(self._bytes, np.uint8).reshape(-1, _LENGTH)

    @cached_property
    def _hashes(self) -> Array:
        return _hashes(self._prints)

    def select(self, is_wanted: Callable[[_Image], bool], only_upright: bool = False) -> Array:
        """The rows of these images. A row as stored finds a copy that has lost its rotation."""
        wanted = np.fromiter(map(is_wanted, self._images), bool) & self._hashes.any(axis=0)
        return np.flatnonzero(wanted & (np.array(self._upright, bool) | (not only_upright)))

    def pairs(self, asked: Array, known: Array) -> Iterator[tuple[_Image, _Image]]:
        """Each image of the `asked` rows with those of `known` that look like it, best first."""
        if not (len(asked) and len(known)):
            return
        prints, areas = self._prints, np.array(self._areas)
        found = [pair for hashes in self._hashes for pair in _neighbours(hashes, asked, known)]
        first, second = np.divmod(np.unique(np.concatenate(found)), len(prints))
        distances = np.zeros(len(first))
        for start in range(0, len(first), _CHUNK):
            part = slice(start, start + _CHUNK)
            distances[part] = distance(prints[first[part]], prints[second[part]])
        limits = np.where(areas[first] == areas[second], _REENCODED, _RESIZED)
        close = np.flatnonzero(distances <= limits)
        for at in close[np.argsort(distances[close], kind="stable")]:
            yield self._images[first[at]], self._images[second[at]]


def distance(first: Array, second: Array) -> Array:
    """For each two rows of fingerprints, their difference, in units of a copy's usual error.

    The unit grows with the contrast, as the errors of resampling do. The largest difference
    counts beside the mean one, so that a small object on a shared background tells two apart.
    """
    first, second = first.astype(np.float32), second.astype(np.float32)
    contrast = np.minimum(first[:, :_BRIGHTNESS].std(axis=1), second[:, :_BRIGHTNESS].std(axis=1))
    brightness = first[:, :_BRIGHTNESS] - second[:, :_BRIGHTNESS]
    shift = brightness.mean(axis=1, keepdims=True)  # JPEG moves all levels by up to a step
    brightness -= shift
    hues = [rows[:, _BRIGHTNESS:].reshape(len(rows), -1, 3) for rows in (first, second)]
    hues = [colors - colors.mean(axis=2, keepdims=True) for colors in hues]
    grey = np.minimum(*(np.abs(hue).max(axis=(1, 2)) for hue in hues)) < 1
    shares = [
        np.sqrt((brightness**2).mean(axis=1)) / (0.6 + 0.03 * contrast),
        np.abs(brightness).max(axis=1) / (2.5 + 0.1 * contrast),
        np.abs(shift[:, 0]) / 4,
        np.where(grey, 0, np.abs(hues[0] - hues[1]).max(axis=(1, 2)) / 10),
    ]
    largest: Array = np.max(shares, axis=0)
    return largest


def _hashes(prints: Array) -> Array:
    """`_HASHES` rows with a 64-bit hash for each fingerprint; all 0 for a picture too plain."""
    half = SIDE // 2
    planes = np.random.default_rng(0).standard_normal((half**2, _HASHES * 64), np.float32)
    hashes = np.zeros((_HASHES, len(prints)), np.uint64)
    for start in range(0, len(prints), _CHUNK):
        levels = prints[start : start + _CHUNK, :_BRIGHTNESS].astype(np.float32)
        levels -= levels.mean(axis=1, keepdims=True)
        pairs = (levels[:, ::2] + levels[:, 1::2]).reshape(len(levels), half, 2, half)
        coarse = (pairs[:, :, 0] + pairs[:, :, 1]).reshape(len(levels), -1)
        # The threads of BLAS would cost more than they save here.
        signs = np.einsum("ij,jk->ik", coarse, planes) > 0
        signs &= levels.std(axis=1, keepdims=True) >= _LEAST_CONTRAST
        hashes[:, start : start + _CHUNK] = np.packbits(signs, axis=1).view(">u8").T
    return hashes


def _neighbours(hashes: Array, asked: Array, known: Array) -> Iterator[Array]:
    """Pairs of rows with nearly the same hash, each as `asked row × len(hashes) + known row`."""
    ordered = known[np.argsort(hashes[known], kind="stable")]
    places = np.searchsorted(hashes[ordered], hashes[asked])
    for offset in _NEIGHBOURS:
        others = ordered[np.clip(places + offset, 0, len(ordered) - 1)]
        differences = (hashes[asked] ^ hashes[others]).view(np.uint8).reshape(-1, 8)
        near = (_BITS_IN_BYTE[differences].sum(axis=1) <= _MOST_BITS) & (others != asked)
        yield asked[near] * len(hashes) + others[near]


def _turned(fingerprint: bytes, orientation: int) -> bytes:
    values = np.frombuffer(fingerprint, np.uint8)
    brightness = values[:_BRIGHTNESS].reshape(SIDE, SIDE, 1)
    colors = values[_BRIGHTNESS:].reshape(COLOR_SIDE, COLOR_SIDE, 3)
    return upright(brightness, orientation).tobytes() + upright(colors, orientation).tobytes()
