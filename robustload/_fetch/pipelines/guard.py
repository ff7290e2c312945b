"""What the stages of one stream's iterator share, and their way to the loader's retry loop."""

import os
import re
import threading
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any, Literal, NamedTuple

from torch.utils.data import get_worker_info

from robustload import _torch
from robustload._faults import classify, outcome, policy, trace
from robustload._faults.event import Blame, Incident
from robustload._faults.file_state import state_of
from robustload._faults.text import masked
from robustload._faults.types import Cause, DecodeError
from robustload._fetch import progress, recovery
from robustload._fetch.config import WorkerState
from robustload._fetch.recovery import Answer, Attempt, Loaded, Origin
from robustload._fetch.rows import Abandoned
from robustload._fetch.workspace import Workspace

_ARCHIVE = re.compile(r"""[^\s'"]+\.(tar|tgz)[^\s'"]*""")
_LOSSES_IN_A_ROW = 1000
_WATCHED = 256
"""Positions past a worker's death. A library's threads do not meet a sample at a fixed one."""
_BLIND_WRAPPERS = {
    "torch.utils.data.dataset.ChainDataset",
    "webdataset.mix.RandomMix",
    "webdataset.mix.RoundRobin",
    "accelerate.data_loader.IterableDatasetShard",
}


class Address(NamedTuple):
    """Where a stream's sample comes from, as far as is known."""

    shard: str | None = None
    key: str | None = None
    """In words, such as `key '0018'` or `row 18`."""
    source: str | None = None
    """For a shard without a name, what tells it from the others."""

    @property
    def shard_name(self) -> str | None:
        """The shard, without the command that WebDataset's `pipe:` may put round it."""
        if (name := self.shard) is not None and name.startswith("pipe:"):
            name = found[0] if (found := _ARCHIVE.search(name)) else None
        return masked(name.partition("?")[0]) if name and "://" in name else name

    def describe(self) -> str:
        shard = f"shard {self.shard_name!r}" if self.shard_name else self.source and "its shard"
        return " of ".join(filter(None, [self.key, shard]))

    def checksum(self) -> int | None:
        """`None` unless this is the address of one sample alone."""
        shard = self.shard or self.source
        return zlib.crc32(ascii((shard, self.key)).encode()) if shard and self.key else None


Item = tuple[Address, Any]


class Pairing(NamedTuple):
    """A later step that goes by position. Unless `certain`, it is code that only may do so."""

    step: str
    certain: bool = False


WRAPPER = Pairing("the dataset's own code, which may pair samples by their position")


class Guard:
    """One for each iterator. `place` is where it is to start, as `tell` once gave it."""

    to_wrapper: Callable[[Iterable[Item]], Iterator[Item]]
    """The way into the loader's dataset, for a library's stream that is inside that."""

    def __init__(self, space: Workspace, state: WorkerState, place: Any = None) -> None:
        self.space, self.place, self.process = space, place, os.getpid()
        self.holes = state.get("holes", False)
        self.pins, self.deadly = state.get("pins", {}), state.get("deadly", {})
        self.damaged = dict(state.get("damaged", {}))
        self.repeats = outcome.repeats(space.rules, "labelled", whole=False)
        self.tell: Callable[[], Any] | None = None
        self.replays = not self.holes
        """Some stage cannot start from a place, so the way back is from the beginning."""
        self.alerts: deque[tuple[Incident, dict[int, list[int]]]] = deque()
        """Incidents that count even in a replay, each with its entry for `damaged`."""
        self.counter: Pairing | None = None
        """Set once some function has been seen to count its calls."""
        self.moved: Incident | None = None
        """The latest loss that has moved other samples."""
        self.lock = threading.RLock()
        self.in_a_row = Counter[str]()
        """By stage, the losses since its last good sample."""
        self.numbers: dict[str, Iterator[int]] = defaultdict(count)
        """For numbering each library's pipelines, and the faults that have no address."""
        self.in_sight: dict[int, Pairing | None] = {}
        """By id, the streams whose holes are not looked at on their way to the loader."""
        self.admit(space.config.dataset, None)
        died = "died_at" in state or self.deadly
        last = max(state.get("died_at", 0), state.get("count", 0))
        self._watch_until = last + _WATCHED if died else -1

    def admit(self, stream: Any, pairing: Pairing | None) -> None:
        self.in_sight[id(stream)] = pairing
        if f"{type(stream).__module__}.{type(stream).__name__}" in _BLIND_WRAPPERS:
            inner = vars(stream).get("datasets", [vars(stream).get("dataset")])
            for one in inner if isinstance(inner, list | tuple) else ():
                self.admit(one, pairing)

    @property
    def position(self) -> int:
        return self.space.progress.slots[progress.POSITION]

    @property
    def watching(self) -> bool:
        """A worker has died about here, so each stage is to say which sample it has in hand."""
        return self.position <= self._watch_until

    def report(self, incident: Incident) -> None:
        """For a fault that leaves no hole."""
        self.space.events.append(incident)

    def leave_out(self, hole: Incident, pairing: Pairing | None) -> None:
        """A hole goes no further, so the samples after it move up."""
        self.moves(hole, pairing)
        self.report(hole)

    def dropped(self, loss: Incident) -> None:
        """What the user's own handler drops is counted, and spends no budget."""
        self.report(replace(loss, result="filtered", error=None, obstacle=None))

    def moves(self, loss: Incident, pairing: Pairing | None) -> None:
        """Because of this loss, later samples may reach a step at other positions."""
        self.moved = loss
        if (pairing := pairing or self.counter) is not None:
            moved = replace(loss, detail=f"{loss.detail} It comes before {pairing.step}.".strip())
            if pairing.certain:
                raise Abandoned(replace(moved, obstacle="paired"))
            self.alerts.append((replace(moved, result="judged", risk="shift"), {}))

    def go_on(self, loss: Incident, stage: str) -> Incident:
        """The loss, unless the stream ends with it."""
        self.in_a_row[stage] += 1
        if loss.obstacle or self.in_a_row[stage] > _LOSSES_IN_A_ROW:
            raise Abandoned(replace(loss, obstacle=loss.obstacle or "endless"))
        return loss

    def lost(self, address: Address, cause: Cause, message: str) -> Incident:
        """A loss that came with no exception."""
        blame, message, key, _ = self.origin(address, Origin(Blame(), message))
        return Incident(self.position, "lost", cause, message, blame, key=key)

    def loss(self, error: BaseException, address: Address) -> Incident:
        """The loss of a sample to an exception, with no further try."""
        failed = recovery.first_try(self.space, self.position, error, None)
        return recovery.loss(self.space, Failure(self, address), [failed])

    def recover(self, error: BaseException, failure: "Failure") -> Loaded | Incident:
        """What a further try gives, or else the loss. A library's own thread may call this."""
        space = self.space
        with self.lock:
            outer, trace.current.context = trace.current.context, space.reads
            try:
                first = recovery.first_try(space, self.position, error, None)
                return recovery.recover(space, failure, first)
            finally:
                trace.current.context = outer

    def origin(self, address: Address, found: Origin) -> Origin:
        """A shard is never blamed as a file, since its other samples are sound."""
        where, shard, blame = address.describe(), address.shard_name, found.blame
        key = where if shard else f"{place(self.position)}, fault {next(self.numbers['fault'])}"
        if shard and (blame.path is None or not address.key):
            blame = Blame(None, (shard,))
        message = f"{where}: {found.message}" if where else found.message
        return Origin(blame, message, key, where and f"It is {where}.")


class Failure(NamedTuple):
    """One sample in one stage, or one shard, as the retry loop sees it."""

    guard: Guard
    address: Address
    run: Callable[[], Any] | None = None
    """A further try, where there can be one."""
    ask: Callable[[policy.Question, Sequence[Attempt]], Answer] | None = None

    def limits(self, tries: Sequence[Attempt], cause: Cause) -> tuple[bool, Literal[True]]:
        may_help = cause in policy.TRANSIENT or len(tries) == 1
        return may_help and self.run is not None, True

    def again(self, tries: Sequence[Attempt], watch: bool) -> Attempt:
        assert self.run is not None
        attempt = recovery.attempt(self.guard.space, tries[0].index, self.run, watch=True)
        return attempt._replace(drew=False)

    def find_out(self, question: policy.Question, tries: Sequence[Attempt]) -> Answer:
        return self.ask(question, tries) if self.ask else "unknown"

    def origin(self, tries: Sequence[Attempt], cause: Cause, message: str, lost: bool) -> Origin:
        return self.guard.origin(self.address, origin_in_stream(tries[-1], message, ""))


_fetching: ContextVar[Callable[[], Guard | None]] = ContextVar("fetching", default=lambda: None)


def current() -> Guard | None:
    """The guard of the loader that is fetching in this thread. A forked process has none."""
    guard = _fetching.get()()
    return guard if guard is not None and guard.process == os.getpid() else None


@contextmanager
def fetching(guard: Callable[[], Guard | None]) -> Iterator[None]:
    outer = _fetching.set(guard)
    try:
        yield
    finally:
        _fetching.reset(outer)


def changed(thing: Any, **attributes: Any) -> Any:
    """A shallow copy with other attributes, so that the user's own objects stay as they are."""
    clone = object.__new__(type(thing))
    vars(clone).update(vars(thing), **attributes)
    return clone


def place(position: int | None) -> str:
    """Tells a position in this worker's stream from the same one in any other's."""
    worker = get_worker_info()
    return f"rank {_torch.ranks()[1]}, worker {worker.id if worker else 0}, position {position}"


def origin_in_stream(failed: Attempt, message: str, key: str) -> Origin:
    """With the file that a reader failed on, or that the error names."""
    assert failed.error is not None
    path = failed.failed_on or next(iter(classify.files_named_by(failed.error)), None)
    if path is None or not (isinstance(failed.error, DecodeError) and failed.error._damaged):
        return Origin(Blame(path), message, key)
    state = (failed.opened or {}).get(path) or state_of(path, digest=False)
    return Origin(Blame(path, (), state, bad_bytes=True), message, key)
