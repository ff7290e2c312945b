"""The main process's side of a worker's slabs: a batch that the user keeps never changes.

A slab goes back to its worker when the last view of it is gone, and is never used again if the
process forked meanwhile, because the child has views of its own.
"""

import os
import weakref
from collections import deque
from typing import Any

from robustload._workers import memory

KEPT_SLABS = 16
"""Slabs that a user can hold, per worker. Further batches are copied to ordinary memory."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Lease(weakref.ref[Any]):
    __slots__ = ("forks", "number")
    forks: int | None
    number: int


class Leases:
    def __init__(self) -> None:
        self.mappings: dict[int, memory.Mapping] = {}
        self._live: dict[int, _Lease] = {}
        self._ended: deque[_Lease] = deque()
        self._held = 0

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
                lease = self._live[number] = _Lease(window, self._ended.append)
                lease.number, lease.forks = number, None
        return windows

    def buffers(self, spans: list[tuple[int, int, int]], windows: dict[int, Any]) -> list[Any]:
        """The memory that the user's tensors are made on."""
        views = [memory.view_of(windows[number])[at : at + size] for number, at, size in spans]
        if self._held >= KEPT_SLABS:
            return [bytearray(view) for view in views]
        for number in windows:
            self._live[number].forks = _forks
        self._held += len(windows)
        return views

    def returned(self) -> list[int]:
        """The slabs to hand back, negative where they must not be used again."""
        numbers = []
        while self._ended:
            lease = self._ended.popleft()
            del self._live[lease.number]
            self._held -= lease.forks is not None
            numbers.append(lease.number if lease.forks in (None, _forks) else -lease.number)
        return numbers
