"""Which samples a delivered batch was made of."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from robustload._faults.types import Fault
from robustload._fetch import dataset_info


@dataclass(frozen=True)
class BatchInfo:
    """The samples that `collate_fn` got for one batch, in that order and without `None` samples.

    `number` counts an epoch's delivered batches from 0. `indices` are the sampler's, with each
    substitute in its lost sample's place; in a stream they are positions in a worker's stream.
    """

    epoch: int
    number: int
    indices: tuple[Any, ...]
    faults: tuple[Fault, ...]
    _dataset: Any = field(default=None, repr=False, compare=False)

    @cached_property
    def paths(self) -> tuple[str | None, ...]:
        """Each sample's first file, or `None` where the dataset does not name it."""
        found = (dataset_info.paths_of(self._dataset, index) for index in self.indices)
        return tuple(paths[0] if paths else None for paths in found)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the paths in place of the whole dataset."""
        return {**vars(self), "paths": self.paths, "_dataset": None}
