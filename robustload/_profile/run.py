"""One profile, from the target to its `Profile`."""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress

import psutil

from robustload import _fuse, _platform
from robustload._epoch.stats import Slowest
from robustload._profile.bench import Bench, OutOfTime
from robustload._profile.result import Profile
from robustload._profile.search import Search
from robustload._profile.split import Split, split_time
from robustload._profile.target import Settings, Target
from robustload._profile.trial import Trial, run_trial, time_alone
from robustload._scan.listening import captured_log

_SLOW_SECONDS, _SLOW_FACTOR = 0.1, 10
"""A sample is slow if it takes at least so long, and so many times the average."""


def run_profile(target: Target, seconds: float, announce: Callable[[str], None]) -> Profile:
    """`seconds` bounds the measuring, of which compiling a `Compose` is no part."""

    def measure(settings: Settings) -> Trial:
        announce(f"Trying {settings.in_words()}")
        profile.trials.append(run_trial(bench, settings, to_cache=profile.split.batches))
        return profile.trials[-1]

    route = _fuse.prepare(target.loader.dataset) if target.arguments["fuse"] else None
    cores = math.ceil(min(_platform.cores(), _platform.machine().cgroup_cores or math.inf))
    busy_share = psutil.cpu_percent(0.1) / 100
    with tempfile.TemporaryDirectory(prefix="robustload-") as quarantine, captured_log():
        bench = Bench(target, seconds, quarantine)
        announce("Timing the parts of a sample")
        profile = Profile(target, cores, busy_share, route, split_time(bench))
        with suppress(OutOfTime):
            search = Search(profile, measure)
            profile.slow_sample = _slow_sample(bench, profile.split)
            search.run()
            profile.slow_sample = profile.slow_sample or _slow_sample(bench, profile.split)
            profile.is_complete = True
    profile.lost = list(bench.lost.values())
    profile.recovered = [fault for key, fault in bench.recovered.items() if key not in bench.lost]
    return profile


def _slow_sample(bench: Bench, split: Split) -> Slowest | None:
    """A worker's first sample may be slow for its imports, so each suspect is loaded again."""
    least = max(_SLOW_SECONDS, _SLOW_FACTOR * split.total / max(split.samples, 1))
    suspects, bench.slowest = sorted(bench.slowest.values(), key=lambda one: -one.seconds), {}
    for suspect in suspects[:2]:
        if suspect.seconds > least and (again := time_alone(bench, suspect.index)) > least:
            return suspect._replace(seconds=again)
    return None
