"""A label `Summary` as JSON holds it, so that an unchanged mask is not read again."""

from collections import Counter
from typing import Any

import msgspec

from robustload._labels.summary import Summary


def encode(summary: Summary) -> dict[str, Any]:
    """A `Counter` becomes a list of pairs, since a colour cannot be a key in JSON."""
    fields = {k: list(v.items()) if isinstance(v, Counter) else v for k, v in vars(summary).items()}
    record: dict[str, Any] = msgspec.to_builtins(fields)
    return record


def decode(record: dict[str, Any]) -> Summary:
    return msgspec.convert(record, Summary, dec_hook=_counter)


def _counter(_: type, pairs: list[tuple[Any, int]]) -> Counter[Any]:
    return Counter({tuple(key) if isinstance(key, list) else key: count for key, count in pairs})
