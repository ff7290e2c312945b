"""Map a whole array of raw values to ids.

Every route gives what `Lookup._resolve` gives for each value; they differ only in speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustload._labels.arrays import Array, InvalidLabel, listing, plain
from robustload._labels.table import Table

_UNKNOWN = np.iinfo(np.int64).min
_WIDEST_TABLE = 4096
_CHUNK = 16_000
"""Larger temporaries leave the cache, and cost more in page faults than in arithmetic."""


@dataclass(frozen=True)
class Lookup:
    """Maps arrays of raw values to ids, after multiplying them by `scale`.

    A value within `slack` of a class is that class, rounded. A value within `tolerance` is snapped
    to the class, and counted.
    """

    table: Table
    slack: float = 0
    scale: float | None = None
    tolerance: float = 0

    def __call__(self, values: Array) -> tuple[Array, int]:
        """The int64 ids, and how many were snapped. Colours come with their channels first."""
        if self.table.colours:
            ids, snapped = self._by_runs(values.reshape(3, -1))
            return ids.reshape(values.shape[1:]), snapped
        if not values.size:
            return np.zeros(values.shape, np.int64), 0
        flat = values.ravel()
        ids, snapped = self._by_table(flat) or self._by_runs(flat[None])
        return ids.reshape(values.shape), snapped

    def _by_table(self, values: Array) -> tuple[Array, int] | None:
        """Map small whole numbers through an array. `None` if a value is large or has no class."""
        whole = self._whole(values)
        if whole is None:
            return None
        low, high = int(whole.min()), int(whole.max())
        if self.table.mapping is None and low in self.table.ids and high in self.table.ids:
            return whole.astype(np.int64), 0
        if max(high, -low) >= _WIDEST_TABLE:
            return None
        raws = [*range(high + 1), *range(low, 0)]
        ids, moved = self._resolve(raws)
        result = np.empty(len(whole), np.int64)
        for start in range(0, len(whole), _CHUNK):
            part = slice(start, start + _CHUNK)
            if ids.take(whole[part], out=result[part], mode="wrap").min() == _UNKNOWN:
                return None
        if not moved.any():
            return result, 0
        exact = np.array(raws)[~moved & (ids != _UNKNOWN)].tolist()
        return result, len(whole) - sum(int(np.count_nonzero(whole == raw)) for raw in exact)

    def _whole(self, values: Array) -> Array | None:
        if values.dtype.kind == "U" or values.dtype == np.uint64:
            return None
        if values.dtype.kind != "f" and self.scale is None:
            return values
        whole = np.empty(len(values), np.int16)
        with np.errstate(invalid="ignore"):
            for start in range(0, len(values), _CHUNK):
                part = slice(start, start + _CHUNK)
                scaled = self._scaled(values[part])
                whole[part] = np.rint(scaled)
                if not np.abs(scaled - whole[part]).max() <= self.slack:
                    return None
        return whole

    def _scaled(self, values: Array) -> Array:
        if self.scale is None:
            return values
        with np.errstate(over="ignore"):
            dtype = np.result_type(values.dtype, np.float32)
            return np.asarray(np.multiply(values, self.scale, dtype=dtype))

    def _by_runs(self, rows: Array) -> tuple[Array, int]:
        heads, lengths = runs(rows)
        heads = self._scaled(heads)
        if heads.dtype.kind == "f" and not np.isfinite(heads).all():
            raise InvalidLabel("the label holds NaN or infinity")
        raws, which = distinct(heads)
        ids, moved = self._resolve(raws)
        if unknown := [raws[n] for n in np.flatnonzero(ids == _UNKNOWN)]:
            raise InvalidLabel(f"there is no class for {listing(unknown)}", unknown)
        return np.repeat(ids[which], lengths), int(lengths[moved[which]].sum())

    def _resolve(self, raws: Sequence[Any]) -> tuple[Array, Array]:
        """The id of each raw value, and whether it took the tolerance to find it."""
        found = map(self.table.id_of, raws)
        ids = np.array([_UNKNOWN if id_ is None else id_ for id_ in found], np.int64)
        moved = np.zeros(len(raws), bool)
        missing: list[int] = np.flatnonzero(ids == _UNKNOWN).tolist()
        near = [raws[n] for n in missing]
        if near and (self.tolerance or not all(isinstance(raw, int | str) for raw in near)):
            ids[missing], distance = self._snap(np.array(near, np.float64))
            moved[missing] = distance > self.slack
        return ids, moved

    def _snap(self, values: Array) -> tuple[Array, Array]:
        """The id of the one nearest class within reach, and the distance to it."""
        ids = np.full(len(values), _UNKNOWN, np.int64)
        best = np.full(len(values), np.inf)
        for level, id_ in self.table.levels(values).items():
            distance = np.abs(values - level).reshape(len(values), -1).max(axis=1)
            ids[(distance == best) & (ids != id_)] = _UNKNOWN
            ids[(distance < best) & (distance <= self.tolerance + self.slack)] = id_
            best = np.minimum(best, distance)
        return ids, best


def runs(rows: Array) -> tuple[Array, Array]:
    """The runs in `C×N` values: their values and their lengths. Masks have few."""
    if len(rows) == 3 and rows.T.flags.c_contiguous:  # Channels last: a transpose would cost more.
        flat = rows.T.ravel()
        differs = flat[3:] != flat[:-3]
        changed = (differs[:-2] | differs[1:-1] | differs[2:])[::3].copy()
    else:
        changed = rows[0, 1:] != rows[0, :-1]
        for row in rows[1:]:
            changed |= row[1:] != row[:-1]
    starts = np.concatenate([[0], np.flatnonzero(changed) + 1])
    return np.stack([row[starts] for row in rows]), np.diff(starts, append=rows.shape[1])


def distinct(rows: Array) -> tuple[list[Any], Array]:
    """The distinct columns, as plain values or tuples, and which of them each column is."""
    if len(rows) == 1:
        found, which = np.unique(rows[0], return_inverse=True)
        return list(plain(found)), which
    keys = np.zeros(rows.shape[1], np.int64)
    small = rows.dtype.kind in "ui" and np.array_equal(rows, rows.astype(np.uint8))
    for row in rows.astype(np.uint8) if small else rows:
        levels, ranks = (range(256), row) if small else distinct(row[None])
        keys = keys * len(levels) + ranks
    ordered = np.sort(keys)  # Several times faster than the stable argsort in `np.unique`.
    found = ordered[np.diff(ordered, prepend=-1) > 0]
    which = found.searchsorted(keys)
    examples = np.empty(len(found), np.intp)
    examples[which] = np.arange(len(keys))
    return list(plain(rows[:, examples].T)), which
