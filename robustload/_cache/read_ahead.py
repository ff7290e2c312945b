"""Fetch coming files in threads, once the storage has proved slow.

Nothing that happens in these threads is a fault. A file that they do not deliver in time is read
by the sample itself, and that read decides.
"""

import math
import os
import statistics
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, perf_counter
from typing import Any, TypeVar

from robustload import _platform
from robustload._cache.files import Content, Stamp, read_content, stamp_of

_T = TypeVar("_T")

_THREADS = 32
_IDLE_SECONDS = 1.0
LARGEST_FETCHED, _MOST_BYTES = 2**25, 2**27
_REMEMBERED = 4096
"""A file among so many of the latest is not fetched again: it is one that samples share."""

_QUICK, _LONG = 0.0003, 0.002
"""Seconds. An access below the first had no wait, and one above the second left the machine."""
_DECAY, _SLOW_SCORE = 0.9, 0.004
_DOUBTS = 3


class StorageSpeed:
    """Times the loading thread's own accesses to files. Three long waits close together, or a
    steady wait of about a millisecond for each file, make the storage slow and call `on_slow`.

    On quick storage, threads would cost more than they save.
    """

    def __init__(self, on_slow: Callable[[], None]) -> None:
        self._on_slow = on_slow
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.is_timed = False
        """Some access has been timed."""
        self.is_slow = False
        self.latency = 0.0
        """Once the storage is slow: the typical wait."""
        self._score, self._waited_long = 0.0, False
        self._waits: deque[float] = deque(maxlen=3)
        self.begin_batch()

    def begin_batch(self) -> None:
        self._doubts, self._asleep = _DOUBTS, _platform.times_asleep()

    def is_in_doubt(self) -> bool:
        """Whether an open is worth timing: each is on slow storage, and else a few in a batch."""
        self._doubts -= 1
        return self.is_slow or self._doubts >= 0

    def timed(self, access: Callable[..., _T], /, *args: Any) -> _T:
        self.is_timed = True
        began = perf_counter()
        result = access(*args)
        seconds = perf_counter() - began
        self._score *= _DECAY
        if seconds > _QUICK and not self.is_slow and self._has_slept():
            self._doubts = _DOUBTS
            self._score += min(seconds, _LONG)
            self._waits.append(seconds)
            self._waited_long |= seconds > _LONG
            if self._score > _SLOW_SCORE:
                self.is_slow, self.latency = True, statistics.median(self._waits)
                self._on_slow()
        return result

    def _has_slept(self) -> bool:
        """On a busy machine an access is also slow when the thread is put off its core."""
        before, self._asleep = self._asleep, _platform.times_asleep()
        return before is None or before != self._asleep

    def take_was_far(self) -> bool:
        """Whether the file that was just read came from another machine, as far as it seems."""
        far, self._waited_long = self._waited_long, False
        return self.latency > _LONG if self.is_slow else far


class _Job:
    started = -math.inf
    """When its thread began to fetch it. Nobody waits for a job before that."""
    is_dropped = False
    content: Content | None = None
    held = 0
    """Its share of the bytes in memory."""

    def __init__(self, path: str) -> None:
        self.path, self.done = path, threading.Event()


class ReadAhead:
    """One loading thread calls the methods. `is_cached` says that the cache can answer for this
    version of a file without its bytes, and `beat` shows a sign of life."""

    def __init__(self, is_cached: Callable[[str, Stamp], bool], beat: Callable[[], None]) -> None:
        self._is_cached, self._beat = is_cached, beat
        self._jobs: OrderedDict[str, _Job] = OrderedDict()
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._taken: deque[str] = deque()
        self._threads: list[threading.Thread] = []
        self._held, self._room = 0, threading.Condition()

    def add(self, paths: Iterable[str]) -> None:
        """Fetch these files, after those that are waiting."""
        new = dict.fromkeys(path for path in map(os.path.abspath, paths) if path not in self._jobs)
        for path in new:
            self._jobs[path] = _Job(path)
            self._queue.put(self._jobs[path])
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(min(len(new), _THREADS - len(self._threads))):
            self._threads += [threading.Thread(None, self._serve, "robustload-ahead", daemon=True)]
            with suppress(RuntimeError):  # no more threads can be had
                self._threads[-1].start()
        while len(self._jobs) > max(_REMEMBERED, 4 * len(new)):
            self.drop([next(iter(self._jobs))])
            self._jobs.popitem(last=False)

    def drop(self, paths: Iterable[str]) -> None:
        """These files' turn has passed."""
        with self._room:
            for job in filter(None, map(self._jobs.get, map(os.path.abspath, paths))):
                self._held -= job.held
                job.is_dropped, job.content, job.held = True, None, 0
            self._room.notify_all()

    def clear(self) -> None:
        self.drop(self._jobs)
        self._jobs.clear()

    def take(self, path: str, stamp: Stamp, latency: float) -> Content | None:
        """The file as of `stamp`, if a thread has that or soon will. `latency` is a usual wait."""
        job = self._jobs.get(os.path.abspath(path)) if self._jobs else None
        if job is None or job.is_dropped:
            return None
        while monotonic() < job.started + max(1.0, 4 * latency) and not job.done.wait(0.05):
            self._beat()
        content = job.content
        if content is None or content.stamp is None or not content.stamp.vouches_for(stamp):
            self.drop([path])
            return None
        self._taken.append(job.path)
        if len(self._taken) > 4:  # a sample may read its files twice
            self.drop([self._taken.popleft()])
        return content

    def _serve(self) -> None:
        with suppress(Empty):
            while job := self._queue.get(timeout=_IDLE_SECONDS):
                with suppress(Exception):
                    self._fetch(job)
                job.done.set()

    def _fetch(self, job: _Job) -> None:
        job.started = monotonic()
        stamp = None if job.is_dropped else stamp_of(job.path)
        if stamp is None or stamp.size > LARGEST_FETCHED or self._is_cached(job.path, stamp):
            return
        with self._room:
            while self._held + stamp.size > _MOST_BYTES and not job.is_dropped:
                job.started = -math.inf  # the sample must not wait for this
                self._room.wait()
            if job.is_dropped:
                return
            job.started, job.held = monotonic(), stamp.size
            self._held += stamp.size
        content = read_content(job.path, stamp)
        with self._room:
            job.content = None if job.is_dropped else content
