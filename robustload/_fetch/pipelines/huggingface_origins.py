"""Which shard and row an example of a Hugging Face stream comes from, once it is in an Arrow table.

A table's key is an array with the origin of each row. Where the library cuts, joins or shuffles
tables, that array goes along as their last column, which the user's code never sees.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from robustload._fetch.pipelines.guard import Address

COLUMN = "===ORIGIN==="


class Origins:
    """Makes and reads those arrays. An entry is a short label for the shard, and then the row."""

    def __init__(self) -> None:
        self._shards = {"": Address()}

    def of(self, table: Any, shard: Address, first_row: int) -> Any:
        label = str(hash(shard))
        self._shards[label] = shard
        rows = enumerate(_paths(table), first_row)
        texts = [f"{label} row {n} ({path})" if path else f"{label} row {n}" for n, path in rows]
        return pa.chunked_array([texts], pa.string())

    def checked(self, key: Any, table: Any) -> tuple[Any, Any]:
        """After a step that has made a key or rows of its own, a row is known only by its file."""
        if not isinstance(key, pa.ChunkedArray) or len(key) != len(table):
            key = pa.chunked_array([[f" {path or ''}" for path in _paths(table)]], pa.string())
        return key, table

    def address(self, entry: str) -> Address:
        label, _, words = entry.partition(" ")
        shard = self._shards[label]
        return Address(shard.shard, words, shard.source)


class OrderWatch:
    """A function of a whole table may sort its rows. They keep their origins only where a column
    that tells them apart, or else every column, has come through as it was."""

    def given(self, tables: Iterator[Any]) -> Iterator[Any]:
        for key, table in tables:
            self._given = table.flatten()
            yield key, table

    def made(self, key: Any, table: Any) -> tuple[Any, Any]:
        given, made = self._given, table.flatten()
        shared = set(given.column_names) & set(made.column_names)
        kept = [given[name] for name in shared if given[name].equals(made[name])]
        same = len(given) == 1 or len(kept) == given.num_columns
        return key if same or any(map(_is_distinct, kept)) else None, table


def _is_distinct(column: Any) -> bool:
    try:
        return len(column.unique()) == len(column)
    except pa.ArrowNotImplementedError:
        return False


def attach(key: Any, table: Any) -> Any:
    """The column is in one piece, since the library's state counts the pieces of a table."""
    return table.append_column(COLUMN, key.combine_chunks())


def detach(table: Any) -> tuple[Any, Any]:
    last = table.num_columns - 1
    return table.column(last), table.remove_column(last)


def _paths(table: Any) -> list[str | None]:
    """In quotes, the name of each row's first image or other file."""
    flat, found = table.flatten(), [b""] * len(table)
    for field in flat.schema:
        if field.name.endswith(".path") and field.type == pa.string():
            paths = flat[field.name].cast("binary").to_pylist()  # text that may not be UTF-8
            found = [one or path for one, path in zip(found, paths, strict=True)]
    return [repr(path.decode(errors="replace")) if path else None for path in found]
