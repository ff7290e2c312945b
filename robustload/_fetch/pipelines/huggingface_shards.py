"""The shards of a Hugging Face stream: their names, and Parquet files that are damaged."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from robustload._faults import classify
from robustload._fetch.pipelines.shards import Shards, rows_of


def shard_in(arguments: Mapping[str, Any]) -> str | None:
    """A stream is sharded along the lists among its arguments, so each now has one entry."""
    for value in arguments.values():
        entry = value[0] if isinstance(value, list) and len(value) == 1 else None
        entry = getattr(entry, "args", entry)  # a lazy list of files keeps their paths there
        while isinstance(entry, list | tuple) and entry:
            entry = entry[0]
        if isinstance(entry, str | os.PathLike | int):
            return str(entry)
    return None


def is_parquet(source: Any) -> bool:
    builder = getattr(source.generate_tables_fn, "__self__", None)
    modules = (kind.__module__ for kind in type(builder).__mro__)
    return any(module.endswith("modules.parquet.parquet") for module in modules)


@dataclass
class ParquetShards(Shards):
    """A shard is the arguments of `generate`: one file, or after `reshard` some of its row groups.
    Its tables go through `noted`. `whole` is the stream before ranks and workers split it."""

    generate: Any
    noted: Callable[[Any, Iterator[Any]], Iterator[Any]]
    whole: Any
    has_index = True

    def parts(self, shard: Any) -> Iterator[Any]:
        return self.noted(shard, self._tables(shard))

    def name(self, shard: Any) -> str:
        groups = _row_groups(shard)
        return f"{shard_in(shard)}" + (f", row groups {list(groups)}" if groups else "")

    def listed(self) -> Sequence[Any]:
        split = sys.modules["datasets.utils.sharding"]._split_gen_kwargs
        nodes, shards = [self.whole], []
        for node in nodes:
            if vars(node).get("generate_tables_fn") == self.generate:
                shards += split(node.kwargs, max_num_jobs=node.num_shards)
            nodes += filter(None, vars(node).get("ex_iterables", [vars(node).get("ex_iterable")]))
        return shards

    def measure(self, shard: Any) -> int | None:
        if getattr(self.generate.__self__.config, "filters", None) is not None:
            return sum(map(len, self._tables(shard)))
        return sum(self._footer(shard).values())

    def _tables(self, shard: Any) -> Iterator[Any]:
        """Arrow reads ahead, so a bad row group may fail the sound ones before it."""
        done = 0
        try:
            for _, table in self.generate(**shard):
                done += len(table)
                yield table
            return
        except (OSError, ValueError) as error:
            if "row_groups_list" not in shard or classify.cause_of(error) != "exception":
                raise
        groups = (shard | {"row_groups_list": [(group,)]} for group in self._footer(shard))
        yield from rows_of((table for one in groups for _, table in self.generate(**one)), done)

    def _footer(self, shard: Any) -> dict[int, int]:
        """The length of each of a shard's row groups."""
        # For a stream, the library gives its reader an `open` that takes addresses too.
        with self.generate.__globals__.get("open", open)(shard_in(shard), "rb") as file:
            footer = pq.read_metadata(file)
        groups = _row_groups(shard) or range(footer.num_row_groups)
        return {group: footer.row_group(group).num_rows for group in groups}


def _row_groups(shard: Any) -> Any:
    return (shard.get("row_groups_list") or [None])[0]
