"""Where a batch's samples come from: a map-style dataset, or a stream."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from robustload._faults.event import Incident
from robustload._faults.types import Cause
from robustload._fetch.config import Orders, WorkerState
from robustload._fetch.recovery import Attempt, Loaded, Origin, Retryable
from robustload._fetch.rows import Rows
from robustload._user import rng

_T = TypeVar("_T")
SPARE_EVERY = 16
"""A source keeps a copy of one sample for a batch that has no good one, and renews it so often."""


class Source(Retryable, Protocol):
    all_over: bool
    """`others` draws on the whole dataset."""

    def reset(self, state: WorkerState, at_once: bool) -> None:
        """Start an epoch, or go on from `state`. With `at_once`, a stream is opened now."""

    def get_state(self) -> WorkerState | None:
        """After a batch: what has changed in the state."""

    def rows(self, number: int, asked: Any, before: rng.Snapshot, orders: Orders | None) -> Rows:
        """Begin a batch. `before` is the random state now."""

    def next(self, rows: Rows) -> Attempt | Incident | None:
        """Add samples until the batch is complete. If one fails, or is known to be lost, its row is
        left empty, and that try or loss is returned."""

    def settled(self, rows: Rows, row: int, result: Loaded | Incident) -> None:
        """Hear how a sample that `next` returned has ended."""

    def is_over(self, rows: Rows) -> bool:
        """The source has ended, and these rows make no batch."""

    def finish(self, rows: Rows) -> Any:
        """What `collate_fn` is given."""

    def misfit(self, index: Any, cause: Cause, message: str) -> Origin:
        """For a sample that did load, and then did not fit."""

    def chosen(self, rows: Rows) -> list[tuple[Any, Any]]:
        """A substitute for each hole with its index, where an old state has settled which."""

    def spares(self, rows: Rows) -> Iterator[tuple[Any, Any, bool]]:
        """For a batch without a good sample: others, best first. Each comes after its index, and
        before whether it has been through the label checks."""

    def nothing_loads(self, loss: Incident) -> bool:
        """After a whole batch is lost: whether samples from all over the dataset fail alike."""

    def do_without(self, rows: Rows) -> None:
        """The holes had to be filled, and no sample was to be had."""

    def others(self, count: int, visit: Callable[[Any, Any], _T]) -> Iterator[_T]:
        """`visit(index, sample)` for good samples from outside the batch, where there are any."""
