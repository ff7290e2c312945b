"""The encoded bytes of files: from the cache, from the threads that read ahead, or from the file.

Those of a file that is slow to get are kept, for the readers that must open it even for a hit.
"""

import io
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_digest as digest_of

from robustload._cache.entries import Entries
from robustload._cache.files import Content, Stamp, read_content, stamp_of
from robustload._cache.forms import RECORD
from robustload._cache.read_ahead import LARGEST_FETCHED, ReadAhead, StorageSpeed

ENCODED = b"the file as it is"
"""The request under which they are kept."""
_HAS_FILES = digest_of(b"some file is kept as it is")
_SMALL_FILE = 2**20
_ONE_PICTURE = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".jp2", ".jxl", ".bmp")
"""`open` keeps a larger file only under such a name. Any other may be a shard, of which a sample
reads a small part, and which a hit would copy whole."""


class EncodedFiles:
    def __init__(self, entries: Entries, ahead: ReadAhead, speed: StorageSpeed) -> None:
        self._entries, self.ahead, self.speed = entries, ahead, speed
        self._has_files = False

    def begin_batch(self) -> None:
        self.speed.begin_batch()
        self._has_files = self._has_files or self._entries.has(_HAS_FILES)

    def stamp(self, path: str) -> Stamp | None:
        return self.speed.timed(stamp_of, path)

    def content(self, path: str, stamp: Stamp, read: bool = False) -> Content | None:
        """A file's bytes, if they were fetched ahead or are kept, or with `read` in any case."""
        link = stamp.key(path, ENCODED) if self._has_files else None
        if link and (record := self._entries.get(link, RECORD, path)) is not None:
            return Content(record[0], path, stamp)
        content = self._fetch(path, stamp, read)
        if content is not None and (link := self._link_if_far(path, stamp)):
            self._keep(content, link)
        return content

    def to_decode(self, path: str, stamp: Stamp) -> Content | None:
        """A file's bytes, which are not kept, since a hit on its image will need none."""
        content = self._fetch(path, stamp, read=True)
        self.speed.take_was_far()
        return content

    def open(self, path: str, open_it: Callable[[], Any]) -> Any:
        """A file's `Content`, if that is at hand, or else the file that `open_it` opens."""
        if not (self._has_files or self.speed.is_in_doubt()) or (stamp := self.stamp(path)) is None:
            return open_it()
        if stamp.size > _SMALL_FILE and not path.lower().endswith(_ONE_PICTURE):
            return self._fetch(path, stamp, read=False) or open_it()
        if (content := self.content(path, stamp)) is not None:
            return content
        file = self.speed.timed(_opened_and_tried, open_it)
        link = self._link_if_far(path, stamp)
        if link and len(data := _peek(file, stamp.size + 1)) == stamp.size:
            self._keep(Content(data, path, stamp), link)
        return file

    def _fetch(self, path: str, stamp: Stamp, read: bool) -> Content | None:
        content = self.ahead.take(path, stamp, self.speed.latency)
        return self.speed.timed(read_content, path, stamp) if read and not content else content

    def _link_if_far(self, path: str, stamp: Stamp) -> bytes | None:
        """The key for its bytes, if the file just read is so slow to get as to be worth room."""
        far = self.speed.take_was_far() and stamp.size <= LARGEST_FETCHED
        return stamp.key(path, ENCODED) if far and not self._entries.is_full() else None

    def _keep(self, content: Content, link: bytes) -> None:
        entries, key = self._entries, digest_of(content.digest + ENCODED)
        if entries.get(key, RECORD):
            entries.link(link, key)
        else:
            entries.put(key, link, RECORD, (content.data,), [], content.path)
        self._has_files = self._has_files or entries.link(_HAS_FILES, key)


def _opened_and_tried(open_it: Callable[[], Any]) -> Any:
    """Some storage opens at once, and takes its time over the first byte."""
    _peek(file := open_it(), 1)
    return file


def _peek(file: Any, size: int) -> bytes:
    """The start of a file that nothing has read yet, or less. The file stays as it was."""
    raw = getattr(file, "raw", file)
    if type(raw) is not io.FileIO:
        return b""
    try:
        return raw.read(size)
    except OSError:
        return b""
    finally:
        raw.seek(0)
