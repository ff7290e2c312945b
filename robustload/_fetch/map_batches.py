"""Batches of a map-style dataset. Clean samples take one tight loop; the rest is for faults."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from robustload._faults import classify, policy
from robustload._faults.classify import ReturnedNone
from robustload._faults.event import Event, FaultEvent, key_of
from robustload._fetch import checks, dataset_info, progress, rng
from robustload._fetch.assemble import Assembler
from robustload._fetch.config import BATCH, EMPTY, BatchResult, WorkerState
from robustload._fetch.none_samples import NoneRefused
from robustload._fetch.read_context import FAILURES, Mode, ReadContext, listen_to_opens
from robustload._fetch.rows import BatchStopped, Rows
from robustload._fetch.sample_loader import Failed, Loaded, SampleLoader
from robustload._fetch.screen import Screening, screen
from robustload._fetch.tries import Attempt, Opaque
from robustload._fetch.workspace import Workspace

FindSubstitute = Callable[[list[Any], set[Hashable]], list[Any]]
"""From the substitutes taken so far and the keys of bad samples: the next substitute, in a list
that is empty when there is none."""

_SUBSTITUTE_TRIES = 1000


class _StartOver(NamedTuple):
    """The batch must be loaded again, one sample at a time, from its first random state."""

    discarded: Rows
    given: Mapping[int, Attempt | Failed]
    """By position: a first try that failed, or the final word on a sample."""


class _FinishedBatch(NamedTuple):
    """What `__getitems__` gave, where that is not one sample for each index."""

    batch: Any


class MapBatches:
    def __init__(
        self, workspace: Workspace, assembler: Assembler, find_substitute: FindSubstitute
    ) -> None:
        self._workspace, self._config, self._assembler = workspace, workspace.config, assembler
        self._slots = workspace.progress.slots
        self._find_substitute = find_substitute
        self._loader = SampleLoader(workspace)
        self.tries = self._loader.tries
        self._indices: list[Any] = []
        self._bad: set[Hashable] = set()
        self._loaded: Mapping[Hashable, Any] | None = None
        self._record_time = 0.0
        self._slowest: tuple[float, Any] | None = None

    def begin(self, state: WorkerState) -> None:
        self._loader.begin_epoch()
        self._record_time = 0.0

    def load(
        self, asked: Any, before: rng.Snapshot, loaded: Mapping[Hashable, Any] | None
    ) -> BatchResult:
        """`before` is the random state now. With `loaded`, which has samples that were loaded
        elsewhere by their keys, the rest are loaded one at a time."""
        workspace = self._workspace
        indices = self._indices = self._config.members(asked)
        self._bad, self._slowest, self._loaded = set(), None, loaded
        screening = screen(workspace, indices)
        if screening.unnamed:
            listen_to_opens()
        context = ReadContext(workspace, self._loader.usual_mode, self._index_now)
        try:
            with context:
                rows, status, batch = self._load(asked, screening, context, before)
        except BatchStopped as stopped:
            if not self.tries.good:  # nothing has loaded, so the fault may be in the code
                stopped.events = [
                    replace(e, record=False, keep_out=False) if isinstance(e, FaultEvent) else e
                    for e in stopped.events
                ]
            raise
        events = rows.events + context.take_notes()
        if events:
            events = [self._attributed(e) if isinstance(e, FaultEvent) else e for e in events]
        final = None if rows.indices is indices else rows.indices
        return BatchResult(status, batch, events, None, None, final, self._slowest)

    def _load(
        self, asked: Any, screening: Screening, context: ReadContext, before: rng.Snapshot
    ) -> tuple[Rows, int, Any]:
        rows: Rows | _StartOver | _FinishedBatch
        if self._loaded is not None or (self.tries.getitems and screening.special):
            rows = self._one_by_one(screening, {})
        elif self.tries.getitems is None:
            rows = self._in_a_loop(screening, context, before)
        else:
            rows = self._all_at_once(asked, context)
        if isinstance(rows, _FinishedBatch):
            return Rows(self._indices, []), *self._collate_finished(rows.batch)
        if isinstance(rows, _StartOver):
            self._undo(context, before)
            discarded, rows = rows.discarded, self._one_by_one(screening, rows.given)
            rows.events[:0] = _retries_not_among(rows.events, discarded.events)
        try:
            return rows, *self._assemble(rows)
        except NoneRefused:
            self._undo(context, before)
        rows = self._one_by_one(screening, {}, offer_none=False)
        return rows, *self._assemble(rows)

    def _undo(self, context: ReadContext, before: rng.Snapshot) -> None:
        self._workspace.random.restore(before)
        context.take_notes()

    def _index_now(self) -> Any:
        in_loop = self._slots[progress.PHASE] == progress.SAMPLE
        return self._indices[self._slots[progress.POSITION]] if in_loop else None

    def _in_a_loop(
        self, screening: Screening, context: ReadContext, before: rng.Snapshot
    ) -> Rows | _StartOver:
        dataset, slots, special = self._config.dataset, self._slots, screening.special
        samples: list[Any] = []
        rows, position_slot, clock = Rows(self._indices, samples), progress.POSITION, perf_counter
        error: BaseException | None = None
        slots[position_slot] = 0
        slots[progress.PHASE] = progress.SAMPLE
        start, record = clock(), self._record_time
        for position, index in enumerate(self._indices):
            slots[position_slot] = position
            if position not in special:
                try:
                    if (sample := dataset[index]) is not None:
                        samples.append(sample)
                        if (now := clock()) - start > record:
                            self._note_time(record := now - start, index)
                        start = now
                        continue
                except FAILURES as failure:
                    self._workspace.raise_if_interruption(failure)
                    error = failure
            if (again := self._handle(rows, screening, context, before, error)) is not None:
                return again
            self._note_time(clock() - start, index)
            slots[progress.PHASE], error, start = progress.SAMPLE, None, clock()
        rows.events += context.take_notes()
        return rows

    def _handle(
        self,
        rows: Rows,
        screening: Screening,
        context: ReadContext,
        before: rng.Snapshot,
        error: BaseException | None,
    ) -> _StartOver | None:
        """Add the loop's next sample, which is special, has raised `error`, or was `None`."""
        position, random = len(rows.samples), self._workspace.random
        index = rows.indices[position]
        rows.events += context.take_notes(failed_at=position)
        if position and rows.samples[-1] is not None:
            self.tries.loaded(rows.indices[position - 1])
        if position in screening.special:
            result = self._load_one(index, screening.special, position)
        elif error is None and self._assembler.nones.offered:
            result = Loaded(None, ())
        else:
            first = Attempt(None, error or ReturnedNone(), context.ended_try())
            # The failed try may have drawn numbers. Only a fresh start of the batch undoes that.
            if self._loader.needs_its_draws(index, first) and rng.moved(before, random.snapshot()):
                return _StartOver(rows, {position: first})
            result = self._loader.load(index, first)
            # A remembered sample is not tried at its later turns, so this turn must draw no
            # numbers either, or a resumed run would differ from an unbroken one.
            if isinstance(result, Failed) and result.drew and result.event.remember:
                return _StartOver(rows, {position: result})
        self._add(rows, result)
        return None

    def _all_at_once(self, asked: Any, context: ReadContext) -> Rows | _StartOver | _FinishedBatch:
        indices, start = self._indices, perf_counter()
        self._slots[progress.PHASE] = progress.GETITEMS
        rows = Rows(indices, [])
        try:
            samples = self.tries.getitems(asked)
            whole = type(samples) is list and len(samples) == len(indices)
            rows.has_none = whole and any(sample is None for sample in samples)
            if samples is None or (rows.has_none and not self._assembler.nones.offered):
                raise ReturnedNone("__getitems__ returned None")
        except FAILURES as error:
            self._workspace.raise_if_interruption(error)
            if (cause := classify.cause_of(error)) == "bug":
                raise
            words = f"{classify.describe(error)} (in __getitems__; each sample then loaded alone)"
            rows.events.append(FaultEvent(None, cause, "retried", words))
            return _StartOver(rows, {})
        if indices:
            self._note_time((perf_counter() - start) / len(indices), indices[0])
        rows.samples, rows.events = samples, [*context.take_notes()] if whole else []
        return rows if whole else _FinishedBatch(samples)

    def _one_by_one(
        self, screening: Screening, given: Mapping[int, Attempt | Failed], offer_none: bool = True
    ) -> Rows:
        rows = Rows(self._indices, [])
        for position, index in enumerate(self._indices):
            start, earlier = perf_counter(), given.get(position)
            if isinstance(earlier, Failed):
                self._add(rows, earlier)
            else:
                special = screening.special
                self._add(rows, self._load_one(index, special, position, earlier, offer_none))
            self._note_time(perf_counter() - start, index)
        return rows

    def _load_one(
        self,
        index: Any,
        special: Mapping[int, FaultEvent | None],
        position: int,
        first: Attempt | None = None,
        offer_none: bool = True,
    ) -> Loaded | Failed:
        if self._loaded and key_of(index) in self._loaded:
            return Loaded(self._loaded[key_of(index)], ())
        if (loss := special.get(position)) is not None:
            return Failed(loss)
        loader, random = self._loader, self._workspace.random
        before = random.snapshot()
        if first is None:
            mode = Mode.WATCHED if position in special else loader.usual_mode
            offered = offer_none and self._assembler.nones.offered
            first = self.tries.attempt(index, mode, none_is_sample=offered)
            if first.error is not None and loader.needs_its_draws(index, first):
                random.restore(before)
        result = loader.load(index, first)
        if isinstance(result, Failed) and result.event.remember:
            random.restore(before)
        return result

    def _add(self, rows: Rows, result: Loaded | Failed) -> None:
        position = len(rows.samples)
        if isinstance(result, Failed):
            rows.samples.append(None)
            rows.lose(position, result.event, self._config.mode)
            return
        rows.samples.append(result.sample)
        rows.events += result.notes
        if result.sample is None:
            rows.has_none = True
        else:
            self.tries.loaded(rows.indices[position])

    def _note_time(self, seconds: float, index: Any) -> None:
        if seconds > self._record_time:
            self._record_time, self._slowest = seconds, (seconds, index)

    def _assemble(self, rows: Rows) -> tuple[int, Any]:
        if rows.samples and len(rows.holes) == len(rows.samples):
            self._rule_out_a_bug(rows)
        elif rows.samples and not (rows.holes or rows.has_none):
            self.tries.loaded(rows.indices[0])
        if self.tries.getitems is None or Opaque not in map(type, rows.samples):
            return self._assembler.assemble(rows, self)
        self.fill(rows)
        if not rows.indices:
            return EMPTY, None
        self._slots[progress.PHASE] = progress.GETITEMS
        with ReadContext(self._workspace, Mode.WATCHED, lambda: None):
            finished = self.tries.getitems(rows.indices)
        return self._collate_finished(finished)

    def _collate_finished(self, batch: Any) -> tuple[int, Any]:
        if self._config.checker is not None:
            raise TypeError(
                "labels= checks one sample at a time, so __getitems__ must return a list with "
                f"one sample for each index; it returned a {type(batch).__name__}"
            )
        for index in self._indices[: not self.tries.good]:
            self.tries.loaded(index)
        self._slots[progress.PHASE] = progress.COLLATE
        return BATCH, self._assembler.collate(batch)

    def _rule_out_a_bug(self, rows: Rows) -> None:
        """A whole batch is lost. If nothing else loads either, no file is to blame."""
        first, rules = rows.holes[0], self._workspace.rules
        if first is None or first.public_kind in ("crash", "hang"):
            return  # the main process has judged it
        failure = policy.Failure("exception", "whole batch")
        while isinstance(decision := policy.decide([failure], rules), policy.TryOthers):
            failure = failure._replace(others=self._loader.how_others_fare(first.index))
        if isinstance(decision, policy.Stop):
            why = (
                "Every sample that was tried fails, so the cause is in the code or the set-up "
                "rather than in one file. Nothing was quarantined."
            )
            raise BatchStopped([first.stopping(why)])

    def _attributed(self, note: FaultEvent) -> FaultEvent:
        """A rescue or a repair with its sample and its file, where the reader knew only one."""
        dataset = self._config.dataset
        if note.action not in ("rescued", "repaired"):
            return note
        if note.index is None:  # noted inside __getitems__
            owners = (i for i in self._indices if note.path in dataset_info.paths_of(dataset, i))
            return replace(note, index=next(owners, None))
        if note.path is None and (paths := dataset_info.paths_of(dataset, note.index)):
            return replace(note, path=paths[-1])
        return note

    # What follows is the `Source` that the assembler uses.

    def fill(self, rows: Rows) -> None:
        config, whole = self._config, len(rows.holes) == len(rows.samples)
        if config.mode == "skip" and not (whole and config.keep_batches) and not rows.substituted:
            rows.close_up()
            return
        rows.indices = list(rows.indices)
        self._bad.update(key_of(rows.indices[position]) for position in rows.holes)
        for position, loss in sorted(rows.holes.items()):
            assert loss is not None
            if (
                position in rows.substituted
            ):  # the substitute did not fit, and has a turn of its own
                rows.events.remove(loss)
                loss = rows.substituted.pop(position)
            rows.indices[position], rows.samples[position] = self._substitute(rows, loss)
            rows.substituted[position] = rows.mark_replaced(loss, rows.indices[position])
        rows.holes = {}

    def _substitute(self, rows: Rows, loss: FaultEvent) -> tuple[Any, Any]:
        """A substitute's own rescues and repairs are counted at its own turn."""
        failures = []
        for _ in range(_SUBSTITUTE_TRIES):
            self._slots[progress.PHASE] = progress.IDLE
            taken = [done.substitute for done in rows.substituted.values()]
            if not (offer := self._find_substitute(taken, self._bad)):
                break
            result = self._load_one(
                offer[0], screen(self._workspace, offer).special, 0, None, False
            )
            if isinstance(result, Loaded) and type(result.sample) is not Opaque:
                result = checks.check(self._workspace, offer[0], result.sample)
            if isinstance(result, Loaded):
                return offer[0], result.sample
            if result.event.action == "raised":
                raise rows.stopped_by(result.event)
            self._bad.add(key_of(offer[0]))
            failures.append(result.event)
        rows.events += failures
        why = "No good sample could be found to take its place."
        raise rows.stopped_by(loss.stopping(why), instead_of=loss)

    def with_file(self, loss: FaultEvent) -> FaultEvent:
        return replace(self._loader.files.with_file(loss, None), record=True)

    def rescued(self, index: Any) -> Loaded | None:
        if not self._config.rescue:
            return None
        attempt = self.tries.attempt(index, Mode.WATCHED)
        return Loaded(attempt.sample, attempt.notes) if attempt.rescued else None

    def other_samples(self, rows: Rows, count: int) -> Iterator[Any]:
        for attempt in self.tries.others(rows.indices[0], count):
            if attempt.error is None:
                result = checks.check(self._workspace, None, attempt.sample)
                if isinstance(result, Loaded):
                    yield result.sample


def _retries_not_among(events: list[Event], discarded: list[Event]) -> list[FaultEvent]:
    """The retries of a discarded start of a batch, where the second start tells of no fault."""
    noted = {key_of(event.index) for event in events if isinstance(event, FaultEvent)}
    retried = [e for e in discarded if isinstance(e, FaultEvent) and e.action == "retried"]
    if not noted:
        return retried
    return [e for e in retried if e.index is not None and key_of(e.index) not in noted]
