"""Notice how a dataset changes, so that a process which takes a worker's place gives its data."""

import io
import operator
from collections import deque
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from robustload._user import attributes

Rebound = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and the value that this had."""

_COMPARED = 64
_NONE = attributes.signature(None, "")[""]


class Drift:
    """State that a dataset builds up in a worker, such as a cursor or a buffer. A handle that is
    opened at its first use, or a memo, does not count where it can be told apart.

    This looks before the first batch, and then after batches 1, 2, 4, 8 and so on.
    """

    def __init__(self, dataset: Any) -> None:
        self.attributes: tuple[str, ...] = ()
        """Those that have changed, such as `dataset.cursor`."""
        self._dataset, self._batches = dataset, 0
        self._before = attributes.signature(dataset, "dataset")

    def after_batch(self) -> bool:
        """Whether there is any such state."""
        self._batches += 1
        if self.attributes or self._batches.bit_count() > 1:
            return bool(self.attributes)
        parts = dict(attributes.walk(self._dataset, "dataset"))
        now = {path: attributes.signature_of(part) for path, part in parts.items()}
        moved = [path for path, part in parts.items() if self._has_moved(path, part, now[path])]
        self.attributes, self._before = tuple(moved[:3]), now
        return bool(moved)

    def _has_moved(self, path: str, part: Any, now: object) -> bool:
        if hasattr(type(part), "__next__"):
            return not isinstance(part, io.IOBase)
        if (before := self._before.get(path, _NONE)) == _NONE:
            of_dataset = "[" not in path and path.count(".") == 1
            return of_dataset and type(part) in (int, float, list, deque)
        return before != now and not isinstance(part, dict)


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

    def rebound(self) -> list[Rebound]:
        """The attributes that have been given other values since."""
        return [
            (holder, name, value)
            for holder, before in self._attributes
            for name, now in attributes.own_attributes(holder).items()
            if (value := before.get(name, now)) is not now
        ]

    def changed_in_place(self) -> str | None:
        """The path of a list or an array whose items have been replaced, which cannot be undone."""
        for path, part, before in self._contents:
            same = operator.is_ if type(part) is list else operator.eq
            if not all(
                old is None or same(old, new)
                for old, new in zip(before, _contents(part), strict=False)
            ):
                return path
        return None


def _contents(part: Any) -> list[Any]:
    if type(part) is list:
        return list(islice(part, _COMPARED))
    own_memory = type(part) is torch.Tensor or (type(part) is np.ndarray and part.flags.owndata)
    return [attributes.signature_of(part)] if own_memory else []
