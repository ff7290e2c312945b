"""Find what makes a worker's memory grow, and word the warning."""

import functools
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from robustload._faults import policy
from robustload._faults.event import Notice
from robustload._fetch import attributes
from robustload._fetch.config import FetchConfig

_SAMPLED = 8
_LONG = 10_000
_CACHED_FUNCTION = type(functools.cache(len))
_LIBRARIES = ("builtins", "torch", "numpy", "typing", "abc", "robustload")


class Size(NamedTuple):
    items: int
    size: int
    """An estimate, in bytes."""


def sizes(config: FetchConfig) -> dict[str, Size]:
    """Each container that the dataset, `collate_fn` or their code holds, by its path."""
    held = [
        *attributes.walk(config.dataset, "dataset"),
        *attributes.walk(config.collate_fn, "collate_fn"),
    ]
    owners = {id(one): one for _, part in held for one in (part, *type(part).__mro__)}
    held += [pair for owner in owners.values() for pair in _kept_by_code(owner)]
    found = {}
    for path, part in held:
        with suppress(Exception):  # a thread of the user's may be changing it
            if (size := _size_of(part)).items:
                found[path] = size
    return found


def _kept_by_code(code: Any) -> Iterator[tuple[str, Any]]:
    """A class's attributes, and the globals that a function or a class's methods name."""
    is_class = issubclass(type(code), type)
    if not (is_class or type(code) is FunctionType):
        return
    if str(code.__module__).partition(".")[0] in _LIBRARIES:
        return
    if is_class:
        for name, value in list(vars(code).items()):
            yield f"{code.__name__}.{name}", value
            if type(value) is FunctionType:
                yield from _kept_by_code(value)
    else:
        for name in code.__globals__.keys() & set(code.__code__.co_names):
            yield f"the global {name}", code.__globals__[name]


def _size_of(container: Any) -> Size:
    kind = type(container)
    if kind is _CACHED_FUNCTION:  # it does not show its entries, but says how many there are
        return Size(container.cache_info().currsize, 0)
    if kind.__name__ in ("DataFrame", "Series"):
        rows, head = len(container), container.head(_LONG // 10)
        objects = np.sum(head.memory_usage(deep=True)) - np.sum(head.memory_usage())
        return Size(rows, int(objects) * rows // len(head))
    if kind is np.ndarray and container.dtype.hasobject:
        container = container.reshape(-1)
    elif not issubclass(kind, list | tuple | dict | set | deque):
        return Size(0, 0)
    items = container.items() if isinstance(container, dict) else container
    latest = list(islice(items if isinstance(items, set) else reversed(items), _SAMPLED))
    each = sum(map(_deep_size, latest)) // max(len(latest), 1)
    return Size(len(container), each * len(container))


def _deep_size(item: Any) -> int:
    parts = islice(attributes.walk(item, "", items=_SAMPLED), 4 * _SAMPLED)
    return sum(_own_size(part) for _, part in parts)


def _own_size(part: Any) -> int:
    if isinstance(part, np.ndarray | torch.Tensor):
        return int(part.nbytes)
    if isinstance(part, Image.Image):
        return int(part.width * part.height * len(part.getbands()))
    return sys.getsizeof(part)


def explain(
    reason: policy.MemoryReason,
    growth: policy.Growth,
    in_worker: dict[str, Size],
    restorable: bool,
    config: FetchConfig,
) -> Notice | None:
    """Call this in the main process, whose copy of the dataset has not grown. `None` where a
    worker has only copied pages, and no long list is there to account for that."""
    if reason == "low limit":
        return Notice(
            "low memory limit",
            f"max_worker_memory is below the {_megabytes(growth.at_start)} that a worker has after "
            "its first batch, so it cannot be kept. Workers are replaced only as they grow. The "
            "limit is in bytes.",
        )
    original = sizes(config)
    copying = growth.copied > growth.grown / 2 or reason == "copying"
    if copying and (path := _long_list(original)) is not None:
        topic = "memory copied"
        cause = (
            f"has copied {_megabytes(growth.copied)} of the main process's memory, and {path} "
            f"holds {original[path].items:,} Python objects: reading an object copies its page "
            "into the worker. The lasting fix is to keep them in a numpy array of numbers or of "
            "fixed-width strings, a tensor or an Arrow table."
        )
    elif reason == "copying":
        return None
    else:
        topic, cause = "memory leaked", _leak(growth.grown, original, in_worker)
    outcome = (
        'A worker is replaced between batches when it passes max_worker_memory or, under "auto", '
        "when memory runs short."
        if restorable
        else "The worker is not replaced, since its stream could not surely go on from the same "
        "place: give the dataset a state_dict and a load_state_dict that hold its position."
    )
    return Notice(topic, f"a worker {cause} {outcome}")


def _long_list(found: dict[str, Size]) -> str | None:
    long = {path: one.size for path, one in found.items() if one.items >= _LONG}
    path = max(long, key=long.__getitem__, default=None)
    return path if path is not None and long[path] >= policy.COPIED_TO_WARN // 2 else None


def _leak(grown: int, before: dict[str, Size], now: dict[str, Size]) -> str:
    gains = {}
    for path, size in now.items():
        earlier = before.get(path, Size(0, 0))
        if size.items > earlier.items:
            gains[path] = Size(size.items - earlier.items, size.size - earlier.size)
    # A container is named if it accounts for the growth, and a function's cache if none does.
    suspects = [path for path, gain in gains.items() if gain.size >= grown / 4 or not gain.size]
    text = f"has grown by {_megabytes(grown)}"
    if (named := max(suspects, key=lambda path: gains[path].size, default=None)) is not None:
        return (
            f"{text}, and {named} has gained {gains[named].items:,} items in it. The lasting fix "
            "is to stop keeping them, or to bound their number."
        )
    return (
        f"{text}, and no list or dict of the dataset accounts for that. The lasting fix is to find "
        "what a transform or a library keeps for each sample, such as files that are not closed."
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def summary(worker: int, growth: policy.Growth) -> str:
    """The message of the fault that counts a replacement."""
    return (
        f"worker {worker} had grown by {_megabytes(growth.grown)} to {_megabytes(growth.private)}, "
        "and was replaced between two batches"
    )
