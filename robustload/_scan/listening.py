"""Hear what the library's datasets and specs would tell a user or a loader."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from robustload._faults import trace
from robustload._faults.types import Cause, Kind


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """The library's warnings, in a list and not on the terminal, but for sums of findings."""
    messages: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and not getattr(record, "itemized", False):
            messages.append(record.getMessage().removeprefix("robustload: "))
        return False

    logger = logging.getLogger("robustload")
    logger.filters.insert(0, capture)  # the innermost capture gets the record
    try:
        yield messages
    finally:
        logger.removeFilter(capture)


@contextmanager
def heard_by(context: trace.Context | None) -> Iterator[None]:
    """Have this thread's reads and repairs told to `context`, in place of any loader."""
    outer, trace.current.context = trace.current.context, context
    try:
        yield
    finally:
        trace.current.context = outer


@contextmanager
def captured_repairs() -> Iterator[list[tuple[str | None, str]]]:
    """The file and the message of each repair that is made in this thread."""
    with heard_by(listener := _Listener()):
        yield listener.repairs


class _Listener(trace.Context):
    """Stands in for a loader's context, and only takes notes."""

    def __init__(self) -> None:
        self.repairs: list[tuple[str | None, str]] = []

    def note(self, action: str, kind: Kind, message: str, path: str | None, cause: Cause) -> None:
        self.repairs.append((path, message))

    def warn(self, topic: str, message: str) -> None:
        self.repairs.append((None, message))
