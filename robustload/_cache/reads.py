"""What the image readers call while a loader with a cache loads a batch.

An image is kept under a digest of its encoded bytes and of the request, so no change to a file can
lead to another file's pixels. To spare a hit the reading of the file, a digest of the file's
`Stamp` and the request is a second key. On slow storage the encoded bytes are kept as well, for
the readers that must open a file.

A request is bytes that tell all that a result depends on besides the file, the decoder's version
included.
"""

import io
import json
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

from xxhash import xxh3_128_digest as digest_of

from robustload._cache import CacheUse, forms
from robustload._cache.files import LARGEST_FILE, Content, Stamp, read_content, stamp_of
from robustload._cache.forms import RECORD, Form
from robustload._cache.opening import Cache
from robustload._cache.read_ahead import LARGEST_FETCHED, ReadAhead, StorageSpeed
from robustload._cache.remarks import Remarks, repeat
from robustload._faults import trace

_T = TypeVar("_T")
_ENCODED = b"the file as it is"
_HAS_FILES = digest_of(b"some file is kept as it is")
_REFUSALS = 16
"""After so many in a row, the store counts as full until the next epoch."""
_FEW_REQUESTS = 8


class CachedReads:
    """One fetcher's use of a cache. `on_slow` is called when the storage has proved slow, and
    `beat` shows a sign of life."""

    def __init__(self, cache: Cache, on_slow: Callable[[], None], beat: Callable[[], None]) -> None:
        self._store, self.versions, self._on_slow = cache.store, cache.versions, on_slow
        self._requests = {_ENCODED}
        """Those for which a hit needs no file."""
        self.ahead = ReadAhead(partial(_is_cached, cache, self._requests), beat)
        self.decoding: Content | None = None
        """During a miss: what is being decoded. The readers beneath that read are not cached."""
        self._hits = self._misses = self._not_kept = 0
        self._has_files = False
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.speed, self._refusals = StorageSpeed(self._on_slow), 0
        self.ahead.clear()

    def begin_batch(self) -> None:
        self.speed.begin_batch()
        self._has_files = self._has_files or self._store.has(_HAS_FILES)

    def take_use(self) -> CacheUse:
        """The counts since the last call."""
        use = CacheUse(self._hits, self._misses, self._not_kept)
        self._hits = self._misses = self._not_kept = 0
        return use

    def from_source(
        self, source: Any, path: str | None, request: bytes, form: str, decode: Callable[[], _T]
    ) -> _T:
        """What `decode` gives for a path, or for the bytes of the file `path` in any container.
        `form` names the result's kind in `forms`."""
        if type(source) is str or isinstance(source, str | os.PathLike):
            return self.from_file(os.fsdecode(source), request, getattr(forms, form), decode)
        if (data := forms.bytes_in(source)) is None or not 0 < len(data) <= LARGEST_FILE:
            return decode()
        return self.from_bytes(Content(data, path), request, getattr(forms, form), decode)

    def tensor_of(self, path: str) -> Any:
        """A file's bytes as a new tensor, or `None` if the caller must read them itself."""
        content = self.content_of(path, read=True)
        return None if content is None else forms.tensor_of(content.data)

    def from_file(self, path: str, request: bytes, form: Form, decode: Callable[[], _T]) -> _T:
        """What `decode` gives for the file at `path`."""
        if self.decoding or (stamp := self.speed.timed(stamp_of, path)) is None:
            return decode()
        if request not in self._requests and len(self._requests) < _FEW_REQUESTS:
            self._requests.add(request)
        return self.from_stamp(path, stamp, self._fetch, request, form, decode)

    def from_stamp(
        self,
        path: str,
        stamp: Stamp,
        read: Callable[[str, Stamp], Content | None],
        request: bytes,
        form: Form,
        decode: Callable[[], _T],
    ) -> _T:
        """The same for a file whose bytes `read` can give."""
        link = stamp.key(path, request)
        if link and (found := self._get(link, form, path)) is not None:
            self._hits += 1
            return found  # type: ignore[no-any-return]
        if (content := read(path, stamp)) is None:
            return decode()
        return self.from_bytes(content, request, form, decode, link)

    def from_bytes(
        self,
        content: Content,
        request: bytes,
        form: Form,
        decode: Callable[[], _T],
        link: bytes | None = None,
    ) -> _T:
        """The same for an image whose encoded bytes are at hand. `link` is a second key for it."""
        if self.decoding:
            return decode()
        key = digest_of(content.digest + request)
        if (found := self._get(key, form, content.path)) is not None:
            self._hits += 1
            if link:
                self._store.link(link, key)
            return found  # type: ignore[no-any-return]
        self._misses += 1
        context = trace.current.context
        remarks: Any = Remarks(context, content.path)
        try:
            self.decoding, trace.current.context = content, context and remarks
            result = decode()
        finally:
            self.decoding, trace.current.context = None, context
        if content.is_unchanged() and not self._put(key, link, form, result, remarks.made):
            self._not_kept += self._refusals > 0
        return result

    def content_of(self, path: str, *, read: bool = False) -> Content | None:
        """A file's bytes, if they were fetched ahead or are kept, or with `read` in any case."""
        if (content := self.decoding) is not None:
            known = content.path if content.stamp else None
            same = known and (known == path or os.path.abspath(known) == os.path.abspath(path))
            return content if same else None
        if (stamp := self.speed.timed(stamp_of, path)) is None:
            return None
        if (content := self._at_hand(path, stamp)) is not None or not read:
            return content
        content = self.speed.timed(read_content, path, stamp)
        if content is not None and (link := self._link_if_far(path, stamp)):
            self._keep(content, link)
        return content

    def open(self, path: str, open_it: Callable[[], _T]) -> _T | Content:
        """A file's bytes, if they are at hand, or else the file that `open_it` opens for "rb"."""
        if self.decoding:
            return self.content_of(path) or open_it()
        if not (self._has_files or self.speed.is_in_doubt()):
            return open_it()
        if (stamp := self.speed.timed(stamp_of, path)) is None:
            return open_it()
        if (content := self._at_hand(path, stamp)) is not None:
            return content
        file: _T = self.speed.timed(_opened_and_tried, open_it)
        if link := self._link_if_far(path, stamp):
            data = _peek(file, stamp.size + 1)
            if len(data) == stamp.size:
                self._keep(Content(data, path, stamp), link)
        return file

    def _fetch(self, path: str, stamp: Stamp) -> Content | None:
        content = self.ahead.take(path, stamp, self.speed.latency)
        content = content or self.speed.timed(read_content, path, stamp)
        self.speed.take_was_far()  # a hit will need no bytes
        return content

    def _at_hand(self, path: str, stamp: Stamp) -> Content | None:
        link = stamp.key(path, _ENCODED) if self._has_files else None
        if link and (record := self._get(link, RECORD, path)) is not None:
            return Content(record[0], path, stamp)
        content = self.ahead.take(path, stamp, self.speed.latency)
        if content is not None and (link := self._link_if_far(path, stamp)):
            self._keep(content, link)
        return content

    def _link_if_far(self, path: str, stamp: Stamp) -> bytes | None:
        """The key for its bytes, if the file just read is so slow to get as to be worth room."""
        far = self.speed.take_was_far() and stamp.size <= LARGEST_FETCHED
        return stamp.key(path, _ENCODED) if far and self._refusals < _REFUSALS else None

    def _keep(self, content: Content, link: bytes) -> None:
        key = digest_of(content.digest + _ENCODED)
        if self._get(key, RECORD, None):
            self._store.link(link, key)
        else:
            self._put(key, link, RECORD, (content.data,), [])
        self._has_files = self._has_files or self._store.link(_HAS_FILES, key)

    def _get(self, key: bytes, form: Form, path: str | None) -> Any:
        if (found := self._store.get(key, partial(_prepare, form))) is None:
            return None
        finish, remarks = found
        for remark in remarks:
            repeat(remark, path)
        return finish()

    def _put(
        self, key: bytes, link: bytes | None, form: Form, value: Any, remarks: list[Any]
    ) -> bool:
        if self._refusals >= _REFUSALS or (packed := form.pack(value)) is None:
            return False
        description = json.dumps([packed[0], remarks]).encode()
        kept = self._store.put(key, description, packed[1], link)
        self._refusals = 0 if kept else self._refusals + 1
        return kept


_parsed = lru_cache(1024)(json.loads)


def _prepare(form: Form, text: bytes) -> tuple[memoryview, tuple[Callable[[], Any], list[Any]]]:
    description, remarks = _parsed(text)
    buffer, finish = form.blank(description)
    return buffer, (finish, remarks)


def _is_cached(cache: Cache, requests: set[bytes], path: str, stamp: Stamp) -> bool:
    links = (stamp.key(path, request) for request in tuple(requests))
    return any(link and cache.store.has(link) for link in links)


def _opened_and_tried(open_it: Callable[[], _T]) -> _T:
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
