"""Offer `None` samples to the user's `collate_fn`, which under torch may filter them out."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from robustload._faults.event import FaultEvent
from robustload._fetch import attributes, dataset_info
from robustload._fetch.config import BATCH, EMPTY
from robustload._fetch.rows import Rows
from robustload._fetch.workspace import Workspace

_RAISED = object()


class NoneRefused(Exception):
    """The `collate_fn` raises on `None`, or passes it on, so each `None` is a fault."""


class NoneFilter:
    def __init__(self, workspace: Workspace, offered: bool) -> None:
        self._workspace = workspace
        self.offered = offered
        """False once the `collate_fn` has shown that it does not filter."""
        self._filters = False

    def collate(self, rows: Rows, others: Callable[[], Iterable[Any]]) -> tuple[int, Any]:
        """`others` gives good samples, for judging the `collate_fn` where a batch has none."""
        workspace = self._workspace
        before, count = workspace.random.snapshot(), len(rows.samples)
        nones = [position for position, sample in enumerate(rows.samples) if sample is None]
        batch = self._try(list(rows.samples))
        if batch is not _RAISED and batch is not None and not _holds(batch, count, nones):
            self._filters = True
        elif len(nones) < count and not self._filters:
            self.offered = False
        elif not self._filters:
            for good in islice(others(), 1):
                with workspace.aside():
                    probe = self._try([None, good])
                self._filters = probe is not _RAISED and probe is not None
                self.offered = self._filters = self._filters and not _holds(probe, 2, [0])
        # Most filters fail on a batch of nothing but `None`. Such a batch is skipped.
        skippable = len(nones) == count and not workspace.config.keep_batches
        if not self._filters or (batch is _RAISED and not skippable):
            workspace.random.restore(before)
            raise NoneRefused
        for position in nones:
            rows.events.append(self._note(rows.indices[position]))
            rows.holes[position] = None
        rows.close_up()
        return (EMPTY, None) if batch is _RAISED else (BATCH, batch)

    def _try(self, samples: list[Any]) -> Any:
        try:
            return self._workspace.config.collate_fn(samples)
        except Exception as error:
            self._workspace.raise_if_interruption(error)
            return _RAISED

    def _note(self, index: Any) -> FaultEvent:
        config = self._workspace.config
        paths = () if config.stream else dataset_info.paths_of(config.dataset, index)
        message = "the dataset gave None, which collate_fn left out"
        return FaultEvent(index, "none", "skipped", message, next(iter(paths), None), filtered=True)


def _holds(batch: Any, count: int, nones: list[int]) -> bool:
    """Whether a batch has a list of its `count` samples in which those at `nones` are `None`."""
    return any(
        isinstance(part, list | tuple)
        and len(part) == count
        and all(part[n] is None for n in nones)
        for _, part in attributes.walk(batch, "batch", items=8)
    )
