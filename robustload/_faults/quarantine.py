"""The quarantine: one record per bad file or sample. The files themselves are never touched."""

import dataclasses
import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from robustload._faults import store
from robustload._faults.file_state import FileState, has_changed
from robustload._faults.types import Kind
from robustload._platform import path_key

FORMAT = 1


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
    """A `Cause`. The first release wrote none."""
    scanned: bool = False
    """A scan wrote the entry: our own decoders refused the file, and the user's reader may not."""
    digest: str | None = None
    """The SHA-256 of the file's bytes."""

    @property
    def file_state(self) -> FileState | None:
        if self.size is None or self.mtime_ns is None:
            return None
        return FileState(self.size, self.mtime_ns, self.digest)

    def is_outdated(self, *, digest: bool = True) -> bool:
        """The file has changed. Without `digest`, only its size and time are compared."""
        return has_changed(self.path, self.file_state, digest=digest)


_TYPES: dict[str, Any] = {
    **dict.fromkeys(("path", "action", "message", "host", "time"), str),
    **dict.fromkeys(("size", "mtime_ns", "label_total"), int | None),
    **dict.fromkeys(("label", "report", "traceback", "cause", "digest"), str | None),
    **dict.fromkeys(("keep_out", "scanned"), bool),
    "crashed_in": list,
    "rank": int,
}
_FIELDS = {field.name for field in dataclasses.fields(Entry)}


def read_entry(file: Path) -> Entry:
    record = store.read_record(file, FORMAT)
    try:
        entry = Entry(**{name: value for name, value in record.items() if name in _FIELDS})
    except TypeError as error:
        raise store.UnreadableRecord("it lacks some of an entry's fields") from error
    if not (
        all(isinstance(getattr(entry, name), kind) for name, kind in _TYPES.items())
        and all(isinstance(name, str) for name in entry.crashed_in)
        and entry.kind in get_args(Kind)
    ):
        raise store.UnreadableRecord("one of its fields has the wrong type")
    return entry


def _file_name(key: bytes) -> str:
    return f"{hashlib.sha256(key).hexdigest()[:24]}.json"


class Quarantine:
    """A directory of records, which any number of processes may share."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(os.path.abspath(os.path.expanduser(directory)))

    def files(self) -> list[Path]:
        return store.record_files(self.directory / "entries")

    def file_for(self, path: str) -> Path:
        return self.directory / "entries" / _file_name(os.fsencode(path_key(path)))

    def entries(self, passed_over: Callable[[Path, str], object]) -> Iterator[tuple[Path, Entry]]:
        for file in self.files():
            try:
                yield file, read_entry(file)
            except store.UnreadableRecord as error:
                passed_over(file, str(error))

    def add(self, entry: Entry) -> None:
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
        store.write_record(file, {"format": FORMAT, **vars(entry)})

    def sample_files(self) -> list[Path]:
        return store.record_files(self.directory / "samples")

    def add_sample(self, dataset: str, index: Any, facts: dict[str, Any]) -> None:
        """Record a lost sample for which no file can be blamed. Such a record keeps nothing out."""
        name = _file_name(ascii((dataset, facts.get("key") or index)).encode())
        where = {"dataset": dataset, "index": index, "host": socket.gethostname()}
        record = {"format": FORMAT, **where, **facts, "time": store.now()}
        store.write_record(self.directory / "samples" / name, record)
