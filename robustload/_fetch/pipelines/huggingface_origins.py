"""Which shard and row an example of a Hugging Face stream comes from, once it is in an Arrow table.

Tables are cut, joined and shuffled, and their rows have no keys. So a row is found again by
checksums of a few of its values, which are taken as each shard is read.
"""

import zlib
from collections import deque
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robustload._fetch.pipelines.guard import Address

_KEPT_ROWS = 100_000
_COLUMNS = 4
_TYPES = ("binary", "large_binary", "string", "large_string", "int64", "int32")
"""The most telling first."""


class RecentRows:
    def __init__(self) -> None:
        self._tables: deque[tuple[str | None, int, int, dict[str, Any]]] = deque()
        self._rows = 0

    def add(self, shard: str | None, first_row: int, table: Any) -> None:
        self._tables.append((shard, first_row, len(table), _marks(table)))
        self._rows += len(table)
        while self._rows > _KEPT_ROWS + len(table) and len(self._tables) > 1:
            self._rows -= self._tables.popleft()[2]

    def like(self, row: Any) -> list[tuple[str | None, int]]:
        wanted, found = _marks(row), dict[tuple[str | None, int], None]()
        for shard, first_row, _, marks in self._tables.copy():  # other threads may be adding
            if same := [marks[name] == wanted[name] for name in marks.keys() & wanted.keys()]:
                rows = first_row + np.flatnonzero(np.all(same, axis=0))
                found |= dict.fromkeys((shard, number) for number in rows.tolist())
        return list(found)


class Row:
    """The origin of one row of a table. It is looked up only for a fault."""

    def __init__(self, recent: RecentRows, table: Any, number: int = 0) -> None:
        self._recent, self._table, self._number = recent, table, number

    def find(self) -> Address:
        row = self._table.slice(self._number, 1)
        flat, found = row.flatten(), self._recent.like(row)
        columns = (flat[one.name] for one in flat.schema if _is_path(one))
        path = next(filter(None, (column.cast("binary")[0].as_py() for column in columns)), b"")
        words = repr(path.decode(errors="replace")) if path else None
        if not found or (found[0][0] is None and path):
            return Address(None, words)
        (shard, number), others = found[0], " (or a row just like it)" * (len(found) > 1)
        words = f"row {number}" + (f" ({words})" if path else "") + others
        # Its twins may be lost too, and without a shard each loss counts by itself.
        if shard is None or others:
            return Address(None, Address(shard, words).describe() + " of its shard" * (not shard))
        return Address(shard, words)

    def checksum(self) -> int | None:
        marks = _marks(self._table.slice(self._number, 1), whole=True)
        return zlib.crc32(np.concatenate(list(marks.values())).tobytes()) if marks else None


def _is_path(field: Any) -> bool:
    return bool(field.name.endswith(".path") and field.type == pa.string())


def _marks(table: Any, whole: bool = False) -> dict[str, Any]:
    flat = table.flatten()
    types = {field.name: str(field.type) for field in flat.schema}
    names = [name for kind in _TYPES for name in types if types[name] == kind]
    return {name: _marks_of(flat[name], whole) for name in names[: None if whole else _COLUMNS]}


def _marks_of(column: Any, whole: bool) -> Any:
    if pa.types.is_integer(column.type):
        return column.fill_null(0).to_numpy().astype(np.int64)
    data = column.cast("large_binary")  # text is not decoded: it may not be UTF-8
    ends = data if whole else pc.binary_slice(data, -64, 2**30)
    sums = np.fromiter(map(zlib.crc32, ends.fill_null(b"").to_pylist()), np.int64, len(data))
    return sums ^ pc.binary_length(data).fill_null(0).to_numpy() << 32
