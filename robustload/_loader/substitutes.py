"""Choose the sample that takes a lost one's place.

A substitute is always an index that this sampler has yielded, so it cannot leak a validation split
or another rank's shard. The choice depends on the batch's number, never on timing.
"""

import random
from collections.abc import Hashable, Iterator
from typing import Any

from robustload._faults.event import key_of
from robustload._loader.sampling import EXHAUSTED, IndexSource
from robustload._workers.task import Task, next_spare

WINDOW = 16
"""Substitutes come from this many earlier batches."""
_SPARES = 3
_GOLDEN = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio: its multiples spread evenly."""
_LOOK_AHEAD = 1024


class SubstitutePicker:
    def __init__(self, source: IndexSource, seed: int, last_clean: Any) -> None:
        self.source, self._seed = source, seed
        self.last_clean = last_clean
        """The indices of the last batch that had no fault."""
        # Under a batch sampler of the user's, only the same batch is sure to fit in shape.
        self._same_batch = source.stock is None and source.samplers.batched

    def spares(self, task: Task) -> list[Any]:
        """What `pick` offers first, in a way that is cheap enough to do for every batch."""
        draw = (self._seed + task.number) * _GOLDEN % 2**64 >> 32
        if self._same_batch:
            batch = task.indices
        elif task.number:
            number = task.number - 1 - draw % min(task.number, WINDOW)
            batch = self.source.batches.get(number, EXHAUSTED)
        else:
            return []
        members = [] if batch is EXHAUSTED else self._members(batch)
        first = draw // WINDOW % len(members) if members else 0
        return (members[first:] + members[:first])[:_SPARES]

    def pick(self, task: Task, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        if spare := next_spare(self.spares(task), taken, bad):
            return spare
        used = {key_of(index) for index in taken}
        chance = random.Random(f"{self._seed} {task.number} {len(taken)} {len(bad)}")
        for group in self._groups(task):
            if group and key_of(index := chance.choice(group)) not in bad | used:
                return [index]
            good = [index for index in group if key_of(index) not in bad]
            if good:
                return [chance.choice([i for i in good if key_of(i) not in used] or good)]
        return []

    def _groups(self, task: Task) -> Iterator[list[Any]]:
        """Sets of candidates, best first."""
        batches, numbers = self.source.batches, range(task.number - 1, task.number - WINDOW - 1, -1)
        earlier = [self._members(batches[number]) for number in numbers if number in batches]
        if self._same_batch:
            yield self._members(task.indices)
            yield from earlier
        else:
            yield [index for members in earlier for index in members]
            yield self._members(task.indices)
        if self.last_clean is not None:
            yield self._members(self.last_clean)
        for number in range(task.number + 1, self.source.drawn + _LOOK_AHEAD):
            if number in batches or number >= self.source.drawn:
                if (indices := self.source.get(number)) is EXHAUSTED:
                    return
                yield self._members(indices)

    def _members(self, indices: Any) -> list[Any]:
        return list(indices) if self.source.samplers.batched else [indices]
