"""A loader's use of its quarantine directory. Trouble with it costs a warning, never the run."""

import logging
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from robustload._faults import store
from robustload._faults.crash_report import WorkerExit, write_report
from robustload._faults.event import FaultEvent
from robustload._faults.file_state import state_of
from robustload._faults.known import KnownFaults, KnownFile
from robustload._faults.quarantine import Entry, Quarantine, read_entry
from robustload._faults.types import Cause
from robustload._platform import path_key, version_of, when_free

_log = logging.getLogger("robustload")
_SAMPLE_RECORDS = 10_000


class Records:
    """Keeps `known.files` in step with the directory, or in memory alone where there is none."""

    def __init__(self, directory: str | os.PathLike[str] | None, known: KnownFaults) -> None:
        directory = directory or os.environ.get("ROBUSTLOAD_QUARANTINE_DIR")
        self._quarantine = Quarantine(directory) if directory else None
        self._known = known
        self._listing: dict[str, Hashable] = {}
        """The version of each entry at the last look."""
        self._paths: dict[str, str] = {}
        """The file that each entry is about."""
        self._samples: set[tuple[str, str]] = set()
        self._complained = False

    @property
    def directory(self) -> Path | None:
        return None if self._quarantine is None else self._quarantine.directory

    def refresh(self) -> None:
        """Take in what other runs and ranks have found or released since the last call."""
        if self._quarantine is None:
            return
        folder, listing = self._quarantine.directory / "entries", {}
        with suppress(OSError), os.scandir(folder) as files:
            listing = {file.name: version_of(file) for file in files if store.is_record(file.name)}
        for name in self._paths.keys() - listing.keys():
            self._known.set_file(self._paths.pop(name), None)
        for name, version in listing.items():
            if self._listing.get(name) != version:
                self._read(folder / name)
        self._listing = listing

    def _read(self, file: Path) -> None:
        try:
            entry = read_entry(file)
        except store.UnreadableRecord as error:
            if file.exists():
                _log.warning("robustload: passed over the entry %r: %s", str(file), error)
            return
        if entry.is_outdated(digest=False):  # the digest is compared when a sample needs the file
            self.forget(entry.path)
            return
        news = (key := path_key(entry.path)) not in self._known.files
        self._paths[file.name] = entry.path
        self._learn(entry)
        self._known.check_files |= news and key in self._known.files

    def forget(self, path: str) -> None:
        """Drop the entry of a file that has changed."""
        self._known.set_file(path, None)
        if self._quarantine is not None:
            with suppress(OSError, store.UnreadableRecord):
                if read_entry(file := self._quarantine.file_for(path)).is_outdated():
                    when_free(file.unlink)

    def add(
        self,
        event: FaultEvent,
        dataset: str,
        facts: dict[str, Any],
        crashed_in: frozenset[str] = frozenset(),
    ) -> None:
        """Record a fault. `facts` are the record's `label`, `label_total` and `rank`."""
        facts = facts | {
            "kind": event.public_kind,
            "cause": event.cause,
            "action": event.action,
            "message": event.message,
            "report": event.report,
            "traceback": event.error.traceback if event.error else None,
        }
        index = store.plain_index(event.index)
        if event.path is None:
            self._add_sample(
                dataset, index, facts | {"candidates": list(event.candidates), "key": event.key}
            )
            return
        state = event.file_state or state_of(event.path, digest=False)
        size, mtime_ns, digest = state or (None, None, None)
        path = os.path.abspath(event.path)
        if (earlier := self._known.file(path)) is not None:
            crashed_in |= earlier.crashed_in
        entry = Entry(
            path=path,
            size=size,
            mtime_ns=mtime_ns,
            digest=digest,
            keep_out=event.keep_out and state is not None,
            crashed_in=sorted(crashed_in),
            index=index,
            **facts,
        )
        self._learn(entry)
        if self._quarantine is not None:
            with self._writing():
                self._quarantine.add(entry)
                self._paths[self._quarantine.file_for(path).name] = path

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

    def _learn(self, entry: Entry) -> None:
        if not (entry.keep_out or entry.crashed_in):
            return
        cause = entry.cause or ("damaged" if entry.kind == "error" else entry.kind)
        known = KnownFile(
            state=entry.file_state,
            kind=entry.kind,
            cause=cast(Cause, cause),
            message=entry.message,
            keep_out=entry.keep_out,
            crashed_in=frozenset(entry.crashed_in),
            report=entry.report,
            scanned=entry.scanned and entry.kind == "error",
        )
        self._known.set_file(entry.path, known)
        self._known.check_readers |= bool(entry.crashed_in)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                _log.warning(
                    "robustload: cannot write to the quarantine directory %r (%s). The run goes "
                    "on, but later runs will not know of its faults.",
                    str(self.directory),
                    error.strerror or error,
                )
