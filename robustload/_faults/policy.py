"""Every decision about a fault. Pure: no I/O, no clock and no state.

`decide` takes the failures so far, oldest first, and says what to do next. For an exception they
are the tries of one sample. For a worker's death or hang they are the exits of that worker's
processes since the worker last made progress. The caller acts, and asks again if that fails too.
`after_growth` does the same for a worker's memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from robustload._faults.types import Cause
from robustload._platform import MemoryRoom

Mode = Literal["replace", "skip", "raise"]

STORAGE_WAIT = 30.0
"""Seconds to wait for storage on which good samples fail too."""
FOLDER_WAIT = 10.0
"""The same where only a part of the dataset fails, such as one folder."""
MISSING_WAIT = 3.0
"""The same where waiting seldom helps: no file has ever been found, or memory or descriptors have
run out."""
CRASHES_TO_ROUTE = 3
"""Crashes in one of the user's readers after which the decoder chain takes over all its reads."""
SPAWN_WAIT = 120.0
"""Seconds in which a process that is spawned only for a trial must start."""
COPIED_TO_WARN = 32 * 2**20
"""Bytes of the main process's memory that a forked worker may copy without a warning."""

PASSING: frozenset[Cause] = frozenset({"storage", "missing", "memory", "descriptors"})
"""The machine or the storage is at fault, not the sample."""
EXITS: frozenset[Cause] = frozenset({"crash", "killed", "hang"})

_KILLS_IN_A_ROW = 8
_CRASHES_IN_A_ROW = 3
_KILLS_OF_A_SUSPECT = 3
_CRASHES_OF_OTHERS = 8
_LEAST_GROWTH = 16 * 2**20
"""Replacing a worker that has grown by less would gain nothing."""

Step = Literal[
    "sample",  # a sample of a map-style dataset, in its batch
    "whole batch",  # every sample of a batch is lost
    "other sample",  # a sample that was loaded only to see whether others load
    "suspect",  # a sample that was tried alone, after another had loaded in the same process
    "stream",
    "replay",  # a stream was being read again, up to where it had been
    "__getitems__",
    "collate",
    "set-up",
    "idle",
]
Others = Literal["load", "nearby fail", "fail"]
Spawned = Literal["loads", "hangs", "unknown"]
Fork = Literal["default", "left", "settled"]
"""Workers are forked only because that is the default; they were, and are now spawned; or the
start method is the user's choice, or is not fork."""


class Failure(NamedTuple):
    """The facts about one failed try."""

    cause: Cause
    step: Step = "sample"
    position: int | None = None
    """Where in a stream."""
    watched: bool = False
    """The try's reads were watched, and had fallbacks if rescue is on."""
    drew: bool = False
    """The try drew random numbers."""
    undecodable: bool = False
    """A file's bytes are at fault."""
    like_typo: bool = False
    """An `AttributeError` or `TypeError`, with no sign of a failed read."""
    missing_before: bool = False
    """An earlier epoch found the sample's file missing too."""
    others: Others | None = None
    """How other samples fared just after this failure, if they were tried."""
    waited: float = 0.0
    """Seconds since the first failure."""
    can_ban: bool = False
    """The process ended inside a decoder, and another decoder could get the file."""
    can_go_on: bool = True
    """A stream's iterator survives the exception."""
    can_restart: bool = True
    """A stream can be started again at a bearable cost, without spoiling the iterator in use."""
    is_last: bool = False
    """The stream's length shows that no sample follows."""
    lost_before: bool = False
    """An earlier pass over this part of the stream has lost the sample already."""
    forked: bool = False
    """The process that ended had been forked."""
    spawned: Spawned | None = None
    """How the same work fared in a spawned process, if that was tried."""


class Rules(NamedTuple):
    """The user's settings, and what the run has shown."""

    retries: int = 2
    rescue: bool = True
    mode: Mode = "replace"
    proven: bool = True
    """Some sample has loaded."""
    fork: Fork = "settled"


@dataclass(frozen=True)
class Retry:
    """Try again with the same random draws, after a pause. After an exit: in a new process."""

    delay: float = 0.0


@dataclass(frozen=True)
class Rescue:
    """Try again with the reads watched. After an exit: without the decoder that was running."""

    same_draws: bool = False


@dataclass(frozen=True)
class TryOthers:
    """Find out whether other samples load, and ask again."""


@dataclass(frozen=True)
class TryAlone:
    """Load the suspect apart from its batch, in a new process, after a good sample."""

    keep: bool = False
    """Put the sample from that try into the batch, since the batch keeps failing."""


@dataclass(frozen=True)
class TrySpawned:
    """Find out whether the work that hung goes through in a spawned process, and ask again."""


@dataclass(frozen=True)
class TryForked:
    """Load the suspect in a fresh forked process, with the time limit of `forked_timeout`."""


@dataclass(frozen=True)
class LeaveFork:
    """Fork is what hangs, not the sample. Spawn all workers from now on."""


@dataclass(frozen=True)
class Drop:
    """The sample is lost."""


Reason = Literal[
    "bug", "random bug", "outage", "all fail", "dead generator", "same place", "repeats"
]


@dataclass(frozen=True)
class Stop:
    reason: Reason


Decision = Retry | Rescue | TryOthers | TryAlone | TrySpawned | TryForked | LeaveFork | Drop | Stop


def decide(failures: Sequence[Failure], rules: Rules) -> Decision:
    last = failures[-1]
    if last.cause in EXITS:
        return _after_forked_hang(failures, rules) or _after_exit(failures, rules)
    if last.cause == "bug":
        return Stop("bug")
    if last.step == "whole batch":
        if last.others is None:
            return TryOthers()
        return Stop("all fail") if last.others == "fail" else Drop()
    if last.step in ("stream", "replay"):
        return _after_stream_error(failures, rules)
    if last.cause in PASSING:
        return _after_passing_error([one for one in failures if one.cause in PASSING], rules)
    return _after_error([one for one in failures if one.cause not in PASSING], rules)


def after_success(failures: Sequence[Failure]) -> Stop | None:
    """A sample has loaded at last. A typo that only other random draws got round is still a bug."""
    errors = [one for one in failures if one.cause not in PASSING]
    recurred = len(errors) > 1 and errors[0].like_typo and errors[1].like_typo
    return Stop("random bug") if recurred and errors[1].drew else None


def _after_error(errors: list[Failure], rules: Rules) -> Decision:
    first, last = errors[0], errors[-1]
    allowed = max(rules.retries, rules.rescue)
    if last.undecodable and not last.watched and rules.mode != "raise":
        return Rescue()  # its entry must describe the file as it was before a read
    if last.undecodable and not last.drew:  # or other draws might pick another file
        return Drop()
    if first.like_typo and allowed:
        if len(errors) == 1:
            return Rescue(same_draws=True)
        allowed += errors[1].drew
    return Rescue() if len(errors) <= allowed else Drop()


def _after_passing_error(errors: list[Failure], rules: Rules) -> Decision:
    last = errors[-1]
    retries_left = rules.retries - len(errors) + 1
    failed_after_others_loaded = len(errors) > 1 and errors[-2].others == "load"
    known_missing = last.cause == "missing" and last.missing_before
    if not rules.retries or known_missing or failed_after_others_loaded:
        return Drop()
    if retries_left <= 1 and last.others is None:
        return TryOthers()  # before the last retry, whose failure then shows the sample's own fault
    if retries_left > 0:
        return Retry(_backoff(len(errors) - 1))
    if last.others == "load":  # the storage is back
        return Retry()
    if last.others == "nearby fail":
        return Retry(0.25) if last.waited < FOLDER_WAIT else Drop()
    return Retry(0.25) if last.waited < outage_wait(last.cause, rules) else Stop("outage")


def _after_stream_error(failures: Sequence[Failure], rules: Rules) -> Decision:
    """A further try of a stream's sample is a restart. A dead generator needs one in any case."""
    last = failures[-1]
    if last.lost_before:
        return Drop()
    if last.can_restart or not last.can_go_on:
        if last.cause in PASSING:
            if len(failures) <= rules.retries:
                return Retry(_backoff(len(failures) - 1))
        elif last.can_go_on:
            if rules.rescue and not last.watched:
                return Rescue()
        elif len(failures) == 1 and (rules.retries or rules.rescue):
            return Rescue()
    return Drop() if last.can_go_on or last.is_last else Stop("dead generator")


def _after_forked_hang(exits: Sequence[Failure], rules: Rules) -> Decision | None:
    """Fork is left once a spawned process has done the work, and two forked ones have hung at it.

    A sample's spawned trial comes first, and stands for its usual trial if the sample hangs there
    too. So a sample that really hangs costs two timeouts, as it does under any start method.
    """
    last = exits[-1]
    if last.cause != "hang" or not last.forked or rules.fork == "settled":
        return None
    place = "hang", last.step, last.position
    hangs = sum((one.cause, one.step, one.position) == place for one in exits)
    if last.spawned == "loads":
        return TryForked() if (last.step, rules.fork) == ("sample", "default") else LeaveFork()
    if rules.fork == "left":
        return Retry()
    due = {"sample": 1, "stream": 2, "replay": 2, "collate": 2}.get(last.step)
    return TrySpawned() if last.spawned is None and hangs == due else None


def _after_exit(exits: Sequence[Failure], rules: Rules) -> Decision:
    last = exits[-1]
    killed = last.cause == "killed"
    alike = [one for one in exits if (one.cause == "killed") == killed and one.step == last.step]
    if last.step == "suspect":
        if killed:
            return Drop() if len(alike) >= _KILLS_OF_A_SUSPECT else TryAlone()
        return Rescue() if last.can_ban else Drop()
    if last.step == "other sample":
        hangs = sum(one.cause == "hang" for one in alike)
        hopeless = len(alike) >= _CRASHES_OF_OTHERS or hangs >= (4 if rules.proven else 2)
        if hopeless:
            return Stop("all fail")
        return Rescue() if last.can_ban and last.cause == "crash" else TryAlone()
    if sum(one.step not in ("suspect", "other sample") for one in exits) >= _KILLS_IN_A_ROW:
        return Stop("repeats")
    if last.step == "sample":
        # A sample that is kept has other random draws than in its batch, so that comes last.
        recurs = sum(one.position == last.position for one in alike) > 1
        return TryAlone(keep=not killed and (recurs or len(alike) >= _CRASHES_IN_A_ROW))
    if last.step == "__getitems__":
        spared = _KILLS_OF_A_SUSPECT if killed else 1 if last.cause == "crash" else 0
        return TryAlone() if len(alike) > spared else Retry()
    if killed:
        return Retry()
    if last.step in ("stream", "replay"):  # it cannot be tried out of order, so it is replayed
        if sum(one.position == last.position for one in alike) == 1:
            return Retry()
        return Rescue() if last.can_ban else Stop("same place")
    return Stop("repeats") if last.step == "set-up" or len(alike) >= _CRASHES_IN_A_ROW else Retry()


def _backoff(number: int) -> float:
    """Seconds before further try `number`, counted from 0."""
    return min(0.05 * 4.0 ** min(number, 4), 5.0)


def outage_wait(cause: Cause, rules: Rules) -> float:
    """Seconds for which all samples may fail with a passing cause before the run stops."""
    may_return = cause == "storage" or (cause == "missing" and rules.proven)
    return STORAGE_WAIT if may_return else MISSING_WAIT


def allowance(max_bad: float | None, samples: int, *, counted_so_far: bool) -> float:
    """How many distinct samples may be lost, of `samples` in all or of those seen so far."""
    if max_bad is None:
        return math.inf
    if isinstance(max_bad, int) or max_bad == 0:
        return max_bad
    share = math.floor(max_bad * samples + 1e-9)
    if counted_so_far:
        return max(share, 10)
    return min(max(share, min(10, math.ceil(samples / 4))), samples - 1)


def batch_timeout(sample_timeout: float, samples: int) -> float:
    """Seconds for a step that handles a whole batch at once: `__getitems__`, or collation."""
    return max(sample_timeout, min(sample_timeout * samples, 240.0))


def forked_timeout(sample_timeout: float, spawned_seconds: float) -> float:
    """Seconds for a sample that a spawned process has just loaded in `spawned_seconds`."""
    return min(sample_timeout, max(3.0, 10 * spawned_seconds))


MemoryLimit = float | Literal["auto"]
MemoryReason = Literal["too large", "copying", "low limit"]


class Growth(NamedTuple):
    """One measurement of a worker's memory, in bytes."""

    private: int
    at_start: int
    """The private memory after the worker's first batch."""
    copied: int
    """How much of what it inherited by fork has become private since then."""
    step: int
    """What the latest batch added."""
    room: MemoryRoom

    @property
    def grown(self) -> int:
        return self.private - self.at_start


@dataclass(frozen=True)
class Replace:
    """Give the worker's tasks to a new process."""


@dataclass(frozen=True)
class Warn:
    reason: MemoryReason


def after_growth(
    growth: Growth, limit: MemoryLimit, workers: int, *, restorable: bool
) -> Replace | Warn | None:
    """`restorable` says that a new process could surely go on where this one stands."""
    if growth_allowed(growth, limit, workers) <= 0:
        return Replace() if restorable else Warn("too large")
    if growth.copied >= COPIED_TO_WARN:
        return Warn("copying")
    return Warn("low limit") if limit != "auto" and growth.at_start > limit else None


def growth_allowed(growth: Growth, limit: MemoryLimit, workers: int) -> int:
    """Bytes that a worker may still take. Under "auto", memory must be short, counting the batches
    under way, and the worker must have grown by enough to matter to what is left."""
    if limit != "auto":
        return max(int(limit) - growth.private, _LEAST_GROWTH - growth.grown)
    room = growth.room
    until_short = (room.free - _reserve(room)) // workers - 2 * growth.step
    matters = max(_LEAST_GROWTH, room.free // (2 * workers) - growth.step)
    return max(until_short, matters - growth.grown)


def _reserve(room: MemoryRoom) -> int:
    """Bytes that should stay free."""
    return min(room.total * 15 // 100, 4 * 2**30)


def is_short(room: MemoryRoom) -> bool:
    return room.free < _reserve(room)


def affordable_spares(room: MemoryRoom, size: int) -> int:
    """How many idle processes of `size` bytes may be started now: a third of what can be spent."""
    return max(room.free - _reserve(room), 0) // (3 * size)
