"""Shared memory with no name, which the kernel frees when its last user is gone.

Mappings come from libc, because Python's `mmap` keeps a descriptor open for each.
"""

import ctypes
import mmap
import os
import secrets
import sys
import tempfile
from functools import partial
from typing import Self

from robustload._platform.channel import Channel
from robustload._platform.mapping import Mapping
from robustload._platform.posix.channel import UnixChannel

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value
_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
_CLOEXEC = 1
_PUNCH_HOLE_KEEP_SIZE = 0x02 | 0x01
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _memfd() -> int:
    """From libc, because conda's builds of Python lack `os.memfd_create`."""
    return (
        int(_libc.memfd_create(b"robustload", _CLOEXEC)) if hasattr(_libc, "memfd_create") else -1
    )


def _shm() -> int:
    """POSIX shared memory, whose name is removed at once. On macOS it can be mapped, but not read
    or written as a file, and its name has at most 31 characters."""
    import _posixshmem  # libc's shm_open is variadic, which ctypes gets wrong on Apple silicon

    name = f"/robustload-{secrets.token_hex(8)}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def has_memfd() -> bool:
    if (descriptor := _memfd()) >= 0:
        os.close(descriptor)
    return descriptor >= 0


def unnamed_file() -> int:
    """A descriptor for an empty file that can grow. Without memfd, the file is on disk."""
    if (descriptor := _memfd()) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def unnamed_memory(size: int) -> int:
    """A descriptor for `size` bytes. A memfd does not count against the size of /dev/shm."""
    if (descriptor := _memfd()) < 0:
        try:
            descriptor = _shm()
        except OSError:  # a sandbox may have no /dev/shm either
            descriptor = unnamed_file()
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)  # no memory is an error now, not SIGBUS later
        else:
            os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def discard(descriptor: int, length: int) -> None:
    """Free the first `length` bytes of a file that is still being appended to."""
    if sys.platform == "linux":
        _libc.fallocate(
            descriptor, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(length)
        )


def keep_freed_memory() -> None:
    """Stop glibc from handing a large sample's pages back, only to fault them in for the next."""
    if sys.platform == "linux" and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux for huge pages under fresh memory: they take a five-hundredth of the faults."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(address + skipped, size - skipped, advice)


class SharedBuffer(Mapping):
    """A mapping of a descriptor's memory. The descriptor may then be closed."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, _FLAGS, descriptor, 0)
        if address == _MAP_FAILED:
            number = ctypes.get_errno()
            raise OSError(number, f"cannot map {size} bytes: {os.strerror(number)}")
        super().__init__(address, size, partial(_libc.munmap, address, size))

    @classmethod
    def create(cls, size: int, channel: Channel) -> tuple[Self, object]:
        """A new buffer, and the token by which the channel's other end attaches it.

        The token must go in the channel's next message.
        """
        assert isinstance(channel, UnixChannel)
        descriptor = unnamed_memory(size)
        try:
            buffer = cls(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        channel.outgoing.append(descriptor)
        return buffer, size

    @classmethod
    def attach(cls, token: object, channel: Channel) -> Self:
        assert isinstance(channel, UnixChannel) and isinstance(token, int)
        descriptor = channel.incoming.popleft()
        try:
            return cls(descriptor, token)
        finally:
            os.close(descriptor)
