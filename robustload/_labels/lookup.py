"""Map a whole array of raw values to ids.

Every route gives what `Table.id_of` and `_snap` give for each value; they differ only in speed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from robustload._labels.arrays import Array, Misfit, listing, plain
from robustload._labels.table import Table

_UNKNOWN = np.iinfo(np.int64).min
_WIDEST_TABLE = 4096
_MOST_UNKNOWN = 256


def lookup(table: Table, values: Array, slack: float, tolerance: float = 0) -> tuple[Array, int]:
    """The int64 ids, and how many of the values were snapped to a class.

    A value within `slack` of a class is that class, but for rounding. For a table of colours,
    `values` has the channels first.
    """
    if table.colours:
        return _by_runs(table, values.reshape(3, -1), values.shape[1:], slack, tolerance)
    if not values.size:
        return np.zeros(values.shape, np.int64), 0
    whole = _small_integers(values, slack)
    if whole is not None:
        low, high = int(whole.min()), int(whole.max())
        if table.mapping is None and low in table.ids and high in table.ids:
            return whole.astype(np.int64, order="C"), 0
        if max(high, -low) < _WIDEST_TABLE:
            raws = [*range(max(high + 1, 0)), *range(min(low, 0), 0)]
            ids, moved = _resolve(table, raws, slack, tolerance)
            result = ids.take(whole, mode="wrap")
            if result.min() != _UNKNOWN:
                return result, _count_moved(whole, raws, ids, moved)
    return _by_runs(table, values.reshape(1, -1), values.shape, slack, tolerance)


def _small_integers(values: Array, slack: float) -> Array | None:
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    if values.dtype.kind != "f":
        return values if values.dtype.kind != "U" and values.dtype != np.uint64 else None
    with np.errstate(invalid="ignore"):
        whole = np.rint(values).astype(np.int16)
        error = values - whole
    return whole if error.min() >= -slack and error.max() <= slack else None


def _count_moved(whole: Array, raws: Sequence[int], ids: Array, moved: Array) -> int:
    if not moved.any():
        return 0
    exact = np.array(raws)[~moved & (ids != _UNKNOWN)].tolist()
    return whole.size - sum(int(np.count_nonzero(whole == raw)) for raw in exact)


def distinct_runs(rows: Array) -> tuple[list[Any], Array, Array]:
    """Split `C×N` values into runs: the distinct values, and each run's value and length.

    Masks are mostly flat, so this sorts few values. With several channels a value is a tuple.
    """
    changed = rows[0, 1:] != rows[0, :-1]
    for row in rows[1:]:
        changed |= row[1:] != row[:-1]
    starts = np.concatenate([[0], np.flatnonzero(changed) + 1])
    heads = rows[:, starts]
    keys = heads[0]
    if len(heads) > 1:
        keys = np.zeros(len(starts), np.int64)
        for head in heads:
            levels, ranks = np.unique(head, return_inverse=True)
            keys = keys * len(levels) + ranks
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    found = heads[0, firsts] if len(heads) == 1 else heads[:, firsts].T
    return list(plain(found)), which, np.diff(starts, append=rows.shape[1])


def _by_runs(
    table: Table, rows: Array, shape: tuple[int, ...], slack: float, tolerance: float
) -> tuple[Array, int]:
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise Misfit("the label holds NaN or infinity")
    raws, which, lengths = distinct_runs(rows)
    ids, moved = _resolve(table, raws, slack, tolerance)
    if unknown := [raws[n] for n in np.flatnonzero(ids == _UNKNOWN)]:
        raise Misfit(f"there is no class for {listing(unknown)}", unknown[:_MOST_UNKNOWN])
    return np.repeat(ids[which], lengths).reshape(shape), int(lengths[moved[which]].sum())


def _resolve(
    table: Table, raws: Sequence[Any], slack: float, tolerance: float
) -> tuple[Array, Array]:
    """The id of each raw value, and whether it took the tolerance to find it."""
    found = map(table.id_of, raws)
    ids = np.array([_UNKNOWN if id_ is None else id_ for id_ in found], np.int64)
    moved = np.zeros(len(raws), bool)
    missing = np.flatnonzero(ids == _UNKNOWN)
    if len(missing) and (tolerance or any(isinstance(raws[n], float | tuple) for n in missing)):
        near = np.array([raws[n] for n in missing], np.float64)
        ids[missing], distance = _snap(table, near, tolerance + slack)
        moved[missing] = distance > slack
    return ids, moved


def _snap(table: Table, values: Array, reach: float) -> tuple[Array, Array]:
    """The id of the one nearest class within reach, and the distance to it."""
    ids = np.full(len(values), _UNKNOWN, np.int64)
    best = np.full(len(values), np.inf)
    for level in table.levels(values):
        distance = np.abs(values - level).reshape(len(values), -1).max(axis=1)
        id_ = table.id_of(level)
        ids[(distance == best) & (ids != id_)] = _UNKNOWN
        ids[(distance < best) & (distance <= reach)] = id_
        best = np.minimum(best, distance)
    return ids, best
