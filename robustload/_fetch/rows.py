"""A batch in the making."""

from dataclasses import replace
from typing import Any

from robustload._faults.event import Event, FaultEvent
from robustload._faults.policy import Mode


class BatchStopped(Exception):
    """The run must stop. The last of the batch's `events` says why."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events


class Rows:
    """A batch's samples beside their indices, and what has happened to them."""

    __slots__ = ("events", "has_none", "holes", "indices", "samples", "substituted")

    def __init__(self, indices: list[Any], samples: list[Any]) -> None:
        self.indices, self.samples = indices, samples
        self.events: list[Event] = []
        self.holes: dict[int, FaultEvent | None] = {}
        """The positions that lack a sample, each with the loss that is the reason."""
        self.substituted: dict[int, FaultEvent] = {}
        self.has_none = False
        """Some sample is `None`, and the user's `collate_fn` is to be offered it."""

    def lose(self, position: int, loss: FaultEvent, mode: Mode) -> None:
        if loss.action == "raised":
            raise self.stopped_by(loss)
        if mode == "raise":
            raise self.stopped_by(replace(loss, action="raised"))
        self.events.append(loss)
        self.holes[position] = loss

    def stopped_by(self, event: FaultEvent, instead_of: Event | None = None) -> BatchStopped:
        return BatchStopped([*(one for one in self.events if one is not instead_of), event])

    def mark_replaced(self, loss: FaultEvent, substitute: Any) -> FaultEvent:
        replaced = replace(loss, action="replaced", substitute=substitute)
        self.events[self.events.index(loss)] = replaced
        return replaced

    def close_up(self) -> None:
        """Take out the holes, which makes the batch shorter."""
        kept = [position for position in range(len(self.samples)) if position not in self.holes]
        self.indices = [self.indices[position] for position in kept]
        self.samples = [self.samples[position] for position in kept]
        self.holes = {}
