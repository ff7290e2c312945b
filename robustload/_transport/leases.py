"""The main process's side of a worker's slabs: a batch that the user keeps never changes.

A slab goes back to its worker when the last view of it is gone. It is never used again if the
process forked meanwhile, because the child has views of its own.
"""

import weakref
from collections import deque
from typing import Any

from robustload import _platform

HELD_SLABS = 32
"""Slabs that a user can hold, per loader. Further batches are copied to ordinary memory."""

Span = tuple[int, int, int]
"""A slab's number, and the offset and size of some bytes in that slab."""


class _Lease(weakref.ref[Any]):
    __slots__ = ("forks", "number")
    forks: int | None
    number: int


class HeldBuffers(dict[int, _Lease]):
    """The leases that a loader's user holds, over all its workers and epochs."""

    def is_full(self) -> bool:
        if len(self) >= HELD_SLABS:
            for key in [key for key, lease in self.items() if lease() is None]:
                del self[key]
        return len(self) >= HELD_SLABS

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldBuffers, ()


class Leases:
    def __init__(self, held: HeldBuffers) -> None:
        self.slabs: dict[int, _platform.SharedBuffer] = {}
        self._live: dict[int, _Lease] = {}
        self._ended: deque[_Lease] = deque()
        self._held = held

    def lease(self, spans: list[Span]) -> dict[int, Any]:
        """A window on each slab of a batch. Dropping the windows hands the slabs back."""
        windows = {}
        for number, _, _ in spans:
            if number not in windows:
                window = windows[number] = self.slabs[number].window()
                # The callback runs no Python code, in which a Ctrl-C would be swallowed.
                lease = self._live[number] = _Lease(window, self._ended.append)
                lease.number, lease.forks = number, None
        return windows

    def buffers(self, spans: list[Span], windows: dict[int, Any]) -> list[Any]:
        """The memory that the user's tensors are made on."""
        views = [memoryview(windows[number]).cast("B")[at : at + n] for number, at, n in spans]
        if self._held.is_full():
            return [bytearray(view) for view in views]
        for number in windows:
            lease = self._live[number]
            lease.forks, self._held[id(lease)] = _platform.fork_count(), lease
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
            self._held.pop(id(lease), None)
            reusable = lease.forks in (None, _platform.fork_count())
            numbers.append(lease.number if reusable else -lease.number)
        return numbers
