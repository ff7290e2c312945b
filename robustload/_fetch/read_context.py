"""What one try of a sample, or one clean batch, opened and decoded."""

import copy
import os
import pickle
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import Any, Literal, Self

from robustload import _cache
from robustload._faults import trace
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.file_state import FileState, state_of
from robustload._faults.known import KnownFile
from robustload._faults.types import Cause, Kind
from robustload._fetch import dataset_info, progress
from robustload._fetch.config import FetchConfig
from robustload._fetch.workspace import Workspace
from robustload._platform import is_system_file

_KEPT_PATHS = 8
_READ_AGAIN = 16384
"""Bytes of a file that a reader may go back to, such as its header."""
_CODE = (".py", ".pyc", ".so", ".pyd", ".dll", ".pth", ".pyi")
_LIBRARIES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Mode(IntEnum):
    """How much attention reads get. Each mode does all that the one before it does."""

    PLAIN = 0
    """Tell the supervisor which decoder is running."""
    GUARDED = 1
    """Block reads of quarantined files."""
    WATCHED = 2
    """Note each file as it is before its read, give failed reads fallbacks, and use no cache."""
    SUSPECT = 3
    """Take a digest of every file, since the process may not live to say which is to blame."""


class Quarantined(BaseException):
    """A sample reached for a file that is kept out. It passes the user's `except Exception`."""

    def __init__(self, path: str, known: KnownFile) -> None:
        super().__init__(path)
        self.path, self.known = path, known


FAILURES = (Exception, SystemExit, Quarantined)
"""What counts as a sample's failure."""


def keeps_out(file: KnownFile, config: FetchConfig) -> bool:
    """A stream's files are never refused, since that would end its generator. In raise mode an
    undecodable file is tried again, for the sake of its own exception."""
    if not file.keep_out or file.scanned or config.stream:
        return False
    return config.mode != "raise" or file.kind != "error"


@cache
def listen_to_opens() -> None:
    """Have `ReadContext`s hear of every file that Python opens.

    An audit hook cannot be removed, so this is only for a dataset that does not name its files,
    once there is a file to find or to keep out.
    """

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(context := trace.current.context, ReadContext):
            file, _, flags = arguments
            if isinstance(file, str | bytes | os.PathLike) and not flags & os.O_WRONLY:
                context.opening(os.fsdecode(file))

    sys.addaudithook(on_event)


class ReadContext(trace.Context):
    """The loader's side of `trace`, for the thread that is inside this context manager.

    `index_now` gives the index of the sample that is loading.
    """

    _outer: trace.Context | None = None
    decoding: str | None = None
    """The file of the last decoder that started and has not returned."""
    failed_on: str | None = None
    """The last file on which one of the user's readers failed."""
    read_failed = False
    _failed_at: int | None = None
    bytes_seen = 0
    """How much may have been read from the files that were heard of."""

    def __init__(self, workspace: Workspace, mode: Mode, index_now: Callable[[], Any]) -> None:
        self._workspace, self._mode, self._index_now = workspace, mode, index_now
        self.rescue = workspace.config.rescue
        self._watched = mode >= Mode.WATCHED
        self.fallback = self.rescue and self._watched
        self.cache = None if self._watched else workspace.reads or _cache.in_use()
        self.value_range, self.memo = workspace.config.value_range, workspace.memo
        self.opened: dict[str, FileState | None] = {}
        """From `WATCHED` on: the latest files, each as it was before it was read."""
        self._notes: list[tuple[int, FaultEvent]] = []
        self._cleared: str | None = None

    def __enter__(self) -> Self:
        self._outer, trace.current.context = trace.current.context, self
        return self

    def __exit__(self, *exception: object) -> None:
        trace.current.context = self._outer

    def take_notes(self, failed_at: int | None = None) -> list[FaultEvent]:
        """The rescues and repairs so far, without those of a position whose sample failed."""
        notes, self._notes = self._notes, []
        return [note for position, note in notes if position != failed_at] if notes else []

    def ended_try(self) -> "ReadContext":
        """Of a batch's context: a copy that tells of the sample which has just failed."""
        ended = copy.copy(self)
        if self._failed_at != self._workspace.progress.slots[progress.POSITION]:
            ended.failed_on, ended.read_failed = None, False  # an earlier sample got over that
        self.decoding, self.failed_on, self.read_failed = None, None, False
        return ended

    def opening(self, path: str, decoder: str | None = None, *, image: bool = False) -> None:
        if not self._mode:
            return
        workspace = self._workspace
        if path is not self._cleared:  # one read announces its file several times
            if (known := workspace.known.file(path)) is None:
                self._cleared = path
            # Only without rescue is a reader called on a file that it has crashed on.
            elif keeps_out(known, workspace.config) or decoder in known.crashed_in:
                raise Quarantined(path, known)
        if self._watched:
            self._note_file(path, self._mode == Mode.SUSPECT or image)

    def _note_file(self, path: str, digest: bool) -> None:
        earlier = self.opened.get(path)
        state = earlier or state_of(path, digest=False)
        size = state.size if state else 0
        self.bytes_seen += size + min(size, _READ_AGAIN)
        if not _may_be_data(path):
            return
        if earlier is None:
            self._keep(path, state)
        if digest and state and state.digest is None and not self._workspace.config.stream:
            self.bytes_seen += size
            self._keep(path, state_of(path, digest=True))

    def _keep(self, path: str, state: FileState | None) -> None:
        self.opened[path] = state
        if len(self.opened) > _KEPT_PATHS:
            del self.opened[next(iter(self.opened))]
        if self._mode == Mode.SUSPECT:
            self._workspace.progress.opened(self.opened)

    def reading(self, path: str | None, decoder: str | None) -> None:
        if self._mode and path is not None and (decoder or path != self.decoding):
            self.opening(path, decoder, image=True)
        if decoder:
            self.decoding = path
            self._workspace.progress.reading(path, decoder)
        else:
            self.decoding = None
            self._workspace.progress.done_reading()

    def failed(self, path: str | None, error: Exception | None) -> None:
        self.failed_on, self.read_failed = path, True
        self._failed_at = self._workspace.progress.slots[progress.POSITION]

    def banned(self, path: str | None) -> frozenset[str]:
        known = self._workspace.known
        if not known.check_readers:
            return known.routed
        for_sample = known.crashed_on.get(key_of(self._index_now()), ()) if known.crashed_on else ()
        file = known.file(path)
        return known.routed.union(for_sample, file.crashed_in if file else ())

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None:
        report = None
        known = self._workspace.known.file(path) if action == "rescued" else None
        if known is not None and known.crashed_in:
            kind, report, cause = (
                known.kind,
                known.report,
                "hang" if known.kind == "hang" else cause,
            )
        event = FaultEvent(self._index_now(), cause, action, message, path, kind, report=report)
        self._notes.append((self._workspace.progress.slots[progress.POSITION], event))

    def warn(self, topic: str, message: str) -> None:
        self._workspace.warn(topic, message)

    def tolerated(self, path: str | None, message: str, cause: Cause) -> None:
        if not any(note.path == path and note.message == message for _, note in self._notes):
            self.note("repaired", "error", message, path, cause)

    def _spread(self, count: int) -> tuple[Any, list[int]]:
        dataset = dataset_info.without_subsets(self._workspace.config.dataset)
        length = 0 if self._workspace.config.stream else dataset_info.length_of(dataset) or 0
        count = min(count, length)
        return dataset, [number * length // count for number in range(count)]

    def named_files(self, count: int) -> list[tuple[str, ...]]:
        dataset, indices = self._spread(count)
        with self._workspace.aside():
            return [paths for index in indices if (paths := dataset_info.paths_of(dataset, index))]

    def survey(self, observe: Callable[[Callable[[], object]], Any], count: int) -> list[Any]:
        dataset, indices = self._spread(count)
        if not indices or sys.platform != "linux":
            return []
        theirs, ours = os.pipe()[::-1]
        if not (child := os.fork()):
            try:
                trace.current.context = context = trace.Context()
                context.rescue, context.memo = True, {}
                found = [observe(partial(dataset.__getitem__, index)) for index in indices]
                with open(theirs, "wb") as file:
                    pickle.dump(found, file)
            finally:
                os._exit(0)
        os.close(theirs)
        with open(ours, "rb") as file:
            data = file.read()
        os.waitpid(child, 0)
        return pickle.loads(data) if data else []


def _may_be_data(path: str) -> bool:
    return not (
        path.endswith(_CODE)
        or is_system_file(path)
        or any(folder in path for folder in _LIBRARIES)
        or os.path.isdir(path)
    )
