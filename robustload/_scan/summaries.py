"""A label `Summary` as JSON holds it, so that an unchanged mask is not read again."""

from collections import Counter
from typing import Any

from robustload._labels.summary import Summary


def encode(summary: Summary) -> dict[str, Any]:
    return {
        name: list(value.items() if isinstance(value, Counter) else value)
        if isinstance(value, Counter | set)
        else value
        for name, value in vars(summary).items()
    }


def decode(record: dict[str, Any]) -> Summary:
    summary = Summary()
    for name, value in record.items():
        if isinstance(empty := getattr(summary, name), Counter):
            value = Counter({tuple(k) if isinstance(k, list) else k: n for k, n in value})
        setattr(summary, name, set(value) if isinstance(empty, set) else value)
    return summary
