"""A file that several processes read and write, each at offsets of its own choice."""

import fcntl
import os
from multiprocessing.connection import Connection
from typing import Any, Self

from robustload._platform.posix.memory import unnamed_file


class SharedFile:
    """It can be pickled for a worker, and is closed when it is freed."""

    def __init__(self, holder: "Connection[Any, Any]") -> None:
        # multiprocessing knows how to send a Connection's descriptor to a worker.
        self._holder, self._descriptor = holder, holder.fileno()

    @classmethod
    def temporary(cls) -> Self:
        """An empty file in memory, which goes with the last process that has it, however that
        process ends."""
        return cls(Connection(unnamed_file()))

    @classmethod
    def named(cls, path: str, writable: bool) -> Self:
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        return cls(Connection(os.open(path, flags, 0o666)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._holder,)

    def size(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_END)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._descriptor, [buffer], offset)

    def write(self, offset: int, data: bytes | memoryview) -> int:
        return os.pwrite(self._descriptor, data, offset)

    def try_lock(self) -> bool:
        """Exclude other processes, but not this one's threads. A process's death unlocks."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
