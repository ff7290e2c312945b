"""Takes from a Python process on Linux what macOS lacks, and adds macOS's ways of refusing.

`pytest --like-macos` runs this in its own process and in every one that it starts.
"""

import _posixshmem
import ctypes
import errno
import fcntl
import mmap
import multiprocessing.context
import os
import socket

os.environ["ROBUSTLOAD_TEST_LIKE_MACOS"] = "1"
SOCKET_BUFFER = 8192
LONGEST_SHM_NAME = 31

for module, names in {
    os: ("memfd_create", "posix_fallocate", "sched_getaffinity"),
    fcntl: ("F_SETSIG",),
    mmap: ("MAP_POPULATE", "MADV_HUGEPAGE"),
    socket: ("MSG_NOSIGNAL", "MSG_CMSG_CLOEXEC"),
}.items():
    for name in names:
        vars(module).pop(name, None)

contexts = multiprocessing.context._default_context
contexts._default_context = contexts.get_context("spawn")


def replaces(owner):
    """The function takes the place of its namesake, which it gets as its first argument."""

    def replace(function):
        real = getattr(owner, function.__name__)
        setattr(owner, function.__name__, lambda *given, **named: function(real, *given, **named))

    return replace


@replaces(ctypes.CDLL)
def __getitem__(real, library, name):
    if name in ("memfd_create", "mallopt", "fallocate"):
        raise AttributeError(name)
    return real(library, name)


@replaces(os)
def open(real, path, *rest, **named):
    if path == "/proc/thread-self/io":
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return real(path, *rest, **named)


@replaces(os)
def pread(real, descriptor, *rest):
    if os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm/robustload"):
        raise OSError(errno.ENXIO, "shared memory is no file")
    return real(descriptor, *rest)


@replaces(_posixshmem)
def shm_open(real, name, *rest, **named):
    assert len(name) <= LONGEST_SHM_NAME, name
    return real(name, *rest, **named)


@replaces(socket.socket)
def setsockopt(real, end, level, option, value):
    if level == socket.SOL_SOCKET and option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        value = SOCKET_BUFFER // 2  # which Linux doubles
    return real(end, level, option, value)


@replaces(socket.socket)
def sendmsg(real, end, *rest):
    """A full socket refuses descriptors with another error than it refuses bytes with."""
    try:
        return real(end, *rest)
    except BlockingIOError:
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE)) from None
