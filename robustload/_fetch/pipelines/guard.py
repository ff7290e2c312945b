"""The loader's side of a guarded stage: it tries a failed sample again, and reports the faults."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from robustload import _torch
from robustload._faults import classify, policy
from robustload._faults.event import Blame, Incident
from robustload._faults.file_state import state_of
from robustload._faults.text import masked
from robustload._faults.types import Cause, DecodeError
from robustload._fetch import progress, recovery
from robustload._fetch.recovery import Answer, Loaded, Origin
from robustload._fetch.workspace import Attempt, Workspace

_ARCHIVE = re.compile(r"""[^\s'"]+\.(tar|tgz)[^\s'"]*""")


class Address(NamedTuple):
    """Where a stream's sample comes from, as far as is known."""

    shard: str | None = None
    key: str | None = None
    """In words, such as `key '0018'` or `row 18`."""

    @property
    def shard_name(self) -> str | None:
        """The shard, without the command that WebDataset's `pipe:` may put round it."""
        if (name := self.shard) is not None and name.startswith("pipe:"):
            name = found[0] if (found := _ARCHIVE.search(name)) else None
        return masked(name.partition("?")[0]) if name and "://" in name else name

    def describe(self) -> str:
        shard = self.shard_name and f"shard {self.shard_name!r}"
        return " of ".join(filter(None, [self.key, shard]))


class _Current(threading.local):
    guard: "Guard | None" = None


_current = _Current()


def current() -> "Guard | None":
    """The guard of the loader that is fetching in this thread. A forked process has none."""
    guard = _current.guard
    return guard if guard is not None and guard.process == os.getpid() else None


class Guard:
    """One for each fetcher."""

    def __init__(self, space: Workspace) -> None:
        self.space, self.process = space, os.getpid()
        self.reset(())

    def reset(self, deadly: Iterable[str]) -> None:
        """The stream starts again. `deadly` has the keys of samples that end the process."""
        self.kept: dict[str, Any] = {}
        """What a library's adapter remembers during one pass."""
        self.deadly = frozenset(deadly)
        self._stop: tuple[BaseException, Incident] | None = None
        self._serial = count()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.guard = _current.guard, self
        try:
            yield
        finally:
            _current.guard = outer

    def report(self, incident: Incident) -> None:
        self.space.events.append(incident)

    def give_up(self, error: BaseException, incident: Incident) -> BaseException:
        """Returns the error, for the stage to raise. That ends the stream."""
        self._stop = error, incident
        return error

    def take_stop(self, error: BaseException | None) -> Incident | None:
        """The fault that has ended the stream, if `error` is one that a stage has given up on."""
        stop, self._stop = self._stop, None
        return stop[1] if stop is not None and stop[0] is error else None

    def loss(self, error: BaseException, address: Address) -> Incident:
        """The loss of a sample to an exception, with no further try."""
        return recovery.loss(self.space, _Item(self, list, address), [self._failed(error)])

    def recover(
        self, error: BaseException, again: Callable[[], Any], address: Address
    ) -> Loaded | Incident:
        """What `again` gives on a further try, or else the sample's loss."""
        return recovery.recover(self.space, _Item(self, again, address), self._failed(error))

    def _failed(self, error: BaseException) -> Attempt:
        return self.space.failed(self.space.progress.slots[progress.POSITION], error, None)


class _Item(NamedTuple):
    """One sample in one stage, as the retry loop sees it."""

    guard: Guard
    run: Callable[[], Any]
    address: Address

    def limits(self, tries: Sequence[Attempt], cause: Cause) -> tuple[bool, bool]:
        return cause in policy.TRANSIENT or (
            len(tries) == 1 and self.guard.space.rules.rescue
        ), True

    def again(self, tries: Sequence[Attempt], watch: bool) -> Attempt:
        return self.guard.space.attempt(tries[0].index, self.run, watch=True)._replace(drew=False)

    def find_out(self, question: policy.Question, tries: Sequence[Attempt]) -> Answer:
        """Each try gets a copy of the input."""
        return "unknown"

    def origin(self, tries: Sequence[Attempt], cause: Cause, message: str, lost: bool) -> Origin:
        """A shard is never blamed as a file, since its other samples are sound."""
        where, shard, key = self.address.describe(), self.address.shard_name, self.address.key
        name = (
            where if shard and key else f"{place(tries[0].index)}, fault {next(self.guard._serial)}"
        )
        origin = origin_in_stream(tries[-1], f"{where}: {message}" if where else message, name)
        if not where:
            return origin
        blame = Blame(None, (shard,)) if shard and origin.blame.path is None else origin.blame
        return origin._replace(
            blame=blame, detail=f"It is {where}." if key else f"It is in {where}."
        )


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
