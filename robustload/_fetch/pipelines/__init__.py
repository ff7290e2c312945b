"""Hugging Face and WebDataset streams: chains of generators, which one bad sample would end.

While a loader is fetching, `iter(stream)` runs the library's own stages on one sample or shard at a
time. A lost sample goes on down the chain as a *hole*, which is its `Incident`, so every other
sample keeps its position, its partners and its place in a shuffle. The loader takes the hole out.
For any other reader, `__iter__` is the library's own. Stages pass on *items*: a sample's `Address`
with its value or its hole. A stage's *pairing* is the first later step that goes by position, so
that a loss which moves other samples would change their results.

| file | its job |
|---|---|
| `guard` | What the stages of one iterator share, and their way to the retry loop |
| `stages`, `habits` | A step on one sample, and what the user's function keeps between calls |
| `crossing` | Code that cannot be given a hole |
| `shards` | A damaged shard |
| `buffers` | A shuffle buffer that can be filled again |
| `huggingface*`, `webdataset*` | One adapter for each library |
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from robustload._user import attributes

_ADAPTERS = {"datasets.iterable_dataset": "huggingface", "webdataset.pipeline": "webdataset"}
_COUNTING = {"webdataset.filters.detshuffle", "webdataset.shardlists.ResampledShards"}


def adapt_libraries() -> bool:
    """Wrap `__iter__` in each such library that the program has imported. False if it has none."""
    imported = _ADAPTERS.keys() & sys.modules.keys()
    for module in imported:
        _adapt(module)
    return bool(imported)


def epoch_counters(dataset: Any) -> dict[str, Any]:
    """By path, the stages that count their runs in an attribute `epoch`, and shuffle by that."""
    return {
        path: part
        for path, part in (attributes.walk(dataset, "") if "webdataset" in sys.modules else ())
        if f"{type(part).__module__}.{type(part).__name__}" in _COUNTING
    }


@cache
def _adapt(module: str) -> None:
    import_module(f"{__name__}.{_ADAPTERS[module]}").adapt(sys.modules[module])
