"""Which files, and which class, lie behind an index, as far as the dataset itself tells."""

import bisect
import operator
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset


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
    """Empty where the dataset does not say. Never raises: this runs while a fault is handled."""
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
    except Exception:
        return ()


def _is_folder(dataset: Any) -> bool:
    """torchvision's layout: `samples` holds (path, class), the paths usable as they stand."""
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    return "DatasetFolder" in kinds or os.path.isabs(dataset.samples[0][0])


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


def neighbours(dataset: Any, index: Any) -> list[int]:
    """The samples most likely to share a shard or a table with this one."""
    length = length_of(dataset)
    if length is None or not hasattr(index, "__index__") or getattr(index, "shape", ()) != ():
        return []
    return [other for other in (int(index) - 1, int(index) + 1) if 0 <= other < length]


def probes(dataset: Any, index: Any, count: int) -> Iterator[int]:
    """Other samples from all over the dataset, to learn whether anything in it loads."""
    if not neighbours(dataset, index):
        return
    length = len(dataset)
    spread = (int(length * (0.618034 * step % 1)) for step in range(1, count + 1))
    others = dict.fromkeys([*spread, *range(min(length, count + 1))])
    others.pop(int(index), None)
    yield from list(others)[:count]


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
