"""One profile, from the target's name to its `Profile`."""

import math
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil

from robustload import _fuse, _platform
from robustload._epoch.stats import Slowest
from robustload._loader.keeper import keeper_of
from robustload._profile.bench import Bench, OutOfTime
from robustload._profile.result import Profile
from robustload._profile.search import Search
from robustload._profile.split import Split, split_time
from robustload._profile.target import Settings, Target
from robustload._profile.trial import Training, Trial, run_trial, time_alone
from robustload._scan.listening import captured_log
from robustload._scan.options import UsageError

_SLOW_SECONDS, _SLOW_FACTOR = 0.1, 10
"""A sample is slow if it takes at least so long, and so many times the average."""


def run_profile(
    name: str,
    *,
    seconds: float,
    step: float | None,
    batch_size: int | None,
    announce: Callable[[str], None],
) -> Profile:
    """`seconds` bounds the measuring, which starts once the factory has returned."""
    _platform.crash_quietly()
    with (
        _without_bytecode(),
        warnings.catch_warnings(),
        tempfile.TemporaryDirectory(prefix="robustload-") as quarantine,
    ):
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
        target = Target.open(name, batch_size)
        route = None
        if keeper_of(target.loader).options(target.loader).fuse:
            route = _fuse.prepare(target.loader.dataset)  # compiling is no part of the measuring
        busy_share = psutil.cpu_percent(0.1) / 100
        with captured_log():
            profile = _measure(Bench(target, seconds, quarantine), step, busy_share, announce)
        return replace(profile, fuse=route)


def _measure(
    bench: Bench, step: float | None, busy_share: float, announce: Callable[[str], None]
) -> Profile:
    def measure(settings: Settings) -> Trial:
        announce(f"Trying {', '.join(settings.changes_from(None))}")
        return run_trial(bench, settings)

    target, cores = bench.target, _usable_cores()
    announce("Timing the parts of a sample")
    try:
        split = split_time(bench)
    except OutOfTime:
        raise UsageError(
            f"{target.factory.target} gave no batch in the {bench.seconds:g} s allowed. Raise "
            "--seconds, or profile a smaller batch size. `robustload scan` finds samples that hang."
        ) from None
    training = Training(target.batches or split.batches, step)
    # A stream that does not split itself gives every sample once for each worker.
    may_repeat = target.is_stream and target.settings.num_workers < 2
    search, slow_sample, is_complete = None, None, False
    with suppress(OutOfTime):
        search = Search(measure, measure(target.settings), training)
        slow_sample = _slow_sample(bench, split)
        search.run(split, cores, most_workers=1 if may_repeat else training.batches)
        slow_sample, is_complete = slow_sample or _slow_sample(bench, split), True
    return Profile(
        target=target,
        training=training,
        cores=cores,
        busy_share=busy_share,
        split=split,
        trials=list(search.trials.values()) if search else [],
        best=search.best if search else None,
        keeps_up=search is not None and search.keeps_up,
        slow_sample=slow_sample,
        lost=list(bench.lost.values()),
        recovered=[fault for key, fault in bench.recovered.items() if key not in bench.lost],
        is_complete=is_complete,
    )


def _slow_sample(bench: Bench, split: Split) -> Slowest | None:
    """A worker's first sample may be slow for its imports, so each suspect is loaded again."""
    least = max(_SLOW_SECONDS, _SLOW_FACTOR * split.total / max(split.samples, 1))
    for suspect in bench.take_suspects()[:2]:
        if suspect.seconds > least and (again := time_alone(bench, suspect.index)) > least:
            return suspect._replace(seconds=again)
    return None


def _usable_cores() -> int:
    quota = _platform.machine().cgroup_cores
    return min(_platform.cores(), math.ceil(quota)) if quota else _platform.cores()


@contextmanager
def _without_bytecode() -> Iterator[None]:
    """Importing the user's modules must leave no `__pycache__`, here or in a spawned worker."""
    variable, before = "PYTHONDONTWRITEBYTECODE", sys.dont_write_bytecode
    was_set, sys.dont_write_bytecode = variable in os.environ, True
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        if not was_set:
            del os.environ[variable]
