"""The quarantine: one record per bad file or sample. The files themselves are never touched."""

import dataclasses
import hashlib
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustload._faults import first_release, store
from robustload._faults.event import Incident
from robustload._faults.file_state import FileState, has_changed, state_of
from robustload._faults.outcome import Outcome
from robustload._faults.types import Kind
from robustload._platform import path_key

FORMAT = 1
_HUNG_FOR = re.compile(r"hung for ([\d.]*\d) s")


@dataclass(frozen=True)
class Entry:
    path: str
    """Absolute."""
    size: int | None
    mtime_ns: int | None
    kind: Kind
    action: str
    message: str
    keep_out: bool = False
    crashed_in: list[str] = field(default_factory=list)
    """The readers and decoders that crashed or hung on the file."""
    index: Any = None
    label: str | None = None
    label_total: int | None = None
    """How many samples of the dataset have that label."""
    report: str | None = None
    traceback: str | None = None
    host: str = field(default_factory=socket.gethostname)
    rank: int = 0
    time: str = field(default_factory=store.now)
    cause: str | None = None
    """A `Cause`."""
    scanned: bool = False
    """A scan wrote the entry: our own decoders refused the file, and the user's reader may not."""
    digest: str | None = None
    """The SHA-256 of the file's bytes."""
    hung_for: float | None = None
    """The timeout that the file went past."""

    @property
    def restricts(self) -> bool:
        """It keeps the file out, or keeps a decoder from it."""
        return self.keep_out or bool(self.crashed_in)

    @property
    def file_state(self) -> FileState | None:
        if self.size is None or self.mtime_ns is None:
            return None
        return FileState(self.size, self.mtime_ns, self.digest)

    def is_outdated(self, *, digest: bool = True) -> bool:
        """The file has changed. Without `digest`, only its size and time are compared."""
        return has_changed(self.path, self.file_state, digest=digest)


def facts_of(incident: Incident, decided: Outcome) -> dict[str, Any]:
    """What every record of a fault has, be it about a file or about a sample."""
    return {
        "index": store.plain_index(incident.index),
        "kind": incident.public_kind,
        "cause": incident.cause,
        "action": decided.action,
        "message": incident.message,
        "traceback": incident.error.traceback if incident.error else None,
    }


def entry_for(path: str, incident: Incident, decided: Outcome, facts: dict[str, Any]) -> Entry:
    """For the file that is blamed. `facts` are those of `facts_of`, and what the loader adds."""
    size, mtime_ns, digest = incident.blame.state or state_of(path, digest=False) or [None] * 3
    decoders = {one.decoder for one in incident.exits if one.decoder and one.reading == path}
    return Entry(
        path=path if "://" in path else os.path.abspath(path),
        size=size,
        mtime_ns=mtime_ns,
        digest=digest,
        keep_out=decided.keep_out,
        crashed_in=sorted(decoders),
        hung_for=incident.exits[-1].hung_for if incident.exits else None,
        **facts,
    )


def read_entry(file: Path) -> Entry:
    record = store.read_record(file, FORMAT)
    message = str(record.get("message"))
    if "hung_for" not in record and (found := _HUNG_FOR.search(message)):
        record["hung_for"] = float(found[1])  # before 0.2.0 only the message had it
    record["cause"] = record.get("cause") or first_release.cause_of(
        str(record.get("kind")), message
    )
    return store.converted(record, Entry)


def entry_name(key: str) -> str:
    """The name of the record for a file's `path_key`, or for any other key."""
    return f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}.json"


@dataclass(init=False)
class Quarantine:
    """A directory of records, which any number of processes may share."""

    directory: Path

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(os.path.abspath(os.path.expanduser(directory)))

    def files(self) -> list[Path]:
        return store.record_files(self.directory / "entries")

    def file_for(self, path: str) -> Path:
        return self.directory / "entries" / entry_name(path_key(path))

    def entries(self, passed_over: Callable[[Path, str], object]) -> Iterator[tuple[Path, Entry]]:
        for file in self.files():
            try:
                yield file, read_entry(file)
            except store.UnreadableRecord as error:
                passed_over(file, str(error))

    def add(self, entry: Entry) -> Path:
        """Record `entry`, keeping what an earlier entry for the same bytes knew of crashes."""
        file = self.file_for(entry.path)
        with suppress(store.UnreadableRecord):
            earlier = read_entry(file)
            if (earlier.size, earlier.mtime_ns) == (entry.size, entry.mtime_ns):
                entry = dataclasses.replace(
                    entry,
                    crashed_in=sorted({*earlier.crashed_in, *entry.crashed_in}),
                    report=entry.report or earlier.report,
                )
        store.write_record(file, {"format": FORMAT, **vars(entry)}, [entry.path])
        return file

    def sample_files(self) -> list[Path]:
        return store.record_files(self.directory / "samples")

    def add_sample(self, dataset: str, facts: dict[str, Any]) -> None:
        """Record a lost sample for which no file can be blamed. Such a record keeps nothing out."""
        name = entry_name(ascii((dataset, facts.get("key") or facts["index"])))
        where = {"dataset": dataset, "host": socket.gethostname()}
        record = {"format": FORMAT, **where, **facts, "time": store.now()}
        store.write_record(self.directory / "samples" / name, record, facts.get("candidates", ()))
