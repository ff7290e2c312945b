"""Keeps the totals of this process's loaders, and stores them where they are wanted.

They are wanted by `robustload run`, and in the quarantine directory of a job with several ranks.
Loaders of one name, as when a program makes one for each validation, share their totals.
"""

import multiprocessing.util
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from robustload import _platform
from robustload._cache import CacheUse
from robustload._epoch.stats import EpochClock
from robustload._faults.log import EpochLog
from robustload._faults.totals import RankRecord, Totals
from robustload._loader import active
from robustload._sampling import order, samplers
from robustload._user.dataset_info import length_of

_PROMPT_WRITES = 100
_SECONDS_APART = 5.0
"""After the prompt writes, a file is written no more often than this, and at the process's end."""


def name_of(loader: Any, made_at: str) -> str:
    """One line may make the loaders of several splits, so the dataset is part of the name."""
    kind = type(loader.dataset).__name__
    if isinstance(loader.dataset, IterableDataset):
        return f"{made_at} ({kind}, a stream)"
    size = "" if (length := length_of(loader.dataset)) is None else f" of {length:,}"
    return f"{made_at} ({kind}{size}{', shuffled' * ('shuffled' in order.order_of(loader))})"


class _Ledger:
    """The totals that go into one file."""

    def __init__(self, file: Path, ranks: int, rank: int) -> None:
        self.loaders: dict[str, Totals] = {}
        self._file, self._ranks, self._rank = file, ranks, rank
        self._changes, self._due, self._stored = 0, 0.0, True
        multiprocessing.util.Finalize(None, self._write, exitpriority=5)  # after the iterators

    def changed(self) -> None:
        self._changes, self._stored = self._changes + 1, False
        if self._changes <= _PROMPT_WRITES or time.monotonic() > self._due:
            self._write()

    def _write(self) -> None:
        if self._stored:
            return
        self._due, self._stored = time.monotonic() + _SECONDS_APART, True
        with suppress(OSError):  # these are only figures, and faults have their own warning
            RankRecord(dict(self.loaders), self._rank, self._ranks).write(self._file)


_ledger_for = cache(_Ledger)
_platform.after_each_fork(_ledger_for.cache_clear)


def follow(loader: Any, name: str, clock: EpochClock, log: EpochLog) -> None:
    """Have an epoch that is starting added to its loader's totals, as it goes."""
    ranks, rank = samplers.ranks(samplers.sampler_of(loader))
    folders = filter(None, (one._totals_folder for one in active.installations))
    files = [folder / f"{os.getpid()}-{rank}.json" for folder in folders]
    if ranks > 1 and (directory := log.log.directory) is not None:
        files.append(directory / "ranks" / f"{RankRecord({}, rank, ranks).job}-{rank}.json")
    ledgers, added = [_ledger_for(file, ranks, rank) for file in files], Totals()

    def update(clock: EpochClock) -> None:
        nonlocal added
        if (now := _totals_of(clock, log)) == added:
            return
        more = Totals(**{key: value - vars(added)[key] for key, value in vars(now).items()})
        added = now
        for ledger in ledgers:
            ledger.loaders[name] = Totals.sum_of([ledger.loaders.get(name, Totals()), more])
            ledger.changed()

    if ledgers:
        clock.listener = update


def _totals_of(clock: EpochClock, log: EpochLog) -> Totals:
    used, use = max(clock.samples - log.stood_in, 0), clock.cache or CacheUse()
    times = clock.seconds, clock.waited, clock.start
    return Totals(1, used, log.unused, *times, use.hits, use.misses, use.not_kept)
