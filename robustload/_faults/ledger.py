"""The account of a loader's faults, kept in the main process: each is counted and named here."""

import dataclasses
import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from robustload._faults import policy
from robustload._faults.archive import Archive
from robustload._faults.incident import Incident, Known, key_of
from robustload._faults.report import Death
from robustload._faults.types import Fault, LabelError, LoadError

_log = logging.getLogger("robustload")
_KEPT_FAULTS = 10_000
_LINES_PER_ACTION = 10
_LABEL_ERRORS = 100


class Ledger:
    """What lasts as long as the loader."""

    def __init__(self, quarantine_dir: str | os.PathLike[str] | None) -> None:
        self.known = Known()
        self.archive = Archive(quarantine_dir, self.known)
        self.faults: deque[Fault] = deque(maxlen=_KEPT_FAULTS)
        self.counts: Counter[str] = Counter()
        self._warned: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("robustload: %s", message)

    def add(self, fault: Fault, incident: Incident) -> None:
        self.faults.append(fault)
        self.counts[fault.action] += 1
        count = self.counts[fault.action]
        if incident.topic is not None:
            return
        level = logging.WARNING if count <= _LINES_PER_ACTION else logging.DEBUG
        if _log.isEnabledFor(level):
            _log.log(
                level,
                "robustload: %s %s%s: %s%s",
                incident.sample,
                fault.action,
                "" if fault.substitute is None else f" by {key_of(fault.substitute)!r}",
                _one_line(fault.message),
                f" (crash report: {fault.report})" if fault.report else "",
            )
        if count > _LINES_PER_ACTION and str(count).rstrip("0") == "1":
            _log.warning("robustload: %d samples %s so far", count, fault.action)


@dataclass
class Account:
    """One epoch's faults, and the decision to stop."""

    ledger: Ledger
    epoch: int
    rank: int
    max_bad: float | None
    allowance: Callable[[], float]
    label_of: Callable[[Any], tuple[str | None, int | None]]
    judge_labels: Callable[..., LabelError | None]
    on_fault: Callable[[Fault], object] | None
    tally: Callable[[Incident], int] | None = None
    """Counts a loss together with those of other processes, and returns the total."""
    lost: dict[Hashable, Incident] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    _mislabelled: list[Incident] = field(default_factory=list)

    def settle(self, incidents: Sequence[Incident], source: Hashable = None) -> None:
        """Count a batch's faults, and raise if one of them ends the run.

        `source` tells apart the workers of a stream, whose positions all count from 0.
        """
        stop = None
        for incident in incidents:
            if stop is not None:
                incident.record = incident.record and incident.kind != "label"
            elif incident.lost and (stop := self._stop_for(incident, source)) is not None:
                incident = dataclasses.replace(incident, outcome="raised", substitute=None)
            if incident.outcome == "warned":
                self.ledger.warn(incident.topic or "", incident.message)
                continue
            self._keep(incident)
            fault = Fault(
                incident.index,
                incident.path,
                incident.kind,
                incident.outcome,
                incident.message,
                self.epoch,
                self.rank,
                incident.substitute,
                incident.report,
            )
            self.counts[fault.action] += 1
            self.ledger.add(fault, incident)
            if self.on_fault is not None:
                self.on_fault(fault)
        if stop is not None:
            try:
                raise stop
            finally:
                del stop  # or the frame and the exception would keep each other alive

    def summarise(self) -> None:
        if self.counts.keys() - {"raised"}:
            totals = ", ".join(f"{count} {action}" for action, count in sorted(self.counts.items()))
            directory = self.ledger.archive.directory
            stored = directory is not None and os.path.isdir(directory)
            where = f"run `robustload report` on {str(directory)!r}" if stored else "see .faults"
            _log.warning("robustload: epoch %d: %s; %s", self.epoch, totals, where)
            self.counts.clear()

    def record(self, incident: Incident, crashed_in: frozenset[str] = frozenset()) -> None:
        self.ledger.archive.record(incident, self.rank, self.label_of, crashed_in)

    def report(self, death: Death, path: str | None, action: str) -> str | None:
        facts = {
            "path": path and os.path.abspath(path),
            "action": action,
            "label": self.label_of(death.index)[0],
            "epoch": self.epoch,
            "rank": self.rank,
        }
        return self.ledger.archive.report(death, facts)

    def _keep(self, incident: Incident) -> None:
        if incident.record:
            self.record(incident)
        if incident.remember:
            self.ledger.known.lost[key_of(incident.index)] = _light(incident)

    def _stop_for(self, incident: Incident, source: Hashable) -> BaseException | None:
        key = (source, key_of(incident.index))
        if key not in self.lost:
            self.lost[key] = _light(incident)
            if incident.label_error is not None and len(self._mislabelled) < _LABEL_ERRORS:
                self._mislabelled.append(self.lost[key])
        if incident.outcome == "raised":
            return error_for(incident)
        total = max(len(self.lost), self.tally(incident) if self.tally else 0)
        spent = total > self.allowance()
        if incident.label_error is not None:
            errors = [earlier.label_error for earlier in self._mislabelled]
            verdict = self.judge_labels(errors, final=spent and self._mostly_labels())
            if verdict is not None:
                incident.record = False
                samples = ", ".join(earlier.sample for earlier in self._mislabelled[-3:])
                verdict.args = (f"{verdict}\nSeen in {samples}.",)
                return verdict
        return self._over_budget(incident, total) if spent else None

    def _mostly_labels(self) -> bool:
        return 2 * sum(incident.kind == "label" for incident in self.lost.values()) > len(self.lost)

    def _over_budget(self, last: Incident, total: int) -> BaseException:
        causes = {key: _cause(incident) for key, incident in self.lost.items()}
        cause, count = Counter(causes.values()).most_common(1)[0]
        example = next(self.lost[key] for key in causes if causes[key] == cause)
        text = (
            f"robustload: {total} samples are lost, and "
            f"max_bad={self.max_bad!r} allows {self.allowance():g}; the last is {last.sample}. "
            f"The commonest cause ({count} of them) is as in {example.sample}: "
            f"{_one_line(example.message)}\n{policy.advice(example.kind, example.message)} "
            "To go on without these samples, raise max_bad."
        )
        if count == len(self.lost) and last.caught is not None:
            return last.caught.rebuild(text)
        return LoadError(text)


def error_for(incident: Incident) -> BaseException:
    """The exception that stops a run at one sample."""
    if incident.caught is not None:
        return incident.caught.rebuild(
            f"robustload: in {incident.sample}. {incident.detail}".rstrip()
        )
    lines = [
        f"robustload: {incident.sample}: {incident.message}",
        incident.detail not in incident.message and incident.detail,
        incident.report and f"Crash report: {incident.report}",
        policy.advice(incident.kind, incident.message),
    ]
    return LoadError("\n".join(line for line in lines if isinstance(line, str)))


def _light(incident: Incident) -> Incident:
    """A copy that holds no frames, and so no samples."""
    caught = incident.caught and incident.caught.without_frames()
    return dataclasses.replace(incident, caught=caught, record=False, substitute=None)


def _cause(incident: Incident) -> str:
    return incident.caught.name if incident.caught is not None else incident.kind


def _one_line(message: str) -> str:
    text = " ".join(message.split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:600])
    return text + ("..." if len(message) > 600 else "")
