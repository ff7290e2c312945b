"""Pickle, for a `multiprocessing` process that is running, what otherwise only a starting one can
be given: locks, queues, shared values and tensors."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from typing import Any

from robustload._platform.channel import Channel

_MANY_DESCRIPTORS = 64
_arriving: list[Channel] = []


@contextmanager
def handing_over(process: Any, channel: Channel) -> Iterator[None]:
    """Send what this thread pickles meanwhile on `channel`, and load it within `taking_over`."""
    context.set_spawning_popen(_Handover(process, channel))  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(None)


@contextmanager
def taking_over(channel: Channel) -> Iterator[None]:
    _arriving.append(channel)
    try:
        yield
    finally:
        _arriving.pop().incoming.clear()  # the objects that were loaded own them now


class _Handover:
    """Takes the place of multiprocessing's `Popen`. A Windows handle is copied into the process at
    once. A descriptor goes over the channel, and the pickle has its place in the queue."""

    def __init__(self, process: Any, channel: Channel) -> None:
        self._process, self._channel, self._count = process, channel, 0

    def duplicate_for_child(self, descriptor: int) -> int:
        if sys.platform == "win32":
            with suppress(PermissionError):
                return reduction.duplicate(descriptor, self._process.sentinel)
            return 0  # the process is ending, which is no fault of the dataset's
        if self._count == _MANY_DESCRIPTORS:  # until they arrive, each counts twice
            import resource

            with suppress(OSError, ValueError):
                most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._channel.outgoing.append(os.dup(descriptor))
        self._count += 1
        return self._count - 1

    class DupFd:
        def __init__(self, number: int) -> None:
            self._number = number

        def detach(self) -> int:
            return _arriving[-1].incoming[self._number]
