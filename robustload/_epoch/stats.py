"""Where an epoch's time went."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, get_args

from robustload import _platform
from robustload._cache import CacheUse
from robustload._faults.event import sample_name
from robustload._faults.totals import KEEPS_UP
from robustload._faults.types import Action
from robustload._user import dataset_info

_SECONDS_TO_REPORT = 10.0
_PROFILE = "`robustload profile` shows where a sample's time goes."


class Slowest(NamedTuple):
    seconds: float
    index: Any
    path: str | None


@dataclass(frozen=True)
class EpochStats:
    """One epoch's figures so far. `str` gives a verdict, with one piece of advice.

    `wait_share` is the share of the epoch's `seconds` that the loop spent waiting for batches,
    and `start_seconds` the part of that wait before the first batch. `worker_memory` has the
    most bytes that each worker has had resident. `cache_hits` counts the image reads that the cache
    answered, and `cache_misses` those that had to be decoded; both are 0 without `cache=`.
    `faults` counts the epoch's by action, and `fuse` says how its transforms have run. `slowest` is
    the sample that took longest to load, and `workers` is the number of workers.
    """

    epoch: int
    samples: int
    seconds: float
    wait_share: float
    start_seconds: float
    samples_per_second: float
    slowest: Slowest | None
    workers: int
    worker_memory: tuple[int, ...]
    cache_hits: int = 0
    cache_misses: int = 0
    _cache: CacheUse | None = field(default=None, repr=False)
    """`None` without `cache=`."""
    faults: Mapping[str, int] = field(default_factory=dict)
    fuse: str | None = None

    def as_dict(self) -> dict[str, float]:
        """Flat numbers, under the same keys every time, for TensorBoard, W&B or MLflow."""
        names = ("epoch", "samples", "seconds", "samples_per_second", "wait_share", "start_seconds")
        return {
            **{name: getattr(self, name) for name in (*names, "cache_hits", "cache_misses")},
            **{action: self.faults.get(action, 0) for action in get_args(Action)},
            "slowest_seconds": self.slowest.seconds if self.slowest else 0.0,
            "worker_memory": max(self.worker_memory, default=0),
        }

    def __str__(self) -> str:
        figures = (
            f"Epoch {self.epoch}: {self.samples_per_second:,.0f} samples a second, and the loop "
            f"waited for batches {self.wait_share:.0%} of the time."
        )
        if self.wait_share < KEEPS_UP:
            return f"{figures} The loader is not the bottleneck: look at the model's step."
        return f"{figures} The loader is the bottleneck: {self._advice()}"

    def _advice(self) -> str:
        waited, slowest, cores = self.wait_share * self.seconds, self.slowest, _platform.cores()
        if slowest is not None and slowest.seconds > waited / 2 and self.samples > 4:
            name = sample_name(slowest.index, slowest.path)
            return f"{name} alone took {slowest.seconds:.2g} s. Make it smaller, or leave it out."
        if self.workers and self.start_seconds > waited / 2:
            return (
                f"the first batch took {self.start_seconds:.2g} s. Keep the workers between epochs "
                "with DataLoader(persistent_workers=True)."
            )
        if (cache := self._cache) is not None and cache.wants_paths:
            return (
                "the storage is slow, and the dataset does not name its files. Give it a method "
                "sample_path(index), which turns reading ahead on."
            )
        if self.workers < cores:
            return f"there are {cores} cores, so try DataLoader(num_workers={cores})."
        return self._advice_on_the_cache() or f"every core has a worker. {_PROFILE}"

    def _advice_on_the_cache(self) -> str | None:
        cache, path = self._cache, self.slowest and self.slowest.path
        if cache is None and not path:
            return (
                "every core has a worker. If the samples are images, DataLoader(cache=True) "
                f"decodes each only once. Otherwise {_PROFILE}"
            )
        if cache is None:
            from robustload._images.sniff import EXTENSIONS

            if str(path).lower().endswith(EXTENSIONS):
                return "every epoch decodes every image again. Try DataLoader(cache=True)."
        elif cache.not_kept > (cache.hits + cache.misses) / 10:
            return (
                f"the cache is full, and had no room for {cache.not_kept:,} images. Raise "
                "cache_bytes, or give cache= a directory on a disk with room."
            )
        elif cache.misses > cache.hits and not self.epoch:
            return "the cache is filling, so look again in the next epoch."
        return None


class EpochClock:
    """The running totals behind `EpochStats`."""

    def __init__(self) -> None:
        self._began = self.latest = perf_counter()
        self.waited = self.start = 0.0
        self.samples = 0
        self.slowest: tuple[float, Any] | None = None
        self.cache: CacheUse | None = None
        self._fuse: str | None = None
        self.listener: Callable[[EpochClock], None] | None = None
        """Is called at the start, every few seconds, and at the end."""
        self._due = 0.0

    @property
    def seconds(self) -> float:
        return self.latest - self._began

    def leave_out(self, seconds: float) -> None:
        """So long was spent on work that is neither the loader's nor the program's."""
        self._began, self.latest = self._began + seconds, self.latest + seconds

    def report(self) -> None:
        self._due = self.latest + _SECONDS_TO_REPORT
        if self.listener is not None:
            self.listener(self)

    def count(self, use: CacheUse | None, fuse: str | None) -> None:
        self.cache = self.cache.plus(use) if self.cache and use else self.cache or use
        self._fuse = fuse or self._fuse

    def waited_since(self, moment: float) -> None:
        self.latest = perf_counter()
        self.waited += self.latest - moment
        if not self.start and self.samples:
            self.start = self.waited
        if self.latest > self._due:
            self.report()

    def started(self) -> None:
        self.waited_since(self._began)

    def stats(
        self,
        epoch: int,
        dataset: Any,
        workers: int,
        memory: tuple[int, ...],
        faults: Mapping[str, int],
    ) -> EpochStats:
        seconds, slowest = self.seconds, None
        if self.slowest is not None:
            slowest = Slowest(*self.slowest, dataset_info.path_of(dataset, self.slowest[1]))
        return EpochStats(
            epoch=epoch,
            samples=self.samples,
            seconds=seconds,
            wait_share=self.waited / seconds if seconds else 0.0,
            start_seconds=self.start,
            samples_per_second=self.samples / seconds if seconds else 0.0,
            slowest=slowest,
            workers=workers,
            worker_memory=memory,
            cache_hits=self.cache.hits if self.cache else 0,
            cache_misses=self.cache.misses if self.cache else 0,
            _cache=self.cache,
            faults=dict(faults),
            fuse=self._fuse,
        )
