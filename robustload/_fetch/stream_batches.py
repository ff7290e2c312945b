"""Batches of an IterableDataset. A stream is restarted after a fault, and never cut short quietly.

A generator that has raised is dead, so a further try starts the batch over from the cursor's state.
"""

import inspect
import itertools
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from types import CodeType
from typing import Any, NamedTuple

from robustload._faults import policy
from robustload._faults.event import FaultEvent
from robustload._faults.policy import Failure, Rescue, Retry, Stop
from robustload._fetch import checks, pipelines, progress, rng
from robustload._fetch.assemble import Assembler
from robustload._fetch.config import BATCH, EMPTY, END, ERROR, BatchResult, WorkerState
from robustload._fetch.dataset_info import length_of
from robustload._fetch.none_samples import NoneRefused
from robustload._fetch.pipelines.guard import Guard, place, stream_loss
from robustload._fetch.read_context import FAILURES, Mode, ReadContext
from robustload._fetch.rows import BatchStopped, Rows
from robustload._fetch.sample_loader import Loaded, loss_from
from robustload._fetch.stream_cursor import Cursor, Diverged, ReplayInterrupted
from robustload._fetch.workspace import Workspace

_LOSSES_PER_BATCH = 1000
_DEAD_GENERATOR = (
    "A generator cannot go on after an exception, and a restart met the same fault. "
    "Catch it inside __iter__ and yield None, and the sample is counted and skipped."
)


class _OldIterator(NamedTuple):
    """An iterator that outlived its fault, to go on with if a restart does not replay the same."""

    iterator: Iterator[Any] | None
    rows: Rows
    random_state: rng.Snapshot


class _Doubt(NamedTuple):
    """A loss whose exception ended these generators, one of which may have been the stream."""

    loss: FaultEvent
    generators: set[CodeType]


class _StartOver(Exception):
    def __init__(self, loss: FaultEvent, old: _OldIterator | None) -> None:
        self.loss, self.old = loss, old


class StreamBatches:
    _cursor: Cursor
    _context: ReadContext

    def __init__(self, workspace: Workspace, assembler: Assembler, stateful: bool) -> None:
        self._workspace, self._config, self._assembler = workspace, workspace.config, assembler
        self._slots, self._stateful = workspace.progress.slots, stateful
        self._guard = Guard(workspace, lambda: workspace.progress.slots[progress.POSITION])
        self._size = 0
        self._assembling = False
        self._failures: dict[int, list[tuple[Failure, FaultEvent]]] = {}
        """This batch's, by position."""
        self._slowest: tuple[float, Any] | None = None

    def begin(self, state: WorkerState, at_once: bool = False) -> None:
        """With `at_once`, a stream that starts afresh is opened now, as torch opens it."""
        self._cursor = cursor = Cursor(self._workspace, state, self._stateful)
        self._spare: tuple[int, Any] | None = None
        """A good sample of the last batch, with its position."""
        self._doubt: _Doubt | None = None
        self._harmless: set[CodeType] = set()
        self._stopped: BatchStopped | None = None
        self._record_time = 0.0
        self._start_guarding()
        if at_once and not cursor.count and not cursor.ended:
            with self._guard.active():
                cursor.open()

    def _start_guarding(self) -> None:
        pipelines.adapt_libraries()
        self._guard.reset()

    def _take_notes(self, failed_at: int | None = None) -> list[FaultEvent]:
        """The faults that the stream has got over by itself, since the last call."""
        return self._context.take_notes(failed_at) + self._guard.take_faults()

    def load(self, asked: Any, before: rng.Snapshot, loaded: object) -> BatchResult:
        if self._stopped is not None:
            raise BatchStopped(self._stopped.events[-1:])
        self._size = len(asked) if self._config.batched else 1
        self._failures, self._slowest, self._assembling = {}, None, False
        try:
            with self._guard.active():
                rows, status, batch = self._load(before)
        except BatchStopped as stopped:
            if self._config.mode != "raise":  # as torch does, raise mode lets the user go on
                self._stopped = BatchStopped(stopped.events[-1:])
            raise
        except Exception as error:
            self._workspace.raise_if_interruption(error)
            if not self._assembling:
                raise
            # The batch is used up, as under torch, so a user who goes on gets the next one.
            caught = self._workspace.capture(error)
            return BatchResult(ERROR, changes=self._cursor.advance(), error=caught)
        changes = self._cursor.advance()
        return BatchResult(status, batch, rows.events, changes, None, rows.indices, self._slowest)

    def _load(self, before: rng.Snapshot) -> tuple[Rows, int, Any]:
        workspace, cursor = self._workspace, self._cursor
        again: _StartOver | None = None
        rows = Rows([], [])
        while True:
            watch = cursor.careful or workspace.known.check_readers
            mode = Mode.WATCHED if watch else Mode.PLAIN
            self._context = ReadContext(workspace, mode, lambda: self._cursor.count)
            try:
                with self._context:
                    if cursor.iterator is None and not cursor.state.get("ended"):
                        self._start_guarding()
                        cursor.rewind(before)
                        self._take_notes()
                        rows.events += self._replay_notes()
                    return rows, *self._complete(rows)
            except _StartOver as error:
                again, rows, cursor.iterator = error, Rows([], []), None
            except ReplayInterrupted as error:
                self._retry_replay(error)
            except Diverged as error:
                rows, again = self._go_on_with_old_iterator(again, error), None

    def _retry_replay(self, interrupted: ReplayInterrupted) -> None:
        loss = loss_from(self._workspace, interrupted.position, interrupted.error)
        failure = Failure(loss.cause, "replay", can_go_on=False)
        decision = self._decide(-1 - interrupted.position, failure, loss)
        if not isinstance(decision, Retry):
            raise BatchStopped([loss.stopping("This kept the stream from being restarted.")])
        self._workspace.pause(decision.delay)

    def _replay_notes(self) -> list[FaultEvent]:
        """The failures of a replay are kept under negative positions."""
        firsts = [tries[0][1] for position, tries in self._failures.items() if position < 0]
        return [loss.survived() for loss in firsts]

    def _go_on_with_old_iterator(self, again: _StartOver | None, error: Diverged) -> Rows:
        if again is None:
            caught = self._workspace.capture(error)
            event = FaultEvent(None, "bug", "raised", str(error), error=caught, quiet=True)
            raise BatchStopped([event])
        if again.old is None:
            raise BatchStopped([again.loss.stopping(str(error))])
        self._cursor.iterator, self._cursor.count = again.old.iterator, again.loss.index
        self._workspace.random.restore(again.old.random_state)
        self._pass_over(again.old.rows, again.loss)
        return again.old.rows

    def _complete(self, rows: Rows) -> tuple[int, Any]:
        config = self._config
        self._assembling = False
        self._take(rows)
        if not rows.samples or (config.drop_last and len(rows.samples) < self._size):
            return END, None
        self._assembling = True
        status, batch = self._assemble(rows)
        rows.events += self._context.take_notes()
        if rows.samples and (config.keep_batches or self._assembler.nones.offered):
            self._spare = rows.indices[-1], rows.samples[-1]
        short = len(rows.samples) < self._size and not rows.has_none
        if (status == EMPTY and not rows.has_none) or (config.drop_last and short):
            return END, None
        return status, batch if status == BATCH else None

    def _assemble(self, rows: Rows) -> tuple[int, Any]:
        checked = False
        while True:
            with suppress(NoneRefused):
                return self._assembler.assemble(rows, self, checked=checked)
            checked, rows.has_none = True, False
            for row, sample in enumerate(rows.samples):
                if sample is None:
                    self._lose_none(rows, row)

    def _take(self, rows: Rows) -> None:
        """Add samples until the batch is full or the stream ends."""
        cursor, slots, samples = self._cursor, self._slots, rows.samples
        slots[progress.PHASE] = progress.SAMPLE
        first, size, last_time = len(samples), self._size, perf_counter()
        retaking = bool(self._failures) or cursor.checking
        while len(samples) < size and not cursor.ended:
            position = slots[progress.POSITION] = cursor.count
            try:
                sample = next(cursor.iterator)  # type: ignore[arg-type]
            except StopIteration:
                if not cursor.reopen_if_empty():
                    self._end(rows)
                continue
            except FAILURES as error:
                self._workspace.raise_if_interruption(error)
                self._fail(rows, error)
                continue
            cursor.count = position + 1
            if (now := perf_counter()) - last_time > self._record_time:
                self._record_time = now - last_time
                self._slowest = self._record_time, position
            last_time = now
            if retaking:
                self._retaken(rows, position, sample)
            samples.append(sample)
            rows.indices.append(position)
            if sample is None and self._assembler.nones.offered:
                rows.has_none = True
            elif sample is None:
                self._lose_none(rows, len(samples) - 1)
        self._note_digests(rows, first)
        rows.events += self._take_notes()
        while cursor.ended and cursor.owed and len(samples) < size:
            cursor.owed -= 1
            self._add_hole(rows, None)

    def _lose_none(self, rows: Rows, row: int) -> None:
        loss = FaultEvent(rows.indices[row], "none", "skipped", "the stream yielded None")
        rows.lose(row, self.with_file(loss), self._config.mode)

    def _add_hole(self, rows: Rows, loss: FaultEvent | None) -> None:
        rows.holes[len(rows.samples)] = loss
        rows.samples.append(None)
        rows.indices.append(self._cursor.count)

    def _note_digests(self, rows: Rows, first: int) -> None:
        for row in {first, len(rows.samples) - 1} if len(rows.samples) > first else ():
            if rows.samples[row] is not None:
                self._cursor.note(rows.indices[row], rows.samples[row])

    def _retaken(self, rows: Rows, position: int, sample: Any) -> None:
        if position not in self._cursor.failed:
            self._cursor.confirm(position, sample)
        if position in self._failures:
            notes = self._context.take_notes()
            rows.events += notes
            if not any(note.index == position and note.action == "rescued" for note in notes):
                rows.events.append(self._failures[position][0][1].survived())

    def _end(self, rows: Rows) -> None:
        cursor, position = self._cursor, self._cursor.count
        if any(p >= position for p in self._failures) or position < cursor.state.get("died_at", 0):
            raise Diverged.at(position, "its end")
        if (doubt := self._doubt) is not None and length_of(self._config.dataset) != position:
            why = "The stream ended straight after this fault, so the rest of it may be missing."
            if all(later in cursor.failed for later in range(doubt.loss.index, position)):
                kept = [e for e in rows.events if getattr(e, "index", None) != doubt.loss.index]
                raise BatchStopped([*kept, doubt.loss.stopping(why)])
        cursor.ended = True

    def _note_generators(self, loss: FaultEvent, error: BaseException) -> None:
        """An exception ends each generator that it passes through. That is harmless for one that
        serves a single sample, as is known once the stream has gone on after such a fault."""
        if self._doubt is not None and self._doubt.loss.index + 1 < loss.index:
            self._harmless |= self._doubt.generators
            self._doubt = None
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        ended = {frame.f_code for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR}
        if ended - self._harmless:
            self._doubt = _Doubt(loss, ended)

    def _decide(self, position: int, failure: Failure, loss: FaultEvent) -> policy.Decision:
        tries = self._failures.setdefault(position, [])
        tries.append((failure, loss))
        return policy.decide([failure for failure, _ in tries], self._workspace.rules)

    def _fail(self, rows: Rows, error: BaseException) -> None:
        """Start the batch over, pass over the sample, or stop."""
        cursor, config = self._cursor, self._config
        position, iterator = cursor.count, cursor.iterator
        rows.events += self._take_notes(failed_at=position)
        if (stop := self._guard.take_stop(error)) is not None:
            raise rows.stopped_by(stop)
        loss = stream_loss(self._workspace, position, error, self._context.ended_try())
        alive = not inspect.isgenerator(iterator)
        failure = Failure(
            loss.cause,
            "stream",
            watched=cursor.careful,
            can_go_on=alive,
            can_restart=alive and self._may_want_restart(loss),
            is_last=length_of(config.dataset) == position + 1,
            lost_before=position in cursor.failed,
        )
        decision = self._decide(position, failure, loss)
        first = self._failures[position][0][1]
        if isinstance(decision, Retry | Rescue):
            self._workspace.pause(decision.delay if isinstance(decision, Retry) else 0)
            cursor.careful |= isinstance(decision, Rescue)
            old = None
            if not self._assembling:
                self._note_digests(rows, 0)
                if iterator is not config.dataset and alive and config.mode != "raise":
                    old = _OldIterator(iterator, rows, self._workspace.random.snapshot())
            raise _StartOver(first, old)
        if decision == Stop("bug"):
            raise rows.stopped_by(loss.stopping())
        loss = replace(loss, error=first.error)
        if config.mode == "raise":
            cursor.failed[position] = None
            cursor.count += 1
            raise rows.stopped_by(loss.stopping())
        if isinstance(decision, Stop):
            raise rows.stopped_by(loss.stopping(_DEAD_GENERATOR))
        if config.rescue and loss.cause not in policy.PASSING:
            cursor.careful = True  # even without a restart, so that later reads can be rescued
        self._note_generators(loss, error)
        self._pass_over(rows, loss)

    def _may_want_restart(self, loss: FaultEvent) -> bool:
        """Finding out takes a look through the dataset, which most faults are spared."""
        passing = loss.cause in policy.PASSING
        return (passing or not self._cursor.careful) and self._cursor.can_restart(passing)

    def _pass_over(self, rows: Rows, loss: FaultEvent) -> None:
        cursor = self._cursor
        cursor.failed[cursor.count] = None
        rows.events.append(loss)
        if self._config.keep_batches:
            self._add_hole(rows, loss)
        cursor.count += 1
        self._refuse_endless_losses(rows)

    def _refuse_endless_losses(self, rows: Rows) -> None:
        last = rows.events[-1] if rows.events else None
        if len(rows.events) > _LOSSES_PER_BATCH + 2 * self._size and isinstance(last, FaultEvent):
            why = f"Over {_LOSSES_PER_BATCH} samples were lost in the making of one batch."
            raise rows.stopped_by(last.stopping(why), instead_of=last)

    # What follows is the `Source` that the assembler uses.

    def fill(self, rows: Rows) -> None:
        """The next samples of the stream fill the gaps. Among several ranks that could leave this
        rank a batch short, so there a good sample is repeated: now if there is one, else at the
        stream's end."""
        cursor, unreplaced = self._cursor, []
        while rows.holes:
            self._refuse_endless_losses(rows)
            if self._config.keep_batches:
                if self._repeat(rows):
                    break
                unreplaced += [loss for loss in rows.holes.values() if loss is not None]
                cursor.owed = 0 if cursor.ended else cursor.owed + len(rows.holes)
            rows.close_up()
            first = len(rows.samples)
            self._take(rows)
            self._assembler.check(rows, self, first)
        for loss, position in zip(unreplaced, itertools.cycle(rows.indices)):
            rows.mark_replaced(loss, position)

    def _repeat(self, rows: Rows) -> bool:
        pairs = enumerate(zip(rows.indices, rows.samples, strict=True))
        good = [pair for row, pair in pairs if row not in rows.holes and pair[1] is not None]
        if not (good := good or self._spares()):
            return False
        rows.samples = list(rows.samples)
        for (row, loss), (position, sample) in zip(rows.holes.items(), itertools.cycle(good)):
            rows.indices[row], rows.samples[row] = position, sample
            if loss is not None:
                rows.mark_replaced(loss, position)
        rows.holes = {}
        return True

    def _spares(self) -> list[tuple[int, Any]]:
        if self._spare is None and (replayed := self._cursor.last_replayed) is not None:
            result = checks.check(self._workspace, *replayed)
            self._spare = (replayed[0], result.sample) if isinstance(result, Loaded) else None
        return [] if self._spare is None else [self._spare]

    def with_file(self, loss: FaultEvent) -> FaultEvent:
        return replace(loss, record=True, key=place(loss.index))

    def rescued(self, index: Any) -> Loaded | None:
        return None

    def other_samples(self, rows: Rows, count: int) -> Iterator[Any]:
        return (sample for _, sample in self._spares())
