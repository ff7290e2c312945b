"""A fetcher's side of `cache=`: turn the cache on for each batch, and name the coming files."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from robustload import _cache, _rescue
from robustload._cache import CacheUse, batches_ahead
from robustload._cache.opening import Cache, open_cache
from robustload._cache.reads import CachedReads
from robustload._fetch import dataset_info
from robustload._fetch.workspace import NO_PATCHES, Workspace

# Imported now, since no import should run inside the patched `open`.
from robustload._rescue import cached_pillow, cached_readers  # noqa: F401

__all__ = ["BatchCache", "open_cache"]

_NO_PATHS = (
    "the dataset does not name its files, so cache= cannot read them ahead. That matters only on "
    "slow storage. To turn it on, give the dataset a method sample_path(index) that returns the "
    "sample's file, or a tuple of its files."
)


class BatchCache:
    """Reading ahead goes on when the storage proves slow. It also goes on after a batch that read
    no file in a way that can be timed: the system's own cache is then all that can be filled."""

    def __init__(self, workspace: Workspace, cache: Cache, in_worker: bool) -> None:
        self._workspace = workspace
        self._reads = CachedReads(cache, self._turn_on, workspace.progress.beat)
        self._patches: AbstractContextManager[None] = _rescue.caching()
        if in_worker:  # for good, which spares each batch the patching
            self._patches.__enter__()
            self._patches = NO_PATCHES
        self._batch: list[Any] = []
        self._coming: deque[Any] = deque()
        self._queued: Sequence[Any] = ()
        self._paths: list[str] = []
        """Of the batch in hand, while reading ahead is on."""
        self._is_on = self._has_asked = self._names_files = False

    def begin_epoch(self) -> None:
        self._reads.begin_epoch()
        self._coming.clear()
        self._is_on = False

    def expect(self, foreseen: Iterable[Any], queued: Sequence[Any] = ()) -> None:
        """Before a batch, the indices of later ones: those that are newly foreseen, and all that
        are waiting for this fetcher."""
        self._coming += foreseen
        self._queued = queued

    @contextmanager
    def loading(self, indices: Any) -> Iterator[None]:
        """The cache is on in this thread, for the batch of these indices."""
        reads, outer = self._reads, _cache.current.reads
        self._begin_batch(indices)
        reads.begin_batch()
        try:
            with self._patches:
                _cache.current.reads = reads
                yield
        finally:
            _cache.current.reads = outer
            if self._paths:
                reads.ahead.drop(self._paths)
            self._batch, self._paths = [], []
        if not reads.speed.is_timed:
            self._turn_on()

    def take_use(self) -> CacheUse:
        """What the cache has done since the last call."""
        wants_paths = self._reads.speed.is_slow and self._has_asked and not self._names_files
        return self._reads.take_use()._replace(wants_paths=wants_paths)

    def _begin_batch(self, indices: Any) -> None:
        config = self._workspace.config
        self._batch = [] if config.stream else config.members(indices)
        if self._batch and not self._has_asked:
            self._has_asked, self._names_files = True, bool(self._paths_of(self._batch[:1]))
            if not self._names_files:
                self._workspace.warn("sample_path", _NO_PATHS)
        if self._is_on:
            self._read_ahead()
        for _ in range(len(self._coming) - batches_ahead(len(self._batch))):
            self._coming.popleft()

    def _turn_on(self) -> None:
        if self._names_files and not self._is_on:
            self._is_on = True
            self._read_ahead()

    def _read_ahead(self) -> None:
        self._paths = self._paths_of(self._batch)
        self._reads.ahead.add(self._paths)
        later, self._queued = [*self._queued, *self._coming], ()
        self._coming.clear()
        for indices in later:
            self._reads.ahead.add(self._paths_of(self._workspace.config.members(indices)))

    def _paths_of(self, indices: Sequence[Any]) -> list[str]:
        """This runs the user's code, which must not move the samples' random numbers."""
        dataset = self._workspace.config.dataset
        with self._workspace.aside():
            return [path for index in indices for path in dataset_info.paths_read(dataset, index)]
