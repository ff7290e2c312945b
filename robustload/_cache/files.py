"""A file's bytes in memory, and the evidence that they are still what the file holds."""

import errno
import io
import os
import stat
import time
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest as digest_of

from robustload import _cache, _platform

LARGEST_FILE = 2**28
_SECOND = 10**9
_TICK, _COARSE_TICK = _SECOND // 20, 21 * _SECOND // 10
"""Bounds on the step of a file system's clock: of most, and of those that count whole seconds."""
_NO_TIME = 2 * _SECOND
"""Disk images that are built to be reproducible give every file a time of 0 or 1 s."""


class Stamp(NamedTuple):
    """What the file system says of a file."""

    size: int
    modified: int
    changed: int
    inode: int
    settled: bool
    """The last change is so long ago that a further one would get another time."""

    def vouches_for(self, later: "Stamp | None") -> bool:
        """Whether the file has certainly not changed between this stamp and a later one."""
        return self.settled and self == later

    def key(self, path: str, request: bytes) -> bytes | None:
        """Stands for a request of this version of this file, in later runs too. `None` if the
        stamp is not enough for that."""
        if not (self.settled and self.changed > _NO_TIME and _platform.STATS_SHOW_EDITS):
            return None
        name = (path if path[0] == "/" else os.path.abspath(path)).encode("utf-8", "surrogatepass")
        return digest_of(b"%d %d %d %d %d " % self + name + b"\0" + request)


def stamp_of(file: str | int) -> Stamp | None:
    """Of a path or a descriptor. `None` for all but a regular file of a size to hold in memory."""
    now = time.time_ns()
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= LARGEST_FILE):
        return None
    changed = status.st_ctime_ns if _platform.STATS_SHOW_EDITS else status.st_mtime_ns
    settled = now - changed > (_TICK if changed % _SECOND else _COARSE_TICK)
    return Stamp(status.st_size, status.st_mtime_ns, changed, status.st_ino, settled)


class Content:
    """An image's encoded bytes. `stamp` is from before they were read from the file `path`."""

    def __init__(
        self, data: bytes | memoryview, path: str | None = None, stamp: Stamp | None = None
    ) -> None:
        self.data, self.path, self.stamp = data, path, stamp
        self._digest: bytes | None = None

    @property
    def digest(self) -> bytes:
        """Of the bytes as they were when it was first asked for."""
        self._digest = self._digest or digest_of(self.data)
        return self._digest

    def is_unchanged(self) -> bool:
        """Whether a reader that has gone to the source itself since found these same bytes."""
        if self.path is None or self.stamp is None:
            return type(self.data) is bytes or digest_of(self.data) == self.digest
        if self.stamp.settled:
            return self.stamp.vouches_for(stamp_of(self.path))
        again = read_content(self.path, self.stamp)
        return again is not None and again.data == self.data


def read_content(path: str, stamp: Stamp) -> Content | None:
    """`None` if the read fails, or the file no longer has the size in `stamp`."""
    try:
        with io.FileIO(path) as file:
            data = file.readall()
    except OSError:
        return None
    return Content(data, path, stamp) if len(data) == stamp.size else None


class MemoryFile(io.RawIOBase):
    """The raw side of an open file whose bytes are in memory already.

    Code that asks for a descriptor gets the real file's, which then serves the reads too.
    """

    mode = "rb"

    def __init__(self, content: Content, name: str) -> None:
        self.content: Content | None = content
        self.name = name
        self._file: Any = io.BytesIO(content.data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        return self._file.readinto(buffer)

    def readall(self) -> Any:
        return self._file.read()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> Any:
        if self.content is not None:  # `BytesIO` would stop at the start, where a file refuses
            origins = {os.SEEK_CUR: self._file.tell(), os.SEEK_END: len(self.content.data)}
            if origins.get(whence, 0) + offset < 0:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return self._file.seek(offset, whence)

    def fileno(self) -> Any:
        reads = _cache.in_use()
        # The image readers do without a descriptor when they are refused one.
        if self.content is not None and not (reads and reads.decoding):
            real = io.FileIO(self.name)
            real.seek(self._file.tell())
            self._file, self.content = real, None
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()
        super().close()
