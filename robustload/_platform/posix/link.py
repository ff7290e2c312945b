"""What ties a worker process to its parent.

Besides the socket, a worker is sent four descriptors: a pipe whose closing kills the worker, shared
memory for the worker's progress, and the files that take its stack and its stderr.
"""

import ctypes
import faulthandler
import fcntl
import os
import select
import signal
import socket
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress

from robustload._platform import stacks
from robustload._platform.channel import Channel
from robustload._platform.posix import memory
from robustload._platform.posix.channel import UnixChannel

_SHOW_STACK = signal.SIGURG
"""Ignored by default, and seldom used by programs."""
_links: "weakref.WeakSet[WorkerLink]" = weakref.WeakSet()


def _close_after_fork() -> None:
    """A forked child that held a worker's pipe would keep that worker alive."""
    for link in list(_links):
        link.close()


os.register_at_fork(after_in_child=_close_after_fork)


def wait(
    readers: Collection[Channel], writers: Sequence[Channel], seconds: float | None
) -> list[Channel]:
    """Block until some channel is ready. Returns the readers that have data, or have closed."""
    poller, by_number = select.poll(), {}
    for channel in readers:
        by_number[number := channel.socket.fileno()] = channel
        poller.register(number, select.POLLIN)
    for channel in writers:
        number = channel.socket.fileno()
        poller.register(number, select.POLLOUT | (select.POLLIN if number in by_number else 0))
    events = poller.poll(None if seconds is None else 1000 * seconds)
    return [by_number[n] for n, event in events if event != select.POLLOUT and n in by_number]


class WorkerLink:
    """The parent's end. Start the worker with `child_end`, and then call `started`."""

    def __init__(self, progress_size: int) -> None:
        # A daemon may have closed its standard streams, whose numbers a worker uses as such.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
        ours, self.child_end = socket.socketpair()
        self.channel = channel = UnixChannel(ours)
        self._descriptors: list[int] = []
        self._forwarded = self._stack_start = 0
        _links.add(self)
        try:
            their_pipe, pipe = os.pipe()
            channel.outgoing.append(their_pipe)
            self._descriptors.append(pipe)
            self._record, self._output = self._shared_file(), self._shared_file()
            fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
            progress, token = memory.SharedBuffer.create(progress_size, channel)
            self.progress = progress.view()
            channel.send(token)
        except BaseException:
            self.child_end.close()
            self.close()
            raise

    def _shared_file(self) -> int:
        descriptor = memory.unnamed_file()
        self._descriptors.append(descriptor)
        self.channel.outgoing.append(os.dup(descriptor))
        return descriptor

    def started(self, pid: int | None) -> None:
        """The worker has its end now. `pid` is `None` where it could not be started."""
        self.child_end.close()

    def forward_output(self) -> None:
        """Copy what the worker has written to its stderr since the last call to ours."""
        start = self._forwarded
        while text := os.pread(self._output, 2**16, self._forwarded):
            self._forwarded += len(text)
            with suppress(OSError):
                while text:
                    text = text[os.write(2, text) :]
        if self._forwarded >> 20 > start >> 20:
            memory.discard(self._output, self._forwarded - stacks.KEPT_OUTPUT)

    def last_output(self) -> str:
        start = max(0, os.fstat(self._output).st_size - stacks.KEPT_OUTPUT)
        return os.pread(self._output, stacks.KEPT_OUTPUT, start).decode(errors="backslashreplace")

    def stack(self) -> str:
        """What faulthandler wrote as the worker ended."""
        dump = os.pread(self._record, stacks.LONGEST_STACK, self._stack_start)
        return dump.decode(errors="backslashreplace")

    def live_stack(self, pid: int) -> str:
        """The stack of a worker that is running, and goes on running."""
        with suppress(ProcessLookupError):
            os.kill(pid, _SHOW_STACK)
        dump = stacks.once_written(self.stack)
        self._stack_start = os.fstat(self._record).st_size
        return dump

    def close(self) -> None:
        """This kills the worker, if it still runs."""
        _links.discard(self)
        self.channel.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def connect(child_end: socket.socket) -> tuple[Channel, memoryview]:
    """In a new worker: the channel, and the memory for its progress.

    From here on the worker dies with its parent, ignores Ctrl-C, and leaves its stack and output.
    """
    channel = UnixChannel(child_end)
    while not channel.messages:
        wait([channel], (), None)
        if not channel.receive() and channel.closed:
            os._exit(0)
    pipe, record, output = (channel.incoming.popleft() for _ in range(3))
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the main process to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _die_with_parent(pipe)
    os.dup2(output, 2)
    os.close(output)
    stacks.leave_stack_in(record)
    faulthandler.register(_SHOW_STACK, record)
    return channel, memory.SharedBuffer.attach(channel.messages.popleft(), channel).view()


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
