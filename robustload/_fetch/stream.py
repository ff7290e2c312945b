"""Batches of an IterableDataset. A stream is restarted after a fault, and never cut short quietly.

A generator that raised is dead, so the batch is started over from the cursor's mark.
"""

import inspect
import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from robustload._faults import policy
from robustload._faults.caught import Caught
from robustload._faults.incident import Incident
from robustload._faults.types import LoadError
from robustload._fetch import crumb, rng
from robustload._fetch.cursor import STREAM_FAILURES, Cursor, Diverged
from robustload._fetch.fetcher import Abort, Fetcher, Rows, let_shutdown_pass
from robustload._fetch.job import END, Mark
from robustload._fetch.sources import length_of

_LOSSES_PER_BATCH = 1000


class _WayOn(NamedTuple):
    """An iterator that outlived its fault, to go on with if a restart does not replay the same."""

    iterator: Iterator[Any] | None
    rows: Rows
    incidents: list[Incident]
    random_state: dict[str, Any]


class _StartOver(Exception):
    def __init__(self, incident: Incident, way_on: _WayOn | None) -> None:
        self.incident, self.way_on = incident, way_on


class StreamFetcher(Fetcher):
    _cursor: Cursor

    def begin(self, mark: Mark, lazily: bool = False) -> None:
        """A stream that starts afresh is opened at once, as by torch, unless `lazily`."""
        super().begin(mark)
        self.witness.refuses = lambda file: False  # refusing a file would end the generator
        self._cursor = cursor = Cursor(self.job.dataset, mark, self._stateful, self._crumb)
        self._errors: dict[int, list[Incident]] = {}
        """This batch's, by position."""
        self._broken: Caught | None = None
        self._size = 0
        self._spare: list[tuple[int, Any]] = []
        self._last_loss: Incident | None = None
        self._checked_rows: Rows | None = None
        if not lazily and not cursor.count and not cursor.ended:
            cursor.open()

    def _index_now(self) -> int:
        return self._cursor.count

    def _guard(self) -> AbstractContextManager[Any]:
        if self._cursor.careful or self.witness.known.wary:
            return self._attention(fallback=True)
        return super()._guard()

    def _progress(self) -> Mark:
        self._errors, self._checked_rows = {}, None
        return self._cursor.advance(super()._progress())

    def _batch(self, indices: Any, given: object) -> tuple[int, Any]:
        if self._broken is not None:
            raise Abort(self._broken)
        self._size = len(indices) if self.job.batched else 1
        try:
            if self._cursor.iterator is None and not self._cursor.ended:
                self._rewind()
            try:
                return self._complete(Rows([], []))
            except _StartOver as again:
                return self._start_over(again)
        except Abort:
            if self.job.mode != "raise":  # as torch does, raise mode lets the user go on
                self._broken = Caught(LoadError("robustload: this stream failed earlier"))
            raise
        except Diverged as error:
            self._broken = self._catch(error)
            raise

    def _rewind(self) -> None:
        self._cursor.rewind(self._rng_before)
        self.witness.discard_since(0)

    def _start_over(self, again: _StartOver) -> tuple[int, Any]:
        cursor, way_on = self._cursor, None
        with self._attention(fallback=True):
            while True:
                try:
                    if way_on is not None:
                        return self._complete(way_on.rows)
                    self._rewind()
                    return self._complete(Rows([], []))
                except _StartOver as once_more:
                    again, way_on = once_more, None
                except Diverged as error:
                    if again.way_on is None or way_on is not None:
                        raise self._abort(error, again.incident, str(error)) from None
                    way_on = again.way_on
                    cursor.iterator, cursor.count = way_on.iterator, again.incident.index
                    self.witness.incidents = way_on.incidents
                    rng.restore(way_on.random_state)
                    self._pass_over(way_on.rows, again.incident)

    def _complete(self, rows: Rows) -> tuple[int, Any]:
        self._take(rows)
        if not rows.samples or (self.job.drop_last and len(rows.samples) < self._size):
            return END, None
        self._checked_rows = rows
        status, batch = self._assemble(rows)
        if self.job.keep_batches and rows.samples:
            self._spare = [(rows.indices[-1], rows.samples[-1])]
        if self.job.drop_last and len(rows.samples) < self._size:
            return END, None
        return status, batch

    def _take(self, rows: Rows) -> None:
        """Add samples until the batch is full or the stream ends."""
        cursor, slots, samples = self._cursor, self._slots, rows.samples
        slots[crumb.PHASE] = crumb.SAMPLE
        first, size = len(samples), self._size
        retaking = bool(self._errors) or cursor.checking
        while len(samples) < size and not cursor.ended:
            position = slots[crumb.POSITION] = cursor.count
            try:
                sample = next(cursor.iterator)  # type: ignore[arg-type]
            except StopIteration:
                if not cursor.reopen_if_empty():
                    self._end(position)
                continue
            except STREAM_FAILURES as error:
                let_shutdown_pass(error)
                self._fail(rows, error)
                continue
            cursor.count = position + 1
            if retaking:
                self._retaken(position, sample)
            samples.append(sample)
            rows.indices.append(position)
            if sample is None:
                message = "the stream yielded None"
                self._lose(rows, len(samples) - 1, self._loss(position, "error", message, None))
        self._note_prints(rows, first)

    def _note_prints(self, rows: Rows, first: int) -> None:
        if len(rows.samples) > first:
            for row in {first, len(rows.samples) - 1}:
                self._cursor.note(rows.indices[row], rows.samples[row])

    def _retaken(self, position: int, sample: Any) -> None:
        self._cursor.confirm(position, sample)
        if position in self._errors:
            notes = self.witness.incidents
            if not any(note.index == position and note.outcome == "rescued" for note in notes):
                earlier = self._errors[position][0]
                notes.append(Incident(position, "error", "retried", earlier.message, earlier.path))

    def _end(self, position: int) -> None:
        cursor = self._cursor
        if any(p >= position for p in self._errors) or position < cursor.mark.get("died_at", 0):
            raise Diverged.at(position, "its end")
        # An iterator that has never gone on after a fault may be a wrapper round a dead generator.
        unproven = cursor.failed and cursor.failed[0] + len(cursor.failed) == position
        if unproven and length_of(self.job.dataset) != position:
            lost = self._last_loss or Incident(position - 1, "error", "raised", "the sample failed")
            if lost in self.witness.incidents:
                self.witness.incidents.remove(lost)
            why = "The stream ended straight after this fault, so the rest of it may be missing."
            raise self._abort(LoadError(why), lost, why)
        cursor.ended = True

    def _fail(self, rows: Rows, error: BaseException) -> None:
        """Start the batch over, pass over the sample, or stop."""
        cursor = self._cursor
        position, iterator = cursor.count, cursor.iterator
        incident = self._loss(position, "error", policy.describe(error), error)
        incident.path = incident.path or self.witness.decoding
        if policy.is_bug(error):
            raise self._abort(error, incident)
        tries = self._errors.setdefault(position, [])
        tries.append(incident)
        dead, passing = inspect.isgenerator(iterator), policy.may_pass(error)
        # Restarting a dataset that is its own iterator may spoil the only iterator there is.
        apart = iterator is not self.job.dataset
        if passing:
            again = len(tries) <= self.job.retries
        elif dead:
            again = len(tries) == 1 and (self.job.retries > 0 or self.job.rescue)
        else:
            again = self.job.rescue and (apart or self._stateful) and not cursor.careful
        if again and position not in cursor.failed:
            time.sleep(policy.backoff(len(tries) - 1) if passing else 0)
            cursor.careful = cursor.careful or not passing
            way_on = None
            if rows is not self._checked_rows:
                self._note_prints(rows, 0)
                if apart and not dead and self.job.mode != "raise":
                    way_on = _WayOn(
                        iterator, rows, list(self.witness.incidents), self._random_now()
                    )
            raise _StartOver(tries[0], way_on)
        incident.caught = tries[0].caught
        if self.job.mode == "raise":
            cursor.count += 1
            self._errors.clear()
            raise self._abort(error, incident)
        if dead:
            why = (
                "A generator cannot go on after an exception, and a restart met the same fault. "
                "Catch it inside __iter__ and yield None, and the sample is counted and skipped."
            )
            raise self._abort(error, incident, why)
        self._pass_over(rows, incident)

    def _pass_over(self, rows: Rows, incident: Incident) -> None:
        cursor = self._cursor
        if cursor.count not in cursor.failed:
            cursor.failed.append(cursor.count)
        incident.record, self._last_loss = incident.keep_out, incident
        self.witness.incidents.append(incident)
        if self.job.keep_batches:
            rows.holes[len(rows.samples)] = incident
            rows.samples.append(None)
            rows.indices.append(cursor.count)
        cursor.count += 1
        self._refuse_endless_losses()

    def _refuse_endless_losses(self) -> None:
        notes = self.witness.incidents
        if len(notes) > _LOSSES_PER_BATCH + 2 * self._size and notes[-1].lost:
            why = f"Over {_LOSSES_PER_BATCH} samples were lost in the making of one batch."
            raise self._abort(LoadError(why), notes.pop(), why)

    def _fill(self, rows: Rows) -> None:
        while rows.holes:
            self._refuse_endless_losses()
            if self.job.keep_batches and self._repeat(rows):
                return
            rows.close_up()
            first = len(rows.samples)
            self._take(rows)
            for row in range(first, len(rows.samples)):
                if row not in rows.holes:
                    rows.samples[row], incident = self._checked(
                        rows.indices[row], rows.samples[row]
                    )
                    if incident is not None:
                        self._lose(rows, row, incident)

    def _repeat(self, rows: Rows) -> bool:
        """Among several ranks, taking the next sample could leave this one a batch short."""
        pairs = enumerate(zip(rows.indices, rows.samples, strict=True))
        good = [pair for row, pair in pairs if row not in rows.holes] or self._spare
        if not good:
            return False
        rows.samples = list(rows.samples)
        for (row, incident), (position, sample) in zip(rows.holes.items(), itertools.cycle(good)):
            rows.indices[row], rows.samples[row] = position, sample
            incident.outcome, incident.substitute = "replaced", position
        rows.holes = {}
        return True
