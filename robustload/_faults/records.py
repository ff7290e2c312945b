"""A loader's use of its quarantine directory. Trouble with it costs a warning, never the run."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from robustload._faults import store
from robustload._faults.crash_report import WorkerExit, write_report
from robustload._faults.event import Incident
from robustload._faults.file_state import state_of
from robustload._faults.known import KnownFaults, file_key
from robustload._faults.outcome import Outcome
from robustload._faults.quarantine import Entry, Quarantine, read_entry
from robustload._faults.text import logger
from robustload._platform import path_key, version_of, when_free

_SAMPLE_RECORDS = 10_000
_READ_AT_ONCE = 1000
"""Of more new entries than this, each is read only when a sample needs its file."""


class Records:
    """Keeps `known.files` in step with the directory, or in memory alone where there is none."""

    def __init__(self, directory: str | os.PathLike[str] | None, known: KnownFaults) -> None:
        directory = directory or os.environ.get("ROBUSTLOAD_QUARANTINE_DIR")
        self._quarantine = Quarantine(directory) if directory else None
        self._known = known
        self._listing: dict[str, Hashable] = {}
        """The version of each entry at the last look."""
        self._paths: dict[str, str] = {}
        """The file that each entry which has been read is about."""
        self._samples: set[tuple[str, str]] = set()
        self._complained = False

    @property
    def directory(self) -> Path | None:
        return None if self._quarantine is None else self._quarantine.directory

    def refresh(self) -> None:
        """Take in what other runs and ranks have found or released since the last call."""
        if self._quarantine is None:
            return
        folder, listing, known = self._quarantine.directory / "entries", {}, self._known
        with suppress(OSError), os.scandir(folder) as files:
            listing = {file.name: version_of(file) for file in files if store.is_record(file.name)}
        for name in self._paths.keys() - listing.keys():
            known.learn("files", path_key(self._paths.pop(name)), None)
        new = [name for name, version in listing.items() if self._listing.get(name) != version]
        self._listing = listing
        if len(new) > _READ_AT_ONCE:
            known.learn("unread", None, (self._quarantine, frozenset(listing)))
            known.learn("check_files", None, True)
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
            if (key := path_key(entry.path)) not in self._known.files:
                self._known.learn("check_files", None, True)
            self._known.learn("files", key, entry)

    def forget(self, path: str) -> None:
        """Drop the entry of a file that has changed."""
        self._known.learn("files", path_key(path), None)
        if self._quarantine is not None:
            with suppress(OSError, store.UnreadableRecord):
                if read_entry(file := self._quarantine.file_for(path)).is_outdated():
                    when_free(file.unlink)

    def add(self, incident: Incident, decided: Outcome, dataset: str, **facts: Any) -> None:
        """`facts` are the record's `label`, `label_total`, `rank` and `report`."""
        blame, index = incident.blame, store.plain_index(incident.index)
        facts |= {
            "kind": incident.public_kind,
            "cause": incident.cause,
            "action": decided.action,
            "message": incident.message,
            "traceback": incident.error.traceback if incident.error else None,
        }
        if decided.record == "sample" or blame.path is None:
            candidates = [blame.path] if blame.path else list(blame.candidates)
            self._add_sample(
                dataset, index, facts | {"candidates": candidates, "key": incident.key}
            )
            return
        size, mtime_ns, digest = blame.state or state_of(blame.path, digest=False) or [None] * 3
        path = blame.path if "://" in blame.path else os.path.abspath(blame.path)
        earlier = self._known.file(path)
        decoders = {
            one.decoder for one in incident.exits if one.decoder and one.reading == blame.path
        }
        if (
            earlier is not None
            and earlier.keep_out
            and incident.cause == "hang"
            and not decided.keep_out
        ):
            return  # the verdict has come before the batch
        entry = Entry(
            path=path,
            size=size,
            mtime_ns=mtime_ns,
            digest=digest,
            keep_out=decided.keep_out,
            crashed_in=sorted(decoders.union(earlier.crashed_in if earlier else ())),
            hung_for=incident.exits[-1].hung_for if incident.exits else None,
            index=index,
            **facts,
        )
        self._known.learn("files", path_key(path), entry if entry.restricts else None)
        if decoders and size is not None:  # the entry bans them now, until the file changes
            self._known.learn("banned", file_key(path), None)
        if self._quarantine is not None:
            with self._writing():
                self._paths[self._quarantine.add(entry).name] = path

    def _add_sample(self, dataset: str, index: Any, facts: dict[str, Any]) -> None:
        key = dataset, facts["key"] or repr(index)
        if self._quarantine and key not in self._samples and len(self._samples) < _SAMPLE_RECORDS:
            self._samples.add(key)
            with self._writing():
                self._quarantine.add_sample(dataset, index, facts)

    def report(self, death: WorkerExit, facts: dict[str, Any]) -> str | None:
        """Write a crash report, and return its path."""
        if self._quarantine is not None:
            with self._writing():
                return write_report(self._quarantine.directory, death, facts)
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                logger.warning(
                    "robustload: cannot write to the quarantine directory %r (%s). The run goes "
                    "on, but later runs will not know of its faults.",
                    str(self.directory),
                    error.strerror or error,
                )
