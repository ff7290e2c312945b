"""The sampler's indices, drawn when torch would draw them, and the substitutes among them.

A substitute is always an index that this sampler has yielded, so it cannot leak a validation split
or another rank's shard. The choice depends on the batch's number, never on timing.
"""

import random
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from robustload._faults.incident import key_of
from robustload._workers.task import Task, detached, next_spare

WINDOW = 16
"""Substitutes come from this many earlier batches."""
_SPARES = 3
_GOLDEN = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio: its multiples spread evenly."""
_LOOK_AHEAD = 1024
EXHAUSTED = object()


class Order:
    def __init__(self, index_sampler: Any, iterator: Iterator[Any], batched: bool) -> None:
        self.iterator = iterator
        """The iterator of the user's sampler, which may have a `state_dict`."""
        self.drawn = 0
        self.exhausted = False
        self.ahead: deque[Any] = deque()
        """Drawn in search of a substitute, and not yet handed out."""
        self.recent: dict[int, Any] = {}
        self.last_clean: Any = None
        self.seed = 0
        self._batched = batched
        self._stock = index_sampler if type(index_sampler) is BatchSampler else None
        self._opened = self._stock is None

    def open(self) -> Iterator[Any]:
        """torch's BatchSampler hides its sampler's iterator, so its batching is done here."""
        if not self._opened:
            assert self._stock is not None
            self.iterator, self._opened = iter(self._stock.sampler), True
        return self.iterator

    def draw(self) -> Any:
        if self.exhausted:
            return EXHAUSTED
        if (stock := self._stock) is None:
            indices = next(self.iterator, EXHAUSTED)
            if self._batched and type(indices) is list:  # a sampler may fill the same list again
                indices = indices.copy()
        else:
            indices = list(islice(self.iterator if self._opened else self.open(), stock.batch_size))
            self.exhausted = len(indices) < stock.batch_size
            if not indices or (stock.drop_last and self.exhausted):
                indices = EXHAUSTED
        if indices is EXHAUSTED:
            self.exhausted = True
        else:
            self.drawn += 1
        return detached(indices)

    def next(self) -> tuple[int, Any]:
        """The next batch's number and indices, or EXHAUSTED for the indices."""
        number = self.drawn - len(self.ahead)
        indices = self.ahead.popleft() if self.ahead else self.draw()
        if indices is not EXHAUSTED:
            if self._batched and type(indices) is not list and isinstance(indices, Iterator):
                indices = list(indices)
            self.recent[number] = indices
        return number, indices

    def delivered(self, task: Task) -> None:
        self.recent.pop(task.number - WINDOW, None)
        if not task.incidents:
            self.last_clean = task.indices

    def spares(self, task: Task) -> list[Any]:
        """What `substitute` offers first, in a way that is cheap enough to do for every batch."""
        draw = (self.seed + task.number) * _GOLDEN % 2**64 >> 32
        if self._stock is None and self._batched:
            source = task.indices
        elif task.number:
            source = self.recent.get(task.number - 1 - draw % min(task.number, WINDOW), EXHAUSTED)
        else:
            return []
        members = [] if source is EXHAUSTED else self._members(source)
        first = draw // WINDOW % len(members) if members else 0
        return (members[first:] + members[:first])[:_SPARES]

    def substitute(self, task: Task, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        if spare := next_spare(self.spares(task), taken, bad):
            return spare
        used = {key_of(index) for index in taken}
        chance = random.Random(f"{self.seed} {task.number} {len(taken)} {len(bad)}")
        for group in self._groups(task):
            if group and key_of(index := chance.choice(group)) not in bad | used:
                return [index]
            good = [index for index in group if key_of(index) not in bad]
            if good:
                return [chance.choice([i for i in good if key_of(i) not in used] or good)]
        return []

    def _groups(self, task: Task) -> Iterator[list[Any]]:
        """Sets of candidates, best first."""
        numbers = range(task.number - 1, task.number - WINDOW - 1, -1)
        earlier = [self._members(self.recent[n]) for n in numbers if n in self.recent]
        if self._stock is None and self._batched:  # only the same batch is sure to fit in shape
            yield self._members(task.indices)
            yield from earlier
        else:
            yield [index for members in earlier for index in members]
            yield self._members(task.indices)
        if self.last_clean is not None:
            yield self._members(self.last_clean)
        yield from map(self._members, self._later(task))

    def _later(self, task: Task) -> Iterable[Any]:
        yield from [indices for number, indices in self.recent.items() if number > task.number]
        yield from list(self.ahead)
        while len(self.ahead) < _LOOK_AHEAD and (indices := self.draw()) is not EXHAUSTED:
            self.ahead.append(indices)
            yield indices

    def _members(self, indices: Any) -> list[Any]:
        return list(indices) if self._batched else [indices]
