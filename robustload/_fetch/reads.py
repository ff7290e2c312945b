"""The loader's side of `trace`: what the image readers inside a sample say, and are told."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

from robustload import _readers
from robustload._faults import classify, trace
from robustload._faults.event import Blame, Incident, Result, key_of
from robustload._faults.file_state import FileState, state_of
from robustload._faults.known import KnownFaults, file_key
from robustload._faults.outcome import stays_out
from robustload._faults.quarantine import Entry
from robustload._faults.rules import Rules
from robustload._faults.types import Cause, DecodeError, Kind
from robustload._fetch.progress import READING_LENGTH, Progress
from robustload._user.boundary import Quarantined

_KEPT_PATHS = 8


class FailedRead(NamedTuple):
    index: Any
    path: str | None
    error: Exception | None
    reader: str | None = None


class Reads(trace.Context):
    """`index_now` gives the index of the sample that is loading."""

    rules: Rules

    def __init__(
        self, known: KnownFaults, progress: Progress, index_now: Callable[[], Any]
    ) -> None:
        self._known, self._progress, self._index_now = known, progress, index_now
        self.memo = {}
        self.heard: list[Incident | FailedRead] = []
        self.opened: dict[str, FileState | None] | None = None
        """During a watched try: its latest files, each as it was before it was read."""
        self.decoding: str | None = None
        """The file of the last decoder that started and has not returned."""
        self._reader: str | None = None
        """The last of the user's readers that started."""
        self._problems: dict[str, DecodeError | None] = {}

    def reading(self, path: str | None, decoder: str | None) -> None:
        known = self._known
        if decoder is None and path == self.decoding:  # the usual end of a read
            self.decoding, self._progress.slots[READING_LENGTH] = None, 0
            return
        if path is not None:
            entry = known.file(path) if known.files or known.unread else None
            # Only without rescue is a reader called on a file that it has crashed on.
            if entry and (keeps_out(entry, self.rules) or decoder in entry.crashed_in):
                raise Quarantined(path, entry)
            if self.opened is not None:
                self.note_file(path)
        if decoder in _readers.READERS:
            self._reader = decoder
            if self.heard and path is not None:
                self._forget_other_readers(path)
        self.decoding = path if decoder else None
        self._progress.reading(path, decoder)

    def _forget_other_readers(self, path: str) -> None:
        """The dataset gives a file to a second reader, whose result is then the one that counts."""
        key = key_of(self._index_now())
        self.heard[:] = [
            one
            for one in self.heard
            if isinstance(one, Incident)
            or (key_of(one.index), one.path) != (key, path)
            or one.reader == self._reader
        ]

    def note_file(self, path: str) -> None:
        if (opened := self.opened) is not None and path not in opened:
            opened[path] = None  # its digest opens it too
            opened[path] = state_of(path, digest=not self.rules.stream)
            if len(opened) > _KEPT_PATHS:
                del opened[next(iter(opened))]
            self._progress.opened(opened)

    def failed(self, path: str | None, error: Exception | None) -> None:
        self.heard.append(FailedRead(self._index_now(), path, error, self._reader))

    def tolerated(self, path: str | None, message: str, cause: Cause) -> None:
        self.heard.append(Incident(self._index_now(), "tolerated", cause, message, Blame(path)))

    def banned(self, path: str | None) -> frozenset[str]:
        known = self._known
        if not (known.banned or known.files or known.unread):
            return known.routed
        entry, key = known.file(path), file_key(path) if path else key_of(self._index_now())
        return known.routed.union(known.banned.get(key, ()), entry.crashed_in if entry else ())

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None:
        report = None
        if action == "rescued" and (entry := self._known.file(path)) and entry.crashed_in:
            kind, report, cause = (
                entry.kind,
                entry.report,
                "hang" if entry.kind == "hang" else cause,
            )
        note = Incident(
            self._index_now(), action, cause, message, Blame(path), kind=kind, report=report
        )
        self.heard.append(note)

    def take_of(self, index: Any) -> list[Incident | FailedRead]:
        """What has been heard of one sample."""
        key, heard = key_of(index), self.heard
        taken = [one for one in heard if key_of(one.index) == key]
        heard[:] = [one for one in heard if key_of(one.index) != key]
        return taken

    def incidents(self, heard: Sequence[Incident | FailedRead]) -> list[Incident]:
        """For samples that did load, so that the user's own code has handled any failed read."""
        found: dict[Hashable, Incident] = {}
        notes = [one for one in heard if isinstance(one, Incident)]
        rescued = {note.blame.path for note in notes if note.result == "rescued"}
        for one in heard:
            if isinstance(one, Incident):
                found.setdefault((key_of(one.index), one.blame.path, one.message), one)
            elif one.path not in rescued:
                incident = replace(self.handled(one), delivered=True)
                found.setdefault((key_of(one.index), one.path), incident)
        return list(found.values())

    def handled(self, read: FailedRead, then: str = "the dataset went on without it") -> Incident:
        index, path, error, _ = read
        cause = "none" if error is None else classify.cause_of(error)
        words = "the reader gave None" if error is None else classify.describe(error)
        if path is not None and error is None and not os.path.exists(path):
            cause, words = "missing", f"the file is missing ({words})"
        elif path is not None and cause in ("none", "exception"):
            if path not in self._problems:
                self._problems[path] = _readers.diagnose(path)
            if (problem := self._problems[path]) is not None:
                what = problem._problem.partition("\n")[0].partition(". ")[0].rstrip(".")
                cause, words = problem._cause, f"{what} ({words})"
        return Incident(index, "handled", cause, f"{words}; {then}", Blame(path))


def keeps_out(entry: Entry, rules: Rules) -> bool:
    """A scan's entry says only that our own decoders refuse the file. The user's reader may not."""
    only_scanned = entry.scanned and entry.kind == "error"
    return entry.keep_out and not only_scanned and stays_out(entry.kind, entry.hung_for, rules)


def kept_out(index: Any, path: str, entry: Entry, result: Result = "kept out") -> Incident:
    cause = cast(Cause, entry.cause)
    message = f"in quarantine until it is mended or released: {entry.message}"
    return Incident(
        index, result, cause, message, Blame(path), kind=entry.kind, report=entry.report
    )
