"""Samples that are `None`. They are faults unless the user's `collate_fn` filters them out."""

from itertools import islice
from typing import Any

from robustload._faults.event import Blame, Incident
from robustload._fetch import recovery
from robustload._fetch.holes import Holes, good_rows
from robustload._fetch.reads import FailedRead
from robustload._fetch.rows import Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Workspace
from robustload._user import attributes, dataset_info
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied

_LEFT_OUT = "the dataset gave None, which collate_fn left out"


class NoneFilter:
    def __init__(self, space: Workspace, source: Source, holes: Holes, possible: bool) -> None:
        self._space, self._source, self._holes = space, source, holes
        self._filters: bool | None = None if possible else False
        """`None` until it has been found out."""

    def keeps(self, rows: Rows, failed: Any) -> bool:
        """The last row's sample is `None`. Whether that stays, since `collate_fn` may expect it."""
        if self._filters is False:
            return False
        self._space.reads.heard += failed.heard
        rows.nones = True
        self._source.settled(rows, len(rows.samples) - 1, recovery.Loaded(None))
        return True

    def judge(self, rows: Rows) -> None:
        """Before collation: unless `collate_fn` filters them out, each is a fault."""
        needs_one = self._space.rules.keep != "nothing" and not good_rows(rows)
        if self._filters is None:
            self._filters = self._find_out(rows)
        if self._filters and not needs_one:
            return
        rows.nones = False
        for row, index in enumerate(rows.indices):
            if rows.samples[row] is None and row not in rows.holes:
                failed = recovery.first_try(self._space, index, None, None)
                with self._space.aside():
                    self._holes.settle(rows, row, failed)

    def count(self, rows: Rows, error: BaseException | None) -> None:
        """After collation, which may raise where it has nothing left: report those left out."""
        if error is not None and good_rows(rows):
            raise error
        reads, config = self._space.reads, self._space.config
        for row, index in enumerate(rows.indices):
            if rows.samples[row] is not None:
                continue
            if failed := [one for one in reads.take_of(index) if isinstance(one, FailedRead)]:
                rows.holes[row] = reads.handled(failed[-1], _LEFT_OUT)
            else:
                path = None if config.stream else dataset_info.path_of(config.dataset, index)
                rows.holes[row] = Incident(index, "filtered", "none", _LEFT_OUT, Blame(path))
        self._holes.close_up(rows)

    def _find_out(self, rows: Rows) -> bool | None:
        """Most filters fail on a batch of nothing but `None`, so that is tried with a spare."""
        samples = [sample for row, sample in enumerate(rows.samples) if row not in rows.holes]
        if self._leaves_out(samples):
            return True
        if any(sample is not None for sample in samples):
            return False
        spares = islice(self._holes.spares(rows), 1)
        return next((self._leaves_out([None, spare]) for _, spare in spares), None)

    def _leaves_out(self, samples: list[Any]) -> bool:
        """`collate_fn` is tried on copies."""
        with self._space.aside():
            batch, _ = call_user_code(self._space.config.collate_fn, list(map(copied, samples)))
        nones = [row for row, sample in enumerate(samples) if sample is None]
        return batch is not None and not any(
            isinstance(part, list | tuple)
            and len(part) == len(samples)
            and all(part[row] is None for row in nones)
            for _, part in attributes.walk(batch, "batch", items=8)
        )
