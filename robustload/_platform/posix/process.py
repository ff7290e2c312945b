"""End a process, and say how one ended."""

import os
import resource
import signal
from contextlib import suppress

from robustload._platform.types import Exit

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def fork_count() -> int:
    """Rises whenever this process forks, and so gives a child views of its shared memory."""
    return _forks


def stop(pid: int, *, dump_stack: bool) -> None:
    """Make a worker end, without waiting. With `dump_stack` it writes its stack first, which a
    worker can fail to do: follow that up with a plain stop."""
    with suppress(ProcessLookupError):
        for number in (signal.SIGABRT, signal.SIGCONT) if dump_stack else (signal.SIGKILL,):
            os.kill(pid, number)


def has_vanished(pid: int) -> bool:
    """Where SIGCHLD is ignored, a child ends without leaving an exit code."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # it has changed its user
        pass
    return False


def crash_quietly() -> None:
    """Keep a crash from leaving a core file in the working directory, which may be the data's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def yield_core() -> None:
    os.sched_yield()


def classify_exit(code: int | None) -> Exit:
    """`code` is multiprocessing's `exitcode`, which is `None` where SIGCHLD is ignored."""
    if code is not None and code >= 0:
        return Exit(None, code, f"exited with code {code}", from_outside=False)
    number = signal.SIGKILL if code is None else -code
    try:
        name = signal.Signals(number).name
    except ValueError:
        name = f"signal {number}"
    return Exit(name, None, f"died of {name}", number in (signal.SIGKILL, signal.SIGTERM))
