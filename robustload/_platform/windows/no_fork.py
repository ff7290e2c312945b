"""Windows has no fork. A worker inherits no open files, and there is no child to throw away."""

from collections.abc import Generator, Iterable
from typing import IO, Any


class FilePositions:
    def __init__(self, also: Iterable[IO[Any]] = ()) -> None:
        pass

    def make_private(self) -> list[OSError]:
        return []


def in_fork(*arguments: Any, **options: Any) -> Generator[Any, None, None]:
    yield from ()
