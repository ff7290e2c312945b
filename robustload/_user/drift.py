"""Notice how a dataset changes, so that a process which takes a worker's place gives its data."""

import copy
import io
import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from robustload._user import attributes

Rebound = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and the value that this had."""

_COMPARED = 64
_WATCHED = 256
_COPIED = 2**20
"""Items of a list, or bytes of an array, up to which a copy is kept."""
_NONE = attributes.signature(None, "")[""]


class Drift:
    """State that a dataset builds up in a worker, such as a cursor or a buffer. A handle that is
    opened at its first use, or a memo, does not count where it can be told apart.

    This looks after batches 1, 2, 4, 8 and so on, and whenever a number has changed.
    """

    def __init__(self, dataset: Any) -> None:
        self.attributes: tuple[str, ...] = ()
        """Those that have changed, such as `dataset.cursor`."""
        self._dataset, self._batches = dataset, 0
        self._before = attributes.signature(dataset, "dataset")
        self._numbers: list[tuple[Any, str, Any]] = []

    def after_batch(self) -> bool:
        """Whether there is any such state."""
        self._batches += 1
        if self.attributes:
            return True
        for holder, name, value in self._numbers:
            if holder.get(name, value) is not value:
                break
        else:
            if self._batches.bit_count() > 1:
                return False
        parts = dict(attributes.walk(self._dataset, "dataset"))
        self._numbers = list(islice(_numbers(parts.values()), _WATCHED))
        now = {path: attributes.signature_of(part) for path, part in parts.items()}
        moved = [path for path, part in parts.items() if self._has_moved(path, part, now[path])]
        self.attributes, self._before = tuple(moved[:3]), now
        return bool(moved)

    def _has_moved(self, path: str, part: Any, now: object) -> bool:
        if type(part) is int and part == os.getpid():  # it tells when to open a handle anew
            return False
        if hasattr(type(part), "__next__"):
            return not isinstance(part, io.IOBase)
        if (before := self._before.get(path, _NONE)) == _NONE:
            of_dataset = "[" not in path and path.count(".") == 1
            return of_dataset and type(part) in (int, float, list, deque)
        return before != now and not isinstance(part, dict)


def _numbers(parts: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each attribute that is a number: the `__dict__` that has or will have it, its name and it."""
    for part in parts:
        if (own := attributes.namespace(part)) is not None:
            found = attributes.class_attributes(type(part)) | own
            yield from (
                (own, name, one) for name, one in found.items() if type(one) in (int, float)
            )


class Original:
    """The main process's dataset as it was when its workers were started."""

    def __init__(self, dataset: Any) -> None:
        parts = list(attributes.walk(dataset, "dataset"))
        plain = type | FunctionType | ModuleType | torch.Tensor
        holders = (part for _, part in parts if not issubclass(type(part), plain))
        self._attributes = [
            (part, own) for part in holders if (own := attributes.own_attributes(part))
        ]
        self._contents = [(path, part, _contents(part)) for path, part in parts if _contents(part)]
        direct = {id(value) for _, own in self._attributes for value in own.values()}
        self._copies = {
            id(part): part.detach().clone() if type(part) is torch.Tensor else copy.copy(part)
            for _, part, _ in self._contents
            if id(part) in direct and (len(part) if type(part) is list else part.nbytes) <= _COPIED
        }

    def rebound(self) -> list[Rebound]:
        """The attributes that have been given other values since, or were changed in place."""
        changed = {id(part) for _, part in self._changed()} & self._copies.keys()
        return [
            (holder, name, self._copies[id(value)] if id(value) in changed else value)
            for holder, before in self._attributes
            for name, now in attributes.own_attributes(holder).items()
            if (value := before.get(name, now)) is not now or id(value) in changed
        ]

    def changed_in_place(self) -> str | None:
        """The path of a list or an array whose items have been replaced, and that has no copy."""
        return next((path for path, part in self._changed() if id(part) not in self._copies), None)

    def _changed(self) -> Iterator[tuple[str, Any]]:
        for path, part, before in self._contents:
            same = operator.is_ if type(part) is list else operator.eq
            pairs = zip(before, _contents(part), strict=False)
            is_shared = type(part) is torch.Tensor and part.is_shared()  # type: ignore[no-untyped-call]
            if not (is_shared or all(old is None or same(old, new) for old, new in pairs)):
                yield path, part


def _contents(part: Any) -> list[Any]:
    if type(part) is list:
        return list(islice(part, _COMPARED))
    own_memory = type(part) is torch.Tensor or (type(part) is np.ndarray and part.flags.owndata)
    return [attributes.signature_of(part)] if own_memory else []
