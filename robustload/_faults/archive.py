"""A loader's link to its quarantine directory. Trouble with it costs a warning, never the run."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustload._faults import store
from robustload._faults.incident import Incident, Known, KnownFile, stamp_of
from robustload._faults.quarantine import Entry, Quarantine, read_entry
from robustload._faults.report import Death, write_report

_log = logging.getLogger("robustload")


class Archive:
    """Keeps `known.files` in step with the directory, or in memory alone where there is none."""

    def __init__(self, directory: str | os.PathLike[str] | None, known: Known) -> None:
        directory = directory or os.environ.get("ROBUSTLOAD_QUARANTINE_DIR")
        self._quarantine = Quarantine(directory) if directory else None
        self._known = known
        self._read: dict[Path, tuple[object, str | None]] = {}
        self._complained = False

    @property
    def directory(self) -> Path | None:
        return None if self._quarantine is None else self._quarantine.directory

    def refresh(self) -> None:
        """Take in what other runs and ranks found or released, and forget mended files."""
        if self._quarantine is None:
            return
        present = {file: stamp_of(str(file)) for file in self._quarantine.files()}
        for file, (stamp, path) in list(self._read.items()):
            if file not in present:
                self._forget(path)
            mended = path in self._known.files and self._known.file(path) is None
            if mended or present.get(file) != stamp:
                del self._read[file]
        for file in present.keys() - self._read.keys():
            try:
                entry = read_entry(file)
            except store.UnreadableRecord as error:
                if file.exists():
                    _log.warning("robustload: passed over the entry %r: %s", str(file), error)
                self._read[file] = present[file], None
                continue
            if entry.is_outdated():
                self._forget(entry.path)
                with suppress(OSError):
                    file.unlink()
            else:
                self._read[file] = present[file], entry.path
                news = entry.path not in self._known.files
                self._learn(entry)
                self._known.wary |= news and entry.path in self._known.files

    def record(
        self,
        incident: Incident,
        rank: int,
        label_of: Callable[[Any], tuple[str | None, int | None]],
        crashed_in: frozenset[str] = frozenset(),
    ) -> None:
        if incident.path is None:
            return
        size, mtime_ns = incident.stamp or stamp_of(incident.path) or (None, None)
        label, label_total = label_of(incident.index)
        earlier = self._known.file(incident.path)
        entry = Entry(
            path=os.path.abspath(incident.path),
            size=size,
            mtime_ns=mtime_ns,
            kind=incident.kind,
            action=incident.outcome,
            message=incident.message,
            keep_out=incident.keep_out and size is not None,
            crashed_in=sorted(crashed_in.union(earlier.crashed_in if earlier else ())),
            index=store.plain_index(incident.index),
            label=label,
            label_total=label_total,
            report=incident.report,
            traceback=incident.caught.traceback if incident.caught else None,
            rank=rank,
        )
        self._learn(entry)
        if self._quarantine is not None:
            try:
                self._quarantine.add(entry)
            except OSError as error:
                self._complain(error)

    def report(self, death: Death, facts: dict[str, Any]) -> str | None:
        if self._quarantine is None:
            return None
        try:
            return write_report(self._quarantine.directory, death, facts)
        except OSError as error:
            self._complain(error)
            return None

    def _learn(self, entry: Entry) -> None:
        if entry.keep_out or entry.crashed_in:
            self._known.files[entry.path] = KnownFile(
                entry.stamp,
                entry.kind,
                entry.message,
                entry.keep_out,
                frozenset(entry.crashed_in),
                entry.report,
            )

    def _forget(self, path: str | None) -> None:
        if path is not None and self._known.files.pop(path, None) is not None:
            for key, incident in list(self._known.lost.items()):
                if incident.path is not None and os.path.abspath(incident.path) == path:
                    del self._known.lost[key]

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            _log.warning(
                "robustload: cannot write to the quarantine directory %r (%s). The run goes on, "
                "but later runs will not know of its faults.",
                str(self.directory),
                error.strerror or error,
            )
