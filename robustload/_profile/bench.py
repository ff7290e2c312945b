"""Loaders over the target for one measurement each. All share a deadline and a list of faults."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

from robustload._epoch.epoch import TimedOut
from robustload._epoch.stats import Slowest
from robustload._faults import classify
from robustload._faults.event import key_of
from robustload._faults.types import Fault
from robustload._loader.dataloader import DataLoader
from robustload._loader.keeper import keeper_of
from robustload._profile.target import Settings, Target, limit_threads
from robustload._scan.options import UsageError
from robustload._scan.stored import user_line

_SHARES = 15
"""A measurement aims at this part of the whole time."""
_MOST_SAMPLES, _MOST_BATCHES = 200_000, 10_000
"""In one measurement."""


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
        self._suspects: dict[Hashable, Slowest] = {}
        self._deadline = perf_counter() + seconds
        self._deadly: set[Hashable] = set()
        self._sampled = self._epochs()

    def draw(self) -> list[Any]:
        """The sampler's next batches, as many as a measurement may want. A stream has none.

        Each measurement gets others, lest the system's cache of files favour the later ones.
        """
        if self.target.is_stream:
            return []
        drawn, samples, end = list[Any](), 0, perf_counter() + self.share / 10
        while samples < _MOST_SAMPLES and len(drawn) < _MOST_BATCHES:
            drawn.append(next(self._sampled))
            samples += len(self.members(drawn[-1]))
            if perf_counter() > end and (len(drawn) >= 200 or perf_counter() > end + self.share):
                break
        return self._without_deadly(drawn) if self._deadly else drawn

    @contextmanager
    def loader(
        self, settings: Settings, batches: list[Any], **changes: Any
    ) -> Iterator[DataLoader[Any]]:
        """The target's loader under `settings`, over `batches`. Without workers it loads in one
        child process. What is raised in the block becomes `OutOfTime` or a `UsageError`."""
        if (patience := self._deadline - perf_counter() - self.share) <= 0:
            raise OutOfTime
        try:
            arguments = self._arguments(settings, batches) | changes
            loader = DataLoader(self.target.loader.dataset, timeout=patience, **arguments)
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
            raise self._stopped(error) from None

    def take_suspects(self) -> list[Slowest]:
        """The slowest sample of each measurement since the last call, if it had no fault."""
        faulty, suspects = self.lost.keys() | self.recovered.keys(), self._suspects
        self._suspects = {}
        sound = (found for key, found in suspects.items() if key not in faulty)
        return sorted(sound, key=lambda found: -found.seconds)

    def members(self, batch: Any) -> list[Any]:
        return [batch] if self.target.loader.batch_sampler is None else batch

    @property
    def is_over(self) -> bool:
        return perf_counter() > self._deadline - self.share

    def _arguments(self, settings: Settings, batches: list[Any]) -> dict[str, Any]:
        given, options, workers = self.target.loader, self.target.options, settings.num_workers
        if self.target.is_stream:
            sampling = {"batch_size": given.batch_size, "drop_last": given.drop_last}
        elif given.batch_sampler is None:
            sampling = {"batch_size": None, "sampler": batches}
        else:
            sampling = {"batch_sampler": batches}
        kept = ("retries", "rescue", "labels", "device", "check_finite", "cache_bytes")
        return {
            **sampling,
            **{name: getattr(options, name) for name in kept},
            "num_workers": workers,
            "persistent_workers": settings.persistent_workers,
            "cache": settings.cache,
            "collate_fn": given.collate_fn,
            "worker_init_fn": partial(start_worker, given.worker_init_fn, settings.one_thread),
            "pin_memory": given.pin_memory,
            "in_order": given.in_order,
            "prefetch_factor": given.prefetch_factor if workers else None,
            "multiprocessing_context": given.multiprocessing_context if workers else None,
            "isolate": True,
            "on_error": "skip",
            "max_bad": None,
            "sample_timeout": min(options.sample_timeout or self.seconds, self.seconds / 8),
            "quarantine_dir": self._quarantine,
            "on_fault": self._note_fault,
        }

    def _epochs(self) -> Iterator[Any]:
        given, name = self.target.loader, self.target.factory.target
        while True:
            is_empty = True
            try:
                for batch in given.sampler if given.batch_sampler is None else given.batch_sampler:
                    is_empty = False
                    yield batch if given.batch_sampler is None else list(batch)
            except Exception as error:
                raise UsageError(f"{name}'s sampler fails: {classify.describe(error)}") from None
            if is_empty:
                raise no_batch(self.target)

    def _without_deadly(self, batches: list[Any]) -> list[Any]:
        """A sample that has crashed or hung would use up the time of every measurement."""
        if self.target.loader.batch_sampler is None:
            return [index for index in batches if key_of(index) not in self._deadly]
        kept = ([one for one in batch if key_of(one) not in self._deadly] for batch in batches)
        return list(filter(None, kept))

    def _note_fault(self, fault: Fault) -> None:
        key = key_of(fault.index)
        (self.lost if fault.action == "skipped" else self.recovered).setdefault(key, fault)
        if fault.kind in ("crash", "hang"):
            self._deadly.add(key)

    def _note_slowest(self, loader: DataLoader[Any]) -> None:
        if not self.target.is_stream and loader.stats and (found := loader.stats.slowest):
            self._suspects.setdefault(key_of(found.index), found)

    def _stopped(self, error: Exception) -> UsageError:
        """In one line: of the worker's traceback, only the user's own line is kept."""
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        context, caught, trace = text.partition("Caught ")
        if caught and context == f"{type(error).__name__}: ":
            context = trace.strip().splitlines()[-1]
        problem = " ".join(context.replace("robustload: ", "").split())
        if line := user_line(text):
            problem += f" (at {line})"
        return UsageError(f"{self.target.factory.target} does not load: {problem}")


def no_batch(target: Target) -> UsageError:
    return UsageError(
        f"{target.factory.target} gives no batch: it is empty, or drop_last drops all there is."
    )


def start_worker(own: Callable[[int], None] | None, one_thread: bool, worker: int) -> None:
    if own is not None:
        own(worker)
    if one_thread:
        limit_threads()


def samples_in_last(loader: DataLoader[Any]) -> int:
    """A sampler may give a list of indices to a dataset that makes the batch itself."""
    indices = loader.last_batch.indices if loader.last_batch else ()
    is_nested = loader.batch_sampler is None and indices and isinstance(indices[0], list)
    return len(indices[0] if is_nested else indices)
