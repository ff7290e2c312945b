"""Which settings are tried, and which are kept. One thing changes at a time, as in a hill climb."""

from collections.abc import Callable
from typing import Any

from robustload._faults.totals import KEEPS_UP
from robustload._profile.split import Split
from robustload._profile.target import Settings
from robustload._profile.trial import Training, Trial

_GAIN = 1.1
"""A change must make an epoch this many times as fast. Less may be chance."""
_WORKERS_A_CORE = 8
_LONG_START = 0.25
"""Seconds. A shorter start is not worth what persistent workers change."""


class Search:
    """`best` is the choice so far, so the search may be broken off at any trial."""

    def __init__(
        self, measure: Callable[[Settings], Trial], given: Trial, training: Training
    ) -> None:
        self._measure, self._training = measure, training
        self.given = self.best = given
        self.trials = {given.settings: given}

    @property
    def keeps_up(self) -> bool:
        share = self._training.wait_share(self.best)
        return share is not None and share < KEEPS_UP

    def run(self, split: Split, cores: int, most_workers: int | None) -> None:
        """`most_workers` is a limit that the dataset sets."""
        most = min(_WORKERS_A_CORE * cores, most_workers or _WORKERS_A_CORE * cores)
        usual = min(cores, most)
        if self._starts_slowly(self.best):
            self._try(persistent_workers=True)
        # Workers also load during the step, which shows in the figures only if the step is known.
        unseen_gain = not self.given.settings.num_workers and self._training.step is None
        gain = 1 / _GAIN if unseen_gain else _GAIN
        is_kept = self._try(gain, num_workers=usual)
        if (latest := [*self.trials.values()][-1]) is not self.given and self._starts_slowly(
            latest
        ):
            self._try(_GAIN if is_kept else gain, num_workers=usual, persistent_workers=True)
        if runs_threads(split):
            self._try(num_workers=max(usual, self.best.settings.num_workers), one_thread=True)
        if reads_files(split):
            self._try(cache=True)
        while cores <= (workers := self.best.settings.num_workers) < most:
            if not self._try(num_workers=min(2 * workers, most)):
                break
        self._use_fewer_workers()

    def _try(self, gain: float = _GAIN, **changes: Any) -> bool:
        """Whether these changes to the best settings have been kept."""
        if self.keeps_up:
            return False
        trial = self._trial(self.best.settings._replace(**changes))
        if is_better := gain * self._training.epoch(trial) < self._training.epoch(self.best):
            self.best = trial
        return is_better

    def _use_fewer_workers(self) -> None:
        """Each takes memory, and a core from the training. The user's own count stays if it can."""
        given, fastest = self.given.settings.num_workers, self._training.epoch(self.best)
        while (workers := self.best.settings.num_workers) > 1:
            if workers == given:
                if not self._try(num_workers=workers // 2):
                    return
                fastest = self._training.epoch(self.best)
                continue
            fewer = given if workers // 2 < given < workers else workers // 2
            trial = self._trial(self.best.settings._replace(num_workers=fewer))
            if self._training.epoch(trial) > (1 + _GAIN) / 2 * fastest:
                return
            self.best = trial

    def _trial(self, settings: Settings) -> Trial:
        if settings not in self.trials:
            self.trials[settings] = self._measure(settings)
        return self.trials[settings]

    def _starts_slowly(self, trial: Trial) -> bool:
        return trial.start_up > max(_LONG_START, (_GAIN - 1) * self._training.epoch(trial))


def runs_threads(split: Split) -> bool:
    return split.other_threads > 0.05 * split.total


def reads_files(split: Split) -> bool:
    return split.share("reading", "decoding") > _GAIN - 1
