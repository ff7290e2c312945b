"""A shuffle buffer that can be filled again without reading the stream from its beginning.

The library's own shuffle runs on the samples' numbers, and the samples are held here. To resume,
it runs again on bare numbers, and the stream is read from the oldest sample that it had held.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

_MARK_EVERY = 32


class Buffer:
    """`tell` gives the place of the stream before the buffer. `saved` is an earlier `place()`,
    whose first part that stream has been started from."""

    def __init__(self, tell: Callable[[], Any], saved: list[Any] | None) -> None:
        self._tell = tell
        start: list[Any] = saved or [tell(), 0, 0, []]
        before, self._first, self._given, self._sizes = start
        self._marks = deque([(self._first, before, self._sizes)])
        """Where the stream could start: a sample's number, its place, and the tables before it."""
        self._oldest: Callable[[], int] = lambda: -1

    def place(self) -> list[Any]:
        """A place of the stream before the oldest sample held, the number of the sample there, how
        many outputs have been given, and the runs of table lengths before that place."""
        marks, oldest = self._marks, self._oldest()
        while len(marks) > 1 and marks[1][0] <= oldest:
            marks.popleft()
        number, before, sizes = marks[0]
        return [before, number, self._given, sizes]

    def of_samples(self, shuffle: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
        held: dict[int, Any] = {}

        def numbers() -> Iterator[int]:
            yield from range(self._first)
            for number in count(self._first):
                if number % _MARK_EVERY == 0:
                    self.place()  # which lets go of the marks that are no longer needed
                    self._marks.append((number, self._tell(), []))
                if (item := next(items, None)) is None:
                    return
                held[number] = item
                yield number

        self._oldest = lambda: next(iter(held), -1)
        for given, number in enumerate(shuffle(numbers()), 1):
            if given > self._given:
                self._given = given
                yield held.pop(number)
            else:
                held.pop(number, None)

    def of_tables(self, shuffle: Callable[[Any], Any], tables: Iterator[Any]) -> Iterator[Any]:
        """For Arrow tables, which `shuffle` cuts anew. How it does depends on their lengths."""
        import numpy as np
        import pyarrow as pa

        held: list[Any] = []
        numbers = np.zeros(0, np.int64)

        def numbered() -> Iterator[Any]:
            nonlocal numbers
            start, sizes = 0, self._sizes
            for size in (size for size, times in sizes for _ in range(times)):
                yield pa.table({"number": np.arange(start, start := start + size)})
            for table in tables:
                held.append(table)
                new = np.arange(start, start := start + len(table))
                numbers, again = np.append(numbers, new), sizes and sizes[-1][0] == len(table)
                last = [len(table), sizes[-1][1] + 1 if again else 1]
                sizes = [*(sizes[:-1] if again else sizes), last]
                self._marks.append((start, self._tell(), sizes))
                yield pa.table({"number": new})

        self._oldest = lambda: int(numbers[0]) if len(numbers) else -1
        for given, chosen in enumerate(shuffle(numbered()), 1):
            wanted = chosen["number"].to_numpy()
            if given <= self._given:
                if not held:
                    continue
                wanted = wanted[wanted >= self._first]
            pool, kept = pa.concat_tables(held), np.isin(numbers, wanted, invert=True)
            rows = np.searchsorted(numbers, wanted)
            held[:], numbers = [pool.filter(kept)], numbers[kept]
            if given > self._given:
                self._given = given
                yield pool.take(rows)
