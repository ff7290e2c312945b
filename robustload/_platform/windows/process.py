"""Tie a process to this one, end it, and say how it ended."""

import ctypes
import signal
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

from robustload._platform.types import Exit
from robustload._platform.windows import api

_TERMINATED = 0x10000
"""The exit code that multiprocessing gives a process which it ends, and reports as -SIGTERM."""
_ABORTED = 3
_CRASHES = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "an in-page error",
    0xC000001D: "an illegal instruction",
    0xC000008E: "a division by zero",
    0xC0000094: "a division by zero",
    0xC0000096: "a privileged instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000139: "a DLL of the wrong version",
    0xC0000142: "a DLL that failed to start",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort or a buffer overrun",
    0xE06D7363: "an uncaught C++ exception",
}
_FROM_OUTSIDE = {
    0x40010004: "a shutdown",
    0xC0000017: "a lack of memory",
    0xC000012D: "a full paging file",
    0xC000013A: "a Ctrl-Break or a closed console",
}

_EXTENDED_LIMITS = 9
_NO_CRASH_DIALOG, _CHILDREN_LEAVE, _KILL_ON_CLOSE = 0x400, 0x1000, 0x2000
_NO_ERROR_BOXES = 0x1 | 0x2 | 0x8000
_ABORT_MESSAGE_AND_REPORT = 0x1 | 0x2


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which one field is used."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("others", ctypes.c_uint64 * 15),
    )


def new_job() -> int:
    """A job whose process is killed when the handle closes, as it does when this process dies.

    A job for each worker, because only an empty one can surely be nested in the job that a
    terminal, an IDE or a scheduler has put us in. What a worker starts is not killed with it.
    """
    job = int(api.CreateJobObject(None, None))
    limits = _JobLimits(flags=_KILL_ON_CLOSE | _CHILDREN_LEAVE | _NO_CRASH_DIALOG)
    try:
        api.SetInformationJobObject(
            job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )
    except BaseException:
        api.CloseHandle(job)
        raise
    return job


def add_to_job(job: int, pid: int) -> None:
    """This fails for a process that has ended, and in a sandbox that forbids nested jobs. There a
    worker still ends when it finds its channel closed."""
    with suppress(OSError):
        process = api.OpenProcess(api.PROCESS_SET_QUOTA | api.PROCESS_TERMINATE, False, pid)
        try:
            api.AssignProcessToJobObject(job, process)
        finally:
            api.CloseHandle(process)


def terminate(pid: int) -> None:
    with suppress(OSError):  # it has ended already
        process = api.OpenProcess(api.PROCESS_TERMINATE, False, pid)
        try:
            api.TerminateProcess(process, _TERMINATED)
        finally:
            api.CloseHandle(process)


def has_vanished(pid: int) -> bool:
    """A child always leaves an exit code here. It can be off the list of processes before that."""
    return False


def crash_quietly() -> None:
    """Have a crash end this process at once. The error dialog would make it look like a hang."""
    api.SetErrorMode(api.GetErrorMode() | _NO_ERROR_BOXES)
    api.c_runtime._set_abort_behavior(0, _ABORT_MESSAGE_AND_REPORT)


def yield_core() -> None:
    api.SwitchToThread()


def fork_count() -> int:
    return 0


def classify_exit(code: int | None) -> Exit:
    """`code` is multiprocessing's `exitcode`, or subprocess's `returncode`.

    The Task Manager and `taskkill` leave the code 1, which cannot be told from a plain exit.
    """
    if code in (None, _TERMINATED, -signal.SIGTERM, signal.SIGTERM):  # the last is psutil's
        return Exit(None, None, "was terminated", from_outside=True)
    assert code is not None
    if (what := _CRASHES.get(code) or _FROM_OUTSIDE.get(code)) is not None:
        words = f"died of {what} (0x{code:08X})"
        return Exit(what.partition(" ")[2], code, words, code in _FROM_OUTSIDE)
    number = f"0x{code:08X}" if code >= 2**30 else str(code)
    note = ", as abort() does" if code == _ABORTED else ""
    return Exit(None, code, f"exited with code {number}{note}", from_outside=False)


CAN_FORK = False


def in_fork(
    visit: Callable[[Any], Any],
    items: Sequence[Any],
    patience: float,
    beat: Callable[[], None],
    makes_files: bool = False,
) -> Generator[Any, None, None]:
    yield from ()
