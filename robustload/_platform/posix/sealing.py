"""On Linux, cut a forked child off from all that it could change for another process.

Its writes go nowhere, so that a dataset which logs or fills a cache still loads. A write that
cannot be diverted fails.
"""

import builtins
import ctypes
import io
import mmap
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustload._platform.posix.positions import FilePositions, open_again, open_descriptors

_libc = ctypes.CDLL(None)
_size = ctypes.c_size_t
_MAP_FIXED, _MAP_POPULATE, _NO_NEW_PRIVILEGES = 0x10, 0x8000, 38
_COPIED_AT_ONCE, _LARGEST_COPY = 2**20, 64 * 2**20
_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_ALL_CHANGES = 0b1_1111_1111_0010
"""Landlock's rights to write to a file, and to make or remove any."""
_CHANGING = ("mkdir", "rmdir", "remove", "unlink", "rename", "replace", "utime", "chmod")


def seal(kept: int, positions: FilePositions, makes_files: bool) -> None:
    """`kept` is the descriptor through which the child answers."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    _unshare_memory()
    positions.make_private()
    _disconnect(kept, nowhere)
    if not makes_files:
        _divert_writes(nowhere)
        _forbid_writes()


def _unshare_memory() -> None:
    """Shared tensors, counters and mapped files become private copies, or else read-only."""
    files = {
        (status.st_dev, status.st_ino): (descriptor, stat.S_ISREG(status.st_mode))
        for descriptor, (status, _) in open_descriptors().items()
    }
    access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, rights, offset, device, inode = line.split()[:5]
        if rights != "rw-s":
            continue
        first, end = (int(part, 16) for part in span.split("-"))
        start, size = _size(first), _size(end - first)
        major, minor = (int(part, 16) for part in device.split(":"))
        file, is_regular = files.get((os.makedev(major, minor), int(inode)), (None, True))
        if not is_regular:
            continue
        if file is not None:
            # Until a page is copied, it still shows what the parent writes.
            flags = private | (_MAP_POPULATE if size.value <= _COPIED_AT_ONCE else 0)
            _libc.mmap(start, size, access, flags, file, _size(int(offset, 16)))
        elif size.value <= _LARGEST_COPY:
            content = ctypes.string_at(first, size.value)
            _libc.mmap(start, size, access, private | mmap.MAP_ANONYMOUS, -1, _size(0))
            ctypes.memmove(first, content, size.value)
        else:
            _libc.mprotect(start, size, mmap.PROT_READ)


def _disconnect(kept: int, nowhere: int) -> None:
    """A client then connects anew, where its use of the parent's connection would break that."""
    closed, other_end = socket.socketpair()
    other_end.close()
    for descriptor, (status, flags) in open_descriptors().items():
        if descriptor in (kept, nowhere, closed.fileno()):
            continue
        mode, access = status.st_mode, flags & os.O_ACCMODE
        with suppress(OSError):
            if descriptor <= 2 or stat.S_ISFIFO(mode) or access == os.O_WRONLY:
                os.dup2(nowhere, descriptor)
            elif stat.S_ISSOCK(mode):
                os.dup2(closed.fileno(), descriptor)
            elif stat.S_ISREG(mode) and access == os.O_RDWR:
                try:
                    open_again(descriptor, os.O_RDONLY, os.lseek(descriptor, 0, os.SEEK_CUR))
                except OSError:
                    os.dup2(nowhere, descriptor)


def _divert_writes(nowhere: int) -> None:
    open_file, open_descriptor = io.open, os.open

    def diverted(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or not set(mode) & set("wax"):
            return open_file(file, mode, *args, **kwargs)
        kwargs.pop("opener", None)
        return open_file(os.dup(nowhere), mode, *args, **kwargs)

    def diverted_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        writes = flags & (os.O_ACCMODE | os.O_CREAT)
        return os.dup(nowhere) if writes else open_descriptor(path, flags, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = diverted
    vars(os).update(dict.fromkeys(_CHANGING, lambda *_, **__: None), open=diverted_descriptor)


def _forbid_writes() -> None:
    """For libraries that open files in C. A kernel without Landlock refuses these calls."""
    rights = ctypes.c_uint64(_ALL_CHANGES)
    if (ruleset := _libc.syscall(_CREATE_RULESET, ctypes.byref(rights), _size(8), 0)) >= 0:
        _libc.prctl(_NO_NEW_PRIVILEGES, _size(1), _size(0), _size(0), _size(0))
        _libc.syscall(_RESTRICT_SELF, ruleset, 0)
