"""Batches of an IterableDataset. A stream is restarted after a fault, and never cut short quietly.

A generator that raised is dead. So the stream goes back to the start of the batch: through its own
`state_dict`, or else by replaying it, with fingerprints to confirm that it gives the same samples.
"""

import copy
import inspect
import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from robustload._faults import policy
from robustload._faults.caught import Caught
from robustload._faults.incident import Incident
from robustload._faults.types import LoadError
from robustload._fetch import crumb, rng
from robustload._fetch.fetcher import FAILURES, Abort, Fetcher, Rows, is_stateful, let_shutdown_pass
from robustload._fetch.fingerprint import fingerprint
from robustload._fetch.job import END, Mark
from robustload._fetch.sources import length_of
from robustload._fetch.witness import Quarantined

_FAILURES = (*FAILURES, Quarantined)
_LOSSES_PER_BATCH = 1000


class _StartOver(Exception):
    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class _Diverged(LoadError):
    pass


class StreamFetcher(Fetcher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.witness.refuses = lambda file: False  # refusing a file would end the generator
        self._iterator: Iterator[Any] | None = None
        self._mark: Mark = {}
        self._reset()

    def _reset(self) -> None:
        self._count: int = self._mark.get("count", 0)
        self._failed: list[int] = list(self._mark.get("failed", ()))
        self._prints: dict[int, int] = dict(self._mark.get("prints", {}))
        self._ended: bool = self._mark.get("ended", False)
        self._careful: bool = self._mark.get("careful", False)
        self._errors: dict[int, list[Incident]] = {}
        self._broken: Caught | None = None
        self._size = 0
        self._spare: list[tuple[int, Any]] = []
        self._last_loss: Incident | None = None

    def begin(self, mark: Mark, lazily: bool = False) -> None:
        """A stream that starts afresh is opened at once, as by torch, unless `lazily`."""
        super().begin(mark)
        self._mark, self._iterator = dict(mark), None
        self._reset()
        if not lazily and not self._count and not self._ended:
            self._open()

    def _index_now(self) -> int:
        return self._count

    def _guard(self) -> AbstractContextManager[Any]:
        if self._careful or self.witness.known.crashed:
            return self._attention(fallback=True)
        return super()._guard()

    def _open(self) -> None:
        self._mark.setdefault("start", rng.snapshot())
        if self._stateful and not self._count:
            self._mark.setdefault("dataset", copy.deepcopy(self.job.dataset.state_dict()))
        self._iterator = iter(self.job.dataset)

    def _rewind(self, now: dict[str, Any]) -> None:
        """Bring a fresh iterator to the mark."""
        mark = self._mark
        self._count = mark.get("count", 0)
        self._slots[crumb.PHASE] = crumb.REPLAY
        if "dataset" in mark or "iterator" in mark:
            if "dataset" in mark:
                self.job.dataset.load_state_dict(copy.deepcopy(mark["dataset"]))
            self._open()
            if "iterator" in mark:
                self._iterator.load_state_dict(copy.deepcopy(mark["iterator"]))  # type: ignore[union-attr]
        else:
            rng.restore(mark.get("start", {}))
            self._open()
            self._replay()
            if not self._count and "start" in mark:
                return
        rng.restore(now)

    def _replay(self) -> None:
        assert self._iterator is not None
        notes, failed = len(self.witness.incidents), set(self._failed)
        for position in range(self._count):
            self._slots[crumb.POSITION] = position
            try:
                sample = next(self._iterator)
            except _FAILURES as error:
                let_shutdown_pass(error)
                if position in failed and not isinstance(error, StopIteration):
                    continue
                raise _Diverged(_diverged(position, policy.describe(error))) from error
            self._confirm(position, sample)
        self.witness.discard_since(notes)

    def _confirm(self, position: int, sample: Any) -> None:
        if position in self._prints and self._prints[position] != fingerprint(sample):
            raise _Diverged(_diverged(position, "another sample"))

    def _batch(self, indices: Any, given: object) -> tuple[int, Any]:
        if self._broken is not None:
            raise Abort(self._broken)
        self._size = len(indices) if self.job.batched else 1
        try:
            if self._iterator is None and not self._ended:
                self._rewind(self._rng_before)
            return self._take_batch()
        except Abort:
            if self.job.mode != "raise":  # as torch does, raise mode lets the user go on
                self._broken = Caught(LoadError("robustload: this stream failed earlier"))
            raise
        except _Diverged as error:
            self._broken = self._catch(error)
            raise

    def _take_batch(self) -> tuple[int, Any]:
        cause: Incident | None = None
        while True:
            rows = Rows([], [])
            try:
                if cause is None:
                    self._take(rows)
                    return self._finish(rows)
                with self._attention(fallback=True):
                    self._rewind(self._rng_before)
                    self._take(rows)
                    return self._finish(rows)
            except _StartOver as again:
                cause = again.incident
                self.witness.discard_since(0)
            except _Diverged as error:
                if cause is None:
                    raise
                raise self._abort(error, cause, str(error)) from None

    def _finish(self, rows: Rows) -> tuple[int, Any]:
        short = len(rows.samples) < self._size
        if not rows.samples or (short and self.job.drop_last):
            return END, None
        status, batch = self._assemble(rows)
        if self.job.keep_batches and rows.samples:
            self._spare = [(rows.indices[-1], rows.samples[-1])]
        if self.job.drop_last and len(rows.samples) < self._size:
            return END, None
        return status, batch

    def _take(self, rows: Rows) -> None:
        """Add samples until the batch is full or the stream ends."""
        iterator, slots, samples = self._iterator, self._slots, rows.samples
        slots[crumb.PHASE] = crumb.SAMPLE
        first, size = len(samples), self._size
        retaking = bool(self._errors)
        while len(samples) < size and not self._ended:
            position = slots[crumb.POSITION] = self._count
            try:
                sample = next(iterator)  # type: ignore[arg-type]
            except StopIteration:
                self._end(position)
                break
            except _FAILURES as error:
                let_shutdown_pass(error)
                self._fail(rows, error)
                continue
            self._count = position + 1
            if retaking:
                self._retaken(position, sample)
            samples.append(sample)
            rows.indices.append(position)
            if sample is None:
                message = "the stream yielded None"
                self._lose(rows, len(samples) - 1, self._loss(position, "error", message, None))
        self._note_prints(rows, first)

    def _note_prints(self, rows: Rows, first: int) -> None:
        if len(rows.samples) > first and not self._stateful:
            for row in {first, len(rows.samples) - 1}:
                self._prints[rows.indices[row]] = fingerprint(rows.samples[row])

    def _retaken(self, position: int, sample: Any) -> None:
        self._confirm(position, sample)
        if position in self._errors:
            notes = self.witness.incidents
            if not any(note.index == position and note.outcome == "rescued" for note in notes):
                earlier = self._errors[position][0]
                notes.append(Incident(position, "error", "retried", earlier.message, earlier.path))

    def _end(self, position: int) -> None:
        if any(failed >= position for failed in self._errors):
            raise _Diverged(_diverged(position, "its end"))
        # An iterator that has never gone on after a fault may be a wrapper round a dead generator.
        unproven = self._failed and self._failed[0] + len(self._failed) == position
        if unproven and length_of(self.job.dataset) != position:
            lost = self._last_loss or Incident(position - 1, "error", "raised", "the sample failed")
            if lost in self.witness.incidents:
                self.witness.incidents.remove(lost)
            why = "The stream ended straight after this fault, so the rest of it may be missing."
            raise self._abort(LoadError(why), lost, why)
        self._ended = True

    def _fail(self, rows: Rows, error: BaseException) -> None:
        """Start the batch over, pass over the sample, or stop."""
        position, iterator = self._count, self._iterator
        incident = self._loss(position, "error", policy.describe(error), error)
        incident.path = incident.path or self.witness.decoding
        if policy.is_bug(error):
            raise self._abort(error, incident)
        tries = self._errors.setdefault(position, [])
        tries.append(incident)
        dead, passing = inspect.isgenerator(iterator), policy.may_pass(error)
        # Restarting a dataset that is its own iterator may spoil the only iterator there is.
        restartable = iterator is not self.job.dataset or self._stateful
        if passing:
            again = len(tries) <= self.job.retries
        elif dead:
            again = len(tries) == 1 and (self.job.retries > 0 or self.job.rescue)
        else:
            again = self.job.rescue and restartable and not self._careful
        if again and position not in self._failed:
            time.sleep(policy.backoff(len(tries) - 1) if passing else 0)
            self._careful = self._careful or not passing
            self._note_prints(rows, 0)
            raise _StartOver(tries[0])
        incident.caught, incident.record = tries[0].caught, incident.keep_out
        self._count += 1
        if self.job.mode == "raise":
            self._errors.clear()
            raise self._abort(error, incident)
        if dead:
            why = (
                "A generator cannot go on after an exception, and a restart met the same fault. "
                "Catch it inside __iter__ and yield None, and the sample is counted and skipped."
            )
            raise self._abort(error, incident, why)
        if position not in self._failed:
            self._failed.append(position)
        self.witness.incidents.append(incident)
        self._last_loss = incident
        if self.job.keep_batches:
            rows.holes[len(rows.samples)] = incident
            rows.samples.append(None)
            rows.indices.append(position)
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

    def _progress(self) -> Mark:
        mark, changes = self._mark, super()._progress()
        if not mark.get("count"):
            changes["start"] = mark.get("start", {})
        if self._iterator is not self.job.dataset and is_stateful(self._iterator):
            changes["iterator"] = copy.deepcopy(self._iterator.state_dict())  # type: ignore[union-attr]
        self._prints = dict(sorted(self._prints.items())[-2:])
        changes.update(count=self._count, prints=dict(self._prints))
        if self._errors or self._ended:
            changes.update(failed=list(self._failed), careful=self._careful, ended=self._ended)
            self._errors = {}
        mark.update(changes)
        return changes


def _diverged(position: int, found: str) -> str:
    return (
        f"The stream cannot be resumed: restarted, it gives {found} at position {position}. Make "
        "it repeatable (seed its shuffling), or give the dataset state_dict and load_state_dict."
    )
