"""What a loader has learnt about samples and files.

The main process owns this. A worker starts with a copy, and is sent the changes since.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from robustload._faults import policy
from robustload._faults.event import Incident
from robustload._faults.file_state import stamp_of
from robustload._faults.quarantine import Entry, Quarantine, entry_name, readable_entry
from robustload._platform import path_key

Change = tuple[str, Hashable, Any]
"""An attribute of `KnownFaults`; a key in it, or `None` for all of it; and the value. A key whose
value is `None` is removed."""


def file_key(path: str) -> Hashable:
    return "file", path_key(path)


class KnownFaults:
    def __init__(self) -> None:
        self.files: dict[str, Entry] = {}
        """By `path_key`: the entries that keep a file out, or keep a decoder from it."""
        self.unread: tuple[Quarantine, frozenset[str]] | None = None
        """The names of further entries, each of which is read when a sample needs its file."""
        self.lost: dict[Hashable, Incident] = {}
        """By index: the samples that crashed, hung or had undecodable bytes."""
        self.missing: dict[Hashable, bool] = {}
        """The indices whose file was missing. They are tried again, but not waited for."""
        self.banned: dict[Hashable, frozenset[str]] = {}
        """By `file_key`, or else by index: the decoders that a process has ended in."""
        self.routed: frozenset[str] = frozenset()
        """The user's readers whose every read goes through the decoder chain."""
        self.proven = False
        """A sample has loaded."""
        self.check_files = False
        """Some bad file is not known by its index, so every sample's files must be looked up."""
        self.changes: list[Change] = []
        self.mended: list[str] = []
        """Files that `file` has found changed, for the caller to report and clear."""
        self._reader_crashes = Counter[str]()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "changes": []}

    def file(self, path: str | None) -> Entry | None:
        """The entry that still applies to a file."""
        if path is None or not (self.files or self.unread):
            return None
        entry = self.files.get(key := path_key(path))
        if entry is None and self.unread and (name := entry_name(key)) in self.unread[1]:
            entry = readable_entry(self.unread[0].directory / "entries" / name)
        if entry is None or not entry.restricts:
            return None
        if entry.is_outdated():
            self.files.pop(key, None)
            self.mended.append(key)
            return None
        return entry if stamp_of(path) is not None else None

    def learn(self, name: str, key: Hashable, value: Any) -> None:
        """Make a change, and keep it for the workers."""
        now = getattr(self, name)
        if value != (now if key is None else now.get(key)):
            self.changes.append((name, key, value))
            self.apply([(name, key, value)])

    def apply(self, changes: Iterable[Change]) -> None:
        for name, key, value in changes:
            if key is None:
                setattr(self, name, value.copy() if isinstance(value, dict) else value)
            elif value is None:
                getattr(self, name).pop(key, None)
            else:
                getattr(self, name)[key] = value

    def ban(self, key: Hashable, decoder: str) -> None:
        """Keep a decoder from one file or sample."""
        self.learn("banned", key, self.banned.get(key, frozenset()) | {decoder})

    def count_crash(self, reader: str) -> bool:
        """Count a crash in one of the user's readers. True when it makes the reader routed."""
        self._reader_crashes[reader] += 1
        if due := self._reader_crashes[reader] == policy.CRASHES_TO_ROUTE:
            self.learn("routed", None, self.routed | {reader})
        return due

    def forget_indices(self) -> None:
        """The dataset has changed, so an index that was lost may now be a sound sample."""
        for name in ("lost", "missing", "banned"):
            self.learn(name, None, {})
        self.learn("check_files", None, self.check_files or bool(self.files))
