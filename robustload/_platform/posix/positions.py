"""Give a forked process its own position in each file that it has inherited."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | getattr(os, "O_DIRECT", 0)


class FilePositions:
    """Where this process stands in each regular file that is open for reading only, and in the
    files in `also`. Make one just before a fork, and call `make_private` in the child."""

    def __init__(self, also: Iterable[IO[Any]] = ()) -> None:
        wanted = {file.fileno() for file in also}
        self._positions: list[tuple[int, os.stat_result, int, int]] = []
        for descriptor, (status, flags) in open_descriptors().items():
            is_read = flags & os.O_ACCMODE == os.O_RDONLY or descriptor in wanted
            if descriptor > 2 and is_read and stat.S_ISREG(status.st_mode):
                with suppress(OSError):
                    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                    self._positions.append((descriptor, status, flags, offset))

    def make_private(self) -> list[OSError]:
        """Open each file again in its descriptor's place, so that no other process moves its
        position. Returns an error, with the file's name, for each file that stays shared."""
        errors, now = [], open_descriptors()
        for descriptor, status, flags, offset in self._positions:
            if descriptor in now and os.path.samestat(now[descriptor][0], status):
                try:
                    open_again(descriptor, flags, offset)
                except OSError as error:
                    errors.append(error)
        return errors


def open_descriptors() -> dict[int, tuple[os.stat_result, int]]:
    """The status and the flags of each."""
    numbers: Iterable[int] = range(1024)
    with suppress(OSError):  # no /proc
        numbers = map(int, os.listdir(_DESCRIPTORS))
    found = {}
    for descriptor in numbers:
        with suppress(OSError):  # closed meanwhile, as the listing's own descriptor is
            found[descriptor] = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return found


def open_again(descriptor: int, flags: int, offset: int) -> None:
    """Linux's link opens even a deleted file. Elsewhere that link would share the position."""
    path = f"{_DESCRIPTORS}/{descriptor}"
    if (get_path := getattr(fcntl, "F_GETPATH", None)) is not None:
        path = os.fsdecode(fcntl.fcntl(descriptor, get_path, bytes(1024)).rstrip(b"\0"))
    try:
        fresh = os.open(path, flags & _KEPT_FLAGS)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.realpath(path)) from None
    try:
        if not os.path.sameopenfile(fresh, descriptor):
            raise OSError(0, "another file has taken its name", path)
        os.lseek(fresh, offset, os.SEEK_SET)
        os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(fresh)
