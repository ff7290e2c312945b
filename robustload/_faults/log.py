"""Where every fault ends, in the main process: it is counted, named and recorded here."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

from robustload._faults import advice
from robustload._faults.budget import EpochBudget, one_line, without_frames
from robustload._faults.crash_report import WorkerExit
from robustload._faults.event import Event, FaultEvent, Mended, Notice, key_of
from robustload._faults.known import KnownFaults
from robustload._faults.quarantine import Quarantine
from robustload._faults.records import Records
from robustload._faults.types import Fault

_log = logging.getLogger("robustload")
_KEPT_FAULTS = 10_000
_LINES_PER_ACTION = 10
_RAISES_TO_WARN = 20
_RETRIES_TO_WARN = 5
"""Fewer suffice at an epoch's end where retries hid them, since nothing else would show."""


class FaultLog:
    """The faults of a loader's whole life, and what they have taught it."""

    def __init__(self, quarantine_dir: str | os.PathLike[str] | None) -> None:
        self.known = KnownFaults()
        self.records = Records(quarantine_dir, self.known)
        self.faults: deque[Fault] = deque(maxlen=_KEPT_FAULTS)
        self.counts: Counter[str] = Counter()
        self._warned: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        """Log a warning, unless this loader has logged one on the topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("robustload: %s", message)

    def record_in(self, directory: str | os.PathLike[str] | None) -> None:
        """From now on use this quarantine directory, if one is given."""
        if directory and Quarantine(directory).directory != self.records.directory:
            self.records = Records(directory, self.known)

    def count_with(self, other: "FaultLog") -> None:
        """Keep this loader's faults where the user looks for them: in another loader's log."""
        self.faults, self.counts = other.faults, other.counts


class EpochLog:
    """Takes one epoch's events into the `FaultLog`, and stops the run when one calls for it.

    `label_of` gives a sample's class and the size of that class.
    """

    def __init__(
        self,
        log: FaultLog,
        budget: EpochBudget,
        *,
        epoch: int,
        rank: int,
        dataset_name: str,
        label_of: Callable[[Any], tuple[str | None, int | None]],
        on_fault: Callable[[Fault], object] | None,
    ) -> None:
        self.log, self.budget = log, budget
        self.counts: Counter[str] = Counter()
        """By action, since the last summary."""
        self._epoch, self._rank, self._dataset_name = epoch, rank, dataset_name
        self._label_of, self._on_fault = label_of, on_fault
        self._logged: set[tuple[str, str]] = set()
        self._raised_at: Counter[str] = Counter()
        self._retried_at: dict[str, list[FaultEvent]] = {}

    def settle(
        self, events: Iterable[Event], faults: list[Fault], stream: Hashable = None
    ) -> BaseException | None:
        """Take in a batch's events, adding each fault to `faults`. Returns the exception to raise,
        if the run must stop. `stream` is the worker, where the dataset is a stream."""
        stop = None
        for event in events:
            if isinstance(event, Notice):
                self.log.warn(event.topic, event.message)
            elif isinstance(event, Mended):
                self.log.records.forget(event.path)
            else:
                if stop is None and event.lost and (stop := self.budget.spend(event, stream)):
                    event = replace(event, action="raised", substitute=None)
                # The spec may be what is wrong or, in a stream's stage, the code.
                if stop is not None and (event.cause == "label" or event.key is not None):
                    event = replace(event, record=False)
                self._remember(event)
                faults.append(self._count(event))
        return stop

    def summarise(self) -> None:
        for line, events in self._retried_at.items():
            if len(events) >= _RETRIES_TO_WARN:
                self._warn_of_line(line, events[0])
        if self.counts.keys() - {"raised"}:
            totals = ", ".join(f"{count} {action}" for action, count in sorted(self.counts.items()))
            directory = self.log.records.directory
            stored = directory is not None and os.path.isdir(directory)
            in_memory = advice.faults_in_memory(self.budget.caller)
            where = f"run `robustload report` on {str(directory)!r}" if stored else in_memory
            _log.warning("robustload: epoch %d: %s; %s", self._epoch, totals, where)
            self.counts.clear()

    def renew(self) -> None:
        """An iteration has gone through as many samples as the dataset has, and goes on."""
        self.summarise()
        self.budget.renew()
        self._logged.clear()
        self.log.records.refresh()

    def record(self, event: FaultEvent, crashed_in: frozenset[str] = frozenset()) -> None:
        label, total = self._label_of(event.index)
        facts = {"label": label, "label_total": total, "rank": self._rank}
        self.log.records.add(event, self._dataset_name, facts, crashed_in)

    def report(self, death: WorkerExit, path: str | None, action: str) -> str | None:
        """Write a crash report, and return its path."""
        facts = {
            "path": path and os.path.abspath(path),
            "action": action,
            "label": self._label_of(death.index)[0],
            "epoch": self._epoch,
            "rank": self._rank,
        }
        return self.log.records.report(death, facts)

    def _remember(self, event: FaultEvent) -> None:
        if event.record:
            self.record(event)
        if event.remember and event.record:
            self.log.known.lost[key_of(event.index)] = without_frames(event)
        elif event.cause == "missing" and event.lost and event.record:
            self.log.known.missing.add(key_of(event.index))

    def _count(self, event: FaultEvent) -> Fault:
        fault = Fault(
            event.index,
            event.path,
            event.public_kind,
            event.action,
            event.message,
            self._epoch,
            self._rank,
            event.substitute,
            event.report,
            event.cause,
            event.candidates,
        )
        self.log.faults.append(fault)
        self.log.counts[fault.action] += 1
        self.counts[fault.action] += 1
        if not event.quiet:
            self._write_line(event)
        if event.line is not None and event.cause == "exception":
            self._count_line(event.line, event)
        if self._on_fault is not None:
            self._on_fault(fault)
        return fault

    def _write_line(self, event: FaultEvent) -> None:
        count = self.log.counts[event.action]
        level = logging.WARNING if count <= _LINES_PER_ACTION else logging.DEBUG
        if _log.isEnabledFor(level) and (event.path, event.action) not in self._logged:
            if event.path is not None:
                self._logged.add((event.path, event.action))
            _log.log(
                level,
                "robustload: %s %s%s: %s%s",
                event.sample,
                event.action,
                "" if event.substitute is None else f" by {key_of(event.substitute)!r}",
                one_line(event.message),
                f" (crash report: {event.report})" if event.report else "",
            )
        if count > _LINES_PER_ACTION and str(count).rstrip("0") == "1":
            _log.warning("robustload: %d samples %s so far", count, event.action)

    def _count_line(self, line: str, event: FaultEvent) -> None:
        self._raised_at[line] += 1
        if self._raised_at[line] == _RAISES_TO_WARN:
            self._warn_of_line(line, event)
        elif self._raised_at[line] < _RAISES_TO_WARN and event.action == "retried":
            self._retried_at.setdefault(line, []).append(event)

    def _warn_of_line(self, line: str, example: FaultEvent) -> None:
        count = self._raised_at[line]
        seen = max(self.budget.seen, count)
        self.log.warn(
            f"raises at {line}",
            f"{line} keeps raising: in {count} of {seen} samples so far ({count / seen:.1%}). If "
            "the line is on a random branch, such as an augmentation, retries go round that "
            f"branch. In {example.sample}: {one_line(example.message)}",
        )
