"""Say whether and how a process has ended."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

TERMINATED = 0x10000
"""The exit code of a Windows process that was ended, which multiprocessing reports as -SIGTERM."""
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
_NO_ERROR_BOXES = 0x1 | 0x2 | 0x8000
_ABORT_MESSAGE_AND_REPORT = 0x1 | 0x2


class Exit(NamedTuple):
    """How a process ended."""

    signal: str | None
    """Such as `"SIGSEGV"` or `"access violation"`. `None` for a plain exit."""
    code: int | None
    """The exit code. A process that a POSIX signal has ended has none."""
    words: str
    """What follows "the worker" in a message, such as "died of SIGSEGV"."""
    from_outside: bool
    """Another program or the kernel ended the process, rather than the process's own code."""


def classify_exit(code: int | None) -> Exit:
    """`code` is multiprocessing's `exitcode`, which is `None` where SIGCHLD is ignored."""
    if sys.platform == "win32":
        return _classify_on_windows(code)
    if code is not None and code >= 0:
        return Exit(None, code, f"exited with code {code}", from_outside=False)
    number = signal.SIGKILL if code is None else -code
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return Exit(name, None, f"died of {name}", number in (signal.SIGKILL, signal.SIGTERM))


def _classify_on_windows(code: int | None) -> Exit:
    """The Task Manager and `taskkill` leave the code 1, which cannot be told from a plain exit."""
    if code is None or code in (TERMINATED, -signal.SIGTERM, signal.SIGTERM):  # psutil's is last
        return Exit(None, None, "was terminated", from_outside=True)
    if (what := _CRASHES.get(code) or _FROM_OUTSIDE.get(code)) is not None:
        words = f"died of {what} (0x{code:08X})"
        return Exit(what.partition(" ")[2], code, words, code in _FROM_OUTSIDE)
    number = f"0x{code:08X}" if code >= 2**30 else str(code)
    note = ", as abort() does" if code == _ABORTED else ""
    return Exit(None, code, f"exited with code {number}{note}", from_outside=False)


def has_vanished(pid: int) -> bool:
    """Where SIGCHLD is ignored, a child ends without leaving an exit code. Not so on Windows."""
    if sys.platform != "win32":
        try:
            with suppress(PermissionError):  # it has changed its user
                os.kill(pid, 0)
        except ProcessLookupError:
            return True
    return False


def crash_quietly() -> None:
    """Keep a crash from leaving a core file in the working directory, which may be the data's, and
    from opening Windows' error dialog, which would make it look like a hang."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.GetErrorMode() | _NO_ERROR_BOXES)
        ctypes.CDLL("ucrtbase")._set_abort_behavior(0, _ABORT_MESSAGE_AND_REPORT)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
