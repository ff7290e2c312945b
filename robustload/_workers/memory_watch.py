"""A worker's watch on its own memory, between two batches.

Measuring takes milliseconds. So the watch follows two counts that are quick to read, and measures
once they have risen by enough to matter, or a long while has passed.
"""

import os
from time import perf_counter

import psutil

from robustload import _platform
from robustload._faults import policy
from robustload._fetch import fingerprint
from robustload._fetch.config import END, WorkerState
from robustload._workers import growth
from robustload._workers.outbox import Outbox
from robustload._workers.protocol import Grown, WorkerConfig

_INTERVAL = 0.005
"""Seconds between two readings of the quick counts."""
_IDLE = 400
_AFTER_NO_GROWTH = 50
"""Both are waits, as multiples of the time that a measurement takes."""
_NO_GROWTH = 2**20


class MemoryWatch:
    def __init__(self, config: WorkerConfig, outbox: Outbox) -> None:
        self._config, self._outbox, self._workers = config, outbox, config.workers or 1
        self._meter: _Meter | None = None
        """Made after the first batch, which is what a worker needs in any case."""
        self._changes: WorkerState | None = None
        self._first_place: int | None = None
        self._warned: set[policy.Warn] = set()
        self._stream_ended = False

    def begin(self) -> None:
        """In a new epoch, the place that a stream last gave is no longer where it stands."""
        self._changes = None

    def answered(self, status: int, changes: WorkerState | None) -> None:
        self._changes, self._stream_ended = changes, status == END
        if self._meter is None and self._config.max_memory is not None:
            self._meter = _Meter(self._config.max_memory, self._workers)
            self._first_place = self._place()

    def ends_worker(self) -> bool:
        """Call this before a batch. True once the main process has been asked for a replacement."""
        meter = self._meter
        if meter is None or perf_counter() < meter.due or self._stream_ended:
            return False
        if (measured := meter.look()) is None:
            return False
        # A stream's own state counts once it has been seen to move. A replay is never sure.
        restorable = not self._config.fetch.stream or self._place() not in (None, self._first_place)
        decision = policy.after_growth(measured, meter.limit, self._workers, restorable=restorable)
        if decision is None or decision in self._warned:
            return False
        self._outbox.send(Grown(decision, measured, restorable, growth.sizes(self._config.fetch)))
        if isinstance(decision, policy.Warn):
            self._warned.add(decision)
        return isinstance(decision, policy.Replace)

    def _place(self) -> int | None:
        """A digest of the state that a stream gave with its last batch."""
        changes = self._changes if self._config.fetch.stream else None
        states = [state for key, state in (changes or {}).items() if key in ("dataset", "iterator")]
        return fingerprint.digest(states) if states else None


class _Meter:
    """Call `look` only once `due` has passed."""

    def __init__(self, limit: policy.MemoryLimit, workers: int) -> None:
        self.due = 0.0
        """A time of `perf_counter`."""
        self.limit, self._workers, self._process = limit, workers, psutil.Process()
        self._first: _platform.MemoryUse | None = None
        self._private = self._resident = self._faulted = 0
        """At the last measurement."""
        self._last_resident = self._first_faulted = self._next_doubling = self._allowed = 0
        self._idle_until = self._ignore_faults_until = 0.0

    def look(self) -> policy.Growth | None:
        """A measurement, if one was called for."""
        now, resident = perf_counter(), self._process.memory_info().rss
        faulted, self.due = _platform.faulted_memory(), now + _INTERVAL
        step, self._last_resident = max(resident - self._last_resident, 0), resident
        risen = resident - self._resident
        if now >= self._ignore_faults_until:  # memory that is freed and taken again faults too
            risen = max(risen, faulted - self._faulted)
        doubled = faulted - self._first_faulted >= self._next_doubling
        if risen < self._allowed and now < self._idle_until and not doubled:
            return None

        use, room = _platform.memory_use(os.getpid()), _platform.memory_room()
        if self._first is None:
            self._first, self._first_faulted, step = use, faulted, 0
        if doubled:  # which finds a list that is being copied, however much memory there is
            so_far = faulted - self._first_faulted
            self._next_doubling = max(2 * so_far, policy.COPIED_TO_WARN * 5 // 4)
        copied = self._first.inherited - use.inherited
        measured = policy.Growth(use.private, self._first.private, copied, step, room)
        cost = perf_counter() - now
        stood_still = use.private - self._private < _NO_GROWTH
        self._ignore_faults_until = now + _AFTER_NO_GROWTH * cost * stood_still
        self._idle_until = now + _IDLE * cost
        self._private, self._resident, self._faulted = use.private, resident, faulted
        allowed = policy.growth_allowed(measured, self.limit, self._workers)
        self._allowed = max(allowed // 2, 2 * _NO_GROWTH)
        return measured
