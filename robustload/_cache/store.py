"""Entries by key, in files that any number of processes read and write at once.

The files only grow, up to a limit, and nothing is evicted: under a shuffle, a cache that fills
once hits as often as its size allows. An entry is a short description and a payload.

A writer takes the lock to claim room at the end of a data file, writes without the lock, and takes
the lock again to enter the key in the index. So a writer that is killed at any point leaves only
unused room. The files' sizes are the only bookkeeping. Readers take no lock; checksums turn
whatever they find damaged into a miss. So on a mount without locks writers do without too: two that
claim the same room lose an entry, which a later miss writes again.
"""

import errno
import os
import shutil
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from xxhash import xxh3_64_intdigest as checksum

from robustload import _platform
from robustload._cache import access
from robustload._cache.index import PAGE, Index
from robustload._platform import SharedFile

_T = TypeVar("_T")

LARGEST = 2**30
"""Bytes of one payload."""
_PARTS = ("index", *(f"data{number}" for number in range(8)))
"""A file takes one write at a time, so there are several."""
_FORMAT = 1
"""Raise it with any change to the layout here, in `index`, or of the descriptions in `forms` and
`remarks`."""
_PLACE = struct.Struct("<16sHHIQ")
"""In the index: a seal, the entry's data file, its head's and payload's lengths, and its offset.
The seal XOR the key is the entry's first key. So a place that is stale, garbled or under another
key fits no head."""
_SUM = struct.Struct("<Q")
"""A head is: a checksum of the first key and the rest, the payload's checksum, a description."""
_NO_SUM = bytes(_SUM.size)
_LOCK_PATIENCE = 0.5
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LOOK_EVERY = 2**24
"""Bytes that a process writes between two looks at what is free."""

_writing: Any = threading.Lock()
_platform.after_each_fork(lambda: _writing._at_fork_reinit())


class Store:
    """In `directory`, or with `None` in memory. It can be pickled for a worker. With `user`, it is
    that user's alone, beside the directory's common store.

    `limit` bounds the sum of the files' sizes. Whatever the limit, a fifth of what would be free
    without the store stays free, since other loaders and ranks may be filling caches of their own.
    """

    def __init__(self, directory: str | None, limit: int | None, user: int | None = None) -> None:
        self.directory = directory
        if directory is None:
            files, writable = [SharedFile.temporary() for _ in _PARTS], True
        else:
            files, writable = _open_in(directory, user)
        self._index, self._data = Index(files[0]), files[1:]
        self._beside: list[SharedFile] = []
        free = self._free() + sum(file.size() for file in files)
        self.limit = 0 if not writable else free // 2 if limit is None else limit
        self._kept_free = free // 5
        self._before_look = 0
        self._patience = _LOCK_PATIENCE

    def share_limit(self, other: "Store") -> None:
        """Count the other store's files against this one's limit too."""
        self._beside = [other._index.file, *other._data]

    def size(self) -> int:
        """The bytes that count against the limit."""
        return self.limit - self._sizes()[1]

    def has(self, key: bytes) -> bool:
        """Whether the key has been entered. Its entry may yet prove damaged."""
        try:
            return self._index.get(key) is not None
        except OSError:
            return False

    def get(self, key: bytes, prepare: Callable[[bytes], tuple[memoryview, _T]]) -> _T | None:
        """`prepare` takes the entry's description, and gives a buffer for the payload and the
        value to return once that buffer is filled."""
        try:
            if (place := self._index.get(key)) is None:
                return None
            seal, number, head_size, size, offset = _PLACE.unpack(place)
            file = self._data[number]
            head = file.read(offset, head_size)
            if head[:8] != _SUM.pack(checksum(_xor(seal, key) + head[8:])):
                return None
            buffer, result = prepare(head[16:])
            if len(buffer) != size or file.read_into(offset + head_size, buffer) != size:
                return None
        except (OSError, struct.error, OverflowError, ValueError, LookupError, TypeError):
            return None
        return result if self.directory is None or head[8:16] == self._sum_of(buffer) else None

    def put(
        self, key: bytes, description: bytes, payload: bytes | memoryview, link: bytes | None = None
    ) -> bool:
        """`link` is a second key. False if there is no room, or the lock cannot be had."""
        head_size, size = 16 + len(description), len(payload)
        if size > min(LARGEST, self.limit) or head_size >= 2**16:
            return False
        try:
            if (claimed := self._claim(head_size + size)) is None:
                return False
            number, offset = claimed
            head, file = self._sum_of(payload) + description, self._data[number]
            written = file.write(offset, _SUM.pack(checksum(key + head)) + head)
            if written + file.write(offset + head_size, payload) != head_size + size:
                return False
            place = _PLACE.pack(key, number, head_size, size, offset)
            return self._enter([key, link] if link else [key], place)
        except OSError:
            return False

    def link(self, link: bytes, key: bytes) -> bool:
        """Give an entry a further key."""
        try:
            place = self._index.get(key) if self.limit else None
            return place is not None and self._enter([link], _sealed(place, key))
        except OSError:
            return False

    def _enter(self, keys: list[bytes], place: bytes) -> bool:
        """`place` begins with the entry's first key. Tells whether `keys[0]` has been entered."""
        has_room = self._has_room_for_a_page
        with self._locked():
            entered = [self._index.set(key, _sealed(place, key), has_room) for key in keys]
        return entered[0]

    def _has_room_for_a_page(self) -> bool:
        return self._sizes()[1] >= PAGE

    def _sum_of(self, payload: bytes | memoryview) -> bytes:
        """Nothing but the store can reach a payload that is in memory."""
        return _NO_SUM if self.directory is None else _SUM.pack(checksum(payload))

    def _claim(self, size: int) -> tuple[int, int] | None:
        """The number of a data file, and the offset there of `size` bytes that are now ours."""
        self._before_look -= size
        if self._before_look < 0:
            if self._free() - size < self._kept_free:
                return None
            self._before_look = _LOOK_EVERY
        with self._locked():
            ends, room = self._sizes()
            if size + PAGE > room:
                return None
            number = ends.index(end := min(ends))
            self._data[number].write(end + size - 1, b"\0")
        return number, end

    def _sizes(self) -> tuple[list[int], int]:
        """Of the data files, and what is left under the limit."""
        ends = [file.size() for file in self._data]
        beside = sum(file.size() for file in self._beside)
        return ends, self.limit - sum(ends) - self._index.file.size() - beside

    def _free(self) -> int:
        if self.directory is None:
            return _platform.memory_room().free
        return shutil.disk_usage(self.directory).free

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A suspended process can hold the lock for ever. That is waited for only once."""
        file, end, pause = self._index.file, time.monotonic() + self._patience, 0.00005
        with _writing:
            while (locked := _try_lock(file)) is False:
                if time.monotonic() >= end:
                    self._patience = 0
                    raise TimeoutError
                time.sleep(pause)
                pause = min(2 * pause, 0.002)
            try:
                self._patience = _LOCK_PATIENCE
                yield
            finally:
                if locked:
                    file.unlock()


def _try_lock(file: SharedFile) -> bool | None:
    """`None` on a mount that has no locks."""
    try:
        return file.try_lock()
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise


def _xor(one: bytes, other: bytes) -> bytes:
    return (int.from_bytes(one) ^ int.from_bytes(other)).to_bytes(16)


def _sealed(place: bytes, key: bytes) -> bytes:
    """Doing this twice undoes it."""
    return _xor(place[:16], key) + place[16:]


def paths_in(directory: str, user: int | None = None) -> list[str]:
    name = f"robustload-{_FORMAT}" if user is None else f"robustload-{_FORMAT}-user{user}"
    return [os.path.join(directory, f"{name}.{part}") for part in _PARTS]


def _open_in(directory: str, user: int | None) -> tuple[list[SharedFile], bool]:
    """The files, and whether they can be written. A finished cache may be read-only."""
    paths = paths_in(directory, user)
    try:
        access.create(directory, paths, personal=user is not None)
        return [SharedFile.named(path, writable=True) for path in paths], True
    except OSError as error:
        refused = isinstance(error, PermissionError) or error.errno == errno.EROFS
        if not (refused and all(map(os.path.isfile, paths))):
            raise
    return [SharedFile.named(path, writable=False) for path in paths], False
