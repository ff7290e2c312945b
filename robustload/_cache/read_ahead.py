"""Fetch coming files in threads, once the storage has proved slow.

Nothing that happens in these threads is a fault. A file that they do not deliver in time is read
by the sample itself, and that read decides.
"""

import os
import statistics
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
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
        self.is_timed = False
        """Some access has been timed."""
        self.is_slow = False
        self.latency = 0.0
        """Once the storage is slow: the typical wait."""
        self._on_slow, self._score = on_slow, 0.0
        self._waits: deque[float] = deque(maxlen=3)
        self._waited_long = False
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
    started: float | None = None
    done = dropped = False
    content: Content | None = None
    held = 0
    """Its share of the bytes in memory."""

    def __init__(self, path: str) -> None:
        self.path = path


class ReadAhead:
    """One loading thread calls the methods. `is_cached` says that the cache can answer for this
    version of a file without its bytes, and `beat` shows a sign of life."""

    def __init__(self, is_cached: Callable[[str, Stamp], bool], beat: Callable[[], None]) -> None:
        self._is_cached, self._beat = is_cached, beat
        self._jobs: dict[str, _Job] = {}
        self._queue: deque[_Job] = deque()
        self._asked: OrderedDict[str, None] = OrderedDict()
        self._taken: deque[str] = deque()
        self._held = self._threads = self._idle = 0
        self._lock = threading.RLock()
        self._work, self._room, self._done = (threading.Condition(self._lock) for _ in range(3))

    def add(self, paths: Iterable[str]) -> None:
        """Fetch these files, after those that are waiting."""
        jobs = []
        for path in map(os.path.abspath, paths):
            if path not in self._asked:
                self._asked[path] = None
                jobs.append(_Job(path))
        with self._lock:
            self._jobs.update((job.path, job) for job in jobs)
            self._queue += jobs
            self._work.notify(len(jobs))
            wanted = max(min(len(self._queue) - self._idle, _THREADS - self._threads), 0)
            self._threads += wanted
        for _ in range(wanted):
            with suppress(RuntimeError):  # no more threads can be had
                threading.Thread(target=self._serve, name="robustload-ahead", daemon=True).start()
        while len(self._asked) > max(_REMEMBERED, 4 * len(jobs)):
            self.drop([self._asked.popitem(last=False)[0]])

    def drop(self, paths: Iterable[str]) -> None:
        """These files' turn has passed."""
        with self._lock:
            for path in map(os.path.abspath, paths):
                if (job := self._jobs.pop(path, None)) is not None:
                    self._held -= job.held
                    job.dropped, job.content, job.held = True, None, 0
            self._room.notify_all()

    def clear(self) -> None:
        self.drop(list(self._jobs))
        self._asked.clear()

    def take(self, path: str, stamp: Stamp, latency: float) -> Content | None:
        """The file as of `stamp`, if a thread has that or soon will. `latency` is a usual wait."""
        if not self._jobs or (job := self._jobs.get(path := os.path.abspath(path))) is None:
            return None
        with self._lock:
            while job.started is not None and not job.done:
                if (left := job.started + max(1.0, 4 * latency) - monotonic()) <= 0:
                    break
                self._beat()
                self._done.wait(min(left, 0.05))
            content = job.content
        if content is None or content.stamp is None or not content.stamp.vouches_for(stamp):
            self.drop([path])
            return None
        self._taken.append(path)
        if len(self._taken) > 4:  # a sample may read its files twice
            self.drop([self._taken.popleft()])
        return content

    def _serve(self) -> None:
        while (job := self._next_job()) is not None:
            content = None
            with suppress(Exception):
                content = self._fetch(job)
            with self._lock:
                job.content, job.done = None if job.dropped else content, True
                self._done.notify()

    def _next_job(self) -> _Job | None:
        """`None` tells an idle thread to end."""
        with self._lock:
            while True:
                while self._queue:
                    if not (job := self._queue.popleft()).dropped:
                        job.started = monotonic()
                        return job
                self._idle += 1
                woken = self._work.wait(_IDLE_SECONDS)
                self._idle -= 1
                if not (woken or self._queue):
                    self._threads -= 1
                    return None

    def _fetch(self, job: _Job) -> Content | None:
        if (stamp := stamp_of(job.path)) is None or stamp.size > LARGEST_FETCHED:
            return None
        if self._is_cached(job.path, stamp):
            return None
        with self._lock:
            while self._held + stamp.size > _MOST_BYTES and not job.dropped:
                job.started = None  # the sample must not wait for this
                self._room.wait()
            if job.dropped:
                return None
            job.started, job.held = monotonic(), stamp.size
            self._held += stamp.size
        return read_content(job.path, stamp)
