"""Which files, and which class, lie behind an index, as far as the dataset itself tells."""

import bisect
import math
import operator
import os
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from robustload._faults import classify

_SCATTERED = 1024


def without_subsets(dataset: Any) -> Any:
    """What lies under torch's own Subsets. A subclass of Subset may load in its own way."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
    while not hasattr(dataset, "sample_path"):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        elif isinstance(dataset, ConcatDataset):
            index = operator.index(index) % len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            break
    return dataset, index


def paths_of(dataset: Any, index: Any) -> tuple[str, ...]:
    """A sample's files. Empty where the dataset does not say, or fails to."""
    try:
        dataset, index = _innermost(dataset, index)
        if hasattr(dataset, "sample_path"):
            found = dataset.sample_path(index)
        elif _is_folder(dataset):
            found = dataset.samples[index][0]
        else:
            return ()
        if type(found) is str:
            return (found,)
        several = (found,) if isinstance(found, str | bytes | os.PathLike) else found
        return tuple(os.fsdecode(path) for path in several)
    except Exception as error:
        if classify.is_interruption(error):
            raise
        return ()


def paths_read(dataset: Any, index: Any) -> tuple[str, ...]:
    """The files that a sample is likely to read. Some of our datasets have a quick guess."""
    with suppress(TypeError, LookupError):
        inner, at = _innermost(dataset, index)
        if "_paths_read" in vars(type(inner)):
            return tuple(inner._paths_read(at))
    return paths_of(dataset, index)


def _is_folder(dataset: Any) -> bool:
    """torchvision's layout: `samples` holds (path, class), the paths usable as they stand."""
    if not hasattr(dataset, "samples"):
        return False
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    return "DatasetFolder" in kinds or os.path.isabs(dataset.samples[0][0])


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


def announces_reads(dataset: Any) -> bool:
    """Whether this is one of our datasets, which tell the loader of each file that they read.
    A subclass may read in a way of its own."""
    dataset = without_subsets(dataset)
    return "_announces_reads" in vars(type(dataset)) and bool(dataset._announces_reads)


def neighbours(dataset: Any, index: Any) -> list[int]:
    """The samples on either side of this one, where the dataset has numbered samples."""
    length = length_of(dataset)
    if length is None or not hasattr(index, "__index__") or getattr(index, "shape", ()) != ():
        return []
    return [other for other in (int(index) - 1, int(index) + 1) if 0 <= other < length]


def spread(dataset: Any, index: Any) -> Iterator[int]:
    """Every other sample, in an order whose every beginning is from all over the dataset."""
    if not neighbours(dataset, index):
        return
    length = len(dataset)
    stride = next(n for n in count(round(0.618034 * length)) if math.gcd(n, length) == 1)
    others = (step * stride % length for step in range(1, length + 1))
    yield from (other for other in others if other != int(index))


def scattered(dataset: Any, index: Any) -> Iterator[int]:
    """The neighbours, and then others in an order that is fixed but has no pattern."""
    if near := neighbours(dataset, index):
        yield from near
        length = len(dataset)
        chosen = random.Random(0).sample(range(length), min(length, _SCATTERED))
        yield from (other for other in chosen if other != int(index) and other not in near)


class Labels:
    """A sample's class and the size of that class, from the dataset's `targets`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._totals: dict[int, Counter[Any]] = {}

    def __call__(self, index: Any) -> tuple[str | None, int | None]:
        try:
            dataset, index = _innermost(self._dataset, index)
            target = operator.index(dataset.targets[index])
            if id(dataset) not in self._totals:
                targets = dataset.targets
                plain = targets.tolist() if hasattr(targets, "tolist") else targets
                self._totals[id(dataset)] = Counter(plain)
            classes = getattr(dataset, "classes", None) or ()
            name = classes[target] if 0 <= target < len(classes) else target
            return str(name), self._totals[id(dataset)][target]
        except Exception:
            return None, None
