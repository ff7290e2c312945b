"""The tries of one sample, and the one loop that takes a failed sample to its end: loaded after
all, or lost."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from robustload._faults import classify, policy
from robustload._faults.event import Blame, Incident, Obstacle, key_of
from robustload._faults.file_state import FileState
from robustload._faults.policy import (
    Accept,
    FindOut,
    Found,
    GiveUp,
    Passed,
    Question,
    Raised,
    Retry,
)
from robustload._faults.remote import RemoteError
from robustload._faults.trace import StopRun
from robustload._faults.types import Cause, DecodeError, LabelError
from robustload._fetch.reads import FailedRead, kept_out
from robustload._fetch.workspace import Workspace
from robustload._user import rng
from robustload._user.boundary import Quarantined, call_user_code

Answer = policy.Answer

_RESCUES_TO_EXPECT = 3
"""After so many, first tries have fallbacks too: the program does not catch its reader's errors."""
_MAY_BE_EDITED = "A further try did load it, but the failed try may have edited its data: "
_NOT_REPEATABLE = {
    "no": f"{_MAY_BE_EDITED}the dataset gives another result each time that a sample is loaded.",
    "blind": f"{_MAY_BE_EDITED}no sample loads in a copy of the dataset, which would tell.",
}


class Attempt(NamedTuple):
    """One try of one sample."""

    index: Any
    sample: Any
    error: BaseException | None
    heard: Sequence[Incident | FailedRead] = ()
    decoding: str | None = None
    """The file that one of our own decoders was at when the try failed."""
    draws: rng.Snapshot | None = None
    """The random state before the try, where that is known."""
    drew: bool = False
    opened: Mapping[str, FileState | None] | None = None
    """`None` unless the try was watched."""

    @property
    def failed_read(self) -> FailedRead | None:
        return next((one for one in reversed(self.heard) if isinstance(one, FailedRead)), None)

    @property
    def rescued(self) -> bool:
        return any(isinstance(one, Incident) and one.result == "rescued" for one in self.heard)

    @property
    def failed_on(self) -> str | None:
        """The file on which a reader or a decoder failed."""
        return self.decoding or (read.path if (read := self.failed_read) else None)


class Loaded(NamedTuple):
    sample: Any


class Origin(NamedTuple):
    """What a source can tell of a failed sample."""

    blame: Blame
    message: str
    key: str | None = None
    detail: str = ""


class Retryable(Protocol):
    """The source of a sample that has failed. `tries` are that sample's so far."""

    def limits(self, tries: Sequence[Attempt], cause: Cause) -> tuple[bool, bool]:
        """Whether the sample can be tried again, and whether it can be passed over."""

    def again(self, tries: Sequence[Attempt], watch: bool) -> Attempt: ...

    def find_out(self, question: Question, tries: Sequence[Attempt]) -> Answer: ...

    def origin(
        self, tries: Sequence[Attempt], cause: Cause, message: str, lost: bool
    ) -> Origin: ...


def attempt(
    space: Workspace, index: Any, load: Callable[[], Any], *, watch: bool = False
) -> Attempt:
    """A watched try has fallbacks, notes each file before it is read, and uses no cache."""
    reads, draws = space.reads, space.random.snapshot()
    if space.indices is not None:
        space.named = index
        space.progress.name(index)
    outer = reads.heard, reads.opened, reads.fallback, reads.cache
    reads.heard = []
    if watch:
        reads.opened, reads.fallback, reads.cache = {}, space.rules.rescue, None
    try:
        sample, error = call_user_code(load)
        return _ended(space, Attempt(index, sample, error, reads.heard, draws=draws))
    finally:
        reads.heard, reads.opened, reads.fallback, reads.cache = outer


def first_try(
    space: Workspace, index: Any, error: BaseException | None, draws: rng.Snapshot | None
) -> Attempt:
    """For a sample that has just raised `error`, or given `None`, in its batch."""
    heard = space.reads.take_of(index) if space.reads.heard else []
    return _ended(space, Attempt(index, None, error or classify.ReturnedNone(), heard, draws=draws))


def _ended(space: Workspace, tried: Attempt) -> Attempt:
    decoding, space.reads.decoding = space.reads.decoding, None
    space.progress.reading(None, None)
    drew = tried.draws is not None and bool(rng.moved(tried.draws, space.random.snapshot()))
    return tried._replace(decoding=decoding, drew=drew, opened=space.reads.opened)


def recover(space: Workspace, source: Retryable, first: Attempt) -> Loaded | Incident:
    """The sample, whose notes have gone to the batch's events; or its loss."""
    tries, began, found = [first], time.monotonic(), dict[Question, Answer]()
    history: policy.History = ()
    event: policy.Event = _facts(space, source, tries, 0.0)
    while True:
        move, history = policy.step(history, event, space.rules)
        if isinstance(move, FindOut):
            found[move.question] = source.find_out(move.question, tries)
            event = Found(move.question, found[move.question])
        elif isinstance(move, Retry):
            space.progress.pause(move.delay)
            if not move.redraw:
                space.random.restore(tries[-1].draws or {})
            tries.append(source.again(tries, move.watch or tries[-1].opened is not None))
            space.rescues += tries[-1].rescued
            space.reads.fallback |= space.rescues >= _RESCUES_TO_EXPECT
            waited = time.monotonic() - began
            event = Passed() if tries[-1].error is None else _facts(space, source, tries, waited)
        elif isinstance(move, Accept):
            space.events += space.notes(tries[-1].heard)
            if not tries[-1].rescued:
                space.events.append(_retried(space, source, first, found.get("draws") == "no"))
            return Loaded(tries[-1].sample)
        else:
            failed = [one for one in tries if one.error is not None]
            obstacle = move.obstacle if isinstance(move, GiveUp) else None
            why = _NOT_REPEATABLE.get(found.get("repeatable", ""), "")
            return loss(space, source, failed, obstacle, why)


def _facts(space: Workspace, source: Retryable, tries: list[Attempt], waited: float) -> Raised:
    last = tries[-1]
    assert last.error is not None
    cause, refused = cause_of(last.error), isinstance(last.error, Quarantined)
    can_retry, can_go_on = source.limits(tries, cause)
    return Raised(
        cause,
        watched=last.opened is not None or refused,
        drew=last.drew,
        undecodable=refused or (isinstance(last.error, DecodeError) and bool(last.error.path)),
        like_bug=not (refused or last.failed_read or classify.reports_bad_data(last.error)),
        missing_before=key_of(last.index) in space.known.missing,
        proven=space.known.proven,
        waited=waited,
        can_retry=can_retry,
        can_go_on=can_go_on,
    )


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, Quarantined | StopRun):
        return "damaged" if isinstance(error, Quarantined) else "bug"
    return classify.cause_of(error)


def _retried(space: Workspace, source: Retryable, first: Attempt, any_sample: bool) -> Incident:
    error = first.error
    assert error is not None
    if isinstance(error, Quarantined):
        return kept_out(first.index, error.path, error.entry, "retried")
    cause = cause_of(error)
    blame, message, key, _ = source.origin([first], cause, classify.describe(error), False)
    # A bad file that the draws pick, as mixup picks a partner, is no fault of the code.
    of_draws = any_sample and first.failed_on is None and not classify.is_about_a_file(error)
    caught = RemoteError(error, space.worker) if of_draws else None
    return Incident(
        first.index, "retried", cause, message, blame, caught, any_sample=of_draws, key=key
    )


def loss(
    space: Workspace,
    source: Retryable,
    tries: Sequence[Attempt],
    obstacle: Obstacle | None = None,
    why: str = "",
) -> Incident:
    """The loss of a sample whose `tries` have all failed."""
    index, first, last = tries[0].index, tries[0].error, tries[-1].error
    assert first is not None and last is not None
    if isinstance(last, Quarantined):
        return kept_out(index, last.path, last.entry)
    if isinstance(last, StopRun):
        return Incident(index, "lost", "bug", str(last), obstacle="needs argument")
    cause, message = cause_of(last), classify.describe(last)
    details, shown = [why, classify.bug_in(last)], last
    if (
        cause != "bug"
        and not isinstance(first, Quarantined)
        and classify.describe(first) != message
    ):
        details.append(f"A further try gave {message}")
        message, shown = f"{message}\nOn the first try: {classify.describe(first)}", first
    origin = source.origin(tries, cause, f"{message}\n{why}".rstrip(), obstacle is None)
    return Incident(
        index,
        "lost",
        cause,
        origin.message,
        origin.blame,
        error=None
        if isinstance(shown, classify.ReturnedNone)
        else RemoteError(shown, space.worker),
        detail=" ".join(filter(None, [origin.detail, *details])),
        obstacle=obstacle,
        kind="label" if isinstance(last, LabelError) else None,
        key=origin.key,
    )
