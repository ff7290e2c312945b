"""Measure a loader under one choice of settings, and estimate an epoch from that."""

import math
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

from robustload._faults.event import key_of
from robustload._faults.totals import KEEPS_UP
from robustload._loader.keeper import keeper_of
from robustload._profile.bench import Bench, OutOfTime, no_batch, samples_in_last
from robustload._profile.target import Settings
from robustload._user.dataset_info import length_of

_LONG_EPOCH = 1000
"""Batches, where an epoch's length is unknown."""


class Trial(NamedTuple):
    settings: Settings
    samples_per_second: float
    first_batch: float
    """Seconds until an epoch's first batch."""
    start_up: float
    """The part of `first_batch` that is not the loading of a batch."""
    epoch: float
    """The estimated seconds, with the training steps."""
    wait_share: float | None
    """`None` where the step is unknown."""
    cache_bytes: int | None
    """What the whole dataset would need, judged by the samples that were loaded."""
    cached_share: float
    """Of those bytes, what the cache has room for."""

    @property
    def keeps_up(self) -> bool:
        return self.wait_share is not None and self.wait_share < KEEPS_UP


class _Pass(NamedTuple):
    first_batch: float
    pace: float
    """Seconds from one batch to the next, after the start."""
    batch_size: float


def run_trial(bench: Bench, settings: Settings, to_cache: int) -> Trial:
    """A cache or persistent workers show their worth from the second epoch on, so they get two.
    A cache is filled with about `to_cache` batches, which are then loaded again and again."""
    target, batches, workers = bench.target, bench.draw(), settings.num_workers
    needed, cached_share, misses, most = None, 1.0, 0.0, None
    with bench.loader(settings, batches) as loader:
        if settings.cache:
            wanted, few = len(batches), max(to_cache, 2 * workers)
            del batches[few:]
            most = few if target.is_stream else None
            misses = _one_pass(bench, loader, math.inf, most).pace
            needed, cached_share = _cache_size(bench, loader, batches)
            batches[:] = islice(cycle(batches[:]), wanted)
        elif settings.persistent_workers:
            _one_pass(bench, loader, math.inf, workers)
        first_batch, pace, batch_size = _one_pass(bench, loader, bench.share, most)
    if isinstance(target.arguments["cache"], bool | None):  # a directory has more room than memory
        pace += (1 - cached_share) * max(misses - pace, 0)
    count, step = target.batches or _LONG_EPOCH, target.step or 0
    if workers:  # they load during the step
        epoch = first_batch + max(max(count - workers, 0) * pace + step, count * step)
    else:
        epoch = count * (pace + step)
    start_up = max(first_batch - workers * pace, 0) if workers else 0
    rate, wait_share = batch_size / pace, 1 - count * step / epoch if step else None
    return Trial(settings, rate, first_batch, start_up, epoch, wait_share, needed, cached_share)


def time_alone(bench: Bench, index: Any) -> float:
    """The seconds that one sample takes, without collation, in a process that has had it before."""
    batch = index if bench.target.loader.batch_sampler is None else [index]
    plain = {"prefetch_factor": 1, "collate_fn": id, "device": None, "pin_memory": False}
    with bench.loader(Settings(num_workers=1), [batch] * 2, **plain) as loader:
        moments = [perf_counter() for _ in loader]
    return moments[-1] - moments[0] if moments else 0.0


def _cache_size(bench: Bench, loader: Any, batches: list[Any]) -> tuple[int | None, float]:
    """A trial's `cache_bytes` and `cached_share`."""
    cache, length, use = keeper_of(loader).cache, length_of(loader.dataset), loader.stats._cache
    loaded = {key_of(index) for batch in batches for index in bench.members(batch)}
    is_full = use is not None and use.not_kept  # then the measured rate has its misses already
    if cache is None or not length or not loaded or is_full:
        return None, 1
    needed = round(cache.store.size() * length / len(loaded))
    return needed, min(cache.store.limit / max(needed, 1), 1)


def _one_pass(bench: Bench, loader: Any, seconds: float, most: int | None) -> _Pass:
    """Take up to `most` batches, for about so many seconds. They come in rounds, one from each
    worker, and the first round holds the start."""
    began, workers = perf_counter(), max(loader.num_workers, 1)
    is_reused, batches = loader._iterator is not None, iter(loader)
    if is_reused:  # the workers had first to finish what the last pass left behind
        began = perf_counter()
    moments, samples = [0.0], 0
    for count, _ in enumerate(islice(batches, most), 1):
        moments.append(perf_counter() - began)
        samples += samples_in_last(loader)
        if bench.is_over and count < workers:
            raise OutOfTime
        ends_a_round = count > workers and count % workers == 0
        if bench.is_over or (ends_a_round and moments[-1] - moments[1] > seconds):
            break
    if not (count := len(moments) - 1):
        raise no_batch(bench.target)
    start, end = (workers, count - count % workers) if count >= 2 * workers else (0, count)
    return _Pass(moments[1], (moments[end] - moments[start]) / (end - start), samples / count)
