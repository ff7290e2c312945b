"""A worker's watch on its own memory between two batches, and how much memory may be spent.

Measuring takes milliseconds. So the watch follows two counts that are quick to read, and measures
once they have risen by enough to matter, or a long while has passed.
"""

import math
import pickle
from collections import deque
from time import perf_counter
from typing import Any, Literal, NamedTuple

import psutil

from robustload import _platform
from robustload._faults.event import Notice
from robustload._fetch.config import END, WorkerState
from robustload._platform import MemoryRoom
from robustload._transport.outbox import Outbox
from robustload._user import attributes, fingerprint
from robustload._user.boundary import call_user_code
from robustload._workers.protocol import Grown, WorkerConfig

Limit = float | Literal["auto"]

_LEAST_GROWTH = 16 * 2**20
"""Replacing a worker that has grown by less would gain nothing."""
_COPIED_TO_WARN = 32 * 2**20
_LONG_LIST = 10_000
_INTERVAL = 0.005
"""Seconds between two readings of the quick counts."""
_IDLE = 400
_AFTER_NO_GROWTH = 50
"""Both are waits, as multiples of the time that a measurement takes."""
_FIRST_IDLE = 2.0
"""Seconds."""
_NO_GROWTH = 2**20


class Growth(NamedTuple):
    """One measurement of a worker's memory, in bytes."""

    private: int
    at_start: int
    """The private memory after the worker's first batch."""
    copied: int
    """How much of what it inherited by fork has become private since then."""
    step: int
    """What the latest batch added."""
    room: MemoryRoom

    @property
    def grown(self) -> int:
        return self.private - self.at_start


def growth_allowed(growth: Growth, limit: Limit, workers: int) -> int:
    """Bytes that a worker may still take. Under "auto", memory must be short, counting the batches
    under way, and the worker must have grown by enough to matter to what is left."""
    if limit != "auto":
        return max(int(limit) - growth.private, _LEAST_GROWTH - growth.grown)
    room = growth.room
    until_short = (room.free - _reserve(room)) // workers - 2 * growth.step
    matters = max(_LEAST_GROWTH, room.free // (2 * workers) - growth.step)
    return max(until_short, matters - growth.grown)


def _reserve(room: MemoryRoom) -> int:
    """Bytes that should stay free."""
    return min(room.total * 15 // 100, 4 * 2**30)


def is_short(room: MemoryRoom) -> bool:
    return room.free < _reserve(room)


def affordable_spares(room: MemoryRoom, size: int) -> int:
    """How many idle processes of `size` bytes may be started now: a third of what can be spent."""
    return max(room.free - _reserve(room), 0) // (3 * size)


class MemoryWatch:
    def __init__(self, config: WorkerConfig, outbox: Outbox) -> None:
        self._config, self._outbox, self._workers = config, outbox, config.workers or 1
        self.due = math.inf
        """The time of `perf_counter` from which `ends_worker` is worth calling."""
        self._meter: _Meter | None = None
        """Made after the first batch, which is what a worker needs in any case."""
        self._changes: WorkerState | None = None
        self._first_place: int | None = None
        self._lengths: dict[str, int] = {}
        self._warned: set[str] = set()
        self._stream_ended = False

    def begin(self) -> None:
        """In a new epoch, the place that a stream last gave is no longer where it stands."""
        self._changes = None

    def answered(self, status: int, changes: WorkerState | None) -> None:
        self._changes, self._stream_ended = changes, status == END
        if self._meter is None and self._config.max_memory is not None:
            self._meter, self.due = _Meter(self._config.max_memory, self._workers), 0.0
            self._first_place, self._lengths = self._place(), _lengths(self._config.fetch.dataset)

    def ends_worker(self) -> bool:
        """Call this before a batch. True once the main process has been asked for a replacement."""
        meter = self._meter
        assert meter is not None
        growth, self.due = None if self._stream_ended else meter.look(), perf_counter() + _INTERVAL
        if growth is None:
            return False
        too_large = growth_allowed(growth, meter.limit, self._workers) <= 0
        # A stream's own state counts once it has been seen to move. A replay is never sure.
        restorable = not self._config.fetch.stream or self._place() not in (None, self._first_place)
        notice, fault = self._notice(growth, meter.limit, too_large, restorable), None
        if too_large and restorable:
            fault = (
                f"worker {self._config.number} had grown by {_megabytes(growth.grown)} to "
                f"{_megabytes(growth.private)}, and was replaced between two batches"
            )
        if fault or (notice and notice.topic not in self._warned):
            self._warned.add(notice.topic if notice else "")
            self._outbox.send(Grown(notice, fault))
        return fault is not None

    def _notice(
        self, growth: Growth, limit: Limit, too_large: bool, restorable: bool
    ) -> Notice | None:
        then = (
            "A worker is replaced between batches when it passes max_worker_memory or, under "
            '"auto", when memory runs short.'
            if restorable
            else "The worker is not replaced, since its stream could not surely go on from the "
            "same place: give the dataset a state_dict and a load_state_dict for its position."
        )
        longest, items = max(self._lengths.items(), key=lambda pair: pair[1], default=("", 0))
        if (
            growth.copied >= (growth.grown / 2 if too_large else _COPIED_TO_WARN)
            and items >= _LONG_LIST
        ):
            return Notice(
                "memory copied",
                f"a worker has copied {_megabytes(growth.copied)} of the main process's data, and "
                f"{longest} holds {items:,} Python objects: reading an object copies its page into "
                "the worker. The lasting fix is to keep them in a numpy array of numbers or of "
                f"fixed-width strings, a tensor or an Arrow table. {then}",
            )
        if too_large:
            kept = _what_grows(self._config.fetch.dataset, self._lengths, growth.grown)
            fix = "The lasting fix is to find what is kept for each sample, and to bound it."
            return Notice(
                "memory leaked",
                f"a worker has grown by {_megabytes(growth.grown)}{kept}. {fix} {then}",
            )
        if limit != "auto" and growth.at_start > limit:
            return Notice(
                "low memory limit",
                f"max_worker_memory is below the {_megabytes(growth.at_start)} that a worker has "
                "after its first batch, so it cannot be kept. Workers are replaced only as they "
                "grow. The limit is in bytes.",
            )
        return None

    def _place(self) -> int | None:
        """A digest of the state that a stream gave with its last batch."""
        changes = self._changes if self._config.fetch.stream else None
        states = [state for key, state in (changes or {}).items() if key in ("dataset", "iterator")]
        return fingerprint.digest(states) if states else None


def _lengths(dataset: Any) -> dict[str, int]:
    parts = attributes.walk(dataset, "dataset", items=0)
    return {
        path: len(part) for path, part in parts if type(part) in (list, tuple, dict, set, deque)
    }


def _what_grows(dataset: Any, before: dict[str, int], grown: int) -> str:
    """Words for the container whose new items account for the growth, going by its last item."""
    for path, part in attributes.walk(dataset, "dataset", items=0):
        if type(part) in (list, dict, deque) and (gained := len(part) - before.get(path, 0)) > 0:
            last = next(reversed(part.values() if type(part) is dict else part))
            if gained * len(call_user_code(pickle.dumps, last)[0] or b"") >= grown / 4:
                return f", and {path} has gained {gained:,} items in it"
    return ""


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


class _Meter:
    """A measurement takes milliseconds, so quick counts say when one is called for. Under "auto"
    that holds for the first too, and a short epoch goes without any."""

    def __init__(self, limit: Limit, workers: int) -> None:
        self.limit, self._workers, self._process = limit, workers, psutil.Process()
        self._first: _platform.MemoryUse | None = None
        self._private, self._resident = 0, self._process.memory_info().rss
        self._faulted = _platform.faulted_memory()
        """These three are as of the last measurement."""
        self._first_faulted = self._last_faulted = self._faulted
        self._last_resident, self._next_doubling = self._resident, _COPIED_TO_WARN * 5 // 4
        self._allowed = _LEAST_GROWTH // 2 if limit == "auto" else 0
        self._idle_until, self._ignore_faults_until = perf_counter() + _FIRST_IDLE, 0.0

    def look(self) -> Growth | None:
        """A measurement, if one was called for."""
        now, faulted = perf_counter(), _platform.faulted_memory()
        if faulted == self._last_faulted > 0 and self._allowed and now < self._idle_until:
            return None
        resident, self._last_faulted = self._process.memory_info().rss, faulted
        step, self._last_resident = max(resident - self._last_resident, 0), resident
        risen = resident - self._resident
        if now >= self._ignore_faults_until:  # memory that is freed and taken again faults too
            risen = max(risen, faulted - self._faulted)
        doubled = faulted - self._first_faulted >= self._next_doubling
        if max(risen, 0) < self._allowed and now < self._idle_until and not doubled:
            return None

        use, room = _platform.memory_use(), _platform.memory_room()
        if self._first is None:
            self._first = use._replace(private=use.private - max(resident - self._resident, 0))
        if doubled:  # which finds a list that is being copied, however much memory there is
            so_far = faulted - self._first_faulted
            self._next_doubling = max(2 * so_far, _COPIED_TO_WARN * 5 // 4)
        copied = self._first.inherited - use.inherited
        measured = Growth(use.private, self._first.private, copied, step, room)
        cost = perf_counter() - now
        stood_still = use.private - self._private < _NO_GROWTH
        self._ignore_faults_until = now + _AFTER_NO_GROWTH * cost * stood_still
        self._idle_until = now + _IDLE * cost
        self._private, self._resident, self._faulted = use.private, resident, faulted
        allowed = growth_allowed(measured, self.limit, self._workers)
        self._allowed = max(allowed // 2, 2 * _NO_GROWTH)
        return measured
