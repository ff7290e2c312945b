"""Load one sample of a map-style dataset with all that the policy calls for."""

import copy
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from robustload._faults import advice, classify, policy
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.policy import Drop, Failure, Others, Rescue, Retry, Stop, TryOthers
from robustload._faults.types import Cause, DecodeError, LabelError
from robustload._fetch import dataset_info
from robustload._fetch.evidence import FileFinder
from robustload._fetch.read_context import Mode, Quarantined
from robustload._fetch.tries import Attempt, Tries
from robustload._fetch.workspace import Workspace

_FEW, _MANY = 8, 64
"""Other samples to try, where some sample has loaded and where none has."""


class Loaded(NamedTuple):
    sample: Any
    notes: Sequence[FaultEvent]
    """Its rescues and repairs, or that it took a retry."""


class Failed(NamedTuple):
    event: FaultEvent
    """Its action is `"raised"` if the run must stop."""
    drew: bool = False
    """Its tries drew random numbers."""


def loss_from(workspace: Workspace, index: Any, error: BaseException) -> FaultEvent:
    """The loss of a sample to an exception, before any file is blamed."""
    if isinstance(error, Quarantined):
        return error.known.loss(index, error.path)
    cause = classify.cause_of(error)
    return FaultEvent(
        index,
        cause,
        "skipped",
        classify.describe(error),
        kind="label" if isinstance(error, LabelError) else None,
        error=None if cause == "none" else workspace.capture(error),
        label_error=copy.copy(error) if type(error) is LabelError else None,
        line=classify.users_line(error),
    )


class SampleLoader:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.tries = Tries(workspace)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.files = FileFinder(self._workspace, self.tries)
        self._waited_in_vain = False
        """For one part of the dataset to come back. That is not done twice in an epoch."""

    @property
    def usual_mode(self) -> Mode:
        known = self._workspace.known
        return Mode.GUARDED if known.check_files or known.check_readers else Mode.PLAIN

    def needs_its_draws(self, index: Any, first: Attempt) -> bool:
        """Whether `load` would have to repeat the random draws that a failed first try made."""
        failure = self._failure(index, first, 0.0)
        match policy.decide([failure], self._workspace.rules):
            case Retry() | TryOthers() | Rescue(same_draws=True):
                return True
        return False

    def load(self, index: Any, first: Attempt) -> Loaded | Failed:
        """Go on from a sample's first try. Where that failed and `needs_its_draws`, the random
        state must be as it was before that try."""
        if first.error is None:
            return Loaded(first.sample, first.notes)
        workspace, began = self._workspace, time.monotonic()
        attempts, failures = [first], [self._failure(index, first, 0.0)]
        draws = workspace.random.snapshot()
        while True:
            match decision := policy.decide(failures, workspace.rules):
                case Drop() | Stop():
                    return self._give_up(index, attempts, failures[-1], decision)
                case TryOthers():
                    others = self.how_others_fare(index, attempts[-1])
                    failures[-1] = failures[-1]._replace(others=others)
                    continue
                case Retry(delay):
                    workspace.pause(delay)
                    workspace.random.restore(draws)
                case Rescue(same_draws=True):
                    workspace.random.restore(draws)
            draws = workspace.random.snapshot()
            watch = isinstance(decision, Rescue) or attempts[-1].watched
            attempt = self.tries.attempt(index, Mode.WATCHED if watch else self.usual_mode)
            if attempt.error is None:
                return self._recovered(index, attempts, failures, attempt)
            attempts.append(attempt)
            failures.append(self._failure(index, attempt, time.monotonic() - began))

    def how_others_fare(self, index: Any, failed: Attempt | None = None) -> Others:
        """With the try that `failed` on storage, also whether just that part of it is away."""
        many = failed is None or not self._workspace.known.proven
        errors = []
        for attempt in self.tries.others(index, _MANY if many else _FEW):
            if attempt.error is None:
                break
            errors.append(attempt.error)
        else:
            if not all(isinstance(error, Quarantined) for error in errors):
                return "fail"
        if failed is None or self._waited_in_vain:
            return "load"
        return "nearby fail" if self._part_is_away(index, failed) else "load"

    def _part_is_away(self, index: Any, failed: Attempt) -> bool:
        assert failed.error is not None
        cause = classify.cause_of(failed.error)
        path = self.files.plain(index, failed)
        if path is not None and not os.path.isdir(os.path.dirname(path) or "."):
            return "://" not in path
        near = dataset_info.neighbours(self._workspace.config.dataset, index)
        errors = [attempt.error for _, attempt in self.tries.each(near * (cause == "storage"))]
        return len(errors) == 2 and all(e and classify.cause_of(e) == cause for e in errors)

    def _failure(self, index: Any, attempt: Attempt, waited: float) -> Failure:
        error = attempt.error
        assert error is not None
        if isinstance(error, Quarantined):
            return Failure("damaged", watched=attempt.watched, drew=attempt.drew, undecodable=True)
        return Failure(
            classify.cause_of(error),
            watched=attempt.watched,
            drew=attempt.drew,
            undecodable=isinstance(error, DecodeError) and error.path is not None,
            like_typo=isinstance(error, AttributeError | TypeError) and self._reads_held(attempt),
            missing_before=key_of(index) in self._workspace.known.missing,
            waited=waited,
        )

    def _reads_held(self, attempt: Attempt) -> bool:
        """Whether no read failed or gave `None`, as far as a try shows."""
        assert attempt.error is not None
        if attempt.context.read_failed:
            return False
        if not (attempt.watched and classify.concerns_none(attempt.error)):
            return True
        # The `None` may be from a reader that is not ours to watch.
        return attempt.reads is not None and (
            not attempt.reads.calls or (attempt.context.fallback and attempt.saw_all_reads)
        )

    def _recovered(
        self, index: Any, failed: list[Attempt], failures: list[Failure], last: Attempt
    ) -> Loaded | Failed:
        if (stop := policy.after_success(failures)) is not None:
            return self._give_up(index, failed, failures[-1], stop)
        if last.rescued:
            return Loaded(last.sample, last.notes)
        return Loaded(last.sample, [*last.notes, self.retried(index, failed[0])])

    def retried(self, index: Any, first: Attempt) -> FaultEvent:
        """The note for a sample that loaded after this try had failed."""
        error = first.error
        assert error is not None
        if isinstance(error, Quarantined):
            return error.known.loss(index, error.path).survived()
        path, line = self.files.plain(index, first), classify.users_line(error)
        cause = classify.cause_of(error)
        return FaultEvent(index, cause, "retried", classify.describe(error), path, line=line)

    def _give_up(
        self, index: Any, attempts: list[Attempt], failure: Failure, decision: Drop | Stop
    ) -> Failed:
        first, last = attempts[0].error, attempts[-1].error
        assert first is not None and last is not None
        drew = any(attempt.drew for attempt in attempts)
        event = loss_from(self._workspace, index, last)
        if isinstance(last, Quarantined):
            return Failed(event)
        earlier = event.message if isinstance(first, Quarantined) else classify.describe(first)
        if earlier != event.message and failure.cause != "bug":
            event = replace(
                event,
                error=loss_from(self._workspace, index, first).error,
                message=f"{event.message}\nOn the first try: {earlier}",
                detail=f"A further try gave {event.message}",
            )
        if isinstance(decision, Stop):
            event = replace(event, path=self.files.plain(index, attempts[-1]))
            return Failed(event.stopping(self._why(decision, failure.cause)))
        self._waited_in_vain |= failure.others == "nearby fail"
        if failure.cause in policy.PASSING - {"missing"}:
            path = self.files.plain(index, attempts[-1])
            return Failed(replace(event, path=path, record=path is None))  # an entry would blame it
        event = self.files.with_file(event, attempts[-1])
        state = attempts[-1].context.opened.get(event.path or "")
        damaged = getattr(last, "_damaged", False) and state is not None
        keep_out = damaged and not self.files.neighbours_name(index, event.path)
        # Random draws may have picked the file, as mixup picks a partner.
        own = event.path in dataset_info.paths_of(self._workspace.config.dataset, index)
        remember = keep_out and (own or not drew)
        event = replace(event, record=True, keep_out=keep_out, remember=remember, file_state=state)
        return Failed(event, drew)

    def _why(self, stop: Stop, cause: Cause) -> str:
        rules = self._workspace.rules
        if stop.reason == "random bug":
            return (
                "The error recurs with the same random draws, and other draws avoid it, so it is a "
                "bug on a random branch of the code, such as an augmentation."
            )
        if stop.reason != "outage":
            return ""
        if cause == "missing" and not rules.proven:
            return f"Every sample that was tried is missing. {advice.for_cause(cause)}"
        seconds = policy.outage_wait(cause, rules)
        down = cause in ("storage", "missing")
        return (
            f"Other samples fail too, and went on failing for {seconds:g} s"
            + (": the storage seems to be down." if down else f". {advice.for_cause(cause)}")
            + " Nothing was quarantined."
        )
