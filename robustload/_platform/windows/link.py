"""What ties a worker process to its parent.

The parent keeps a job object whose closing kills the worker, two events that ask the worker for
its stack, shared memory for its progress, and the files that take its stack and its stderr.
"""

import ctypes
import faulthandler
import os
import re
import signal
import socket
import weakref
from contextlib import ExitStack, suppress
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from robustload._platform import stacks
from robustload._platform.channel import Channel
from robustload._platform.windows import api, output, process
from robustload._platform.windows.channel import TABLE_SIZE, HandleChannel, wait
from robustload._platform.windows.memory import SharedBuffer, new_section

_FOR_EVER = 0xFFFFFFFF
_HEADING = re.compile(
    f"^(?=Windows .*exception: |Fatal Python error: |{stacks.EXIT_HEADING})", re.M
)
_links: "weakref.WeakValueDictionary[int, WorkerLink]" = weakref.WeakValueDictionary()
"""By the worker's process id."""
_callbacks: list[object] = []
"""Those that Windows may yet call, and that must therefore stay alive."""


class _Invitation(NamedTuple):
    """The first message. Its handles are the parent's, and the worker takes copies."""

    parent: int
    progress: int
    progress_size: int
    table: int
    abort: int
    show_stack: int
    stack_file: str
    output_file: str


class _ChildEnd:
    """A socket that reaches the process which is being started. multiprocessing's own way takes a
    thread here, which prints a traceback if that process ends before it has fetched the socket."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def __reduce__(self) -> tuple[Any, ...]:
        # This is the interpreter's id even in a venv, whose launcher multiprocessing passes by.
        starting: Any = get_spawning_popen()
        return socket.fromshare, (self._end.share(starting.pid),)


class WorkerLink:
    """The parent's end. Start the worker with `child_end`, and then call `started`.

    The parent keeps the worker's end of the socket open too. Windows would otherwise reset the
    connection when the worker dies, and throw away the batches that have been sent and not read.
    So a death shows in the process alone, never in the channel.
    """

    def __init__(self, progress_size: int) -> None:
        self._stack_start, self._aborted = 0, False
        with ExitStack() as resources:

            def handle(value: int) -> int:
                resources.callback(api.CloseHandle, value)
                return value

            ours, theirs = map(resources.enter_context, socket.socketpair())
            self.child_end = _ChildEnd(theirs)
            self.channel = channel = HandleChannel(ours)
            progress, table = (handle(new_section(size)) for size in (progress_size, TABLE_SIZE))
            self.progress = SharedBuffer(progress, progress_size).view()
            channel.use_table(SharedBuffer(table, TABLE_SIZE))
            resources.callback(channel.close_unclaimed)
            self._stacks = output.WorkerFile()
            resources.callback(self._stacks.close)
            self._output = output.WorkerFile()
            resources.callback(self._output.close)
            self._abort = handle(api.CreateEvent(None, False, False, None))
            self._show_stack = handle(api.CreateEvent(None, False, False, None))
            self._job = handle(process.new_job())
            events, files = (self._abort, self._show_stack), (self._stacks.name, self._output.name)
            channel.send(_Invitation(os.getpid(), progress, progress_size, table, *events, *files))
            self._resources = resources.pop_all()
        self._pid: int | None = None

    def started(self, pid: int | None) -> None:
        """The worker has its end now. `pid` is `None` where it could not be started."""
        if pid is not None:
            self._pid, _links[pid] = pid, self
            process.add_to_job(self._job, pid)

    def forward_output(self) -> None:
        """Copy what the worker has written to its stderr since the last call to ours."""
        self._output.forward()

    def last_output(self) -> str:
        return self._output.tail(stacks.KEPT_OUTPUT)

    def stack(self) -> str:
        """What faulthandler wrote as the worker ended."""
        return _about_main_thread(self._last_dump()) if self._aborted else self._last_dump()

    def live_stack(self, pid: int) -> str:
        """The stack of a worker that goes on running. It is empty while C code holds the GIL."""
        self._stack_start = self._stacks.size()
        api.SetEvent(self._show_stack)
        dump = stacks.once_written(self._last_dump)
        self._stack_start = self._stacks.size()
        return _about_main_thread(dump)

    def abort(self) -> None:
        self._aborted = True
        api.SetEvent(self._abort)

    def _last_dump(self) -> str:
        """faulthandler also reports the exceptions that a library goes on to handle."""
        return _HEADING.split(self._stacks.tail(stacks.LONGEST_STACK, self._stack_start))[-1]

    def close(self) -> None:
        """This kills the worker, if it still runs."""
        if self._pid is not None and _links.get(self._pid) is self:
            del _links[self._pid]
        self._resources.close()


def stop(pid: int, *, dump_stack: bool) -> None:
    """Make a worker end, without waiting. With `dump_stack` it writes its stack first, which a
    worker can fail to do: follow that up with a plain stop."""
    if dump_stack and (link := _links.get(pid)) is not None:
        link.abort()
    else:
        process.terminate(pid)


def _about_main_thread(dump: str) -> str:
    """Mark the main thread, which comes last, as the current one: a helper wrote this dump."""
    before, found, main = dump.replace("Current thread 0x", "Thread 0x").rpartition("Thread 0x")
    return f"{before}Current thread 0x{main}" if found else dump


def connect(child_end: socket.socket) -> tuple[Channel, memoryview]:
    """In a new worker: the channel, and the memory for its progress.

    From here on the worker ignores Ctrl-C, and leaves its stack and output.
    """
    # Ctrl-C is for the main process to act on. This also keeps it from the handler of Intel's
    # Fortran runtime, which would end the process.
    api.SetConsoleCtrlHandler(None, True)
    signal.signal(signal.SIGINT, lambda *_: None)
    process.crash_quietly()
    channel = HandleChannel(child_end)
    while not channel.messages:
        wait([channel], (), None)
        if not channel.receive() and channel.closed:
            os._exit(0)
    given: _Invitation = channel.messages.popleft()
    parent = api.OpenProcess(api.PROCESS_DUP_HANDLE, False, given.parent)
    table = SharedBuffer.from_handle(api.take_handle(parent, given.table), TABLE_SIZE)
    channel.use_table(table, parent)
    output.send_stderr_to(given.output_file)
    abort, show_stack = (api.take_handle(parent, one) for one in (given.abort, given.show_stack))
    _leave_stack_in(output.open_for_worker(given.stack_file), abort, show_stack)
    progress = api.take_handle(parent, given.progress)
    return channel, SharedBuffer.from_handle(progress, given.progress_size).view()


def _leave_stack_in(descriptor: int, abort: int, show_stack: int) -> None:
    stacks.leave_stack_in(descriptor)
    # faulthandler sees these as Windows exceptions already. Its signal handlers would only turn
    # their exit codes into 3.
    for number in (signal.SIGILL, signal.SIGFPE):
        signal.signal(number, signal.SIG_DFL)

    def show(*_: object) -> None:
        with suppress(OSError):
            faulthandler.dump_traceback(descriptor)

    _when_set(show_stack, ctypes.WINFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ubyte)(show))
    # This is `raise(SIGABRT)` with no Python on the way, so it works while a decoder holds the GIL.
    _when_set(abort, api.c_runtime["raise"], signal.SIGABRT)


def _when_set(event: int, function: Any, argument: int = 0) -> None:
    """Have a thread of the system's call a C function each time that the event is set."""
    _callbacks.append(function)
    registration = ctypes.byref(ctypes.c_void_p())
    api.RegisterWaitForSingleObject(registration, event, function, int(argument), _FOR_EVER, 0)
