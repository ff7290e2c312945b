"""A channel over a loopback socket, by which a worker can give handles to its parent too."""

import ctypes
import errno
import socket

from robustload._platform.channel import Channel
from robustload._platform.mapping import Mapping
from robustload._platform.windows import api

_SLOTS = 8192
_HANDLE_SIZE = 8
TABLE_SIZE = _SLOTS * _HANDLE_SIZE
_LARGEST_WRITE = 2**20
"""Windows copies all that it is given into kernel memory, however small the socket's buffer."""


class HandleChannel(Channel):
    """A handle belongs to the parent from the moment that it is given, so the worker may die at
    once. Until the parent claims a handle, its value stands in a table that the two share, so the
    parent can also close those whose message never came."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._next = 0

    def use_table(self, shared: Mapping, parent: int | None = None) -> memoryview:
        """Keep the table at the start of this memory, and return the rest. `parent` is the
        worker's handle on its parent process."""
        view = shared.view()
        self._table, self._slots, self._parent = shared, view[:TABLE_SIZE].cast("Q"), parent
        return view[TABLE_SIZE:]

    def give(self, handle: int) -> int:
        """In the worker. Returns the slot in which the parent finds its copy."""
        assert self._parent is not None
        slot = self._next
        if self._slots[slot]:
            raise OSError(errno.EMFILE, "the main process has too many buffers still to take")
        api.give_handle(handle, self._parent, self._table.address + slot * _HANDLE_SIZE)
        self._next = (slot + 1) % _SLOTS
        return slot

    def claim(self, slot: int) -> int:
        """In the parent, which must close the handle."""
        handle, self._slots[slot] = self._slots[slot], 0
        return handle

    def close_unclaimed(self) -> None:
        """In the parent, once the worker has ended."""
        for handle in filter(None, self._slots):
            api.CloseHandle(handle)
        ctypes.memset(self._table.address, 0, TABLE_SIZE)

    def _write(self, data: bytes | bytearray) -> int:
        return self.socket.send(data[:_LARGEST_WRITE])
