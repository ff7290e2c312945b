"""An IterableDataset as a source. It is restarted after a fault, and never cut short quietly.

A generator that has raised is dead, so a further try brings a new iterator to the same place. The
samples that it passes on the way are thrown away: the batch keeps those that it has.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import default_collate

from robustload._faults import outcome, policy
from robustload._faults.classify import ReturnedNone
from robustload._faults.event import Blame, Incident
from robustload._faults.types import Cause
from robustload._fetch import progress, recovery
from robustload._fetch.config import Orders, WorkerState
from robustload._fetch.cursor import END, Cursor, Diverged
from robustload._fetch.holes import good_rows
from robustload._fetch.pipelines.guard import Guard, fetching, origin_in_stream, place
from robustload._fetch.recovery import Answer, Attempt, Loaded, Origin
from robustload._fetch.rows import Abandoned, Rows
from robustload._fetch.workspace import Workspace
from robustload._user import rng
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied
from robustload._user.dataset_info import length_of

_T = TypeVar("_T")
_LOSSES_PER_BATCH = 1000
_NOTHING = object()
"""What a try gives that has only brought the stream back to its place."""


class _Doubt(NamedTuple):
    """A loss whose exception ended these generators, one of which may have been the stream."""

    loss: Incident
    generators: set[CodeType]


class StreamSource:
    all_over = False

    def __init__(self, space: Workspace, stateful: bool) -> None:
        self._space, self._config, self._stateful = space, space.config, stateful
        self._slots = space.progress.slots

    def reset(self, state: WorkerState, at_once: bool) -> None:
        self._cursor = cursor = Cursor(self._space, state, self._stateful)
        self._hole: Incident | None = None
        """One that a pipeline has given, and that has no row yet."""
        self._error: BaseException | None = None
        self._doubt: _Doubt | None = None
        self._harmless: set[CodeType] = set()
        self._obstacle: Incident | None = None
        rules = self._space.rules
        may_filter = self._config.batched and self._config.collate_fn is not default_collate
        self._keeps_spare = outcome.may_repeat(rules) or outcome.needs_form(rules) or may_filter
        self._space.reads.fallback = cursor.careful and rules.rescue
        if at_once and not cursor.count and not cursor.ended:
            with fetching(self._guard):
                cursor.open()

    def _guard(self) -> Guard | None:
        return self._cursor.guard

    def get_state(self) -> WorkerState | None:
        return None if self._obstacle is not None else self._cursor.advance()

    def rows(self, number: int, asked: Any, before: rng.Snapshot, orders: Orders | None) -> Rows:
        if self._obstacle is not None:
            raise Abandoned(self._obstacle)
        self._size, self._before = len(asked) if self._config.batched else 1, before
        self._rows, self._first = Rows([]), self._cursor.count
        return self._rows

    def next(self, rows: Rows) -> Attempt | Incident | None:
        cursor, first = self._cursor, len(rows.samples)
        if first >= self._size:
            return None
        with fetching(self._guard):
            complete, error = call_user_code(self._load, rows)
        cursor.take_alerts()
        for row in {first, len(rows.samples) - 1} if len(rows.samples) > first else ():
            cursor.note(rows.indices[row], rows.samples[row])
        if complete:
            while cursor.ended and cursor.owed and len(rows.samples) < self._size:
                cursor.owed, rows.holes[len(rows.samples)] = cursor.owed - 1, None
                self._add_row(rows)
            return None
        self._refuse_if_final(error)
        self._add_row(rows)
        self._error, self._diverged = error, False
        if (hole := self._hole) is not None:
            self._hole = None
            return replace(hole, index=cursor.count)
        return recovery.first_try(self._space, self._slots[progress.POSITION], error, None)

    def _add_row(self, rows: Rows) -> None:
        rows.samples.append(None)
        rows.indices.append(self._cursor.count)

    def _load(self, rows: Rows) -> bool:
        """Add samples until the batch is full or the stream ends. False at `None` or a hole."""
        cursor, space, samples = self._cursor, self._space, rows.samples
        if cursor.iterator is None and not cursor.state.get("ended"):
            cursor.rewind(self._before)
        if self._hole is not None:
            return False
        if cursor.count == self._first and cursor.guard is not None:
            cursor.begin_mark(self._before)
        self._slots[progress.PHASE], start = progress.SAMPLE, perf_counter()
        while len(samples) < self._size and not cursor.ended:
            position = cursor.count
            if (sample := cursor.take(position)) is END:
                self._end(rows)
                break
            if sample is None or type(sample) is Incident:
                self._hole = sample
                return False
            cursor.count = position + 1
            samples.append(sample)
            rows.indices.append(position)
            if (now := perf_counter()) - start > space.record:
                space.took(now - start, position)
            start = now
        return True

    def _end(self, rows: Rows) -> None:
        cursor, position = self._cursor, self._cursor.count
        if position < cursor.state.get("died_at", 0):
            raise Diverged.at(position, "its end")
        doubt = None if length_of(self._config.dataset) == position else self._doubt
        if doubt and all(later in cursor.failed for later in range(doubt.loss.index, position)):
            rows.holes = {row: one for row, one in rows.holes.items() if one is not doubt.loss}
            raise Abandoned(replace(doubt.loss, obstacle="cut short"))
        cursor.ended = True

    def _refuse_if_final(self, error: BaseException | None, first: Attempt | None = None) -> None:
        """No further try can follow a stage that has given up, or a replay that has diverged."""
        incident = error.incident if isinstance(error, Abandoned) else None
        if isinstance(error, Diverged):
            failed, why = (first, str(error)) if first else (Attempt(None, None, error), "")
            incident = recovery.loss(self._space, self, [failed], "diverged", why)
        if incident is not None:
            self._obstacle = incident
            raise Abandoned(incident)

    def settled(self, rows: Rows, row: int, result: Loaded | Incident) -> None:
        cursor = self._cursor
        if isinstance(result, Loaded) and result.sample is _NOTHING:
            del rows.samples[row], rows.indices[row]
            return
        if isinstance(result, Incident) and result.obstacle is not None:
            self._obstacle = result
        elif isinstance(result, Incident) and result.cause != "none":
            cursor.failed[rows.indices[row]] = None
            self._note_generators(result)
        cursor.count = max(cursor.count, rows.indices[row] + 1)
        if isinstance(result, Loaded) and result.sample is not None:
            cursor.note(rows.indices[row], result.sample)
        if isinstance(result, Incident) and self._is_endless():
            self._obstacle = replace(result, obstacle="endless")
            raise Abandoned(self._obstacle)

    def _is_endless(self) -> bool:
        return self._cursor.count - self._first > _LOSSES_PER_BATCH + 2 * self._size

    def _note_generators(self, loss: Incident) -> None:
        """An exception ends each generator that it passes through. That is harmless for one that
        serves a single sample, as is known once the stream has gone on after such a fault."""
        if self._doubt is not None and self._doubt.loss.index + 1 < loss.index:
            self._harmless |= self._doubt.generators
            self._doubt = None
        error, self._error = self._error, None
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
        ended = {frame.f_code for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR}
        if ended - self._harmless:
            self._doubt = _Doubt(loss, ended)

    def is_over(self, rows: Rows) -> bool:
        return not rows.samples or (self._config.drop_last and len(rows.samples) < self._size)

    def finish(self, rows: Rows) -> Any:
        """A replay from a mark must come past the spare, so those two are renewed together."""
        cursor = self._cursor
        if self._space.rules.format_1 and self._keeps_spare and rows.samples[-1] is not None:
            cursor.keep_spare(rows.indices[-1], copied(rows.samples[-1]))
        due = self._keeps_spare and cursor.spare_is_due(self._size)
        may_mark = cursor.guard is not None and (self._config.batched or not self._keeps_spare)
        if (due or may_mark) and (good := good_rows(rows)):
            marked = cursor.keep_mark()
            if due or (marked and self._keeps_spare):
                cursor.keep_spare(rows.indices[good[0]], copied(rows.samples[good[0]]))
        return rows.samples if self._config.batched else rows.samples[0]

    # A sample that has failed.

    def limits(self, tries: Sequence[Attempt], cause: Cause) -> tuple[bool, bool]:
        cursor, transient = self._cursor, cause in policy.TRANSIENT
        if tries[0].index != cursor.count and cursor.iterator is not None:
            return False, True  # it was found wanting after the stream had gone on
        if cause == "none" or self._diverged:
            return False, True
        if cursor.iterator is None or inspect.isgenerator(cursor.iterator):
            is_last = length_of(self._config.dataset) == cursor.count + 1
            return transient or len(tries) == 1, is_last and cursor.iterator is not None
        may_help = transient or (self._space.rules.rescue and not cursor.careful)
        can_retry = may_help and cursor.can_restart(transient)
        self._be_careful(not transient)  # even without a restart, so that later reads are rescued
        return can_retry, True

    def _be_careful(self, wanted: bool) -> None:
        if wanted and self._space.rules.rescue:
            self._cursor.careful = self._space.reads.fallback = True

    def again(self, tries: Sequence[Attempt], watch: bool) -> Attempt:
        cursor, space, old = self._cursor, self._space, self._cursor.iterator
        old_guard, index = (cursor.guard, cursor.pull), tries[0].index
        self._be_careful(watch)
        samples = self._rows.samples
        samples[:] = map(copied, samples)  # the replay may edit what they hold
        random = space.random.snapshot()
        with fetching(self._guard):
            attempt = recovery.attempt(space, index, lambda: self._restart(index), watch=watch)
        alive = not (old is None or old is self._config.dataset or inspect.isgenerator(old))
        if alive and attempt.error is not None and cursor.iterator is None:
            # The old iterator has outlived its fault, and goes on where the new one cannot.
            cursor.iterator, self._diverged = old, isinstance(attempt.error, Diverged)
            cursor.guard, cursor.pull = old_guard
            space.random.restore(random)
            return tries[-1]
        self._refuse_if_final(attempt.error, tries[0])
        self._error = attempt.error
        return attempt._replace(draws=None, drew=False)

    def _restart(self, failed_at: int) -> Any:
        cursor = self._cursor
        cursor.rewind(self._before)
        if failed_at != cursor.count:  # the fault was in a replay, which has now got through
            return _NOTHING
        self._slots[progress.PHASE] = progress.SAMPLE
        if (sample := cursor.take(cursor.count)) is END:
            cursor.iterator = None
            raise Diverged.at(cursor.count, "its end")
        if sample is None:
            raise ReturnedNone("the stream yielded None")
        if type(sample) is Incident:
            self._hole = sample
            return _NOTHING
        return sample

    def find_out(self, question: policy.Question, tries: Sequence[Attempt]) -> Answer:
        """A replay has compared the samples that it passed, and a stream has no others to try."""
        return "unknown"

    def origin(self, tries: Sequence[Attempt], cause: Cause, message: str, lost: bool) -> Origin:
        return origin_in_stream(tries[-1], message, place(tries[0].index))

    def misfit(self, index: Any, cause: Cause, message: str) -> Origin:
        return Origin(Blame(), message, place(index))

    # Samples from outside the batch.

    def chosen(self, rows: Rows) -> list[tuple[Any, Any]]:
        return []

    def spares(self, rows: Rows) -> Iterator[tuple[Any, Any, bool]]:
        return iter(self._cursor.spare)

    def do_without(self, rows: Rows) -> None:
        """The next samples fill the gap, and as many are repeated at the stream's end."""
        cursor = self._cursor
        if self._is_endless() and (loss := next(filter(None, rows.holes.values()), None)):
            raise Abandoned(replace(loss, obstacle="endless"))
        cursor.owed = 0 if cursor.ended else cursor.owed + len(rows.holes)
        if not cursor.ended:
            rows.holes = {
                row: loss and replace(loss, substitute=(cursor.count,))
                for row, loss in rows.holes.items()
            }

    def others(self, count: int, visit: Callable[[Any, Any], _T]) -> Iterator[_T]:
        return (visit(position, sample) for position, sample, _ in self._cursor.spare)

    def nothing_loads(self, loss: Incident) -> bool:
        return False
