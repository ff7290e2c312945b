"""Recognise what has happened to a set of labels. Inference and diagnoses both rest on this."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from robustload._labels.arrays import in_order
from robustload._labels.summary import FEW_CLASSES, Summary

PRECISION = 6e-5
"""How far off a scaled value may be: enough for a text file with four decimals."""

_VOIDS = (255, 65535, -100, -1)
_BLACK_AND_WHITE = (0, 255)
_FILLS_AREAS = 0.2
"""Of a real class's pixels, at least this share equal their neighbours."""
_FLAT_BLOCK = 4
"""JPEG of a usual quality shifts a flat block by no more than this."""
_COARSE_BLOCK = 8
"""The same for JPEG of any quality."""
_WIDE_GAP = 40
_RARE = 0.02
"""A value with under this share of a close level's pixels may be that level, shifted."""


def slack_for(scale: float) -> float:
    """How far from a whole number rounding can have left a value that was multiplied."""
    return min(PRECISION * max(scale, 1), 0.25)


def rescaled(summary: Summary, scale: float | None) -> Summary | None:
    """The summary with its values multiplied, if that makes all of them whole."""
    if not summary.complete or any(isinstance(value, str) for value in summary.values):
        return None
    factor = scale or 1
    values: Counter[Any] = Counter()
    solid: Counter[Any] = Counter()
    for value, count in summary.values.items():
        parts = [part * factor for part in (value if isinstance(value, tuple) else (value,))]
        if any(abs(part - round(part)) > slack_for(factor) for part in parts):
            return None
        whole = tuple(map(round, parts)) if isinstance(value, tuple) else round(parts[0])
        values[whole] += count
        solid[whole] += summary.solid[value]
    return replace(summary, values=values, solid=solid)


def find_scale(summary: Summary) -> int | None:
    """The number that fractional values were divided by, if there is one."""
    numbers = [v if isinstance(v, tuple) else (v,) for v in summary.values if type(v) is not str]
    values = np.unique([float(part) for number in numbers for part in number])
    if not summary.complete or not 0 < len(values) <= 1024 or np.abs(values).max() > 1:
        return None
    scales = np.array([*range(1, 1025), 65535])
    product = np.outer(scales, values)
    error = np.abs(product - np.rint(product)).max(axis=1) / scales
    for precision in (1e-7, PRECISION):
        # Any number lies close to a multiple of 1/65535, and a few to one of some small fraction.
        fits = scales[(error <= precision) & (scales * precision < 0.02)].tolist()
        if fits:
            sparse = 4 * len(values) <= fits[0] or any(len(number) > 1 for number in numbers)
            return 255 if 255 in fits and sparse else int(fits[0])
    return None


def find_void(values: Collection[Any]) -> int | None:
    """The one value that stands apart from the ids in the way that "ignore this" usually does."""
    numbers = [value for value in values if isinstance(value, int)]
    for void in _VOIDS:
        others = [number for number in numbers if number != void]
        if void in numbers and all(n >= 0 and (void < 0 or n < void - 1) for n in others):
            return void
    return None


def layout(values: Iterable[Any], *, mask: bool) -> tuple[Any, int | None]:
    """`classes` and `ignore_index` for whole numbers, names or colours.

    Values that can serve as ids are never renumbered.
    """
    raws = in_order(values)
    if any(isinstance(raw, tuple) for raw in raws):
        return in_order({raw if isinstance(raw, tuple) else (raw,) * 3 for raw in raws}), None
    if not all(isinstance(raw, int) for raw in raws):
        return raws, None
    if 255 in raws and set(raws) <= {0, 255}:
        return [0, 255], None
    void = find_void(raws)
    if void == -1 and not mask and len(raws) <= 3:
        return raws, None
    ids = [raw for raw in raws if raw != void]
    if ids and ids == list(range(1, len(ids) + 1)):
        return (2 if ids == [1] else ids), void
    if ids and ids[0] >= 0:
        even = len({after - before for before, after in pairwise(ids)}) <= 1
        few = mask and ids[-1] < FEW_CLASSES
        if few or (ids[-1] < 2 * len(ids) and not (even and ids[-1] >= len(ids))):
            return ids[-1] + 1, void
    return (ids, void) if ids and void is not None and void < 0 else (raws, None)


@dataclass(frozen=True)
class Blur:
    """Masks with a few real levels, and stray values along their edges."""

    levels: list[Any]
    tolerance: int | None
    """Where the strays stay close to their level, as JPEG leaves them: what snaps them all."""


def find_blur(summary: Summary) -> Blur | None:
    """Tell classes, which fill areas, from the values that only line their edges."""
    values = summary.values
    if summary.form != "mask" or not values:
        return None
    levels = [v for v, count in values.items() if summary.solid[v] >= _FILLS_AREAS * count]
    strays = [v for v in values.keys() - set(levels) if v not in _BLACK_AND_WHITE]
    swamped = bool(levels) and len(strays) > max(4 * len(levels), 8)
    if any(isinstance(value, tuple) for value in values):
        return Blur(in_order(levels), None) if swamped else None
    if compressed := _compressed(summary, levels):
        return compressed
    ids = values.keys() - {find_void(values)}
    if not strays or ids == set(range(min(len(ids), FEW_CLASSES))):
        return None
    if max(values) <= 255:
        levels += [end for end in _BLACK_AND_WHITE if end in values and end not in levels]
    peaks = _peaks(values, levels, _FLAT_BLOCK)
    ringing = peaks and all(peak - 1 in values or peak + 1 in values for peak in peaks)
    if ringing and (noise := _noise(values, peaks)):
        return noise
    between = len(strays) > len(levels) > 1 and 2 * max(strays) > min(levels) + max(levels)
    edges = len(strays) > 64 or 2 * sum(values[stray] for stray in strays) < values.total()
    return Blur(sorted(levels), None) if swamped or (between and edges) else None


def _compressed(summary: Summary, levels: list[Any]) -> Blur | None:
    """Recognise levels that compression has shifted, even if few other values are left.

    The evidence is a lossy format or, without one, rare values close to two levels or more.
    """
    values = summary.values
    if not all(isinstance(value, int) and 0 <= value <= 255 for value in values):
        return None
    ends = [end for end in _BLACK_AND_WHITE if end in values]
    levels = [*levels, *ends]
    if summary.lossy:  # A thin class fills no area, but its values lie apart from all others.
        apart = (cluster for cluster in _clusters(values) if set(cluster).isdisjoint(levels))
        levels += [max(cluster, key=values.__getitem__) for cluster in apart]
    peaks = _peaks(values, levels, _COARSE_BLOCK)
    nearest = {
        value: min(peaks, key=lambda peak: abs(value - peak))
        for value in values
        if peaks and value not in peaks
    }
    rare = all(
        abs(value - peak) <= _FLAT_BLOCK and values[value] < _RARE * values[peak]
        for value, peak in nearest.items()
    )
    if not (nearest and summary.lossy) and not (rare and len(set(nearest.values())) > 1):
        return None
    # Black and white stay the classes, even where most of their pixels were shifted.
    snapped = {0 if p <= _COARSE_BLOCK else 255 if p >= 255 - _COARSE_BLOCK else p for p in peaks}
    return _noise(values, sorted(snapped), reach=0.4)


def _clusters(values: Iterable[int]) -> list[list[int]]:
    """The values in order, split wherever a wide gap lies between two."""
    clusters: list[list[int]] = []
    for value in sorted(values):
        if not clusters or value - clusters[-1][-1] > _WIDE_GAP:
            clusters.append([])
        clusters[-1].append(value)
    return clusters


def _peaks(values: Counter[Any], levels: list[Any], shift: int) -> list[int]:
    """The levels, less those that lie within `shift` of a commoner one."""
    peaks: list[int] = []
    for level in sorted(levels, key=values.__getitem__, reverse=True):
        if all(abs(level - peak) > shift for peak in peaks):
            peaks.append(level)
    whole = all(isinstance(value, int) for value in values)
    return sorted(peaks) if whole and len(peaks) > 1 else []


def _noise(values: Counter[Any], peaks: list[int], reach: float = 0.5) -> Blur | None:
    """The peaks with their tolerance, if nearly all other values lie close to a peak.

    No value may lie further from its peak than `reach` times the smallest gap between peaks.
    """
    gap = min(after - before for before, after in pairwise(peaks))
    strays = {v: min(abs(v - peak) for peak in peaks) for v in values if v not in peaks}
    if not strays or gap < 16:
        return None
    far = sum(values[stray] for stray, distance in strays.items() if 4 * distance > gap)
    worst = max(strays.values())
    if 10 * far > sum(values[stray] for stray in strays) or worst >= reach * gap:
        return None
    # Leave room for masks that were not seen, such as those of another split.
    return Blur(peaks, max(worst, gap // 3))
