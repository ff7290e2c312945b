"""A worker's link on Windows. The parent keeps a job object whose closing kills the worker, two
events that ask for its stack, shared memory, and the files that take its stderr and its stacks."""

import codecs
import ctypes
import faulthandler
import io
import os
import re
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from robustload._platform import link
from robustload._platform.channel import Channel
from robustload._platform.exits import TERMINATED, crash_quietly
from robustload._platform.windows import api
from robustload._platform.windows.channel import TABLE_SIZE, HandleChannel
from robustload._platform.windows.memory import SharedBuffer, new_section

_FOR_EVER = 0xFFFFFFFF
_HEADING = re.compile(f"^(?=Windows .*exception: |Fatal Python error: |{link.EXIT_HEADING})", re.M)
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_BINARY | os.O_TEMPORARY
"""Only with `O_TEMPORARY` can a temporary file be opened again."""
_callbacks: list[object] = []
"""Those that Windows may yet call, and that must therefore stay alive."""


class _Invitation(NamedTuple):
    """The first message. Its handles are the parent's, and the worker takes copies."""

    parent: int
    section: int
    """The channel's table of handles, and then the worker's progress."""
    size: int
    events: tuple[int, int]
    files: tuple[str, str]


class _ChildEnd:
    """A socket that reaches the process which is being started. multiprocessing's own way takes a
    thread here, which prints a traceback if that process ends before it has fetched the socket."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def __reduce__(self) -> tuple[Any, ...]:
        # This is the interpreter's id even in a venv, whose launcher multiprocessing passes by.
        starting: Any = get_spawning_popen()
        return socket.fromshare, (self._end.share(starting.pid),)


class WorkerLink(link.BaseLink):
    """The parent keeps the worker's end of the socket open too. Windows would otherwise reset the
    connection when the worker dies, and throw away the batches that have been sent and not read.
    So a death shows in the process alone, never in the channel."""

    def __init__(self, progress_size: int) -> None:
        self._aborted, size = False, TABLE_SIZE + progress_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        with ExitStack() as resources:

            def handle(value: int) -> int:
                resources.callback(api.CloseHandle, value)
                return value

            ours, theirs = map(resources.enter_context, socket.socketpair())
            self.channel, self.child_end = HandleChannel(ours), _ChildEnd(theirs)
            section = handle(new_section(size))
            self.progress = self.channel.use_table(SharedBuffer(section, size))
            resources.callback(self.channel.close_unclaimed)
            # Windows deletes these with their last handle, even after a kill.
            output = resources.enter_context(tempfile.NamedTemporaryFile(prefix="robustload-"))
            stacks = resources.enter_context(tempfile.NamedTemporaryFile(prefix="robustload-"))
            self._output, self._stacks = output.fileno(), stacks.fileno()
            self._abort = handle(api.CreateEvent(None, False, False, None))
            self._show_stack = handle(api.CreateEvent(None, False, False, None))
            self._job = handle(api.CreateJobObject(None, None))
            api.kill_on_close(self._job)
            events, files = (self._abort, self._show_stack), (output.name, stacks.name)
            self.channel.send(_Invitation(os.getpid(), section, size, events, files))
            self._resources = resources.pop_all()

    def started(self, pid: int | None) -> None:
        """`pid` is `None` where the worker could not be started. Each has a job to itself, because
        only an empty one can surely be nested in that of a terminal, an IDE or a scheduler."""
        if pid is not None:
            self._pid = pid
            # A sandbox may forbid nested jobs. There a worker ends when its channel closes.
            with suppress(OSError):
                api.add_to_job(self._job, pid)

    def stack(self) -> str:
        """Only the last dump: faulthandler also reports exceptions that a library then handles."""
        start = max(self._stack_start, os.fstat(self._stacks).st_size - link.LONGEST_STACK)
        dump = _HEADING.split(link.read_text(self._stacks, start, link.LONGEST_STACK))[-1]
        return _about_main_thread(dump) if self._aborted else dump

    def live_stack(self) -> str:
        """It is empty while C code holds the GIL."""
        return _about_main_thread(super().live_stack())

    def abort(self) -> None:
        self._aborted = True
        api.SetEvent(self._abort)

    def kill(self) -> None:
        with suppress(OSError):  # it has ended already
            os.kill(self._pid, TERMINATED)  # the second argument becomes the exit code

    def _ask_for_stack(self) -> None:
        api.SetEvent(self._show_stack)

    def _write_to_stderr(self, data: bytes) -> None:
        """As text: the console's code page is seldom UTF-8."""
        if (stderr := sys.__stderr__) is not None:
            with suppress(OSError, ValueError):
                stderr.write(self._decoder.decode(data).replace("\r\n", "\n"))
                stderr.flush()


def _about_main_thread(dump: str) -> str:
    """Mark the main thread, which comes last, as the current one: a helper wrote this dump."""
    before, found, main = dump.replace("Current thread 0x", "Thread 0x").rpartition("Thread 0x")
    return f"{before}Current thread 0x{main}" if found else dump


def connect(child_end: socket.socket) -> tuple[Channel, memoryview]:
    """In a new worker: the channel, and the memory for its progress."""
    # Ctrl-C is for the main process to act on. This also keeps it from the handler of Intel's
    # Fortran runtime, which would end the process.
    api.SetConsoleCtrlHandler(None, True)
    signal.signal(signal.SIGINT, lambda *_: None)
    crash_quietly()
    channel = HandleChannel(child_end)
    given: _Invitation = link.await_message(channel)
    output, stacks = (os.open(name, _APPEND) for name in given.files)
    link.write_to(output, stacks)
    if (stderr := sys.__stderr__) is not None:
        # A console's stream would fail on a file with "the handle is invalid". The object is set
        # up again rather than replaced, since logging handlers hold it from before.
        file = open(2, "wb", closefd=False)  # noqa: SIM115
        io.TextIOWrapper.__init__(stderr, file, "utf-8", "backslashreplace", line_buffering=True)
    parent = api.OpenProcess(api.PROCESS_DUP_HANDLE, False, given.parent)
    _dump_on_request(stacks, *(api.take_handle(parent, event) for event in given.events))
    shared = SharedBuffer.from_handle(api.take_handle(parent, given.section), given.size)
    return channel, channel.use_table(shared, parent)


def _dump_on_request(stacks: int, abort: int, show_stack: int) -> None:
    # faulthandler sees these as Windows exceptions already. Its signal handlers would only turn
    # their exit codes into 3.
    for number in (signal.SIGILL, signal.SIGFPE):
        signal.signal(number, signal.SIG_DFL)

    def show(*_: object) -> None:
        with suppress(OSError):
            faulthandler.dump_traceback(stacks)

    _when_set(show_stack, ctypes.WINFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ubyte)(show))
    # This is `raise(SIGABRT)` with no Python on the way, so it works while a decoder holds the GIL.
    _when_set(abort, api.c_runtime["raise"], signal.SIGABRT)


def _when_set(event: int, function: Any, argument: int = 0) -> None:
    """Have a thread of the system's call a C function each time that the event is set."""
    _callbacks.append(function)
    registration = ctypes.byref(ctypes.c_void_p())
    api.RegisterWaitForSingleObject(registration, event, function, int(argument), _FOR_EVER, 0)
