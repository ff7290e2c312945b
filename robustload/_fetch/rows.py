"""A batch in the making."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from robustload._faults.event import Incident
from robustload._user.copies import copied


class Abandoned(Exception):
    """The batch is not made. The main process hears why from its incidents."""

    def __init__(self, incident: Incident | None = None) -> None:
        self.incident = incident


class Rows:
    """A batch's samples beside their indices. A row without a sample holds `None`."""

    __slots__ = ("checked", "holes", "indices", "nones", "repeats", "samples")

    def __init__(self, indices: list[Any]) -> None:
        self.indices = indices
        self.samples: list[Any] = []
        self.checked = 0
        """How many of the rows have been through the label checks."""
        self.nones = False
        """The dataset has given `None` for some row, which the user's `collate_fn` may expect."""
        self.holes: dict[int, Incident | None] = {}
        """The rows that lack a sample, each with the loss that is the reason."""
        self.repeats: dict[int, Incident | None] = {}
        """The holes that have been filled with a copy."""

    def good(self) -> list[int]:
        """The rows that hold a sample of their own."""
        rows = enumerate(self.samples)
        return [row for row, sample in rows if sample is not None and row not in self.repeats]

    def fill(self, stand_ins: Sequence[tuple[Any, Any]], turn: int) -> None:
        """Put a copy of one of these samples, which come with their indices, into each hole."""
        self.indices = list(self.indices)
        for number, row in enumerate(sorted(self.holes), turn):
            self.indices[row], sample = stand_ins[number % len(stand_ins)]
            self.samples[row] = copied(sample)
        self.repeats, self.holes = self.repeats | self.holes, {}

    def unfill(self) -> None:
        for row in self.repeats:
            self.samples[row] = None
        self.repeats, self.holes = {}, self.repeats | self.holes

    def close_up(self) -> list[Incident]:
        """Take out the holes, which makes the batch shorter. Returns their losses."""
        kept = [row for row in range(len(self.samples)) if row not in self.holes]
        losses = [loss for _, loss in sorted(self.holes.items()) if loss is not None]
        self.indices = [self.indices[row] for row in kept]
        self.samples = [self.samples[row] for row in kept]
        self.repeats = {kept.index(row): loss for row, loss in self.repeats.items()}
        self.checked, self.holes = len(kept), {}
        return losses

    def losses(self) -> list[Incident]:
        """Of the holes, filled or not."""
        return [
            replace(loss, substitute=(self.indices[row],)) if row in self.repeats else loss
            for row, loss in sorted((self.holes | self.repeats).items())
            if loss is not None
        ]
