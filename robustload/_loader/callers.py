"""Which framework is handling a loader. None of them says so, so the stack is read."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame's module and the frame, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def package_of(module: str) -> str:
    return module.partition(".")[0]
