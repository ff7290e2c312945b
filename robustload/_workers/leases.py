"""The main process's side of a worker's slabs: a batch that the user keeps never changes.

A slab goes back to its worker when the last view of it is gone, and is never used again if the
process forked meanwhile, because the child has views of its own.
"""

import os
import weakref
from collections import deque
from typing import Any

from robustload._workers import memory

KEPT_SLABS = 32
"""Slabs that a user can hold, per loader. Further batches are copied to ordinary memory."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Lease(weakref.ref[Any]):
    __slots__ = ("forks", "number")
    forks: int | None
    number: int


class Kept(dict[int, _Lease]):
    """The leases that a loader's user holds, over all its workers and epochs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()


class Leases:
    def __init__(self, kept: Kept) -> None:
        self.mappings: dict[int, memory.Mapping] = {}
        self._live: dict[int, _Lease] = {}
        self._ended: deque[_Lease] = deque()
        self._kept = kept
        ended = self._ended

        def end(lease: _Lease) -> None:
            kept.pop(id(lease), None)
            ended.append(lease)

        self._end = end

    def add(self, number: int, size: int, descriptor: int) -> None:
        try:
            self.mappings[number] = memory.Mapping(descriptor, size)
        finally:
            os.close(descriptor)

    def lease(self, spans: list[tuple[int, int, int]]) -> dict[int, Any]:
        """A window on each slab of a batch. Dropping the windows hands the slabs back."""
        windows = {}
        for number, _, _ in spans:
            if number not in windows:
                window = windows[number] = self.mappings[number].window()
                lease = self._live[number] = _Lease(window, self._end)
                lease.number, lease.forks = number, None
        return windows

    def buffers(self, spans: list[tuple[int, int, int]], windows: dict[int, Any]) -> list[Any]:
        """The memory that the user's tensors are made on."""
        views = [memory.view_of(windows[number])[at : at + size] for number, at, size in spans]
        if len(self._kept) >= KEPT_SLABS:
            return [bytearray(view) for view in views]
        for number in windows:
            lease = self._live[number]
            lease.forks, self._kept[id(lease)] = _forks, lease
        if len(views) == 1:
            return views
        small = max(map(len, views)) // 16  # or labels that the user keeps would hold the images
        return [bytearray(view) if len(view) < small else view for view in views]

    def returned(self) -> list[int]:
        """The slabs to hand back, negative where they must not be used again."""
        numbers = []
        while self._ended:
            lease = self._ended.popleft()
            del self._live[lease.number]
            numbers.append(lease.number if lease.forks in (None, _forks) else -lease.number)
        return numbers
