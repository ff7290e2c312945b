"""What ties a worker process to its parent, as far as that is the same on every system.

The parent makes a `WorkerLink`, starts the worker with the link's `child_end`, and calls `started`.
The worker calls `connect`. From then on the two share a channel and memory for the worker's
progress. The worker ignores Ctrl-C, writes its stderr and its stacks to files that the parent
reads, and dies when the link is closed or the parent is killed.
"""

import faulthandler
import os
import sys
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any, NoReturn

from robustload._platform.channel import Channel, wait

LONGEST_STACK = 65536
KEPT_OUTPUT = 16384
"""Bytes of a worker's stderr that a crash report holds."""
EXIT_HEADING = "Call of os._exit"


class BaseLink(ABC):
    """The parent's end."""

    _pid: int
    _output: int
    _stacks: int
    """The descriptors of the two files."""
    _resources: ExitStack
    _forwarded = _stack_start = 0

    def forward_output(self) -> None:
        """Copy what the worker has written to its stderr since the last call to ours."""
        while data := _read(self._output, self._forwarded, 2**16):
            self._forwarded += len(data)
            self._write_to_stderr(data)

    def last_output(self) -> str:
        start = os.fstat(self._output).st_size - KEPT_OUTPUT
        return read_text(self._output, max(start, 0), KEPT_OUTPUT)

    def stack(self) -> str:
        """What faulthandler wrote as the worker ended."""
        return read_text(self._stacks, self._stack_start, LONGEST_STACK)

    def live_stack(self) -> str:
        """The stack of a worker that goes on running. This waits for up to half a second."""
        self._stack_start, dump = os.fstat(self._stacks).st_size, ""
        self._ask_for_stack()
        for _ in range(20):
            time.sleep(0.025)
            earlier, dump = dump, self.stack()
            if dump and dump == earlier:
                break
        self._stack_start = os.fstat(self._stacks).st_size
        return dump

    def close(self) -> None:
        """This kills the worker, if it still runs."""
        self._resources.close()

    @abstractmethod
    def abort(self) -> None:
        """Have the worker write its stack and end. It may fail to: follow this up with `kill`."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker, without waiting for that."""

    @abstractmethod
    def _ask_for_stack(self) -> None: ...

    @abstractmethod
    def _write_to_stderr(self, data: bytes) -> None: ...


def _read(descriptor: int, start: int, length: int) -> bytes:
    if sys.platform == "win32":  # where the worker has a position of its own
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, length)
    return os.pread(descriptor, length, start)


def read_text(descriptor: int, start: int, length: int) -> str:
    text = _read(descriptor, start, length).decode(errors="backslashreplace")
    return text.replace(os.linesep, "\n")


def await_message(channel: Channel) -> Any:
    """In a new worker: the next message. The process ends here if its parent has no use for it."""
    while not channel.messages:
        wait([channel], (), None)
        if not channel.receive() and channel.closed:
            os._exit(0)
    return channel.messages.popleft()


def write_to(output: int, stacks: int) -> None:
    """In a new worker: `output` becomes its stderr. A crash, or a call of `os._exit`, will first
    write the stack of every thread to `stacks`."""
    os.dup2(output, 2)
    os.close(output)
    faulthandler.disable()
    faulthandler.enable(stacks)
    real_exit, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                os.write(stacks, f"{EXIT_HEADING}\n\n".encode())
                faulthandler.dump_traceback(stacks)
        finally:
            real_exit(status)

    os._exit = exit_with_stack
