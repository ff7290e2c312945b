"""What the image readers call while a loader with a cache loads a batch.

An image is kept under a digest of its encoded bytes and of the request, so no change to a file can
lead to another file's pixels. To spare a hit the reading of the file, a digest of the file's
`Stamp` and the request is a second key, its *link*. A *request* is bytes that tell all that a
result depends on besides the file, the decoder's version included.

Where the fixed steps of a `Compose` take an image, only their result is kept, as a *part*. With it
goes an *outline*: the image's mode and size, which also shows that it decodes without a remark. A
read that finds an outline decodes nothing, unless other code then asks for the pixels.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from xxhash import xxh3_128_digest as digest_of

from robustload._cache.deferred import MODES, Deferred
from robustload._cache.encoded import ENCODED, EncodedFiles
from robustload._cache.entries import Entries
from robustload._cache.files import LARGEST_FILE, Content, Stamp, read_content, stamp_of
from robustload._cache.forms import PIXELS, RECORD, Form, bytes_in
from robustload._cache.opening import Cache
from robustload._cache.read_ahead import ReadAhead, StorageSpeed
from robustload._cache.remarks import Remarks
from robustload._faults import trace

_T = TypeVar("_T")
_FEW_REQUESTS = 8


class _Outline(NamedTuple):
    key: bytes
    """Of the whole image."""
    mode: str
    width: int
    height: int
    exif: str
    digest: str
    """Of the file's bytes. Like the EXIF, it is in hex."""


class CachedReads:
    """One fetcher's use of a cache. `on_slow` is called when the storage has proved slow, and
    `beat` shows a sign of life."""

    def __init__(self, cache: Cache, on_slow: Callable[[], None], beat: Callable[[], None]) -> None:
        self.versions, self.entries = cache.versions, Entries(cache)
        self._requests = {ENCODED}
        """Those for which a hit needs no file."""
        ahead = ReadAhead(partial(_is_cached, self.entries, self._requests), beat)
        self.files = EncodedFiles(self.entries, ahead, StorageSpeed(on_slow))
        self.decoding: Content | None = None
        """During a miss: what is being decoded. The readers beneath that read are not cached."""
        self.counts: dict[str, int] = defaultdict(int)
        """By the fields of `CacheUse`."""

    def content_of(self, path: str, *, read: bool = False) -> Content | None:
        """A file's bytes, if they are at hand, or with `read` in any case."""
        if (content := self.decoding) is not None:
            known = content.path if content.stamp else None
            same = known and (known == path or os.path.abspath(known) == os.path.abspath(path))
            return content if same else None
        stamp = self.files.stamp(path)
        return self.files.content(path, stamp, read) if stamp else None

    def from_source(
        self, source: Any, path: str | None, request: bytes, form: Form, decode: Callable[[], _T]
    ) -> _T:
        """What `decode` gives for a path, or for the bytes of the file `path` in any container."""
        if type(source) is str or isinstance(source, str | os.PathLike):
            return self.from_file(os.fsdecode(source), request, form, decode)
        if (data := bytes_in(source)) is None or not 0 < len(data) <= LARGEST_FILE:
            return decode()
        return self.from_bytes(Content(data, path), request, form, decode)

    def from_file(self, path: str, request: bytes, form: Form, decode: Callable[[], _T]) -> _T:
        """What `decode` gives for the file at `path`."""
        if self.decoding or (stamp := self.files.stamp(path)) is None:
            return decode()
        if len(self._requests) < _FEW_REQUESTS:
            self._requests.add(request)
        return self.from_stamp(path, stamp, self.files.to_decode, request, form, decode)

    def from_stamp(
        self,
        path: str,
        stamp: Stamp,
        read: Callable[[str, Stamp], Content | None],
        request: bytes,
        form: Form,
        decode: Callable[[], _T],
    ) -> _T:
        """What `decode` gives for a file whose bytes `read` can give."""
        link = stamp.key(path, request)
        if link and (found := self._find(link, link, form, path, None)) is not None:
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
        """What `decode` gives for an image whose encoded bytes are at hand."""
        if self.decoding:
            return decode()
        key, path = digest_of(content.digest + request), content.path
        if (found := self._find(key, link, form, path, content)) is not None:
            if link and not self.entries.link(link, key):
                self.entries.link(_outline_key(link), _outline_key(key))
            return cast(_T, found)
        result, remarks = self._decode(content, decode)
        if not content.is_unchanged():
            return result
        if form.again and not remarks and (core := _core_of(result)).mode in MODES:
            exif = getattr(result, "info", {}).get("exif", b"")
            outline = _Outline._make((key, core.mode, *core.size, exif.hex(), content.digest.hex()))
            return cast(_T, self._deferred(outline, link, form, path, lambda: result))
        self._keep(key, link, form, result, remarks, path)
        return result

    def _find(
        self, key: bytes, link: bytes | None, form: Form, path: str | None, content: Content | None
    ) -> Any:
        """A hit, or `None`. Without `content`, `key` is the link of a file that was not read."""
        found = self.entries.get(key, form, path)
        if found is None and form.again and (record := self.entries.get(_outline_key(key), RECORD)):
            outline = _Outline(*record)
            # The program may go on to use its buffer for other bytes, or change its directory.
            source = Content(bytes(content.data), path) if content else os.path.abspath(path or "")
            decode = partial(self._decode_late, source, outline, form.again)
            found = self._deferred(outline, link, form, path, decode)
        self.counts["hits"] += found is not None
        return found

    def _decode(self, content: Content, decode: Callable[[], _T]) -> tuple[_T, list[Any]]:
        self.counts["misses"] += 1
        context = trace.current.context
        remarks: Any = Remarks(context, content.path)
        try:
            self.decoding, trace.current.context = content, context and remarks
            return decode(), remarks.made
        finally:
            self.decoding, trace.current.context = None, context

    def _decode_late(self, content: Any, outline: _Outline, again: Callable[[Any], _T]) -> _T:
        """Code has asked for the pixels of an outline after all. `content` may be only a path."""
        if isinstance(path := content, str):
            content = (stamp := stamp_of(path)) and read_content(path, stamp)
            if not content or content.digest.hex() != outline.digest:
                raise OSError(errno.ESTALE, "changed or removed after it was opened", path)
        self.counts["hits"] -= 1
        return self._decode(content, partial(again, content.data))[0]

    def _keep(
        self, key: bytes, link: bytes | None, form: Form, value: Any, remarks: Any, path: str | None
    ) -> bool:
        kept = self.entries.put(key, link, form, value, remarks, path)
        self.counts["not_kept"] += not kept and self.entries.refusals > 0
        return kept

    def _deferred(
        self, outline: _Outline, link: bytes | None, form: Form, path: str | None, decode: Any
    ) -> Deferred:
        """Stands for the image that `decode()` gives, and keeps what is asked for of it."""
        value, is_kept = None, False

        def decoded() -> Any:
            nonlocal value
            value = decode() if value is None else value
            return value

        def whole() -> Any:
            nonlocal is_kept
            if not is_kept:
                self._keep(outline.key, link, form, decoded(), [], path)
                is_kept = True
            return _core_of(decoded())

        def part(steps: object, make: Callable[[Any], Any]) -> Any:
            key = digest_of(outline.key + repr((self.versions, steps)).encode())
            if (core := self.entries.get(key, PIXELS)) is None:
                core = make(_core_of(decoded()))
                if self._keep(key, None, PIXELS, core, [], path):
                    keys = _outline_key(outline.key), link and _outline_key(link)
                    self.entries.put(*keys, RECORD, outline, [], path)
            return core

        size = outline.width, outline.height
        return Deferred(outline.mode, size, whole, part, bytes.fromhex(outline.exif))


def _core_of(value: Any) -> Any:
    """Of a Pillow image, or of a core."""
    return getattr(value, "im", value)


def _outline_key(key: bytes) -> bytes:
    return digest_of(key + b"outline")


def _is_cached(entries: Entries, requests: set[bytes], path: str, stamp: Stamp) -> bool:
    links = filter(None, (stamp.key(path, request) for request in tuple(requests)))
    return any(entries.has(link) or entries.has(_outline_key(link)) for link in links)
