"""What a file was like at some moment, to tell later whether it has changed."""

import hashlib
import os
import stat
from typing import NamedTuple

from robustload._faults import trace

_LARGEST_DIGESTED = 64 * 2**20


class FileState(NamedTuple):
    size: int
    mtime_ns: int
    digest: str | None = None
    """Of the bytes. A backup that is restored with its times differs only here."""


def stamp_of(path: str | None) -> tuple[int, int] | None:
    """A file's size and modification time in nanoseconds, or `None` if it cannot be seen."""
    state = None if path is None else state_of(path, digest=False)
    return None if state is None else (state.size, state.mtime_ns)


def state_of(path: str, *, digest: bool) -> FileState | None:
    """With `digest`, a regular file of up to 64 MB is read. No loader hears of that read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    state = FileState(status.st_size, status.st_mtime_ns)
    if not (digest and stat.S_ISREG(status.st_mode) and state.size <= _LARGEST_DIGESTED):
        return state
    context, trace.current.context = trace.current.context, None
    try:
        with open(path, "rb", buffering=0) as file:
            return state._replace(digest=hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:
        return state
    finally:
        trace.current.context = context


def has_changed(path: str, earlier: FileState | None, *, digest: bool = True) -> bool:
    """A file that cannot be seen has not changed: it may be on another host's disk."""
    digest = digest and earlier is not None and earlier.digest is not None
    if (now := state_of(path, digest=digest)) is None:
        return False
    return earlier is None or now[:2] != earlier[:2] or now.digest not in (None, earlier.digest)
