"""A worker's pool of shared memory, which batches are collated straight into.

A slab is one shared buffer. It is written again only when neither process has a view of it left.
The pool never waits for a slab: it makes another.
"""

import ctypes
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from robustload._batch.collate import NUMPY_TWINS
from robustload._platform import SharedBuffer
from robustload._transport.outbox import Outbox

INLINE_BYTES = 16384
"""Less than this is cheaper to send through the socket."""
_ALIGNMENT = 64
_GRANULE = 65536


@dataclass(frozen=True)
class NewSlab:
    number: int
    token: object


@dataclass(frozen=True)
class DropSlab:
    number: int


class _Slab:
    def __init__(self, number: int, buffer: SharedBuffer) -> None:
        self.number, self.buffer, self.size = number, buffer, buffer.size
        self.used = 0
        self.window: Any = None


class Slabs:
    def __init__(self, outbox: Outbox, spare: int) -> None:
        self._outbox = outbox
        self._spare = spare
        self._numbers = count(1)
        self._free: list[_Slab] = []
        self._open: list[_Slab] = []
        self._lent: dict[int, _Slab] = {}
        self._usual = 0
        """Bytes that the last batch needed, so that the next fits in one slab."""

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> torch.Tensor | None:
        if size < INLINE_BYTES or (place := self._reserve(size)) is None:
            return None
        slab, start = place
        if (twin := NUMPY_TWINS.get(dtype)) is not None:
            return torch.from_numpy(np.ndarray(shape, twin, slab.window, start))
        elements = size // dtype.itemsize
        return torch.frombuffer(slab.window, dtype=dtype, count=elements, offset=start).view(shape)

    def place(self, address: int, size: int) -> tuple[int, int, int] | None:
        """Slab, offset and size of these bytes, which are copied in unless they are there."""
        for slab in self._open:
            if 0 <= (start := address - slab.buffer.address) < slab.used:
                return slab.number, start, size
        if size < INLINE_BYTES or (place := self._reserve(size)) is None:
            return None
        slab, start = place
        ctypes.memmove(slab.buffer.address + start, address, size)
        return slab.number, start, size

    def seal(self, spans: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        """Lend the slabs of a batch that the worker has let go of. Returns where its bytes are."""
        opened, self._open = self._open, []
        if opened:
            self._usual = sum(slab.used for slab in opened)
        sent = {span[0] for span in spans}
        for slab in opened:
            window, slab.window = weakref.ref(slab.window), None
            if window() is not None:  # the user's code holds a view, and may yet write to it
                self._outbox.send(DropSlab(slab.number))
                if slab.number in sent:
                    copy = self._take(slab.used)
                    ctypes.memmove(copy.buffer.address, slab.buffer.address, slab.used)
                    self._lent[copy.number] = copy
                    spans = [(copy.number, *s[1:]) if s[0] == slab.number else s for s in spans]
            elif slab.number in sent:
                self._lent[slab.number] = slab
            else:
                self._shelve(slab)
        return spans

    def take_back(self, numbers: list[int]) -> None:
        """A negative number is a slab that must not be used again."""
        for number in numbers:
            slab = self._lent.pop(abs(number))
            if number > 0:
                self._shelve(slab)
            else:
                self._outbox.send(DropSlab(slab.number))

    def _shelve(self, slab: _Slab) -> None:
        self._free.append(slab)
        if len(self._free) > self._spare:
            smallest = min(self._free, key=lambda free: free.size)
            self._free.remove(smallest)
            self._outbox.send(DropSlab(smallest.number))

    def _reserve(self, size: int) -> tuple[_Slab, int] | None:
        if not self._open or self._open[-1].used + size > self._open[-1].size:
            so_far = sum(slab.used for slab in self._open)
            try:
                slab = self._take(max(size, self._usual - so_far, so_far // 2))
            except OSError:
                return None  # no shared memory to be had: the bytes go through the socket
            slab.used, slab.window = 0, slab.buffer.window()
            self._open.append(slab)
        slab = self._open[-1]
        start, slab.used = slab.used, slab.used + -(-size // _ALIGNMENT) * _ALIGNMENT
        return slab, start

    def _take(self, size: int) -> _Slab:
        for position in range(len(self._free) - 1, -1, -1):  # the warmest first
            if self._free[position].size >= size:
                return self._free.pop(position)
        if self._free:  # sizes vary: replace one that is too small, with room to grow
            self._outbox.send(DropSlab(self._free.pop(0).number))
            size += size // 8
        size = -(-size // _GRANULE) * _GRANULE
        buffer, token = SharedBuffer.create(size, self._outbox.channel)
        slab = _Slab(next(self._numbers), buffer)
        self._outbox.send(NewSlab(slab.number, token))
        return slab
