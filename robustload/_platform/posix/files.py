"""Open files on their way into a worker: inherited by a fork, or handed to a running process."""

import fcntl
import os
import resource
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import set_spawning_popen
from typing import IO, Any, NamedTuple

from robustload._platform.channel import Channel
from robustload._platform.posix.channel import UnixChannel

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_MANY_DESCRIPTORS = 64
_arriving: list[UnixChannel] = []


class _Position(NamedTuple):
    descriptor: int
    file: tuple[int, int]
    """The device and the inode."""
    flags: int
    offset: int


class FilePositions:
    """Where this process stands in each regular file that is open for reading only, and in the
    files in `also`. Make one just before a fork, and call `make_private` in the child."""

    def __init__(self, also: Iterable[IO[Any]] = ()) -> None:
        wanted = {file.fileno() for file in also}
        self._positions: list[_Position] = []
        for descriptor in open_descriptors():
            with suppress(OSError):  # closed meanwhile, as the listing's own descriptor is
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if flags & os.O_ACCMODE == os.O_RDONLY or descriptor in wanted:
                    status = os.fstat(descriptor)
                    if stat.S_ISREG(status.st_mode):
                        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                        file = status.st_dev, status.st_ino
                        self._positions.append(_Position(descriptor, file, flags, offset))

    def make_private(self) -> list[OSError]:
        """Open each file again in its descriptor's place, so that no other process moves its
        position. Returns an error, with the file's name, for each file that stays shared."""
        errors = []
        for position in self._positions:
            if _file_of(position.descriptor) == position.file:
                try:
                    _open_again(position)
                except OSError as error:
                    errors.append(error)
        return errors


def open_descriptors() -> list[int]:
    try:
        return [number for number in map(int, os.listdir(_DESCRIPTORS)) if number > 2]
    except OSError:  # no /proc
        return list(range(3, 1024))


def _file_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_again(position: _Position) -> None:
    """Linux's link opens even a deleted file. Elsewhere that link would share the position."""
    descriptor = position.descriptor
    path = f"{_DESCRIPTORS}/{descriptor}"
    if (get_path := getattr(fcntl, "F_GETPATH", None)) is not None:
        path = os.fsdecode(fcntl.fcntl(descriptor, get_path, bytes(1024)).rstrip(b"\0"))
    kept = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | getattr(os, "O_DIRECT", 0)
    try:
        fresh = os.open(path, position.flags & kept)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.realpath(path)) from None
    try:
        if _file_of(fresh) != position.file:
            raise OSError(0, "another file has taken its name", path)
        os.lseek(fresh, position.offset, os.SEEK_SET)
        os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(fresh)


@contextmanager
def handing_over(process: Any, channel: Channel) -> Iterator[None]:
    """Let this thread pickle, for a running `multiprocessing` process, what otherwise only a
    starting one can be given: locks, queues, shared values and tensors.

    Send the pickle on `channel`, and load it within `taking_over`.
    """
    assert isinstance(channel, UnixChannel)
    set_spawning_popen(_Handover(channel))  # type: ignore[arg-type]
    try:
        yield
    finally:
        set_spawning_popen(None)


@contextmanager
def taking_over(channel: Channel) -> Iterator[None]:
    """In the worker: load a pickle that was made within `handing_over`."""
    assert isinstance(channel, UnixChannel)
    _arriving.append(channel)
    try:
        yield
    finally:
        _arriving.pop().incoming.clear()  # the objects that were loaded own them now


class _Handover:
    """Takes the place of multiprocessing's `Popen`, and sends descriptors over the channel."""

    def __init__(self, channel: UnixChannel) -> None:
        self._channel, self._count = channel, 0

    def duplicate_for_child(self, descriptor: int) -> int:
        if self._count == _MANY_DESCRIPTORS:  # until they arrive, each counts twice
            with suppress(OSError, ValueError):
                most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._channel.outgoing.append(os.dup(descriptor))
        self._count += 1
        return self._count - 1

    class DupFd:
        def __init__(self, number: int) -> None:
            self._number = number

        def detach(self) -> int:
            return _arriving[-1].incoming[self._number]
