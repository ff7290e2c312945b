"""Which files, and which class, lie behind an index, as far as the dataset itself tells."""

import bisect
import itertools
import math
import operator
import os
import random
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from robustload._user.boundary import call_user_code


def without_subsets(dataset: Any) -> Any:
    """What lies under torch's own Subsets. A subclass of Subset may load in its own way."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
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
    return call_user_code(_paths_of, dataset, index)[0] or ()


def path_of(dataset: Any, index: Any) -> str | None:
    """A sample's first file."""
    return next(iter(paths_of(dataset, index)), None)


def _paths_of(dataset: Any, index: Any) -> tuple[str, ...]:
    dataset, index = innermost(dataset, index)
    if hasattr(dataset, "sample_path"):
        found = dataset.sample_path(index)
    else:
        found = dataset.samples[index][0] if _is_folder(dataset) else ()
    if type(found) is str:
        return (found,)
    several = (found,) if isinstance(found, str | bytes | os.PathLike) else found or ()
    return tuple(os.fsdecode(path) for path in several)


def paths_read(dataset: Any, index: Any) -> tuple[str, ...]:
    """The files that a sample is likely to read. Some of our datasets have a quick guess."""
    with suppress(TypeError, LookupError):
        inner, at = innermost(dataset, index)
        if "_paths_read" in vars(type(inner)):
            return tuple(inner._paths_read(at))
    return paths_of(dataset, index)


def _is_folder(dataset: Any) -> bool:
    """torchvision's layout: `samples` holds (path, class), the paths usable as they stand."""
    if not hasattr(dataset, "samples"):
        return False
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    return "DatasetFolder" in kinds or os.path.isabs(dataset.samples[0][0])


def root_of(dataset: Any) -> str | None:
    """The folder that a dataset keeps in `root`, as torchvision's do."""
    root = getattr(without_subsets(dataset), "__dict__", {}).get("root")
    return os.path.abspath(os.fsdecode(root)) if isinstance(root, str | os.PathLike) else None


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


def following(dataset: Any, index: Any, count: int) -> list[Any]:
    """The samples after this one or, where they are not numbered, only this one."""
    if not neighbours(dataset, index):
        return [index]
    return [(int(index) + step) % len(dataset) for step in range(1, min(count + 1, len(dataset)))]


def spread(dataset: Any, count: int) -> list[int]:
    """So many indices, in a fixed order whose every beginning is from all over the dataset."""
    if not (length := length_of(dataset)):
        return []
    steps = itertools.count(round(0.618034 * length))
    stride = next(step for step in steps if math.gcd(step, length) == 1)
    return [number * stride % length for number in range(1, min(count, length) + 1)]


def scattered(dataset: Any, count: int) -> list[int]:
    """So many indices, in an order that is fixed but has no pattern."""
    length = length_of(dataset) or 0
    return random.Random(0).sample(range(length), min(length, count))


class ClassSizes:
    """A sample's class and the size of that class, from the dataset's `targets`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __call__(self, index: Any) -> tuple[str | None, int | None]:
        return call_user_code(self._look_up, index)[0] or (None, None)

    def _look_up(self, index: Any) -> tuple[str, int | None] | None:
        dataset, at = innermost(self._dataset, index)
        if not hasattr(dataset, "targets"):
            return None
        target = operator.index(dataset.targets[at])
        classes = getattr(dataset, "classes", None) or ()
        return str(classes[target] if 0 <= target < len(classes) else target), self.sizes[target]

    @cached_property
    def sizes(self) -> Counter[Any]:
        return Counter(call_user_code(_targets, self._dataset)[0] or ())


def _targets(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        whole = _targets(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [target for part in dataset.datasets for target in _targets(part)]
    targets = dataset.targets
    return list(map(operator.index, targets.tolist() if hasattr(targets, "tolist") else targets))
