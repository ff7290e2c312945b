"""What a dataset says about its own labels, seen through the wrappers around it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from robustload._labels.arrays import Array, InvalidLabel, as_array, plain
from robustload._labels.spec import Spec
from robustload._labels.summary import Summary

_DEEPEST = 32


def applies(dataset: Any, key: Hashable, spec: Spec, depth: int = 0) -> set[bool]:
    """Whether the dataset applies this spec itself: one answer, or both if its parts differ."""
    applied = getattr(dataset, "_applied_labels", None)
    owned = [applied, getattr(dataset, "labels", None)]
    if isinstance(applied, Mapping):
        owned += applied.values() if key is None else [applied.get(key)]
    if any(isinstance(own, Spec) and own == spec for own in owned):
        return {True}
    parts = dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else None
    if not isinstance(parts, list | tuple):
        parts = [inner] if (inner := getattr(dataset, "dataset", None)) is not None else []
    if not parts or depth == _DEEPEST:
        return {False}
    return {answer for part in parts for answer in applies(part, key, spec, depth + 1)}


def summary_of_targets(dataset: Any) -> Summary | None:
    """The labels of a classification dataset that lists them in `targets`, as torchvision's do."""
    targets = _targets(dataset)
    if targets is None or not len(targets):
        return None
    values, counts = np.unique(targets, return_counts=True)
    found = zip(plain(values), counts.tolist(), strict=True)
    return Summary(Counter(scalar=len(targets)), Counter({v: n for v, n in found if v == v}))  # type: ignore[arg-type]


def _targets(dataset: Any) -> Array | None:
    if isinstance(dataset, Subset):
        inner = _targets(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [targets for part in dataset.datasets if (targets := _targets(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    targets = getattr(dataset, "targets", None)
    if getattr(dataset, "target_transform", None) is not None or not hasattr(dataset, "__len__"):
        return None
    if not isinstance(targets, list | tuple | np.ndarray | torch.Tensor):
        return None
    try:
        array = as_array(targets)
    except InvalidLabel:
        return None
    return array if array.shape == (len(dataset),) else None
