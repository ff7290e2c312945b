"""What a loader has learnt about samples and files, from its own faults and from the quarantine.

The main process owns this, and only there is it changed. A worker starts with a copy, and is sent
the changes since.
"""

import os
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustload._faults import policy, store
from robustload._faults.event import Incident, key_of
from robustload._faults.file_state import stamp_of
from robustload._faults.quarantine import Entry, Quarantine, entry_name, read_entry
from robustload._faults.text import logger
from robustload._platform import path_key, version_of, when_free

_READ_AT_ONCE = 1000
"""Of more new entries than this, each is read only when a sample needs its file."""

Change = tuple[str, Hashable, Any]
"""An attribute of `KnownFaults`; a key in it, or `None` for all of it; and the value. A key whose
value is `None` is removed."""


def file_key(path: str) -> Hashable:
    return "file", path_key(path)


class KnownFaults:
    def __init__(self) -> None:
        self.quarantine: Quarantine | None = None
        """Without one, all this is kept in memory alone."""
        self.files: dict[str, Entry] = {}
        """By `path_key`: the entries that keep a file out, or keep a decoder from it."""
        self.unread: frozenset[str] = frozenset()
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
        self._listing: dict[str, Hashable] = {}
        """The version of each entry in the directory, at the last look."""
        self._paths: dict[str, str] = {}
        """The file that each entry which has been read or written is about."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "changes": [], "_listing": {}}

    def file(self, path: str | None) -> Entry | None:
        """The entry that still applies to a file."""
        if path is None or not (self.files or self.unread):
            return None
        entry = self.files.get(key := path_key(path))
        if entry is None and self.quarantine and self.unread and entry_name(key) in self.unread:
            with suppress(store.UnreadableRecord):
                entry = read_entry(self.quarantine.file_for(path))
        if entry is None or not entry.restricts:
            return None
        if entry.is_outdated():
            self.files.pop(key, None)
            self.mended.append(key)
            return None
        return entry if stamp_of(path) is not None else None

    def apply(self, changes: Iterable[Change]) -> None:
        for name, key, value in changes:
            if key is None:
                setattr(self, name, value.copy() if isinstance(value, dict) else value)
            elif value is None:
                getattr(self, name).pop(key, None)
            else:
                getattr(self, name)[key] = value

    def _learn(self, name: str, key: Hashable, value: Any) -> None:
        """Make a change, and keep it for the workers."""
        now = getattr(self, name)
        if value != (now if key is None else now.get(key)):
            self.changes.append((name, key, value))
            self.apply([(name, key, value)])

    # From the loader's own faults.

    def add_loss(self, loss: Incident, *, by_index: bool) -> None:
        """A sample is kept out: by its index, or else through the entry of its file."""
        if by_index:
            self._learn("lost", key_of(loss.index), loss)
        else:
            self._learn("check_files", None, True)

    def add_missing(self, index: Any) -> None:
        self._learn("missing", key_of(index), True)

    def add_entry(self, entry: Entry) -> None:
        """Raises `OSError` if the entry, which is known by then, cannot be stored."""
        earlier, crashed_in = self.file(entry.path), entry.crashed_in
        if earlier is not None:
            if earlier.keep_out and entry.cause == "hang" and not entry.keep_out:
                return  # the verdict has come before the batch
            entry = replace(entry, crashed_in=sorted({*crashed_in, *earlier.crashed_in}))
        self._learn("files", path_key(entry.path), entry if entry.restricts else None)
        if crashed_in and entry.size is not None:  # the entry bans them, until the file changes
            self._learn("banned", file_key(entry.path), None)
        if self.quarantine is not None:
            self._paths[self.quarantine.add(entry).name] = entry.path

    def ban(self, key: Hashable, decoder: str) -> None:
        """Keep a decoder from one file or sample."""
        self._learn("banned", key, self.banned.get(key, frozenset()) | {decoder})

    def count_crash(self, reader: str) -> bool:
        """Count a crash in one of the user's readers. True when it makes the reader routed."""
        self._reader_crashes[reader] += 1
        if due := self._reader_crashes[reader] == policy.CRASHES_TO_ROUTE:
            self._learn("routed", None, self.routed | {reader})
        return due

    def forget_indices(self) -> None:
        """The dataset has changed, so an index that was lost may now be a sound sample."""
        for name in ("lost", "missing", "banned"):
            self._learn(name, None, {})
        self._learn("check_files", None, self.check_files or bool(self.files))

    # From the quarantine directory.

    def use(self, directory: str | os.PathLike[str] | None) -> None:
        """From now on use this directory, if one is given."""
        if directory and (quarantine := Quarantine(directory)) != self.quarantine:
            self._listing, self._paths = {}, {}
            self._learn("quarantine", None, quarantine)

    def refresh(self) -> None:
        """Take in what other runs and ranks have found or released since the last call."""
        if self.quarantine is None:
            return
        folder, listing = self.quarantine.directory / "entries", {}
        with suppress(OSError), os.scandir(folder) as files:
            listing = {file.name: version_of(file) for file in files if store.is_record(file.name)}
        for name in self._paths.keys() - listing.keys():
            self._learn("files", path_key(self._paths.pop(name)), None)
        new = [name for name, version in listing.items() if self._listing.get(name) != version]
        self._listing = listing
        if len(new) > _READ_AT_ONCE:
            self._learn("unread", None, frozenset(listing))
            self._learn("check_files", None, True)
            new = [name for name in new if name in self._paths]
        for name in new:
            self._read(folder / name)

    def _read(self, file: Path) -> None:
        try:
            entry = read_entry(file)
        except store.UnreadableRecord as error:
            if os.access(file, os.R_OK):  # else it is gone, or is about another user's private file
                logger.warning("robustload: passed over the entry %r: %s", str(file), error)
            return
        if entry.is_outdated(digest=False):  # the digest is compared when a sample needs the file
            self.forget(entry.path)
            return
        self._paths[file.name] = entry.path
        if entry.restricts:
            if (key := path_key(entry.path)) not in self.files:
                self._learn("check_files", None, True)
            self._learn("files", key, entry)

    def forget(self, path: str) -> None:
        """Drop the entry of a file that has changed."""
        self._learn("files", path_key(path), None)
        if self.quarantine is not None:
            with suppress(OSError, store.UnreadableRecord):
                if read_entry(file := self.quarantine.file_for(path)).is_outdated():
                    when_free(file.unlink)
