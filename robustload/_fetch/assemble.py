"""Make one batch from a source: load the samples, check them, fill the holes, and collate."""

from typing import Any

from torch.utils.data import default_collate

from robustload._batch import dtypes
from robustload._batch.collate import Collator
from robustload._faults.classify import ReturnedNone
from robustload._fetch import progress
from robustload._fetch.checks import Checks
from robustload._fetch.config import BATCH, EMPTY, END
from robustload._fetch.holes import Holes
from robustload._fetch.nones import NoneFilter
from robustload._fetch.odd_shapes import OddShapes
from robustload._fetch.recovery import Attempt
from robustload._fetch.rows import Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Workspace
from robustload._user.boundary import call_user_code


class Assembler:
    def __init__(self, space: Workspace, source: Source, collator: Collator) -> None:
        config = self._config = space.config
        self._space, self._source, self._collator = space, source, collator
        self._stock = config.collate_fn is default_collate
        self._collate = collator if self._stock else config.collate_fn
        self._checks = Checks(space, source)
        self.holes = Holes(space, source, self._checks)
        self._nones = NoneFilter(space, source, self.holes, config.batched and not self._stock)
        self._odd = OddShapes(space, source, self._checks, self.holes, collator)

    def make(self, rows: Rows, number: int) -> tuple[int, Any]:
        """The status and the batch. Raises `Abandoned`, or the error of `collate_fn`."""
        source, holes, nones = self._source, self.holes, self._nones
        slots = self._space.progress.slots
        while True:
            while (failed := source.next(rows)) is not None:
                is_none = isinstance(failed, Attempt) and isinstance(failed.error, ReturnedNone)
                if not (is_none and nones.keeps(rows, failed)):
                    holes.settle(rows, len(rows.samples) - 1, failed)
            if self._space.events and self._config.stream:
                holes.note_unplaced_losses(rows)
            if source.is_over(rows):
                return END, None
            slots[progress.PHASE] = progress.COLLATE
            if rows.nones:
                nones.judge(rows)
            if self._checks.wanted:
                for row, loss in self._checks.losses(rows):
                    holes.lose(rows, row, loss)
            if rows.holes:
                holes.fill(rows, number)
                continue  # a stream has further samples for a batch that has closed up
            if not rows.samples:
                return EMPTY, None
            samples = source.finish(rows)
            slots[progress.PHASE] = progress.COLLATE
            batch, error = call_user_code(self._collate, samples)
            if rows.nones:
                nones.count(rows, error)
                return (BATCH, batch) if error is None else (EMPTY, None)
            if error is None:
                break
            if not (self._stock and self._config.batched) or samples is not rows.samples:
                raise error
            self._odd.lose(rows, error)
            del error  # its frames hold the part of the batch that was collated
        if self._stock:
            self._odd.earlier.append(rows.samples[0])
        if self._collator.mixed:
            self._collator.mixed = False
            if self._stock:
                dataset = self._config.dataset
                self._space.events += dtypes.within_batch(dataset, rows.indices, rows.samples)
        return BATCH, batch
