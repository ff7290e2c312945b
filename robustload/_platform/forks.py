"""Keeps a fork apart from the steps of the library's own threads.

A lock that a thread holds at a fork, such as an allocator's, stays locked in the child for ever. So
a fork waits for the steps that are under way, and no step begins during a fork. Two sets do this
without a lock, which Ctrl-C could leave held.
"""

import os
import sys
import time
from collections.abc import Callable
from threading import get_ident
from typing import TypeVar

CAN_FORK = sys.platform == "linux"
"""macOS has `fork` too, but its system libraries do not survive one."""

_T = TypeVar("_T")
_PAUSE = 0.001
_PATIENCE = 5.0
"""Seconds that a fork waits. A step runs the user's code, which may hang, or wait for the fork."""
_stepping: set[int] = set()
_forking: set[int] = set()
_forks = 0


def fork_count() -> int:
    """Rises whenever this process forks, and so gives a child views of its shared memory."""
    return _forks


def between_forks(step: Callable[[], _T]) -> _T:
    """Run one short step of a background thread, while no other thread forks."""
    thread = get_ident()
    try:
        _stepping.add(thread)
        while _forking:
            _stepping.discard(thread)
            time.sleep(_PAUSE)
            _stepping.add(thread)
        return step()
    finally:
        _stepping.discard(thread)


def between_steps(start_process: Callable[[], None]) -> None:
    """Every fork waits by itself, but in a hook where Python would swallow a Ctrl-C."""
    try:
        _before_fork()
        start_process()
    finally:
        _after_fork()


def after_each_fork(step: Callable[[], None]) -> None:
    """Have every child that this process forks from now on begin with `step`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=step)


def _before_fork() -> None:
    if (thread := get_ident()) not in _forking:
        _forking.add(thread)
        end = time.monotonic() + _PATIENCE
        while _stepping - {thread} and time.monotonic() < end:
            time.sleep(_PAUSE)


def _after_fork() -> None:
    _forking.discard(get_ident())


def _count_fork() -> None:
    global _forks
    _forks += 1


def _in_child() -> None:
    _stepping.clear()
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
