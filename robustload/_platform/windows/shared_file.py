"""A file that several processes read and write, each at offsets of its own choice."""

import ctypes
import io
import msvcrt
import os
import secrets
import tempfile
import threading
from ctypes.wintypes import HANDLE
from typing import Any, Self

from robustload._platform.windows import api

_READ, _WRITE, _SHARE_ALL = 0x80000000, 0x40000000, 0x7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_STAY_IN_MEMORY, _DELETE_ON_CLOSE = 0x100, 0x04000000
_LOCKED_BYTE = 2**40
"""A lock here also stops reads of its bytes, so it lies beyond any data."""


class SharedFile:
    """It can be pickled for a worker, and is closed when it is freed."""

    _file: io.FileIO

    def __init__(self, path: str, writable: bool, creation: int, flags: int = 0) -> None:
        access = _READ | _WRITE * writable
        handle = api.CreateFile(path, access, _SHARE_ALL, None, creation, flags, None)
        if handle == HANDLE(api.NO_FILE).value:
            error = ctypes.WinError(ctypes.get_last_error())
            error.filename = path
            raise error
        self._descriptor = msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
        self._file = io.FileIO(self._descriptor, "r+" if writable else "r")
        self._again = path, writable, _OPEN_ALWAYS if creation == _OPEN_ALWAYS else _OPEN_EXISTING
        self._position = threading.RLock()

    @classmethod
    def temporary(cls) -> Self:
        """An empty file that Windows keeps in memory while it can, and deletes with the last
        process that has it, however that process ends."""
        path = os.path.join(tempfile.gettempdir(), f"robustload-{secrets.token_hex(8)}.tmp")
        return cls(path, True, _CREATE_NEW, _STAY_IN_MEMORY | _DELETE_ON_CLOSE)

    @classmethod
    def named(cls, path: str, writable: bool) -> Self:
        return cls(path, writable, _OPEN_ALWAYS if writable else _OPEN_EXISTING)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._again

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def size(self) -> int:
        with self._position:
            return self._file.seek(0, os.SEEK_END)

    def read(self, offset: int, length: int) -> bytes:
        with self._position:
            self._file.seek(offset)
            return self._file.read(length)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._position:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def write(self, offset: int, data: bytes | memoryview) -> int:
        with self._position:
            self._file.seek(offset)
            return self._file.write(data)

    def try_lock(self) -> bool:
        """Exclude other processes, but not this one's threads. A process's death unlocks."""
        try:
            self._locking(msvcrt.LK_NBLCK)
        except PermissionError:
            return False
        return True

    def unlock(self) -> None:
        self._locking(msvcrt.LK_UNLCK)

    def _locking(self, operation: int) -> None:
        with self._position:
            self._file.seek(_LOCKED_BYTE)
            msvcrt.locking(self._descriptor, operation, 1)
