"""The loader's side of a guarded stage: it tries a failed sample again, and keeps the faults."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from robustload import _torch
from robustload._faults import classify, policy, trace
from robustload._faults.event import FaultEvent
from robustload._faults.policy import Failure, Rescue, Retry
from robustload._faults.types import DecodeError
from robustload._fetch.read_context import FAILURES, Mode, ReadContext
from robustload._fetch.sample_loader import loss_from
from robustload._fetch.workspace import Workspace

_ARCHIVE = re.compile(r"""[^\s'"]+\.(tar|tgz)[^\s'"]*""")
_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?.*")


class Origin(NamedTuple):
    """Where a stream's sample comes from, as far as is known."""

    shard: str | None = None
    key: str | None = None
    """In words, such as `key '0018'` or `row 18`."""

    @property
    def shard_name(self) -> str | None:
        """The shard, without the tokens that a URL or WebDataset's `pipe:` command may hold."""
        if (name := self.shard) is not None and name.startswith("pipe:"):
            name = found[0] if (found := _ARCHIVE.search(name)) else None
        return _SECRETS.sub("", name) if name and "://" in name else name

    def describe(self) -> str:
        return " of ".join(
            filter(None, [self.key, self.shard_name and f"shard {self.shard_name!r}"])
        )


class _Current(threading.local):
    guard: "Guard | None" = None


_current = _Current()


def current() -> "Guard | None":
    """The guard of the loader that is fetching in this thread. A forked process has none."""
    guard = _current.guard
    return guard if guard is not None and guard.process == os.getpid() else None


class Guard:
    """One for each fetcher. `position` gives the number of samples that the stream has yielded."""

    def __init__(self, workspace: Workspace, position: Callable[[], int]) -> None:
        self.workspace, self._position, self.process = workspace, position, os.getpid()
        self.reset()

    def reset(self) -> None:
        """The stream starts again."""
        self.kept: dict[str, Any] = {}
        """What a library's adapter remembers during one pass."""
        self._faults: deque[FaultEvent] = deque()
        self._stop: tuple[BaseException, FaultEvent] | None = None
        self._serial = count()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.guard = _current.guard, self
        try:
            yield
        finally:
            _current.guard = outer

    def report(self, fault: FaultEvent) -> None:
        self._faults.append(fault)

    def take_faults(self) -> list[FaultEvent]:
        """A library's own threads may be adding more meanwhile."""
        return [self._faults.popleft() for _ in range(len(self._faults))]

    def give_up(self, error: BaseException, fault: FaultEvent) -> BaseException:
        """Returns the error, for the stage to raise. That ends the stream, and so the run."""
        self._stop = error, fault
        return error

    def take_stop(self, error: BaseException) -> FaultEvent | None:
        """The fault that stops the run, if `error` is one that a stage has given up on."""
        stop, self._stop = self._stop, None
        return stop[1] if stop is not None and stop[0] is error else None

    def fault(self, error: BaseException, origin: Origin) -> FaultEvent:
        """The loss of a sample to an exception, with no further try."""
        return self._from(origin, loss_from(self.workspace, self._position(), error))

    def try_again(
        self, error: BaseException, again: Callable[[], list[Any]], origin: Origin
    ) -> list[Any] | FaultEvent:
        """What `again` gives on a further try, or else the sample's loss."""
        workspace, first, failures = self.workspace, error, []
        outer, watched = trace.current.context, False
        context = outer.ended_try() if isinstance(outer, ReadContext) else None
        while True:
            failures.append(Failure(classify.cause_of(error), "stream", watched=watched))
            decision = policy.decide(failures, workspace.rules)
            if not isinstance(decision, Retry | Rescue):
                workspace.progress.done_reading()
                loss = stream_loss(workspace, self._position(), error, context)
                return self._from(origin, replace(loss, error=workspace.capture(first)))
            workspace.pause(decision.delay if isinstance(decision, Retry) else 0)
            context, watched = ReadContext(workspace, Mode.WATCHED, self._position), True
            try:
                with context:
                    outputs = again()
            except FAILURES as failure:
                workspace.raise_if_interruption(failure)
                error = failure
                continue
            notes = [self._from(origin, note) for note in context.take_notes()]
            if not any(note.action == "rescued" for note in notes):
                notes.append(self.fault(first, origin).survived())
            self._faults.extend(notes)
            return outputs

    def _from(self, origin: Origin, fault: FaultEvent) -> FaultEvent:
        """A shard is never blamed as a file, since its other samples are sound."""
        where, shard = origin.describe(), origin.shard_name
        key = where if shard and origin.key else f"{place(fault.index)}, fault {next(self._serial)}"
        if not where:
            return replace(fault, key=key)
        return replace(
            fault,
            key=key,
            message=f"{where}: {fault.message}",
            detail=f"It is {where}." if origin.key else f"It is in {where}.",
            candidates=(shard,) if shard and fault.path is None else (),
        )


def place(position: int) -> str:
    """Tells a position in this worker's stream from the same one in any other's."""
    worker = get_worker_info()
    return f"rank {_torch.ranks()[1]}, worker {worker.id if worker else 0}, position {position}"


def stream_loss(
    workspace: Workspace, position: int, error: BaseException, context: ReadContext | None
) -> FaultEvent:
    """The loss of a stream's sample, with the file that `context` or the error points to."""
    loss = loss_from(workspace, position, error)
    read = context and (context.decoding or context.failed_on)
    path = loss.path or read or next(iter(classify.files_named_by(error)), None)
    state = context.opened.get(path or "") if context else None
    lasting = isinstance(error, DecodeError) and error._damaged and state is not None
    record = path is None or loss.cause not in policy.PASSING
    key = place(position)
    return replace(loss, path=path, file_state=state, record=record, keep_out=lasting, key=key)
