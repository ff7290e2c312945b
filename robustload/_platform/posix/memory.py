"""Shared memory with no name, which the kernel frees when its last user is gone.

Mappings come from libc, because Python's `mmap` keeps a descriptor open for each.
"""

import ctypes
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Self

from robustload._platform.channel import Channel
from robustload._platform.mapping import Mapping

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_HUGE_PAGE = 2**21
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
            if _wants_huge_pages(size):
                _fill_with_huge_pages(descriptor, size)
            os.posix_fallocate(descriptor, 0, size)  # no memory is an error now, not SIGBUS later
        else:
            os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _wants_huge_pages(size: int) -> bool:
    return size >= _HUGE_PAGE and sys.platform == "linux"


def _fill_with_huge_pages(descriptor: int, size: int) -> None:
    """Huge pages are made, mapped and freed in a tenth of the time. Linux 6.1 and later put one in
    the place of each stretch that has a small page, if they have one; other kernels do nothing."""
    whole = size - size % _HUGE_PAGE
    os.ftruncate(descriptor, size)
    for offset in range(0, whole, _HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
    address, unmap = _map(descriptor, whole, 0)
    _libc.madvise(address, whole, _MADV_COLLAPSE)
    unmap()


def _map(descriptor: int, size: int, flags: int) -> tuple[int, Callable[[], object]]:
    """The address of a new shared mapping, and the function that ends the mapping."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, flags | mmap.MAP_SHARED
    if not _wants_huge_pages(size):
        address = _mmap(None, size, access, flags, descriptor)
        return address, partial(_libc.munmap, address, size)
    # A huge page can be mapped only at a multiple of its size.
    room = _mmap(None, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    unmap = partial(_libc.munmap, room, size + _HUGE_PAGE)
    try:
        return _mmap(room + -room % _HUGE_PAGE, size, access, flags | _MAP_FIXED, descriptor), unmap
    except BaseException:
        unmap()
        raise


def _mmap(at: int | None, size: int, access: int, flags: int, descriptor: int) -> int:
    if (address := _libc.mmap(at, size, access, flags, descriptor, 0)) == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map {size} bytes: {os.strerror(number)}")
    return int(address)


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
        address, unmap = _map(descriptor, size, _POPULATE)
        super().__init__(address, size, unmap)

    @classmethod
    def create(cls, size: int, channel: Channel) -> tuple[Self, object]:
        """A new buffer, and the token by which the channel's other end attaches it.

        The token must go in the channel's next message.
        """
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
        assert isinstance(token, int)
        descriptor = channel.incoming.popleft()
        try:
            return cls(descriptor, token)
        finally:
            os.close(descriptor)
