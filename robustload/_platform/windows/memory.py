"""Shared memory with no name, which Windows frees when its last handle and view are gone."""

from functools import partial
from typing import Self

from robustload._platform.channel import Channel
from robustload._platform.mapping import Mapping
from robustload._platform.windows import api
from robustload._platform.windows.channel import HandleChannel

_PAGE_READWRITE, _FILE_MAP_WRITE = 0x4, 0x2


def new_section(size: int) -> int:
    """A handle on `size` bytes. They count against the paging file at once, so a lack of memory
    is an error here, and no crash later."""
    return int(
        api.CreateFileMapping(api.NO_FILE, None, _PAGE_READWRITE, *divmod(size, 2**32), None)
    )


def keep_freed_memory() -> None:
    """The Windows heap has no such setting."""


def prefer_huge_pages(address: int, size: int) -> None:
    """Large pages take a privilege that users do not have."""


class SharedBuffer(Mapping):
    """A view of a section. The view keeps the memory, so the handle may be closed."""

    def __init__(self, section: int, size: int) -> None:
        address = api.MapViewOfFile(section, _FILE_MAP_WRITE, 0, 0, size)
        super().__init__(address, size, partial(api.UnmapViewOfFile, address))

    @classmethod
    def create(cls, size: int, channel: Channel) -> tuple[Self, object]:
        """In a worker: a new buffer, and the token by which the parent attaches it."""
        assert isinstance(channel, HandleChannel)
        section = new_section(size)
        try:
            return cls(section, size), (channel.give(section), size)
        finally:
            api.CloseHandle(section)

    @classmethod
    def attach(cls, token: object, channel: Channel) -> Self:
        assert isinstance(channel, HandleChannel) and isinstance(token, tuple)
        slot, size = token
        return cls.from_handle(channel.claim(slot), size)

    @classmethod
    def from_handle(cls, section: int, size: int) -> Self:
        """Closes the handle."""
        try:
            return cls(section, size)
        finally:
            api.CloseHandle(section)
