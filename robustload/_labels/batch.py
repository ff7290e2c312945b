"""Check the small labels of a whole batch at once, with the result that single checks give.

A batch of tiny samples leaves only a few microseconds for this, so the common cases take one
pass. Nothing here repairs or refuses: `None` means that each sample must be checked alone.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustload._labels.arrays import InvalidLabel, plain
from robustload._labels.spec import Spec
from robustload._labels.table import Table
from robustload._tree import replaced

_MOST_KEPT = 4096
_LARGEST_STACKED = 4096
_SINGLE = {int, bool, float, str, np.str_, *(np.dtype(code).type for code in "?bBhHiIlLqQfd")}


class SeenIds(dict[Any, int]):
    """The single raw values that have passed, with their ids. A new one is looked up on demand."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __missing__(self, raw: Any) -> int:
        id_ = self.table.id_of(plain(raw)) if type(raw) in _SINGLE else None
        if id_ is None:
            raise KeyError(raw)
        self.keep(raw, id_)
        return id_

    def keep(self, raw: Any, id_: int) -> None:
        if len(self) < _MOST_KEPT:
            self[plain(raw)] = id_


def as_ids(labels: list[Any], seen: SeenIds, tensors: bool) -> Sequence[Any] | None:
    """The class ids, as 0-d tensors or as ints. That is `labels` itself if they are so already."""
    kinds, raws = set(map(type, labels)), labels
    if kinds == {Tensor} and not labels[0].ndim:
        raws = [label.tolist() for label in labels]
    try:
        ids = list(map(seen.__getitem__, raws))
    except (KeyError, TypeError):
        for label in labels:  # The diagnosis is better for knowing the labels after the bad one.
            with suppress(KeyError, TypeError):
                seen[label.tolist() if type(label) is Tensor and not label.ndim else label]
        return None
    unmapped = seen.table.mapping is None
    if not tensors:
        return labels if unmapped and kinds == {int} else ids
    if unmapped and kinds == {Tensor} and all(label.dtype is torch.int64 for label in labels):
        return labels
    return torch.from_numpy(np.array(ids, np.int64)).unbind()


def as_one_array(labels: list[Any], spec: Spec) -> Sequence[Any] | None:
    """The labels, converted at once by a spec that keeps shapes and makes no repairs."""
    kind, *others = set(map(type, labels))
    if others or kind not in (Tensor, np.ndarray, *_SINGLE):
        return None
    if kind in (Tensor, np.ndarray):
        forms = {(label.dtype, label.shape) for label in labels}
        if len(forms) > 1 or math.prod(labels[0].shape) > _LARGEST_STACKED:
            return None
    try:
        final: Tensor = spec._convert(torch.stack(labels) if kind is Tensor else labels)
    except InvalidLabel:
        return None
    return final.unbind()


def with_labels(samples: list[Any], key: Any, labels: Sequence[Any]) -> list[Any]:
    """Copies of the samples, each with its new label at `key`."""
    pairs = zip(samples, labels, strict=True)
    if key == 1 and type(samples[0]) is tuple and set(map(len, samples)) == {2}:
        return [(sample[0], label) for sample, label in pairs]
    return [replaced(sample, {key: label}) for sample, label in pairs]
