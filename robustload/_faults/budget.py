"""How many samples an epoch may lose, and the exception that stops a run."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from robustload._faults import advice, policy
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.types import LabelError, LoadError

_LABEL_ERRORS = 100


class EpochBudget:
    """Counts the distinct samples that an epoch has lost.

    `samples` is how many distinct samples the epoch can meet, or `None` where that is unknown.
    `judge_labels` gives the error that label errors call for, if they point at the spec.
    `shared_count` counts a loss together with those of other processes, and returns the total.
    """

    def __init__(
        self,
        max_bad: float | None,
        samples: int | None,
        judge_labels: Callable[..., LabelError | None],
        caller: str,
        shared_count: Callable[[FaultEvent], int] | None = None,
    ) -> None:
        self.lost: dict[Hashable, FaultEvent] = {}
        self.seen = 0
        """Samples so far. The caller keeps this up."""
        self._max_bad, self._samples, self.caller = max_bad, samples, caller
        self._judge_labels, self._shared_count = judge_labels, shared_count
        self._mislabelled: list[FaultEvent] = []
        self._read = 0

    def renew(self) -> None:
        """Begin to count anew, in an iteration that goes through the dataset more than once."""
        self.lost, self._mislabelled = {}, []

    def spend(self, event: FaultEvent, stream: Hashable = None) -> BaseException | None:
        """Count a loss. Returns the exception to raise, if the run must stop.

        `stream` tells apart the workers of a stream, whose positions all count from 0.
        """
        key = event.key or (stream, key_of(event.index))
        self._read += event.read
        if key not in self.lost:
            self.lost[key] = without_frames(event)
            if event.label_error is not None and len(self._mislabelled) < _LABEL_ERRORS:
                self._mislabelled.append(self.lost[key])
        if event.action == "raised":
            return error_for(event, self.caller)
        total = max(len(self.lost), self._shared_count(event) if self._shared_count else 0)
        spent = total > self._allowance()
        if event.label_error is not None:
            errors = [earlier.label_error for earlier in self._mislabelled]
            verdict = self._judge_labels(errors, final=spent and self._mostly_labels())
            if verdict is not None:
                samples = ", ".join(earlier.sample for earlier in self._mislabelled[-3:])
                verdict.args = (f"{verdict}\nSeen in {samples}.",)
                return verdict
        return self._over_budget(event, total) if spent else None

    def _allowance(self) -> float:
        unknown = self._samples is None
        samples = self._samples or max(self.seen, self._read)
        return policy.allowance(self._max_bad, samples, counted_so_far=unknown)

    def _mostly_labels(self) -> bool:
        return 2 * sum(event.cause == "label" for event in self.lost.values()) > len(self.lost)

    def _over_budget(self, last: FaultEvent, total: int) -> BaseException:
        groups = {key: _group(event) for key, event in self.lost.items()}
        group, count = Counter(groups.values()).most_common(1)[0]
        example = next(self.lost[key] for key in groups if groups[key] == group)
        text = (
            f"robustload: {total} samples are lost, and "
            f"max_bad={self._max_bad!r} allows {self._allowance():g}; the last is {last.sample}. "
            f"The commonest cause ({count} of them) is as in {example.sample}: "
            f"{one_line(example.message)}\n{advice.for_cause(example.cause, self.caller)} "
            f"To go on without these samples, increase {advice.option('max_bad', self.caller)}."
        )
        if count == len(self.lost) and last.error is not None:
            return last.error.rebuild(text)
        return LoadError(text)


def error_for(event: FaultEvent, caller: str) -> BaseException:
    """The exception that stops a run at one sample."""
    if (error := event.error) is not None:
        if error.error is not None:  # the exception itself, whose own message comes first
            return error.rebuild(f"robustload: in {event.sample}. {event.detail}".rstrip())
        return error.rebuild(f"robustload: in {event.sample}: {event.message}")
    lines = [
        f"robustload: {event.sample}: {event.message}",
        event.detail not in event.message and event.detail,
        event.report and f"Crash report: {event.report}",
        advice.for_system_error(event.message) or advice.for_cause(event.cause, caller),
    ]
    return LoadError("\n".join(line for line in lines if isinstance(line, str)))


def without_frames(event: FaultEvent) -> FaultEvent:
    """A copy to keep for long: it holds no frames, and so no samples."""
    error = event.error and event.error.without_frames()
    return replace(event, error=error, record=False, substitute=None)


def one_line(message: str) -> str:
    """A message for the log, in which no character of a file's name can act on a terminal."""
    lines = [" ".join(line.split()) for line in message.split("\n") if line.strip()]
    text = " | ".join(lines)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:600])
    return text + ("..." if len(message) > 600 else "")


def _group(event: FaultEvent) -> str:
    return event.error.name if event.error is not None else event.public_kind
