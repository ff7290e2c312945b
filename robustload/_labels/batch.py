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
from torch import Tensor, int64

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

    def learn(self, raw: Any) -> int:
        id_ = self.table.id_of(plain(raw)) if type(raw) in _SINGLE else None
        if id_ is None:
            raise KeyError(raw)
        self.keep(raw, id_)
        return id_

    __missing__ = learn

    def keep(self, raw: Any, id_: int) -> None:
        if len(self) < _MOST_KEPT:
            self[plain(raw)] = id_


def all_ids(samples: list[Any], key: Any, ids: SeenIds, tensors: bool) -> list[Any] | None:
    """The samples with their class ids, as 0-d tensors or as ints."""
    try:
        return (_as_tensors if tensors else _as_ints)(samples, key, ids)
    except (AttributeError, LookupError, TypeError, ValueError):
        # The diagnosis is better for knowing the labels that come after the bad one.
        for sample in samples:
            with suppress(LookupError, TypeError):
                label = sample[key]
                ids[label.tolist() if type(label) is Tensor and not label.ndim else label]
        return None


def _as_ints(samples: list[Any], key: Any, ids: SeenIds) -> list[Any]:
    if type(samples[0][key]) is Tensor:
        if _are_pairs(samples, key):
            return [(inputs, ids[raw.tolist()]) for inputs, raw in samples]
        return _with_labels(samples, key, [ids[sample[key].tolist()] for sample in samples])
    if ids.table.mapping is None:
        for sample in samples:
            if type(raw := sample[key]) is not int:
                break
            if raw not in ids:
                ids.learn(raw)
        else:
            return samples
    if _are_pairs(samples, key):
        return [(inputs, ids[raw]) for inputs, raw in samples]
    return _with_labels(samples, key, [ids[sample[key]] for sample in samples])


def _as_tensors(samples: list[Any], key: Any, ids: SeenIds) -> list[Any] | None:
    if samples[0][key].ndim:
        return None
    if ids.table.mapping is None:
        for sample in samples:
            if (label := sample[key]).dtype is not int64:
                break
            if (raw := label.tolist()) not in ids:
                ids.learn(raw)
        else:
            return samples
    final = np.array([ids[sample[key].tolist()] for sample in samples], np.int64)
    return _with_labels(samples, key, torch.from_numpy(final).unbind())


def all_numbers(samples: list[Any], key: Any, spec: Spec) -> list[Any] | None:
    """Convert the labels as one array, by a spec that keeps shapes and makes no repairs."""
    try:
        labels = [sample[key] for sample in samples]
    except (LookupError, TypeError):
        return None
    kind, *others = set(map(type, labels))
    if others or kind not in (Tensor, np.ndarray, *_SINGLE):
        return None
    if kind in (Tensor, np.ndarray):
        forms = {(label.dtype, label.shape) for label in labels}
        if len(forms) > 1 or math.prod(labels[0].shape) > _LARGEST_STACKED:
            return None
    try:
        final = spec._convert(torch.stack(labels) if kind is Tensor else labels)
    except InvalidLabel:
        return None
    return _with_labels(samples, key, final.unbind())


def _are_pairs(samples: list[Any], key: Any) -> bool:
    return bool(key == 1) and type(samples[0]) is tuple and len(samples[0]) == 2


def _with_labels(samples: list[Any], key: Any, labels: Sequence[Any]) -> list[Any]:
    pairs = zip(samples, labels, strict=True)
    if _are_pairs(samples, key) and all(len(sample) == 2 for sample in samples):
        return [(sample[0], label) for sample, label in pairs]
    return [replaced(sample, {key: label}) for sample, label in pairs]
