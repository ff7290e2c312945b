"""Memory that the system has mapped into this process."""

import ctypes
from collections.abc import Callable
from typing import Any


class Mapping:
    """The memory stays mapped for as long as this object, or any window on it, lives."""

    address = 0

    def __init__(self, address: int, size: int, unmap: Callable[[], object]) -> None:
        self._bytes, self._unmap = ctypes.c_ubyte * size, unmap
        self.address, self.size = address, size

    def window(self) -> Any:
        """A new object that exports the memory. Every view made from a window keeps that window
        alive, so a weak reference to the window tells when the last tensor or array is gone."""
        window: Any = self._bytes.from_address(self.address)
        window.buffer = self
        return window

    def view(self) -> memoryview:
        return memoryview(self.window()).cast("B")

    def __del__(self) -> None:
        if self.address:
            self._unmap()
