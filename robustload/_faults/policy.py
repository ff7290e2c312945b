"""The next try of a sample that has failed: `step(history, event, rules)`. Pure.

A caller sends each event with the history that the last step returned, carries out the move, and
sends what came of it. It never looks into the history, which starts as `()`.

    Raised       -> Retry | FindOut | Drop | GiveUp      an exception, in the process that loads
    Found        -> Retry | FindOut | Accept | Drop | GiveUp
    Passed       -> FindOut | Accept
    Exited       -> Replay | TryAlone | Ban | Drop | Hurry | GiveUp     a process died or hung
    LoadedAlone  -> Accept

A sample's history begins with its first exception. A worker's begins after its last answer, and
that of a trial (a sample loaded alone, in a process of its own) with the trial.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from robustload._faults.event import Obstacle
from robustload._faults.rules import Rules
from robustload._faults.types import Cause

STORAGE_WAIT = 30.0
"""Seconds to wait for storage on which good samples fail too."""
FOLDER_WAIT = 10.0
"""Seconds to wait where only a part of the dataset fails, such as one folder."""
MISSING_WAIT = 3.0
"""Seconds to wait where that seldom helps: no file has ever been found, or memory or descriptors
have run out."""
CRASHES_TO_ROUTE = 3
"""Crashes in one of the user's readers after which the decoder chain takes over all its reads."""
TRANSIENT: frozenset[Cause] = frozenset({"storage", "missing", "memory", "descriptors"})
"""The machine or the storage may be at fault, not the sample."""

_EXITS_IN_A_ROW = 8
_CRASHES_IN_A_ROW = 3
_KILLS_OF_A_SUSPECT = 3
_EXITS_OF_CONTROLS = 8

Question = Literal[
    "storage",  # Do other samples load now?
    "draws",  # Do other samples load with the random draws that this one failed with?
    "repeatable",  # Does loading a sample again give the same, or does the code edit its data?
]
Answer = Literal[
    "yes",
    "no",
    "partly",
    "unknown",
    "blind",  # the answer was needed, and no sample would load in a probe
]
Place = Literal[
    "sample",
    "stream",
    "stage",  # a stage of a stream's pipeline, which can pass over the sample
    "replay",  # a stream was being read again, up to where it had been
    "__getitems__",
    "collate",
    "set-up",
    "idle",
    "control",  # in a trial: a good sample, which shows whether the process is sound
    "suspect",
]


class Raised(NamedTuple):
    """A try of a sample has raised."""

    cause: Cause
    watched: bool = False
    """Its reads had fallbacks, and its files were noted before they were read."""
    drew: bool = False
    """It drew random numbers."""
    undecodable: bool = False
    like_bug: bool = False
    """No read failed, and the exception is not how code reports bad data."""
    missing_before: bool = False
    """An earlier epoch found the sample's file missing too."""
    proven: bool = True
    """Some sample has loaded."""
    waited: float = 0.0
    """Seconds since the first failure."""
    can_retry: bool = True
    can_go_on: bool = True
    """The source can pass over the sample. A generator that has raised cannot."""


class Passed(NamedTuple):
    """A further try has loaded the sample."""


class Found(NamedTuple):
    question: Question
    answer: Answer


class Exited(NamedTuple):
    """A process has died, or was ended for hanging."""

    cause: Cause
    place: Place
    at: object = None
    """Which sample."""
    can_ban: bool = False
    """It ended inside a decoder, and another decoder could get the file."""
    proven: bool = True
    late: float = 0.0
    """Seconds that exits have cost the batch so far."""


class LoadedAlone(NamedTuple):
    """A trial has come to its end, and its process lives."""


Event = Raised | Passed | Found | Exited | LoadedAlone


@dataclass(frozen=True)
class Retry:
    """Try again after a pause, with the failed try's random draws unless `redraw`."""

    delay: float = 0.0
    watch: bool = False
    redraw: bool = False


@dataclass(frozen=True)
class FindOut:
    question: Question


@dataclass(frozen=True)
class Accept:
    """The sample is good."""


@dataclass(frozen=True)
class Drop:
    """The sample is lost."""


@dataclass(frozen=True)
class GiveUp:
    obstacle: Obstacle


@dataclass(frozen=True)
class Replay:
    """Do the same work in a new process. With `singly`, one sample at a time."""

    singly: bool = False


@dataclass(frozen=True)
class TryAlone:
    """Hold a trial. With `keep`, its sample goes into the batch, which keeps failing."""

    keep: bool = False


@dataclass(frozen=True)
class Ban:
    """Keep the decoder that was running from the sample, and go on."""


@dataclass(frozen=True)
class Hurry:
    """The batch has used up its time: do without this sample, and those after it."""


Move = Retry | FindOut | Accept | Drop | GiveUp | Replay | TryAlone | Ban | Hurry
History = tuple[Event | Move, ...]


def step(history: History, event: Event, rules: Rules) -> tuple[Move, History]:
    history = (*history, event)
    if isinstance(event, Exited):
        move = _after_exit([one for one in history if isinstance(one, Exited)], rules)
        settled = isinstance(move, Drop | Ban) and event.place != "control"
        return move, () if settled else (*history, move)
    if isinstance(event, LoadedAlone):
        return Accept(), ()
    failures = [one for one in history if isinstance(one, Raised)]
    if any(isinstance(one, Passed) for one in history):
        move = _after_success(history, failures)
    elif failures[-1].cause == "bug":
        move = GiveUp("bug")
    elif failures[-1].cause in TRANSIENT:
        move = _after_transient(history, [one for one in failures if one.cause in TRANSIENT], rules)
    else:
        move = _after_error([one for one in failures if one.cause not in TRANSIENT], rules)
    if isinstance(move, Drop) and not failures[-1].can_go_on:
        move = GiveUp("dead generator")
    return move, (*history, move)


def _after_error(errors: list[Raised], rules: Rules) -> Move:
    """The first further try repeats the draws, so that a rescued sample is torch's. Only if that
    fails too do other draws get their turn."""
    last, tries = errors[-1], len(errors)
    if not last.can_retry:
        return Drop()
    if last.undecodable and not last.watched and not rules.strict:
        return Retry(watch=True)  # its entry must describe the file as it was before a read
    if last.undecodable and not last.drew:  # or other draws might pick another file
        return Drop()
    if tries == 1:
        return Retry(watch=True) if rules.retries or rules.rescue else Drop()
    return Retry(watch=True, redraw=True) if tries <= rules.retries + last.drew else Drop()


def _after_transient(history: History, errors: list[Raised], rules: Rules) -> Move:
    last, retries_left = errors[-1], rules.retries - len(errors) + 1
    answers = [one.answer for one in history if isinstance(one, Found)]
    asked = isinstance(history[-1], Found)
    # A failure just after others have loaded is the sample's own.
    own_fault = not asked and answers[-1:] in (["yes"], ["unknown"])
    known_missing = last.cause == "missing" and last.missing_before
    if not (rules.retries and last.can_retry) or known_missing or own_fault:
        return Drop()
    if retries_left <= 1 and not asked:
        return FindOut("storage")
    if retries_left > 0:
        return Retry(min(0.05 * 4.0 ** min(len(errors) - 1, 4), 5.0))
    if answers[-1] == "partly":
        return Retry(0.25) if last.waited < FOLDER_WAIT else Drop()
    if answers[-1] == "no":
        may_return = last.cause == "storage" or (last.cause == "missing" and last.proven)
        patience = STORAGE_WAIT if may_return else MISSING_WAIT
        return Retry(0.25) if last.waited < patience else GiveUp("outage")
    return Retry()  # the storage is back


def _after_success(history: History, failures: list[Raised]) -> Move:
    """The failed tries may have edited the sample's data, and other draws may have hidden a bug."""
    answers = {one.question: one.answer for one in history if isinstance(one, Found)}
    if failures[-1].drew and Retry(watch=True, redraw=True) in history:
        if "draws" not in answers:
            return FindOut("draws")
        if answers["draws"] == "no" and failures[0].like_bug:
            return GiveUp("random bug")
    if "repeatable" not in answers:
        return FindOut("repeatable")
    return Drop() if answers["repeatable"] in ("no", "blind") else Accept()


def _after_exit(exits: list[Exited], rules: Rules) -> Move:
    last = exits[-1]
    killed = last.cause == "killed"
    alike = [one for one in exits if (one.cause == "killed") == killed and one.place == last.place]
    recurs = sum(one.at == last.at for one in alike) > 1
    if last.place == "suspect":
        if killed:
            return Drop() if len(alike) >= _KILLS_OF_A_SUSPECT else Replay()
        return Ban() if last.can_ban else Drop()
    if last.place == "control":
        hangs = sum(one.cause == "hang" for one in alike)
        if len(alike) >= _EXITS_OF_CONTROLS or hangs >= (4 if last.proven else 2):
            return GiveUp("all fail")
        return Ban() if last.can_ban and last.cause == "crash" else Replay()
    late = rules.timeout is not None and last.late > 1.75 * rules.timeout and not rules.independent
    if last.place == "sample" and late and not killed:
        return Hurry()
    if len(exits if killed else [one for one in exits if one.at == last.at]) >= _EXITS_IN_A_ROW:
        return GiveUp("repeats")
    if last.place == "sample":  # a sample that is kept has other draws than in its batch
        return TryAlone(keep=recurs and not killed)
    if last.place == "__getitems__":
        spared = _KILLS_OF_A_SUSPECT if killed else 1 if last.cause == "crash" else 0
        return Replay(singly=len(alike) > spared)
    if killed:
        return Replay()
    if last.place in ("stream", "stage", "replay"):  # it cannot be tried out of order
        if not recurs:
            return Replay() if len(exits) < _EXITS_IN_A_ROW else GiveUp("repeats")
        return Ban() if last.can_ban else Drop() if last.place == "stage" else GiveUp("repeats")
    hopeless = last.place == "set-up" or len(alike) >= _CRASHES_IN_A_ROW
    return GiveUp("repeats") if hopeless else Replay()


def batch_timeout(timeout: float, samples: int) -> float:
    """Seconds for a step that handles a whole batch at once: `__getitems__`, or collation."""
    return max(timeout, min(timeout * samples, 240.0))


def timeout_when_late(late: float, rules: Rules, slowest: float) -> float | None:
    """A shorter timeout for the rest of a batch, where a whole one would take it past two."""
    if rules.timeout is None or rules.independent or late < 0.75 * rules.timeout:
        return None
    return short_timeout(rules.timeout, slowest)


def short_timeout(timeout: float, slowest: float) -> float:
    """Seconds that a batch waits for a sample once it has lost a whole timeout. `slowest` is the
    longest that a good sample has taken."""
    return min(timeout / 2, max(timeout / 16, 4 * slowest, 0.4))
