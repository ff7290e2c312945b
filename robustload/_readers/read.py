"""One read of an image by a user's reader, in three steps.

1. The crash guard tells the loader which reader is about to run on which file. The loader may keep
   that file out, and a reader that has crashed on it is not called again.
2. The cache answers in the reader's place, or keeps what the reader gives.
3. Rescue: a read that fails is answered by the decoder chain if the loader is trying the sample
   again. Otherwise the loader hears of the failure, and the program gets it as ever.
"""

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from robustload._cache.files import MemoryFile
from robustload._faults import trace
from robustload._faults.trace import current
from robustload._faults.types import Cause, DecodeError
from robustload._readers.patching import Handler, is_original

if TYPE_CHECKING:
    from robustload._readers.stored import Stored

_origins: dict[tuple[int, int], str] = {}
"""The file of each tensor or array of a file's bytes that awaits decoding, by id and size."""
_MOST_ORIGINS = 1024


class Request(NamedTuple):
    """One call of a reader, in terms that the decoder chain and the cache understand."""

    source: Any
    """A path, bytes, a seekable binary file, or a uint8 tensor or array."""
    answer: "Callable[[Stored], Any] | None"
    """Makes what the reader gives for this call. `None` where the call cannot be imitated."""
    key: bytes | None = None
    """All that the result depends on besides the file, the decoder's version included. `None`
    where the result is not to be cached."""


@dataclass(frozen=True, slots=True)
class Reader:
    """The handler for a function that reads one image."""

    name: str
    """One of `READERS`."""
    keyword: str
    """The name of the function's first parameter, the image's source. A method has none."""
    understand: Callable[..., Request | None]
    """Takes the function's arguments. For a mistake it gives `None`, or raises `TypeError`."""
    form: str = ""
    """The kind of the result in `_cache.forms`, if that is ever cached."""
    call: Handler | None = None
    """Where a plain call is not enough: takes the function, the file and the arguments, and makes
    the call. It may raise `DecodeError`."""

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (context := current.context) is None and trace.failed_outside is not None:
            return self._outside(trace.failed_outside, function, args, kwargs)
        if context is None or current.decoder:
            return function(*args, **kwargs)
        nested = current.in_reader  # One reader has called another, and answers for it.
        if nested and self.call is None and context.cache is None:
            return function(*args, **kwargs)
        path = path_of(args[0] if args else kwargs.get(self.keyword))
        if nested:
            return self._cached(context, path, function, args, kwargs)
        current.in_reader = True
        try:
            result = self._guarded(context, path, function, args, kwargs)
        except Exception as error:
            # Pillow raises TypeError on some damaged files, so the arguments must decide.
            doubtful = isinstance(error, TypeError) and self.keyword
            if not doubtful or self.can_imitate(args, kwargs):
                context.failed(path, error)
            raise
        finally:
            current.in_reader = False
        if result is None and self.keyword:  # A method may well give nothing.
            context.failed(path, None)
        return result

    def _outside(
        self, tell: Callable[[str, Exception | None], None], function: Any, args: Any, kwargs: Any
    ) -> Any:
        source = args[0] if args else kwargs.get(self.keyword)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if path := path_of(source):
                tell(path, error)
            raise
        if result is None and self.keyword and (path := path_of(source)):
            tell(path, None)
        return result

    def _guarded(
        self, context: trace.Context, path: str | None, function: Any, args: Any, kwargs: Any
    ) -> Any:
        banned = context.rescue and self.name in context.banned(path)
        request = self._request(args, kwargs) if banned or context.fallback else None
        if banned and (result := self._rescued(request, path, "crash", "")) is not None:
            return result
        context.reading(path, self.name)
        try:
            try:
                result = self._cached(context, path, function, args, kwargs)
            finally:
                context.reading(path, None)
        except Exception as failure:
            if not context.fallback or _is_beyond_rescue(failure):
                raise
            said = f", which raised {type(failure).__name__}: {failure}"
            try:
                if (result := self._rescued(request, path, "exception", said)) is None:
                    raise
            except DecodeError as error:
                raise error from failure
        if result is None and context.fallback:
            return self._rescued(request, path, "none", ", which returned None")
        return result

    def _cached(
        self, context: trace.Context, path: str | None, function: Any, args: Any, kwargs: Any
    ) -> Any:
        reads, call = context.cache, function
        if self.call is not None:
            call = partial(self.call, function, path)
        if reads is None or not self.form or reads.decoding or not is_original(function):
            return call(*args, **kwargs)
        if (request := self._request(args, kwargs)) is None or request.key is None:
            return call(*args, **kwargs)
        decode = partial(call, *args, **kwargs)
        return reads.from_source(request.source, path, request.key, self.form, decode)

    def _rescued(self, request: Request | None, path: str | None, cause: Cause, said: str) -> Any:
        """`None` for a call that cannot be imitated. Raises `DecodeError` for a bad file."""
        from robustload._readers.stored import locate

        if request is None or request.answer is None:
            return None
        try:
            stored = locate(request.source, path)
        except OSError as error:
            # A reader that raises has its own words for a file that it cannot open.
            if cause == "none" or isinstance(error, DecodeError):
                raise
            return None
        result = request.answer(stored)
        trace.rescued(
            f"a fallback decoder read the image in place of {self.name}{said}", path, cause
        )
        return result

    def _request(self, args: Any, kwargs: Any) -> Request | None:
        try:
            return self.understand(*args, **kwargs)
        except TypeError:
            return None

    def can_imitate(self, args: Any, kwargs: Any) -> bool:
        request = self._request(args, kwargs)
        return request is not None and request.answer is not None


def _is_beyond_rescue(error: Exception) -> bool:
    """Whether an error is not about the image, or is the decoder chain's own verdict."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno != errno.EINVAL  # A damaged header can cause a seek to before the start.
    return isinstance(error, DecodeError | MemoryError | Warning)


def one_by_one(reader: Reader) -> Handler:
    """For a function that also takes a list of images, and on the CPU only loops over them."""

    def handle(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and type(args[0]) is list and args[0] and current.context):
            return reader(function, *args, **kwargs)
        if not all(reader.can_imitate((source, *args[1:]), kwargs) for source in args[0]):
            return reader(function, *args, **kwargs)
        return [reader(function, source, *args[1:], **kwargs) for source in args[0]]

    return handle


def remember_origin(buffer: Any, path: str) -> None:
    """Let the read that decodes this tensor or array of a file's bytes name the file. A weak
    reference would keep an array from being resized."""
    if len(_origins) >= _MOST_ORIGINS:
        _origins.clear()
    _origins[id(buffer), buffer.nbytes] = path


def path_of(source: Any) -> str | None:
    """The file that a path, an open file, a Pillow image or a buffer stands for, if it is known."""
    if type(source) is str:
        return source
    if isinstance(source, os.PathLike):
        return os.fsdecode(source)
    if hasattr(source, "nbytes"):
        return _origins.pop((id(source), source.nbytes), None)
    if hasattr(source, "tile"):
        return os.fsdecode(source.filename or "") or path_of(source.fp)
    # The member of an archive has a name too, but is not the file of that name.
    file = getattr(source, "raw", source)
    if isinstance(file, io.FileIO | MemoryFile) and not isinstance(file.name, int):
        return os.fsdecode(file.name)
    return None


def is_path(source: object) -> bool:
    return type(source) is str or isinstance(source, str | os.PathLike)


def is_binary_file(source: Any) -> bool:
    """Whether this is an open binary file that can be read a second time."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        return False
    seekable = getattr(source, "seekable", lambda: hasattr(source, "seek"))
    return hasattr(source, "read") and seekable()
