"""What the image readers call while a loader with a cache loads a batch.

An image is kept under a digest of its encoded bytes and of the request, so no change to a file can
lead to another file's pixels. To spare a hit the reading of the file, a digest of the file's
`Stamp` and the request is a second key. On slow storage the encoded bytes are kept as well, for
the readers that must open a file.

A request is bytes that tell all that a result depends on besides the file, the decoder's version
included.

Where the fixed steps of a `Compose` take an image, only their result is kept, as a *part*. With it
goes an *outline*: the image's mode and size, which also shows that it decodes without a remark. A
read that finds an outline decodes nothing, unless other code then asks for the pixels.
"""

import errno
import io
import json
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from xxhash import xxh3_128_digest as digest_of

from robustload._cache import CacheUse, forms
from robustload._cache.deferred import MODES, Deferred
from robustload._cache.files import LARGEST_FILE, Content, Stamp, read_content, stamp_of
from robustload._cache.forms import PIXELS, RECORD, Form, Pixels
from robustload._cache.opening import Cache
from robustload._cache.read_ahead import LARGEST_FETCHED, ReadAhead, StorageSpeed
from robustload._cache.remarks import Remarks, repeat
from robustload._cache.store import Store
from robustload._faults import trace

_T = TypeVar("_T")
_ENCODED = b"the file as it is"
_OUTLINE = b"outline"
_HAS_FILES = digest_of(b"some file is kept as it is")
_REFUSALS = 16
"""After so many in a row, the store counts as full until the next epoch."""
_FEW_REQUESTS = 8
_SMALL_FILE = 2**20
_ONE_PICTURE = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".jp2", ".jxl", ".bmp")
"""`open` keeps a larger file only under such a name. Any other may be a shard, of which a sample
reads a small part, and which a hit would copy whole."""


class CachedReads:
    """One fetcher's use of a cache. `on_slow` is called when the storage has proved slow, and
    `beat` shows a sign of life."""

    def __init__(self, cache: Cache, on_slow: Callable[[], None], beat: Callable[[], None]) -> None:
        self._cache, self.versions, self._on_slow = cache, cache.versions, on_slow
        self._stores = [store for store in (cache.shared, cache.store) if store]
        self._requests = {_ENCODED}
        """Those for which a hit needs no file."""
        self.ahead = ReadAhead(partial(_is_cached, self._stores, self._requests), beat)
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
        self._has_files = self._has_files or any(one.has(_HAS_FILES) for one in self._stores)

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
        if link and form.again and (found := self._outlined(link, form, path, None)):
            return cast(_T, found)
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
                self._link(link, key)
            return found  # type: ignore[no-any-return]
        if form.again and (found := self._outlined(key, form, content.path, content)):
            if link:
                self._link(_outline_key(link), _outline_key(key))
            return cast(_T, found)
        result, remarks = self._decode(content, decode)
        if not content.is_unchanged():
            return result
        if form.again and not remarks and (core := _core_of(result)).mode in MODES:
            exif = getattr(result, "info", {}).get("exif", b"")
            outline = key, core.mode, *core.size, exif.hex(), content.digest.hex()
            return cast(
                _T, _Undecided(self, form, outline, link, content.path, None, result).deferred()
            )
        self._keep_result(key, link, form, result, remarks, content.path)
        return result

    def _decode(self, content: Content, decode: Callable[[], _T]) -> tuple[_T, list[Any]]:
        self._misses += 1
        context = trace.current.context
        remarks: Any = Remarks(context, content.path)
        try:
            self.decoding, trace.current.context = content, context and remarks
            return decode(), remarks.made
        finally:
            self.decoding, trace.current.context = None, context

    def _keep_result(
        self, key: bytes, link: bytes | None, form: Form, value: Any, remarks: Any, path: str | None
    ) -> bool:
        kept = self._put(key, link, form, value, remarks, path)
        self._not_kept += not kept and self._refusals > 0
        return kept

    def _outlined(
        self, key: bytes, form: Form, path: str | None, content: Content | None
    ) -> Deferred | None:
        """`content` is `None` where `key` stands for a file that has long been unchanged."""
        if (outline := self._get(_outline_key(key), RECORD, path)) is None:
            return None
        self._hits += 1
        if content is not None:  # The program may go on to use its buffer for other bytes.
            source: Any = Content(bytes(content.data), path)
        else:
            source = os.path.abspath(path or "")
        return _Undecided(self, form, outline, None if content else key, path, source).deferred()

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
        if stamp.size > _SMALL_FILE and not path.lower().endswith(_ONE_PICTURE):
            return self.ahead.take(path, stamp, self.speed.latency) or open_it()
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
            self._link(link, key)
        else:
            self._put(key, link, RECORD, (content.data,), [], content.path)
        self._has_files = self._has_files or self._link(_HAS_FILES, key)

    def _link(self, link: bytes, key: bytes) -> bool:
        return any(store.link(link, key) for store in self._stores)

    def _get(self, key: bytes, form: Form, path: str | None) -> Any:
        for store in self._stores:
            if (found := store.get(key, partial(_prepare, form))) is not None:
                break
        else:
            return None
        finish, remarks = found
        for remark in remarks:
            repeat(remark, path)
        return finish()

    def _put(
        self, key: bytes, link: bytes | None, form: Form, value: Any, remarks: Any, path: str | None
    ) -> bool:
        if self._refusals >= _REFUSALS or (packed := form.pack(value)) is None:
            return False
        description = json.dumps([packed[0], remarks]).encode()
        kept = self._cache.store_for(path).put(key, description, packed[1], link)
        self._refusals = 0 if kept else self._refusals + 1
        return kept


class _Undecided:
    """A decoded image, or one with an outline, until it is known what to keep of it."""

    def __init__(
        self,
        reads: CachedReads,
        form: Form,
        outline: tuple[Any, ...],
        link: bytes | None,
        path: str | None,
        source: Content | str | None,
        value: Any = None,
    ) -> None:
        self._reads, self._form, self._outline, self._link = reads, form, outline, link
        self._path, self._source, self._value, self._is_kept = path, source, value, False

    def deferred(self) -> Deferred:
        _, mode, width, height, exif, _ = self._outline
        return Deferred(mode, (width, height), self._whole, self._part, bytes.fromhex(exif))

    def _whole(self) -> Any:
        value = self._decoded()
        if not self._is_kept:
            self._is_kept = True
            self._reads._keep_result(
                self._outline[0], self._link, self._form, value, [], self._path
            )
        return _core_of(value)

    def _part(self, steps: object, make: Callable[[Any], Any]) -> Any:
        reads, key = self._reads, self._outline[0]
        part_key = digest_of(key + repr((reads.versions, steps)).encode())
        if (found := reads._get(part_key, PIXELS, None)) is not None:
            return found.core
        core = make(_core_of(self._decoded()))
        if reads._keep_result(part_key, None, PIXELS, Pixels(core), [], self._path):
            link = self._link and _outline_key(self._link)
            reads._put(_outline_key(key), link, RECORD, self._outline, [], self._path)
        return core

    def _decoded(self) -> Any:
        if self._value is None:
            content: Any = self._source
            if isinstance(path := content, str):
                content = (stamp := stamp_of(path)) and read_content(path, stamp)
                if not content or content.digest.hex() != self._outline[-1]:
                    raise OSError(errno.ESTALE, "changed or removed after it was opened", path)
            self._reads._hits -= 1
            again: Any = self._form.again
            self._value, _ = self._reads._decode(content, partial(again, content.data))
        return self._value


def _core_of(value: Any) -> Any:
    return value.core if type(value) is Pixels else value.im


def _outline_key(key: bytes) -> bytes:
    return digest_of(key + _OUTLINE)


_parsed = lru_cache(1024)(json.loads)


def _prepare(form: Form, text: bytes) -> tuple[memoryview, tuple[Callable[[], Any], list[Any]]]:
    description, remarks = _parsed(text)
    buffer, finish = form.blank(description)
    return buffer, (finish, remarks)


def _is_cached(stores: list[Store], requests: set[bytes], path: str, stamp: Stamp) -> bool:
    links = (stamp.key(path, request) for request in tuple(requests))
    keys = (key for link in links if link for key in (link, _outline_key(link)))
    return any(store.has(key) for key in keys for store in stores)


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
