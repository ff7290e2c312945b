"""A worker's link on POSIX. Besides the socket, a worker is sent four descriptors: a pipe whose
closing kills it, the files that take its stderr and its stacks, and the memory for its progress."""

import ctypes
import faulthandler
import fcntl
import os
import select
import signal
import socket
import weakref
from contextlib import ExitStack, suppress

from robustload._platform import link
from robustload._platform.channel import Channel
from robustload._platform.posix import memory
from robustload._platform.posix.channel import UnixChannel

_SHOW_STACK = signal.SIGURG
"""Ignored by default, and seldom used by programs."""
_links: "weakref.WeakSet[WorkerLink]" = weakref.WeakSet()


def _close_after_fork() -> None:
    """A forked child that held a worker's pipe would keep that worker alive."""
    for one in list(_links):
        one.close()


os.register_at_fork(after_in_child=_close_after_fork)


class WorkerLink(link.BaseLink):
    def __init__(self, progress_size: int) -> None:
        # A daemon may have closed its standard streams, whose numbers a worker uses as such.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
        ours, self.child_end = socket.socketpair()
        self.channel, self._resources = UnixChannel(ours), ExitStack()
        self._resources.callback(self.channel.close)
        _links.add(self)
        try:
            their_pipe, pipe = os.pipe()
            self.channel.outgoing.append(their_pipe)
            self._resources.callback(os.close, pipe)
            self._output, self._stacks = self._shared_file(), self._shared_file()
            progress, token = memory.SharedBuffer.create(progress_size, self.channel)
            self.progress = progress.view()
            self.channel.send(token)
        except BaseException:
            self.child_end.close()
            self.close()
            raise

    def _shared_file(self) -> int:
        descriptor = memory.unnamed_file()
        self._resources.callback(os.close, descriptor)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        self.channel.outgoing.append(os.dup(descriptor))
        return descriptor

    def started(self, pid: int | None) -> None:
        """`pid` is `None` where the worker could not be started."""
        self.child_end.close()
        if pid is not None:
            self._pid = pid

    def abort(self) -> None:
        self._signal(signal.SIGABRT)
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _ask_for_stack(self) -> None:
        self._signal(_SHOW_STACK)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def _write_to_stderr(self, data: bytes) -> None:
        if self._forwarded % 2**20 < len(data):  # once for each megabyte
            memory.discard(self._output, self._forwarded - link.KEPT_OUTPUT)
        with suppress(OSError):
            while data:
                data = data[os.write(2, data) :]


def connect(child_end: socket.socket) -> tuple[Channel, memoryview]:
    """In a new worker: the channel, and the memory for its progress."""
    channel = UnixChannel(child_end)
    token = link.await_message(channel)
    pipe, output, stacks = (channel.incoming.popleft() for _ in range(3))
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the main process to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _die_with_parent(pipe)
    link.write_to(output, stacks)
    faulthandler.register(_SHOW_STACK, stacks)
    return channel, memory.SharedBuffer.attach(token, channel).view()


def _die_with_parent(pipe: int) -> None:
    """Have the kernel send a deadly signal when the pipe's other end closes, which works even if a
    decoder holds the GIL. PR_SET_PDEATHSIG would follow the thread that started the worker, or the
    fork server."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:  # the signal is SIGIO, which macOS ignores unless it has a handler
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGIO), libc._exit)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(pipe)
    if poller.poll(0):  # the pipe closed before the lines above
        os._exit(0)
