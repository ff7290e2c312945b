"""Measure a loader under one choice of settings, and estimate an epoch from that."""

import math
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from statistics import fmean, stdev
from time import perf_counter
from typing import Any, NamedTuple

from robustload._faults.event import key_of
from robustload._loader.dataloader import DataLoader
from robustload._loader.keeper import keeper_of
from robustload._profile.bench import Bench, OutOfTime, no_batch, samples_in_last
from robustload._profile.target import Settings
from robustload._user.dataset_info import length_of

_PRECISION = 0.03
"""A pass may end early once its rate has this standard error."""
_LEAST_ROUNDS = 5
_LONG_EPOCH = 1000
"""Batches, where an epoch's length is unknown."""


class CacheSize(NamedTuple):
    """In bytes. `needed` is for the whole dataset, judged by the samples that were loaded."""

    needed: float
    room: float


@dataclass(frozen=True)
class Trial:
    settings: Settings
    first_batch: float
    """Seconds until an epoch's first batch."""
    pace: float
    """Seconds from one batch to the next, after the start."""
    samples_per_second: float
    cache_size: CacheSize | None = None

    @property
    def start_up(self) -> float:
        """The part of `first_batch` that is not the loading of a batch."""
        workers = self.settings.num_workers
        return max(self.first_batch - workers * self.pace, 0) if workers else 0.0


class Training(NamedTuple):
    """The loop that takes the batches. `step` is its seconds for each, where the user says."""

    batches: int | None
    step: float | None

    def epoch(self, trial: Trial) -> float:
        """Seconds. Workers load during the step; without any, the loop does both in turn."""
        batches, step = self.batches or _LONG_EPOCH, self.step or 0
        if not (workers := trial.settings.num_workers):
            return batches * (trial.pace + step)
        loading = max(batches - workers, 0) * trial.pace + step
        return trial.first_batch + max(loading, batches * step)

    def wait_share(self, trial: Trial) -> float | None:
        if self.step is None:
            return None
        return 1 - (self.batches or _LONG_EPOCH) * self.step / self.epoch(trial)


class _Arrival(NamedTuple):
    seconds: float
    samples: int
    """So far."""


def run_trial(bench: Bench, settings: Settings) -> Trial:
    """A cache or persistent workers show their worth from the second epoch on, so they get two."""
    batches, workers = bench.draw(), max(settings.num_workers, 1)
    most, size, cold_pace = None, None, 0.0
    with bench.loader(settings, batches) as loader:
        if settings.cache:
            wanted = len(batches)
            filled, cold_pace = _fill_cache(bench, loader, batches)
            size = _cache_size(bench, loader, batches)
            batches[:] = islice(cycle(batches[:]), wanted)
            most = filled if bench.target.is_stream else None
        elif settings.persistent_workers:
            _one_pass(bench, loader, workers)
        arrivals = _one_pass(bench, loader, most)
    # Batches come in rounds, one from each worker. The first round holds the start.
    rounds = len(arrivals) // workers
    start, end, count = _Arrival(0, 0), arrivals[-1], len(arrivals)
    if rounds > 1:
        start, end = arrivals[workers - 1], arrivals[rounds * workers - 1]
        count = (rounds - 1) * workers
    pace = (end.seconds - start.seconds) / count
    if size is not None and size.needed > size.room and bench.target.caches_in_memory:
        pace += (1 - size.room / size.needed) * max(cold_pace - pace, 0)
    rate = (end.samples - start.samples) / count / pace
    return Trial(settings, arrivals[0].seconds, pace, rate, size)


def time_alone(bench: Bench, index: Any) -> float:
    """The seconds that one sample takes, without collation, in a process that has had it before."""
    batch = index if bench.target.loader.batch_sampler is None else [index]
    plain = {"prefetch_factor": 1, "collate_fn": id, "device": None, "pin_memory": False}
    with bench.loader(Settings(num_workers=1), [batch] * 2, **plain) as loader:
        moments = [perf_counter() for _ in loader]
    return moments[-1] - moments[0] if moments else 0.0


def _fill_cache(bench: Bench, loader: DataLoader[Any], batches: list[Any]) -> tuple[int, float]:
    """Load for a while, and cut `batches` to those that were loaded. Gives their number, and the
    seconds that each took."""
    del batches[bench.target.batches or len(batches) :]
    began, ahead, count = perf_counter(), loader.num_workers * (loader.prefetch_factor or 0), 0
    for count, _ in enumerate(loader, 1):
        if bench.is_over:
            raise OutOfTime
        if perf_counter() - began > bench.share / 2:
            del batches[count + ahead :]
            if bench.target.is_stream and count >= 2 * loader.num_workers:
                break
    return count, (perf_counter() - began) / max(count, 1)


def _cache_size(bench: Bench, loader: DataLoader[Any], batches: list[Any]) -> CacheSize | None:
    cache, length = keeper_of(loader).cache, length_of(loader.dataset)
    loaded = {key_of(index) for batch in batches for index in bench.members(batch)}
    if cache is None or not length or not loaded:
        return None
    if loader.stats is not None and loader.stats._cache and loader.stats._cache.not_kept:
        return None  # the cache is full already, so the measured rate has its misses
    return CacheSize(cache.store.size() * length / len(loaded), cache.store.limit)


def _one_pass(bench: Bench, loader: DataLoader[Any], most: int | None) -> list[_Arrival]:
    """Take up to `most` batches, until the time is up or the rate is known well enough."""
    began, workers = perf_counter(), max(loader.num_workers, 1)
    is_reused, batches = loader._iterator is not None, iter(loader)
    if is_reused:  # the workers had first to finish what the last pass left behind
        began = perf_counter()
    arrivals, samples, next_look = list[_Arrival](), 0, bench.share / 4
    for _ in islice(batches, most):
        samples += samples_in_last(loader)
        arrivals.append(_Arrival(perf_counter() - began, samples))
        if bench.is_over and len(arrivals) < workers:
            raise OutOfTime
        if bench.is_over:
            break
        if len(arrivals) % workers or len(arrivals) < 2 * workers:
            continue
        if (steady := arrivals[-1].seconds - arrivals[0].seconds) > bench.share:
            break
        if steady > next_look:
            next_look = steady + bench.share / 8
            if _is_precise([arrival.seconds for arrival in arrivals[workers - 1 :: workers]]):
                break
    if not arrivals:
        raise no_batch(bench.target)
    return arrivals


def _is_precise(moments: list[float]) -> bool:
    rounds = [later - earlier for earlier, later in pairwise(moments)]
    if len(rounds) < _LEAST_ROUNDS:
        return False
    return stdev(rounds) / math.sqrt(len(rounds)) < _PRECISION * fmean(rounds)
