"""Which shard, and which row of it, an example of a Hugging Face stream comes from.

A key stays with its example through a shuffle buffer. A row of an Arrow table has no key of its
own, and is shuffled into new tables, so it is found again by a mark of its values.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from robustload._fetch.pipelines.guard import Address, current
from robustload._fetch.pipelines.webdataset import origin_in

_KEPT_ROWS = 100_000
_MARKED_COLUMNS = 4
_MARKED_TYPES = ("binary", "large_binary", "string", "large_string", "int64", "int32")
"""The most telling first."""


class RowOf(NamedTuple):
    """The key of an example that was decoded from a table. It does not keep the table alive."""

    table: weakref.ref[Any]
    row: int


class _Example(NamedTuple):
    shard: str | None
    row: int


class _Table(NamedTuple):
    shard: str | None
    first_row: int
    length: int
    marks: dict[str, list[int]]


class _RecentRows:
    def __init__(self) -> None:
        self._tables: deque[_Table] = deque()
        self._rows = 0
        self._found: set[_Example] = set()

    def add(self, shard: str | None, first_row: int, table: Any) -> None:
        flat = table.flatten()
        types = {field.name: str(field.type) for field in flat.schema}
        names = [name for kind in _MARKED_TYPES for name in types if types[name] == kind]
        marks = {
            name: [_mark(value.as_py()) for value in flat[name]] for name in names[:_MARKED_COLUMNS]
        }
        self._tables.append(_Table(shard, first_row, len(table), marks))
        self._rows += len(table)
        while self._rows > _KEPT_ROWS + len(table) and len(self._tables) > 1:
            self._rows -= self._tables.popleft().length

    def find(self, values: Mapping[str, Any]) -> tuple[_Example, bool] | None:
        """A row with these values, and whether there are others. Each is given in its turn."""
        wanted, rows = {name: _mark(value) for name, value in values.items()}, []
        for table in self._tables.copy():  # other threads may be adding
            columns = [
                (marks, wanted[name]) for name, marks in table.marks.items() if name in wanted
            ]
            if columns and all(mark in marks for marks, mark in columns):
                rows += [
                    _Example(table.shard, table.first_row + row)
                    for row in range(table.length)
                    if all(marks[row] == mark for marks, mark in columns)
                ]
        if not rows:
            return None
        self._found.add(row := next((row for row in rows if row not in self._found), rows[0]))
        return row, len(set(rows)) > 1


def _mark(value: Any) -> int:
    if isinstance(value, bytes | str):
        return hash((len(value), value[-64:]))
    return hash(value) if isinstance(value, int | None) else 0


def _recent_rows() -> _RecentRows:
    guard = current()
    kept: dict[str, _RecentRows] = guard.kept if guard else {}
    return kept.setdefault(__name__, _RecentRows())


def examples(generate: Callable[..., Iterator[Any]], /, **arguments: Any) -> Iterator[Any]:
    """One shard's examples, with keys that name them."""
    shard = _shard_in(arguments)
    for row, (_, example) in enumerate(generate(**arguments)):
        yield _Example(shard, row), example


def tables(generate: Callable[..., Iterator[Any]], /, **arguments: Any) -> Iterator[Any]:
    """One shard's tables, whose rows are marked as they pass."""
    shard, row, recent = _shard_in(arguments), 0, _recent_rows()
    for _, table in generate(**arguments):
        recent.add(shard, row, table)
        row += len(table)
        yield Address(shard), table


def _shard_in(arguments: Mapping[str, Any]) -> str | None:
    """A stream is sharded along the lists among its arguments, so each now has one entry."""
    for value in arguments.values():
        entry = value[0] if isinstance(value, list) and len(value) == 1 else None
        entry = getattr(entry, "args", entry)  # a lazy list of files keeps their paths there
        while isinstance(entry, list | tuple) and entry:
            entry = entry[0]
        if isinstance(entry, str | os.PathLike | int):
            return str(entry)
    return None


def find(key: Any, example: Any) -> Address:
    """The origin of an example, which may be a table of one row."""
    if isinstance(key, RowOf) and (table := key.table()) is not None:
        example = table.slice(key.row, 1)
    if hasattr(example, "to_pylist"):
        example = next(iter(example.to_pylist()), {})
    if (named := origin_in(example)).shard:
        return named
    values = dict(_flattened(example))
    path = next((one for name, one in values.items() if name.endswith(".path") and one), None)
    found = (key, False) if isinstance(key, _Example) else _recent_rows().find(values)
    if found is None or (found[0].shard is None and path):
        return Address(key.shard if isinstance(key, Address) else None, path and repr(path))
    (shard, row), has_twins = found
    words = f"row {row}" + (f" ({path!r})" if path else "")
    words += " (or a row just like it)" if has_twins else ""
    return Address(shard, words if shard else f"{words} of its shard")


def _flattened(example: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Under the names that Arrow's `flatten` gives."""
    for name, value in example.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{field}", part) for field, part in value.items())
        else:
            yield str(name), value
