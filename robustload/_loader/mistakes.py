"""Two mistakes in a program that torch passes over in silence. Each gets one warning."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler

from robustload import _torch
from robustload._faults.log import FaultLog
from robustload._fetch.config import END, BatchResult
from robustload._sampling import samplers

_DISTINCT_SAMPLES = 4
"""Streams count as the same once they agree in this many different samples, and differ in none."""
_MOST_BATCHES = 32
"""Batches for each worker after which the comparison of streams is given up."""

_SET_EPOCH = (
    "set_epoch has never been called on this loader's DistributedSampler, so every epoch has the "
    "same order, and each rank the same samples. Call sampler.set_epoch(epoch) before each epoch, "
    "or pass shuffle=False to the sampler if the order does not matter."
)
_EVERY_WORKER = (
    "all {count} workers read the same samples from {name}, so each sample comes {count} times in "
    "an epoch. In __iter__, take only this worker's share: with info = "
    "torch.utils.data.get_worker_info(), itertools.islice(samples, info.id, None, "
    "info.num_workers). Or pass num_workers=1."
)
_EVERY_RANK = (
    "all {count} ranks read the same samples from {name}. Unless that is meant, as in tensor "
    "parallelism, give each rank its share: itertools.islice(samples, rank, None, world_size) in "
    "__iter__, split_dataset_by_node for Hugging Face, or nodesplitter= for WebDataset."
)


_never_set: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
"""Samplers whose `set_epoch` has not been called since their loader was made, each with its seed:
some programs change that in place of the epoch."""


@cache
def _listen_to_set_epoch() -> None:
    """A call with 0 leaves no trace on the sampler, so torch's method is wrapped, for good."""
    original = DistributedSampler.set_epoch

    @wraps(original)
    def set_epoch(self: Any, epoch: int) -> None:
        if _is_stock(self):
            _never_set.pop(self, None)
        original(self, epoch)

    DistributedSampler.set_epoch = set_epoch  # type: ignore[method-assign]


def _is_stock(sampler: Any) -> bool:
    """A subclass that has its own of these methods may shuffle in a way of its own."""
    return isinstance(sampler, DistributedSampler) and all(
        getattr(type(sampler), name) is getattr(DistributedSampler, name)
        for name in ("__iter__", "set_epoch", "__hash__")
    )


def watch_set_epoch(loader: Any) -> None:
    """Call this when a loader is made."""
    if _is_stock(sampler := samplers.sampler_of(loader)):
        _listen_to_set_epoch()
        _never_set[sampler] = sampler.seed


def check_set_epoch(loader: Any, delivered: int, log: FaultLog) -> None:
    """Call this when an epoch starts. `delivered` counts the batches of the epoch before, of which
    a single one was most likely a look at the data."""
    sampler = samplers.sampler_of(loader)
    watched = delivered > 1 and _is_stock(sampler) and sampler in _never_set
    if watched and sampler.shuffle and (sampler.epoch, sampler.seed) == (0, _never_set[sampler]):
        log.warn("set_epoch", _SET_EPOCH)


class RepeatedStream:
    """Compares the digests that a stream's first batches carry, among workers and among ranks."""

    def __init__(self, loader: Any, log: FaultLog) -> None:
        self._name, self._log, workers = type(loader.dataset).__qualname__, log, loader.num_workers
        self._digests: list[dict[int, int]] = [{} for _ in range(workers or 1)]
        self._ended: set[int] = set()
        self._batches = 0
        self._workers_compared, self._ranks_compared = workers < 2, _torch.ranks()[0] < 2

    def take(self, worker: int, result: BatchResult) -> bool:
        """Returns whether further results are wanted."""
        self._batches += 1
        self._digests[worker] |= (result.changes or {}).get("digests", {})
        if result.status == END:
            self._ended.add(worker)
        if not self._workers_compared:
            self._compare_workers()
        if not self._ranks_compared and _varied_enough(self._digests[0], 0 in self._ended):
            self._ranks_compared = True
            self._compare_ranks()
        done = self._workers_compared and self._ranks_compared
        return not done and self._batches < _MOST_BATCHES * len(self._digests)

    def _compare_workers(self) -> None:
        first, *others = self._digests
        shared = {at: one for at, one in first.items() if all(at in other for other in others)}
        if any(other[at] != one for at, one in shared.items() for other in others):
            self._workers_compared = True
        elif _varied_enough(shared, len(self._ended) == len(self._digests)):
            self._workers_compared = True
            message = _EVERY_WORKER.format(count=len(self._digests), name=self._name)
            self._log.warn("workers repeat", message)

    def _compare_ranks(self) -> None:
        """Each rank leaves a key in the job's store, and the last to come finds them all. No rank
        waits for another, so one that never loads this stream holds nobody up."""
        ranks, rank = _torch.ranks()
        checksum = zlib.crc32(repr(sorted(self._digests[0].items())).encode())
        keys = [f"robustload/stream/{checksum}/{number}" for number in range(ranks)]
        with suppress(RuntimeError):  # the store ends with the rank that serves it
            store = _torch.job_store()
            store.set(keys[rank], "1")
            if store.check(keys):
                self._log.warn("ranks repeat", _EVERY_RANK.format(count=ranks, name=self._name))


def _varied_enough(digests: Mapping[int, int], ended: bool) -> bool:
    """Whether the digests vary enough to identify a stream. Two suffice for one that has ended."""
    return len(set(digests.values())) >= (2 if ended else _DISTINCT_SAMPLES)
