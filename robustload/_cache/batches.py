"""A fetcher's side of `cache=`: what it calls around each batch, so that files are read ahead.

A fetcher calls `begin_epoch`, and `expect` whenever it learns of later batches. Between
`begin_batch` and `end_batch` it loads with `reads` as its context's `cache`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from robustload._cache import CacheUse, batches_ahead
from robustload._cache.opening import Cache
from robustload._cache.reads import CachedReads

_NO_PATHS = (
    "the storage is slow, and the dataset does not name its files, so cache= cannot read them "
    "ahead. To turn that on, give the dataset a method sample_path(index) that returns the "
    "sample's file, or a tuple of its files."
)

Indices = Sequence[Any]
"""Of the samples of one batch. A stream's batch has none."""


class BatchCache:
    """Reading ahead goes on when the storage proves slow. It also goes on after a batch that read
    no file in a way that can be timed: the system's own cache is then all that can be filled.

    `paths_of(index)` gives a sample's files, or none, and must not move the samples' random
    numbers: it may be called in mid-sample. `beat()` shows a sign of life during a wait, and
    `warn(topic, message)` warns once for each topic.
    """

    def __init__(
        self,
        cache: Cache,
        paths_of: Callable[[Any], Iterable[str]],
        beat: Callable[[], None],
        warn: Callable[[str, str], None],
    ) -> None:
        self.reads = CachedReads(cache, self._turn_on, beat)
        self._speed, self._ahead = self.reads.files.speed, self.reads.files.ahead
        self._paths_of, self._warn = paths_of, warn
        self._batch: Indices = ()
        self._coming: deque[Indices] = deque()
        self._queued: Iterable[Indices] = ()
        self._paths: list[str] = []
        """Of the batch in hand, while reading ahead is on."""
        self._is_on = False
        self._names_files: bool | None = None

    def begin_epoch(self) -> None:
        self.reads.entries.refusals = 0
        self._speed.begin_epoch()
        self._ahead.clear()
        self._coming.clear()
        self._is_on = False

    def expect(self, foreseen: Iterable[Indices], queued: Iterable[Indices] = ()) -> None:
        """Later batches: those that are newly foreseen, and all that wait for this fetcher."""
        self._coming += foreseen
        self._queued = queued

    def begin_batch(self, indices: Indices) -> None:
        self._batch = indices
        if len(indices) and self._names_files is None:
            self._names_files = bool(self._files(indices[:1]))
        if self._is_on:
            self._read_ahead()
        for _ in range(len(self._coming) - batches_ahead(len(indices))):
            self._coming.popleft()
        self.reads.files.begin_batch()

    def end_batch(self) -> CacheUse:
        """What the cache has done since the last call."""
        self._ahead.drop(self._paths)
        self._batch, self._paths = (), []
        if not self._speed.is_timed:
            self._turn_on()
        if wants_paths := self._speed.is_slow and self._names_files is False:
            self._warn("sample_path", _NO_PATHS)
        use = CacheUse(**self.reads.counts, wants_paths=wants_paths)
        self.reads.counts.clear()
        return use

    def _turn_on(self) -> None:
        if self._names_files and not self._is_on:
            self._is_on = True
            self._read_ahead()

    def _read_ahead(self) -> None:
        self._paths = self._files(self._batch)
        self._ahead.add(self._paths)
        later, self._queued = [*self._queued, *self._coming], ()
        self._coming.clear()
        for indices in later:
            self._ahead.add(self._files(indices))

    def _files(self, indices: Indices) -> list[str]:
        return [path for index in indices for path in self._paths_of(index)]
