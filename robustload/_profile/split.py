"""Split a sample's time into parts: pyinstrument watches one worker, and the dataset is as it was.

The worker starts the profiler in `worker_init_fn`. Its `collate_fn` times the real collation, and
returns the batch's times in place of the batch.
"""

import atexit
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyinstrument import Profiler

from robustload import _platform
from robustload._profile import stacks
from robustload._profile.bench import Bench, OutOfTime, no_batch, samples_in_last
from robustload._profile.stacks import Part
from robustload._profile.target import Settings
from robustload._scan.options import UsageError

_INTERVAL = 0.0005
_LEAST_BATCHES = 3


@dataclass
class Split:
    batches: int = 0
    samples: int = 0
    seconds: defaultdict[Part, float] = field(default_factory=lambda: defaultdict(float))
    """For all the samples, in the order in which the parts were first seen."""
    other_threads: float = 0.0
    """The processor time of the threads that libraries ran beside the loading one."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def share(self, *kinds: stacks.Kind) -> float:
        taken = sum(seconds for part, seconds in self.seconds.items() if part.kind in kinds)
        return taken / self.total if taken else 0.0

    def add(self, batch: "Split", samples: int) -> None:
        self.batches, self.samples = self.batches + 1, self.samples + samples
        self.other_threads += batch.other_threads
        for part, seconds in batch.seconds.items():
            self.seconds[part] += seconds


def split_time(bench: Bench) -> Split:
    """Over one epoch at most. The first batch, which pays for imports, counts only if alone."""
    target, given, first, later = bench.target, bench.target.loader, Split(), Split()
    batches = bench.draw()[: target.batches and max(target.batches, _LEAST_BATCHES)]
    changes = {
        "fuse": False,
        "collate_fn": partial(_measure, given.collate_fn, _functions_of(given.dataset)),
        "worker_init_fn": partial(_start, given.worker_init_fn),
        "device": None,
        "pin_memory": False,
    }
    with suppress(OutOfTime), bench.loader(Settings(1), batches, **changes) as loader:
        for batch in loader:
            if not first.batches:
                end = time.perf_counter() + 1.5 * bench.share
            (later if first.batches else first).add(batch, samples_in_last(loader))
            if bench.is_over or time.perf_counter() > end:
                break
        else:
            if not first.batches:
                raise no_batch(target)
            if target.is_stream:
                target.batches = target.batches or 1 + later.batches
    if not first.batches:
        raise UsageError(
            f"{target.name} gave no batch in the {bench.seconds:g} s allowed. Raise --seconds, "
            "or profile a smaller batch size. `robustload scan` finds samples that hang."
        )
    return later if later.batches else first


def _functions_of(dataset: Any) -> frozenset[str]:
    """The names of the plain functions that a dataset holds as its transforms."""
    held = getattr(dataset, "__dict__", {})
    own = (value for name, value in held.items() if "transform" in name or "augment" in name)
    names = {getattr(getattr(value, "func", value), "__name__", "") for value in own}
    parts = held.get("datasets") if isinstance(held.get("datasets"), list) else ()
    inner = [one for one in (held.get("dataset"), *(parts or ())) if one is not None]
    return frozenset(names.union(*map(_functions_of, inner)))


class _Watch:
    """The profiler and the clocks, from one batch's collation to the next."""

    def __init__(self) -> None:
        self._profiler = Profiler(_INTERVAL, async_mode="disabled")
        self._sleeps = _platform.times_asleep() or 0
        self._own, self._all = time.thread_time(), time.process_time()
        self._profiler.start()

    def stop(self, samples: int, transforms: frozenset[str]) -> Split:
        records = self._profiler.stop().frame_records
        own, in_all = time.thread_time() - self._own, time.process_time() - self._all
        sleeps = (_platform.times_asleep() or 0) - self._sleeps
        seconds = defaultdict[Part, float](float)
        for stack, taken in records:
            if (part := stacks.part_of(tuple(stack), transforms)) is not None:
                seconds[part] += taken
        if both := seconds.pop(stacks.READING_AND_DECODING, 0):
            # A thread that slept for each sample, and not in any other reader, waited for storage.
            waited = sum(seconds.values()) + both - own - seconds[stacks.READING]
            reading = min(max(waited, 0), both) if sleeps >= samples else 0
            seconds[stacks.READING] += reading
            seconds[stacks.DECODING] += both - reading
        return Split(seconds=seconds, other_threads=max(in_all - own, 0))


_watch: _Watch


def _start(own: Callable[[int], None] | None, worker: int) -> None:
    global _watch
    if own is not None:
        own(worker)
    atexit.register(sys.setprofile, None)  # pyinstrument fails while a spawned worker's modules go
    _watch = _Watch()


def _measure(collate: Callable[[Any], Any], transforms: frozenset[str], samples: Any) -> Split:
    global _watch
    split = _watch.stop(len(samples) if isinstance(samples, list) else 1, transforms)
    began = time.perf_counter()
    with suppress(Exception):  # the trials collate as training does, and blame a sample or stop
        collate(samples)
    split.seconds[stacks.COLLATION] = time.perf_counter() - began
    _watch = _Watch()
    return split
