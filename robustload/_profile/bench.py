"""Loaders over the target for one measurement each. All share a deadline and a list of faults."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import threadpoolctl

from robustload import _torch
from robustload._epoch.epoch import TimedOut
from robustload._epoch.stats import Slowest
from robustload._faults import classify
from robustload._faults.event import key_of
from robustload._faults.types import Fault
from robustload._loader.dataloader import DataLoader
from robustload._loader.keeper import keeper_of
from robustload._profile.target import Settings, Target
from robustload._scan.options import UsageError
from robustload._scan.stored import user_line

_SHARES = 20
"""A measurement aims at this part of the whole time."""
_MOST_SAMPLES, _MOST_BATCHES = 200_000, 10_000
"""In one measurement."""
_UNSAMPLED: dict[str, Any] = {"batch_size": 1, "sampler": None, "drop_last": False}


class OutOfTime(Exception):
    """The deadline leaves no room for a measurement."""


class Bench:
    """`quarantine` is a temporary directory, so that the user's own gets no record."""

    def __init__(self, target: Target, seconds: float, quarantine: str) -> None:
        self.target, self.seconds, self._quarantine = target, seconds, quarantine
        self.share = seconds / _SHARES
        self.lost: dict[Hashable, Fault] = {}
        self.recovered: dict[Hashable, Fault] = {}
        """Samples that loaded after a retry, a rescue or a repair."""
        self.slowest: dict[Hashable, Slowest] = {}
        """The slowest sample of each measurement, if it had no fault."""
        self._deadline = perf_counter() + seconds - self.share
        self._deadly: set[Hashable] = set()
        self._is_batched = target.loader.batch_sampler is not None
        self._sampled = self._epochs()

    @property
    def is_over(self) -> bool:
        return perf_counter() > self._deadline

    def members(self, batch: Any) -> list[Any]:
        return list(batch) if self._is_batched else [batch]

    def draw(self) -> list[Any]:
        """The sampler's next batches, as many as a measurement may want. A stream has none.

        Each measurement gets others, lest the system's cache of files favour the later ones.
        """
        drawn, samples, began = list[Any](), 0, perf_counter()
        while not self.target.is_stream and samples < _MOST_SAMPLES and len(drawn) < _MOST_BATCHES:
            drawn.append(next(self._sampled))
            samples += len(self.members(drawn[-1]))
            if perf_counter() - began > (self.share if len(drawn) < 200 else self.share / 10):
                break
        return drawn

    @contextmanager
    def loader(self, settings: Settings, batches: list[Any], **changes: Any) -> Iterator[Any]:
        """The target's loader under `settings`, over `batches`. Without workers it loads in one
        child process. What is raised in the block becomes `OutOfTime` or a `UsageError`."""
        if (patience := self._deadline - perf_counter()) <= 0:
            raise OutOfTime
        try:
            loader = DataLoader(**self._arguments(settings, batches, patience) | changes)
            try:
                yield loader
                self._note_slowest(loader)
            finally:
                if (epoch := keeper_of(loader).epoch) is not None:
                    epoch.close()
                keeper_of(loader).starter.close()
        except TimedOut:
            raise OutOfTime from None
        except (OutOfTime, UsageError):
            raise
        except Exception as error:
            raise UsageError(f"{self.target.name} does not load: {_in_one_line(error)}") from None

    def _arguments(self, settings: Settings, batches: list[Any], patience: float) -> dict[str, Any]:
        given = self.target.arguments
        if self.target.is_stream:
            sampling = {}
        elif self._is_batched:
            sampling = _UNSAMPLED | {"batch_sampler": batches}
        else:
            sampling = {"sampler": batches}
        return {
            **given,
            **sampling,
            "num_workers": settings.num_workers,
            "persistent_workers": settings.persistent_workers,
            "cache": settings.cache,
            "worker_init_fn": partial(_start_worker, given["worker_init_fn"], settings.one_thread),
            "timeout": patience,
            "isolate": True,
            "on_error": "skip",
            "max_bad": None,
            "sample_timeout": min(given["sample_timeout"] or self.seconds, self.seconds / 8),
            "quarantine_dir": self._quarantine,
            "on_fault": self._note_fault,
        }

    def _epochs(self) -> Iterator[Any]:
        """Without the samples that have crashed or hung, which would use up every measurement."""
        is_empty = False
        while not is_empty:
            is_empty = True
            try:
                for batch in _torch.index_sampler(self.target.loader):
                    kept = [one for one in self.members(batch) if key_of(one) not in self._deadly]
                    if kept:
                        is_empty = False
                        yield kept if self._is_batched else batch
            except Exception as error:
                problem = f"{self.target.name}'s sampler fails: {classify.describe(error)}"
                raise UsageError(problem) from None
        raise no_batch(self.target)

    def _note_fault(self, fault: Fault) -> None:
        key = key_of(fault.index)
        (self.lost if fault.action == "skipped" else self.recovered).setdefault(key, fault)
        if fault.kind in ("crash", "hang"):
            self._deadly.add(key)

    def _note_slowest(self, loader: DataLoader[Any]) -> None:
        found = None if self.target.is_stream or not loader.stats else loader.stats.slowest
        if found and (key := key_of(found.index)) not in self.lost | self.recovered:
            self.slowest.setdefault(key, found)


def _in_one_line(error: Exception) -> str:
    """Of a worker's traceback, only the user's own line is kept."""
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    context, caught, trace = text.partition("Caught ")
    if caught and context == f"{type(error).__name__}: ":
        context = trace.strip().splitlines()[-1]
    problem = " ".join(context.replace("robustload: ", "").split())
    return f"{problem} (at {line})" if (line := user_line(text)) else problem


def no_batch(target: Target) -> UsageError:
    return UsageError(
        f"{target.name} gives no batch: it is empty, or drop_last drops all there is."
    )


def _start_worker(own: Callable[[int], None] | None, one_thread: bool, worker: int) -> None:
    """torch limits only its own threads in a worker. `code.py` prints these same calls."""
    if own is not None:
        own(worker)
    if one_thread:
        threadpoolctl.threadpool_limits(1)
    if one_thread and "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(1)


def samples_in_last(loader: DataLoader[Any]) -> int:
    """A sampler may give a list of indices to a dataset that makes the batch itself."""
    indices = loader.last_batch.indices if loader.last_batch else ()
    is_nested = loader.batch_sampler is None and indices and isinstance(indices[0], list)
    return len(indices[0] if is_nested else indices)
