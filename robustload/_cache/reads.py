"""What the image readers call while a loader with a cache loads a batch.

An image is kept under a digest of its encoded bytes and of the request, so no change to a file can
lead to another file's pixels. To spare a hit the reading of the file, the file's `Stamp` leads to
that digest too. On slow storage the encoded bytes are kept as well, for the readers that must
open a file.
"""

import io
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from xxhash import xxh3_128_digest as digest_of

from robustload._cache import CacheUse
from robustload._cache.files import Content, Stamp, read_content, stamp_of
from robustload._cache.forms import RECORD, Form
from robustload._cache.opening import Cache
from robustload._cache.read_ahead import LARGEST_FETCHED, ReadAhead, StorageSpeed
from robustload._cache.store import Store
from robustload._faults import trace

_T = TypeVar("_T")
_ENCODED = b"encoded"
_REFUSALS = 16
"""After so many in a row, the store counts as full until the next epoch."""
_from_json = json.JSONDecoder().raw_decode


class CachedReads:
    """One fetcher's use of a cache. `on_slow` is called when the storage has proved slow, and
    `beat` shows a sign of life."""

    def __init__(self, cache: Cache, on_slow: Callable[[], None], beat: Callable[[], None]) -> None:
        self._store, self.versions, self._on_slow = cache.store, cache.versions, on_slow
        self.ahead = ReadAhead(partial(_has_stamp, cache.store), beat)
        self.decoding: Content | None = None
        """During a miss: what is being decoded. The readers beneath that read are not cached."""
        self._hits = self._misses = self._not_kept = 0
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.speed, self._refusals = StorageSpeed(self._on_slow), 0
        self.ahead.clear()

    def take_use(self) -> CacheUse:
        """The counts since the last call."""
        use = CacheUse(self._hits, self._misses, self._not_kept)
        self._hits = self._misses = self._not_kept = 0
        return use

    def from_file(self, path: str, request: object, form: Form, decode: Callable[[], _T]) -> _T:
        """What `decode` gives for the file at `path`. The `repr` of `request` tells all else that
        the result depends on, the decoder's version included."""
        if self.decoding or (stamp := self.speed.timed(stamp_of, path)) is None:
            return decode()
        asked, link = repr(request).encode(), stamp.key(path)
        digest = link and self._store.value(link)
        result: _T | None = self._hit(digest + asked, form, path) if digest else None
        if result is not None:
            return result
        content = self.ahead.take(path, stamp, self.speed.latency)
        if (content := content or self.speed.timed(read_content, path, stamp)) is None:
            return decode()
        self.speed.take_was_far()
        result, kept = self._hit_or_decode(content, asked, form, decode)
        if kept and link and digest != content.digest:
            self._store.set_value(link, content.digest)
        return result

    def from_bytes(
        self, content: Content, request: object, form: Form, decode: Callable[[], _T]
    ) -> _T:
        """The same for an image whose encoded bytes are at hand."""
        if self.decoding:
            return decode()
        return self._hit_or_decode(content, repr(request).encode(), form, decode)[0]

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
        if self.decoding or (stamp := self.speed.timed(stamp_of, path)) is None:
            return (self.decoding and self.content_of(path)) or open_it()
        if (content := self._at_hand(path, stamp)) is not None:
            return content
        file: _T = self.speed.timed(_opened_and_tried, open_it)
        if link := self._link_if_far(path, stamp):
            data = _peek(file, stamp.size + 1)
            if len(data) == stamp.size:
                self._keep(Content(data, path, stamp), link)
        return file

    def _at_hand(self, path: str, stamp: Stamp) -> Content | None:
        digest = (link := stamp.key(path)) and self._store.value(link)
        if digest and (record := self._get(digest + _ENCODED, RECORD, path)) is not None:
            return Content(record[0], path, stamp)
        content = self.ahead.take(path, stamp, self.speed.latency)
        if content is not None and (link := self._link_if_far(path, stamp)):
            self._keep(content, link)
        return content

    def _link_if_far(self, path: str, stamp: Stamp) -> bytes | None:
        """The stamp's key, if the file that was just read is so slow to get as to be worth room."""
        far = self.speed.take_was_far() and stamp.size <= LARGEST_FETCHED
        return stamp.key(path) if far and self._refusals < _REFUSALS else None

    def _keep(self, content: Content, link: bytes) -> None:
        key = content.digest + _ENCODED
        if self._get(key, RECORD, None) or self._put(key, RECORD, (content.data,), []):
            self._store.set_value(link, content.digest)

    def _hit_or_decode(
        self, content: Content, asked: bytes, form: Form, decode: Callable[[], _T]
    ) -> tuple[_T, bool]:
        """The result, and whether the store has it now."""
        key = content.digest + asked
        if (found := self._hit(key, form, content.path)) is not None:
            return found, True
        self._misses += 1
        context = trace.current.context
        remarks = _Remarks(context, content.path)
        try:
            self.decoding, trace.current.context = content, context and remarks
            result = decode()
        finally:
            self.decoding, trace.current.context = None, context
        kept = content.is_unchanged() and self._put(key, form, result, remarks.made)
        self._not_kept += not kept and self._refusals > 0
        return result, kept

    def _hit(self, key: bytes, form: Form, path: str | None) -> Any:
        if (result := self._get(key, form, path)) is not None:
            self._hits += 1
        return result

    def _get(self, key: bytes, form: Form, path: str | None) -> Any:
        def prepare(text: bytes) -> tuple[memoryview, Any]:
            description, remarks = _from_json(text.decode())[0]
            buffer, finish = form.blank(description)
            return buffer, (finish, remarks)

        if (found := self._store.get(digest_of(key), prepare)) is None:
            return None
        for remark in found[1]:
            _Remarks.repeat(remark, path)
        return found[0]()

    def _put(self, key: bytes, form: Form, value: Any, remarks: list[Any]) -> bool:
        if self._refusals >= _REFUSALS or (packed := form.pack(value)) is None:
            return False
        kept = self._store.put(digest_of(key), json.dumps([packed[0], remarks]).encode(), packed[1])
        self._refusals = 0 if kept else self._refusals + 1
        return kept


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


def _has_stamp(store: Store, path: str, stamp: Stamp) -> bool:
    return (link := stamp.key(path)) is not None and store.value(link) is not None


class _Remarks:
    """Stands for the loader's context during a miss, and records the repairs and the warnings that
    pass through, so that each hit can make them again."""

    def __init__(self, context: Any, path: str | None) -> None:
        self._context, self._path = context, path
        self.made: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def note(self, action: Any, kind: Any, message: str, path: str | None, cause: Any) -> None:
        self.made.append([self._path, message, action, kind, cause])
        self._context.note(action, kind, message, path, cause)

    def warn(self, topic: str, message: str) -> None:
        self.made.append([self._path, message, topic])
        self._context.warn(topic, message)

    @staticmethod
    def repeat(remark: list[Any], path: str | None) -> None:
        """`path` may be another file than the first, with the same bytes."""
        first_path, message, *rest = remark
        if first_path and path:
            message = message.replace(repr(first_path), repr(path))
        if len(rest) == 1:
            trace.warn_once(rest[0], message)
        elif (context := trace.current.context) is not None:
            context.note(rest[0], rest[1], message, path, rest[2])
