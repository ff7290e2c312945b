"""The one place at which an exception from the user's code is caught.

Python runs a signal handler wherever the main thread happens to be, which is often inside a sample.
An exception from such a handler, or from quitting the debugger, is meant for the training loop. It
must not count as the sample's fault, so it is let through. A timeout from an alarm does concern the
sample. A worker has no training loop to reach, so there only an exit goes through.
"""

import bdb
import itertools
import signal
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from robustload._faults import classify
from robustload._faults.quarantine import Entry
from robustload._faults.trace import StopRun

_STOP_SIGNALS = [
    number
    for number in signal.Signals
    if number.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
]

in_worker = False


class Quarantined(BaseException):
    """A sample reached for a file that is kept out. It passes the user's `except Exception`."""

    def __init__(self, path: str, entry: Entry) -> None:
        super().__init__(path)
        self.path, self.entry = path, entry


def call_user_code(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Any, BaseException | None]:
    """The function's result and `None`, or `None` and the exception that it raised."""
    try:
        return function(*arguments), None
    except (Exception, SystemExit, Quarantined, StopRun) as error:
        if (isinstance(error, SystemExit) or not in_worker) and _is_interruption(error):
            raise
        return None, error


def _is_interruption(error: BaseException) -> bool:
    for link in classify.chain_of(error):
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if isinstance(link, bdb.BdbQuit) or _stop_handlers() & {f.f_code for f in frames}:
            return True
        if _has_handler(frames) and classify.cause_of(link) != "storage":
            return True
    return False


def _stop_handlers() -> set[CodeType | None]:
    """The code of the installed handlers for the signals that ask a program to stop."""
    handlers = (signal.getsignal(number) for number in _STOP_SIGNALS)
    return {getattr(getattr(one, "func", one), "__code__", None) for one in handlers}


def _has_handler(frames: list[FrameType]) -> bool:
    """Any handler's frame was given the frame before it as an argument, if it has not let go."""
    return any(
        value is interrupted
        for interrupted, frame in itertools.pairwise(frames)
        for local in frame.f_locals.values()
        for value in (local[:4] if type(local) is tuple else (local,))
    )
