"""What a loader has learned about samples and files. Workers get copies from the main process."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from robustload._faults.event import FaultEvent
from robustload._faults.file_state import FileState, has_changed, stamp_of
from robustload._faults.types import Cause, Kind
from robustload._platform import path_key


class KnownFile(NamedTuple):
    """What a quarantine entry says about a file, for as long as the file stays as it was."""

    state: FileState | None
    kind: Kind
    cause: Cause
    message: str
    keep_out: bool
    crashed_in: frozenset[str]
    report: str | None
    scanned: bool
    """Only our own decoders have refused the file, in a scan. The user's reader may accept it."""

    def loss(self, index: Any, path: str) -> FaultEvent:
        message = f"in quarantine until it is mended or released: {self.message}"
        return FaultEvent(
            index, self.cause, "skipped", message, path, self.kind, report=self.report
        )


@dataclass
class KnownFaults:
    files: dict[str, KnownFile] = field(default_factory=dict)
    """By the `path_key` of each."""
    lost: dict[Hashable, FaultEvent] = field(default_factory=dict)
    """By index: the samples that crashed, hung or had undecodable bytes."""
    missing: set[Hashable] = field(default_factory=set)
    """The indices whose file was missing. They are tried again, but not waited for."""
    crashed_on: dict[Hashable, frozenset[str]] = field(default_factory=dict)
    """By index: each sample that was loading when a worker ended, and the decoders to keep from
    it where no file's entry names them."""
    reader_crashes: dict[str, int] = field(default_factory=dict)
    routed: frozenset[str] = frozenset()
    """The user's readers whose every read goes through the decoder chain."""
    proven: bool = False
    """A sample has loaded."""
    check_files: bool = False
    """Look up every sample's files. That has a cost, and is needless while the loader knows all
    of its bad files by index."""
    check_readers: bool = False
    """Some reader has crashed on some input, and must be kept away from it."""
    files_version: int = 0
    """Rises when `files` changes, so that a large table is not sent to a worker twice."""
    mended: list[str] = field(default_factory=list)
    """Files that `file` has found changed, for the caller to report and clear."""

    def file(self, path: str | None) -> KnownFile | None:
        if not self.files or path is None:
            return None
        if (known := self.files.get(key := path_key(path))) is None:
            return None
        if has_changed(path, known.state):
            del self.files[key]
            self.mended.append(key)
            return None
        return known if stamp_of(path) is not None else None

    def set_file(self, path: str, known: KnownFile | None) -> None:
        if known is not None:
            self.files[path_key(path)] = known
        elif self.files.pop(path_key(path), None) is None:
            return
        self.files_version += 1

    def forget_indices(self) -> None:
        self.lost, self.missing, self.crashed_on = {}, set(), {}
        self.check_files |= bool(self.files)

    def may_have_lost(self, indices: list[Any]) -> bool:
        """False only if none of these samples is among the lost."""
        if not self.lost:
            return False
        return set(map(type, indices)) != {int} or not self.lost.keys().isdisjoint(indices)

    def update_for(self, files_version: int) -> "KnownFaults":
        """A copy for a worker that has that version of `files`."""
        return replace(self, files={} if files_version == self.files_version else self.files)

    def take(self, update: "KnownFaults") -> None:
        files = self.files if update.files_version == self.files_version else update.files
        vars(self).update(vars(update), files=files, mended=self.mended)
