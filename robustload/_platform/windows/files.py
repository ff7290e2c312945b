"""Open files and other handles on their way into a worker."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.context import set_spawning_popen
from multiprocessing.reduction import duplicate
from typing import IO, Any

from robustload._platform.channel import Channel


class FilePositions:
    """A worker inherits no open files here, so it shares no positions."""

    def __init__(self, also: Iterable[IO[Any]] = ()) -> None:
        pass

    def make_private(self) -> list[OSError]:
        return []


@contextmanager
def handing_over(process: Any, channel: Channel) -> Iterator[None]:
    """Let this thread pickle, for a running `multiprocessing` process, what otherwise only a
    starting one can be given: locks, queues, shared values and tensors."""
    set_spawning_popen(_Handover(process))  # type: ignore[arg-type]
    try:
        yield
    finally:
        set_spawning_popen(None)


@contextmanager
def taking_over(channel: Channel) -> Iterator[None]:
    """The handles are the worker's by the time that their pickle arrives."""
    yield


class _Handover:
    """Takes the place of multiprocessing's `Popen`."""

    def __init__(self, process: Any) -> None:
        self._process = process

    def duplicate_for_child(self, handle: int) -> int:
        try:
            return duplicate(handle, self._process.sentinel)
        except PermissionError:  # the process is ending, which is no fault of the dataset's
            return 0
