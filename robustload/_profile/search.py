"""Which settings are tried, and which are kept. One thing changes at a time, as in a hill climb."""

from collections.abc import Callable
from functools import cache
from typing import Any

from robustload._profile.result import Profile
from robustload._profile.split import Split
from robustload._profile.target import Settings
from robustload._profile.trial import Trial

_GAIN = 1.1
"""A change must make an epoch this many times as fast. Less may be chance."""
_WORKERS_A_CORE = 8
_LONG_START = 0.25
"""Seconds. A shorter start is not worth what persistent workers change."""


class Search:
    """It starts by measuring the given settings, and keeps `profile.best` at the choice so far."""

    def __init__(self, profile: Profile, measure: Callable[[Settings], Trial]) -> None:
        self._profile, self._measure = profile, cache(measure)
        self._best = profile.best = self._measure(profile.target.settings)

    def run(self) -> None:
        profile, target = self._profile, self._profile.target
        given, most = target.settings.num_workers, _WORKERS_A_CORE * profile.cores
        most = 1 if target.may_repeat else min(most, target.batches or most)
        usual = min(profile.cores, most)
        if _starts_slowly(self._best):
            self._try(persistent_workers=True)
        # Workers also load during the step, which shows in the figures only if the step is known.
        gain = 1 / _GAIN if not given and target.step is None else _GAIN
        is_kept = self._try(gain, num_workers=usual)
        if _starts_slowly(profile.trials[-1]):
            self._try(_GAIN if is_kept else gain, num_workers=usual, persistent_workers=True)
        if runs_threads(profile.split):
            self._try(num_workers=max(usual, self._best.settings.num_workers), one_thread=True)
        if reads_files(profile.split):
            self._try(cache=True)
        while profile.cores <= (workers := self._best.settings.num_workers) < most:
            if not self._try(num_workers=min(2 * workers, most)):
                break
        self._use_fewer_workers(given)

    def _try(self, gain: float = _GAIN, **changes: Any) -> bool:
        """Whether these changes to the best settings have been kept."""
        return not self._best.keeps_up and self._keep_within(self._best.epoch / gain, **changes)

    def _keep_within(self, seconds: float, **changes: Any) -> bool:
        trial = self._measure(self._best.settings._replace(**changes))
        if trial.epoch < seconds:
            self._best = self._profile.best = trial
        return trial.epoch < seconds

    def _use_fewer_workers(self, given: int) -> None:
        """Each takes memory, and a core from the training. The user's own count stays if it can."""
        fastest, is_kept = self._best.epoch, True
        while is_kept and (workers := self._best.settings.num_workers) > 1:
            fastest = min(fastest, self._best.epoch)
            fewer = given if workers // 2 < given < workers else workers // 2
            if workers == given:
                is_kept = self._try(num_workers=fewer)
            else:
                is_kept = self._keep_within((1 + _GAIN) / 2 * fastest, num_workers=fewer)


def _starts_slowly(trial: Trial) -> bool:
    return trial.start_up > max(_LONG_START, (_GAIN - 1) * trial.epoch)


def runs_threads(split: Split) -> bool:
    return split.other_threads > 0.05 * split.total


def reads_files(split: Split) -> bool:
    return split.share("reading", "decoding") > _GAIN - 1
