"""Where every fault ends, in the main process: its outcome is looked up, and carried out."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robustload._faults import advice, stops
from robustload._faults.crash_report import innermost_frames, write_report
from robustload._faults.event import Event, Incident, Mended, Notice, key_of
from robustload._faults.known import KnownFaults
from robustload._faults.outcome import Outcome, Standing, at_end, outcome
from robustload._faults.quarantine import entry_for, facts_of
from robustload._faults.remote import RemoteError
from robustload._faults.rules import Form, Rules
from robustload._faults.text import logger, masked, one_line
from robustload._faults.types import Fault, LabelError, LoadError

KEPT_FAULTS = 10_000
_LINES_PER_ACTION = 10
_LABEL_ERRORS = 100
_NAMED = 5
_REMEMBERED = 100_000
_SAMPLE_RECORDS = 10_000


class Said:
    """What has been logged about a loader, and is not logged again in its later epochs."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()
        self.lines: Counter[str] = Counter()
        """How many different faults there have been, by action."""

    def is_new(self, topic: Hashable) -> bool:
        new = topic not in self._topics
        if len(self._topics) < _REMEMBERED or isinstance(topic, str):
            self._topics.add(topic)
        return new


class FaultLog:
    """The faults of a loader's whole life, and what they have taught it."""

    def __init__(self, quarantine_dir: str | os.PathLike[str] | None) -> None:
        self.known = KnownFaults()
        self.known.use(quarantine_dir or os.environ.get("ROBUSTLOAD_QUARANTINE_DIR"))
        self.faults: deque[Fault] = deque(maxlen=KEPT_FAULTS)
        self.counts: Counter[str] = Counter()
        self.said = Said()
        self._recorded: set[Hashable] = set()

    @property
    def directory(self) -> Path | None:
        return self.known.quarantine.directory if self.known.quarantine else None

    def warn(self, topic: str, message: str) -> None:
        """Log a warning, unless this loader has logged one on the topic."""
        if self.said.is_new(topic):
            logger.warning("robustload: %s", message)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Trouble with the quarantine directory costs a warning, never the run."""
        try:
            yield
        except OSError as error:
            self.warn(
                f"cannot write to {self.directory}",
                f"cannot write to the quarantine directory {str(self.directory)!r} "
                f"({error.strerror or error}). The run goes on, but later runs will not know of "
                "its faults.",
            )

    def record_sample(self, dataset: str, facts: dict[str, Any]) -> None:
        """Once for each sample, and up to a limit."""
        quarantine = self.known.quarantine
        key = self.directory, dataset, facts["key"] or repr(facts["index"])
        if quarantine and key not in self._recorded and len(self._recorded) < _SAMPLE_RECORDS:
            self._recorded.add(key)
            quarantine.add_sample(dataset, facts)

    def count_with(self, other: "FaultLog") -> None:
        """Keep this loader's faults where the user looks for them: in another loader's log."""
        self.faults, self.counts = other.faults, other.counts


@dataclass(frozen=True)
class Subject:
    """What an epoch's log needs to know of the dataset and the job."""

    dataset: str
    epoch: int
    rank: int
    samples: int | None
    """How many distinct samples the epoch can meet."""
    class_of: Callable[[Any], tuple[str | None, int | None]]
    """A sample's class, and the size of that class."""
    judge_labels: Callable[..., LabelError | None]
    """The error that label errors call for, if they point at the spec."""
    on_fault: Callable[[Fault], object] | None = None
    count_elsewhere: Callable[[Incident, str | None], tuple[int, int]] | None = None
    """Counts a loss, of a class, with those of other processes. Gives the totals for the budget
    and for the class, or 0."""


class EpochLog:
    """Takes one epoch's events into the `FaultLog`."""

    def __init__(self, log: FaultLog, rules: Rules, subject: Subject) -> None:
        self.log, self.rules, self._subject = log, rules, subject
        self.seen = 0
        """Samples so far. The caller keeps this up."""
        self.counts: Counter[str] = Counter()
        """By action, in the whole epoch."""
        self.lost: dict[Hashable, Incident] = {}
        self.unused = self.stood_in = 0
        """How often the epoch has gone without a sample, and how often another took its row."""
        self._passed_over: dict[Hashable, str] = {}
        """The names of the samples that the user's own code has gone without."""
        self._more_lost = self._summarised = self._seen_before = self._among = 0
        self._classes, self._lines = Counter[str | None](), Counter[str | None]()
        self._has_news = False
        self._worded: Callable[[str], str] = str
        if advice.is_command(rules.caller):
            self._worded = advice.with_flags

    def settle(
        self,
        events: Iterable[Event],
        faults: list[Fault],
        form: Form | None = None,
        caught: RemoteError | None = None,
    ) -> None:
        """Take in a batch's events, adding each fault to `faults`, and raise if the run stops.
        `caught` is an exception from outside any sample, as from `collate_fn`."""
        error, events = None, list(events)
        obstacles = {one.obstacle for one in events if isinstance(one, Incident)}
        blocked = bool(obstacles - {None, "endless"})  # the budget ends such a stream sooner
        for event in events:
            if isinstance(event, Notice):
                self.log.warn(event.topic, self._worded(event.message))
            elif isinstance(event, Mended):
                self.log.known.forget(event.path)
            else:
                may_stop = error is None and (event.obstacle is not None or not blocked)
                error = self._settle(event, faults, form, may_stop) or error
        if error is None and caught is not None:
            error = caught.rebuild()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the frame and the exception would keep each other

    def put_on_record(self, incident: Incident) -> None:
        """For the end of a process whose batch is never delivered."""
        decided = outcome(incident, Standing(), self._lenient)
        self._store(incident, decided, self._subject.class_of(incident.index))

    def finish(self, delivered: int) -> BaseException | None:
        """The exception to raise, if the epoch cannot end well."""
        if (reason := at_end(len(self.lost), delivered, self.rules)) is None:
            return None
        example = replace(next(iter(self.lost.values())), error=None)
        return stops.error_for(example, reason, Standing(), self.rules, (), None, None)

    def summarise(self) -> None:
        """One line for an epoch that has had new faults, or has lost samples in a fixed order."""
        if self.counts.total() == self._summarised or not self.counts.keys() - {"raised"}:
            return
        self._summarised = self.counts.total()
        parts = [", ".join(f"{count} {action}" for action, count in sorted(self.counts.items()))]
        names = [*(one.sample for one in self.lost.values()), *self._passed_over.values()]
        if self.rules.fixed and (lost := len(names) + self._more_lost):
            seen = max(self.seen - self._seen_before, lost)
            without = ", ".join(names[:_NAMED]) + (" and others" if len(names) > _NAMED else "")
            parts.append(f"used {seen - lost} of {seen} samples, without {without}")
        elif not self._has_news:
            return
        self._has_news, directory = False, self.log.directory
        if directory is None and self.log.said.is_new("where the faults are"):
            parts.append(advice.faults_in_memory(self.rules.caller))
        elif directory and os.path.isdir(directory) and self.log.said.is_new(str(directory)):
            parts.append(f"run `robustload report` on {str(directory)!r}")
        logger.warning("robustload: epoch %d: %s", self._subject.epoch, "; ".join(parts))

    def forgive(self, keys: Iterable[Hashable]) -> None:
        """Where nothing tells when an epoch ends: samples that load again are no longer lost."""
        for key in self.lost.keys() & keys if self.lost else ():
            del self.lost[key]
            self._classes[self._subject.class_of(key)[0]] -= 1

    def renew(self) -> None:
        """An iteration has gone through as many samples as the dataset has, and goes on."""
        self.summarise()
        self.lost, self._passed_over, self._more_lost, self._seen_before = {}, {}, 0, self.seen
        self._classes.clear()
        self.log.known.refresh()

    @property
    def _lenient(self) -> Rules:
        return self.rules._replace(on_error="skip", max_bad=None)

    def _settle(
        self,
        incident: Incident,
        faults: list[Fault],
        form: Form | None,
        may_stop: bool,
    ) -> BaseException | None:
        label = self._subject.class_of(incident.index)
        standing = self._standing(incident, label)._replace(form=form)
        wrong_spec = self._judge_labels(incident, standing) if may_stop else None
        standing = standing._replace(spec_wrong=wrong_spec is not None)
        strictly = may_stop or incident.key is not None  # a stream's batch may hold a bug's victims
        decided = outcome(incident, standing, self.rules if strictly else self._lenient)
        report = self._store(incident, decided, label)
        if decided.counted:
            substitute = incident.substitute[0] if decided.action == "replaced" else None
            faults.append(self._count(incident, decided, substitute, report))
        if decided.stop is None or not may_stop:
            return None
        lost, rules = self.lost.values(), self.rules
        error: BaseException | None = wrong_spec if decided.stop == "spec" else None
        error = error or stops.error_for(
            incident, decided.stop, standing, rules, lost, report, label[0]
        )
        if isinstance(error, LoadError | LabelError):
            error.args = (self._worded(str(error)),)
        return error

    def _standing(self, incident: Incident, label: tuple[str | None, int | None]) -> Standing:
        subject, line = self._subject, incident.error.line if incident.error else None
        elsewhere = 0, 0
        if incident.is_loss and (key := incident.key or key_of(incident.index)) not in self.lost:
            self.lost[key] = _without_frames(incident)
            self._more_lost += incident.count - 1
            self._classes[label[0]] += 1
            if subject.count_elsewhere is not None:
                elsewhere = subject.count_elsewhere(incident, label[0])
        self._lines[line] += incident.any_sample
        self._among = max(self._among, incident.among)
        return Standing(
            proven=self.log.known.proven,
            lost=max(len(self.lost) + self._more_lost, elsewhere[0]),
            seen=max(self.seen, self._among),
            samples=subject.samples,
            class_lost=max(self._classes[label[0]], elsewhere[1]),
            class_size=label[1],
            at_line=self._lines[line],
        )

    def _judge_labels(self, incident: Incident, standing: Standing) -> LabelError | None:
        if not (incident.is_loss and incident.error and incident.error.label_error):
            return None
        bad = [one for one in self.lost.values() if one.error and one.error.label_error]
        final = standing.lost > standing.allowance(self.rules) and 2 * len(bad) > len(self.lost)
        errors = [one.error.label_error for one in bad[:_LABEL_ERRORS] if one.error]
        if (verdict := self._subject.judge_labels(errors, final=final)) is not None:
            verdict.args = (f"{verdict}\nSeen in {', '.join(one.sample for one in bad[-3:])}.",)
        return verdict

    def _store(
        self, incident: Incident, decided: Outcome, label: tuple[str | None, int | None]
    ) -> str | None:
        """Write the crash reports and the record, and remember. Returns the last report's path."""
        subject, known, blame = self._subject, self.log.known, incident.blame
        report = self._report_exits(incident, decided, label[0])
        if decided.record is not None:
            facts = facts_of(incident, decided) | {"report": report, "rank": subject.rank}
            facts["label"], facts["label_total"] = label
            with self.log.writing():
                if decided.record == "file" and blame.path is not None:
                    known.add_entry(entry_for(blame.path, incident, decided, facts))
                else:
                    candidates = [blame.path] if blame.path else list(blame.candidates)
                    facts |= {"candidates": candidates, "key": incident.key}
                    self.log.record_sample(subject.dataset, facts)
            if incident.cause == "missing" and incident.is_loss:
                known.add_missing(incident.index)
        if decided.remember or decided.keep_out:
            kept = replace(_without_frames(incident), result="kept out", report=report)
            known.add_loss(kept, by_index=decided.remember)
        return report

    def _report_exits(self, incident: Incident, decided: Outcome, label: str | None) -> str | None:
        report, path, directory = incident.report, incident.blame.path, self.log.directory
        counted = {"kept out": len(incident.exits), "judged": 1}.get(incident.result, 0)
        for death in incident.exits[counted:]:  # the others have their reports
            own = key_of(death.index) == key_of(incident.index)  # else it is a control's
            facts = {
                "path": os.path.abspath(path) if path and own else death.reading,
                "action": decided.action if own else "retried",
                "label": label if own else None,
                "epoch": self._subject.epoch,
                "rank": self._subject.rank,
            }
            report = None
            with self.log.writing():
                report = write_report(directory, death, facts) if directory else None
        return report

    def _count(
        self, incident: Incident, decided: Outcome, substitute: Any, report: str | None
    ) -> Fault:
        message, (path, candidates, *_) = incident.message, incident.blame
        if incident.exits and report is None and not incident.obstacle:
            message = f"{message}\n{innermost_frames(incident.exits[-1].traceback)}".rstrip()
        fault = Fault(
            masked(incident.index) if isinstance(incident.index, str) else incident.index,
            path and masked(path),
            incident.public_kind,
            decided.action,
            masked(self._worded(message)),
            self._subject.epoch,
            self._subject.rank,
            substitute,
            report,
            incident.cause,
            tuple(map(masked, candidates)),
        )
        self.log.faults.append(fault)
        self.log.counts[fault.action] += incident.count
        self.counts[fault.action] += incident.count
        if fault.action in ("replaced", "skipped"):
            self._go_without(incident)
        if decided.logged:
            self._write_line(incident, fault)
        if self._subject.on_fault is not None:
            self._subject.on_fault(fault)
        return fault

    def _go_without(self, incident: Incident) -> None:
        """A dataset that goes on by itself may meet one bad file for several samples, and may
        look for a file that few samples have, such as a mask."""
        file = incident.blame.path if incident.delivered else None
        key = file or incident.key or key_of(incident.index)
        if incident.delivered and (incident.cause == "missing" or key in self._passed_over):
            return
        if not incident.is_loss:
            self._passed_over[key] = incident.sample
        self.unused += incident.count
        self.stood_in += incident.delivered or bool(incident.substitute)

    def _write_line(self, incident: Incident, fault: Fault) -> None:
        said, what = self.log.said, fault.path or (key_of(fault.index), fault.message)
        if fault.index is not None and not said.is_new((what, fault.action)):
            return
        said.lines[fault.action] += 1
        self._has_news, count = True, said.lines[fault.action]
        level = logging.WARNING if count <= _LINES_PER_ACTION else logging.DEBUG
        if logger.isEnabledFor(level):
            logger.log(
                level,
                "robustload: %s %s%s: %s%s",
                incident.sample,
                fault.action,
                "" if fault.substitute is None else f" by {key_of(fault.substitute)!r}",
                one_line(fault.message),
                f" (crash report: {fault.report})" if fault.report else "",
            )
        if count > _LINES_PER_ACTION and str(count).rstrip("0") == "1":
            logger.warning("robustload: %d samples %s so far", count, fault.action)


def _without_frames(incident: Incident) -> Incident:
    """A copy to keep for long: it holds no frames, and so no samples."""
    return replace(incident, error=incident.error and incident.error.without_frames())
