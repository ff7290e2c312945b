"""The first messages to a worker that was not forked.

A channel unpickles messages as they arrive, which can be before the worker has imported anything.
So these hold only plain values, and this module imports nothing heavy.
"""

from dataclasses import dataclass

from robustload._workers.start.main_module import MainModule


@dataclass(frozen=True)
class Script:
    """Comes first. `start_method` is the program's."""

    module: MainModule
    start_method: str


@dataclass(frozen=True)
class Piece:
    """A part of the pickled `WorkerConfig`, for a worker that was not forked."""

    data: bytes


@dataclass(frozen=True)
class Assignment:
    """Follows the last `Piece`."""

    number: int
    settings: bytes


@dataclass(frozen=True)
class Deferred:
    """A message that may name classes which the worker has only once its dataset is loaded."""

    data: bytes
