"""Which samples each delivered batch was made of.

Some frameworks take a batch from the loader before they hand out the one before it. Such a batch
is delivered but withheld: `last_batch` and `recent_batches` leave it out until its turn.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from robustload._faults.types import Fault
from robustload._user import dataset_info

_KEPT = 1000
_PLAIN_INDICES = 100_000
"""After so many, an epoch's indices are packed: as Python's ints they could take gigabytes."""


@dataclass(frozen=True)
class BatchInfo:
    """The samples that `collate_fn` got for one batch, in that order and without `None` samples.

    `number` counts an epoch's delivered batches from 0. `indices` are the sampler's, with each
    substitute in its lost sample's place; in a stream they are positions in a worker's stream.
    `repeats` is true for each row that is a substitute, or padding.
    """

    epoch: int
    number: int
    indices: tuple[Any, ...]
    faults: tuple[Fault, ...]
    repeats: tuple[bool, ...]
    _dataset: Any = field(default=None, repr=False, compare=False)

    @cached_property
    def paths(self) -> tuple[str | None, ...]:
        """Each sample's first file, or `None` where the dataset does not name it."""
        return tuple(dataset_info.path_of(self._dataset, index) for index in self.indices)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the paths in place of the whole dataset."""
        return {**vars(self), "paths": self.paths, "_dataset": None}


Fields = tuple[int, int, Sequence[Any], Sequence[Fault], Sequence[int], Any]
"""Of a `BatchInfo`, which is made only for a batch that is asked about. `repeats` lists rows."""


class Batches:
    def __init__(self) -> None:
        self.of_epoch: list[Fields] | None = None
        """Every batch of the latest epoch of a map-style dataset, unless that has no end."""
        self.sharded = False
        """Other ranks have the rest of that epoch's samples."""
        self.withheld: list[Callable[[], int | None]] = []
        """Each gives how many batches a framework holds now, or `None` if nobody can tell."""
        self.listener: Callable[[int, Sequence[Any]], None] | None = None
        """Is given the number and the indices of each batch."""
        self._recent: deque[Fields] = deque(maxlen=_KEPT + 1)
        self._samples = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, ()

    def start_epoch(self, stream: bool, sharded: bool) -> None:
        self.of_epoch, self._samples = None if stream else [], 0
        self.sharded, self.withheld, self.listener = sharded, [], None

    def add(self, fields: Fields) -> None:
        self._samples += len(indices := fields[2])
        plain = self._samples > _PLAIN_INDICES and set(map(type, indices)) == {int}
        if plain and max(map(abs, indices)) < 2**63:
            fields = fields[0], fields[1], array("q", indices), fields[3], fields[4], fields[5]
        self._recent.append(fields)
        if self.of_epoch is not None:
            self.of_epoch.append(fields)
        if self.listener is not None:
            self.listener(fields[1], indices)

    def take_back(self) -> Fields:
        """The latest batch is not given to the loop after all."""
        return self._recent.pop()

    def latest(self, count: int) -> list[BatchInfo]:
        """Newest first, withheld or not."""
        return list(map(_info, islice(reversed(self._recent), count)))

    def given(self) -> list[Fields] | None:
        """Those of `of_epoch` that the loop has been given."""
        held = sum(count() or 0 for count in self.withheld)
        return self.of_epoch and self.of_epoch[: len(self.of_epoch) - held]

    @property
    def last_batch(self) -> BatchInfo | None:
        counts = [count() for count in self.withheld]
        back = 1 + sum(filter(None, counts))
        return (
            _info(self._recent[-back]) if None not in counts and back <= len(self._recent) else None
        )

    @property
    def recent_batches(self) -> list[BatchInfo]:
        end = len(self._recent) - sum(count() or 0 for count in self.withheld)
        return list(map(_info, list(self._recent)[: max(end, 0)][-_KEPT:]))


def _info(fields: Fields) -> BatchInfo:
    epoch, number, indices, faults, repeated, dataset = fields
    repeats = (
        tuple(row in repeated for row in range(len(indices)))
        if repeated
        else (False,) * len(indices)
    )
    return BatchInfo(epoch, number, tuple(indices), tuple(faults), repeats, dataset)
