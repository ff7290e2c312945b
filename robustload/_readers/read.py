"""One read of an image by a user's reader, in three steps, each of which calls the next.

1. Rescue: the decoder chain answers in place of a reader that has crashed on the file, and in place
   of one that fails while the loader is trying the sample again.
2. The crash guard tells the loader which reader is about to run on which file. The loader may keep
   that file out.
3. The cache answers in the reader's place, or keeps what the reader gives.

The loader hears of a read that fails all the same, and the program gets the failure as ever.
"""

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from robustload._cache.files import MemoryFile
from robustload._cache.forms import Form
from robustload._faults import trace
from robustload._faults.trace import current
from robustload._faults.types import Cause, DecodeError
from robustload._readers.patching import Handler, is_original
from robustload._readers.stored import Stored, locate

_origins: dict[tuple[int, int], str] = {}
"""The file of each tensor or array of a file's bytes that awaits decoding, by id and size."""
_MOST_ORIGINS = 1024


class Request(NamedTuple):
    """One call of a reader, in terms that the decoder chain and the cache understand."""

    source: Any = None
    """A path, bytes, a seekable binary file, or a uint8 tensor or array."""
    answer: Callable[[Stored], Any] | None = None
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
    understand: Callable[..., Request]
    """Takes the function's arguments. For a mistake it gives `Request()`, or raises `TypeError`."""
    form: Form | None = None
    """The kind of the result, if that is ever cached."""
    call: "Callable[[Read], Any] | None" = None
    """Makes the call, where `Read.plainly` is not enough. It may raise `DecodeError`."""

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context, nested = current.context, current.in_reader
        # A reader that has called another answers for it. Only the cache is then left to do.
        if nested and not (self.call or (context and context.cache)):
            return function(*args, **kwargs)
        if current.decoder or (context is None and trace.failed_outside is None):
            return function(*args, **kwargs)
        read = Read(self, function, args, kwargs)
        return read.cached() if nested else read.reported()

    def request(self, args: Any, kwargs: Any) -> Request:
        try:
            return self.understand(*args, **kwargs)
        except TypeError:
            return Request()


class _Outside(trace.Context):
    """Under `robustload run`, the context of a read outside any load."""

    def failed(self, path: str | None, error: Exception | None) -> None:
        if path and trace.failed_outside:
            trace.failed_outside(path, error)


class Read:
    """One call of a reader's function."""

    request = Request()
    """Is worked out only for rescue or the cache, and before the reader moves an open file."""

    def __init__(self, reader: Reader, function: Any, args: Any, kwargs: Any) -> None:
        self.reader, self.function, self.args, self.kwargs = reader, function, args, kwargs
        self.context = context = current.context or _Outside()
        self.path = path_of(args[0] if args else kwargs.get(reader.keyword))
        may_rescue = context.rescue and not current.in_reader
        self._is_banned = may_rescue and reader.name in context.banned(self.path)
        reads = context.cache
        self._may_cache = reader.form and reads and not reads.decoding and is_original(function)
        if self._is_banned or self._may_cache or context.fallback:
            self.request = reader.request(args, kwargs)

    def reported(self) -> Any:
        """All three steps, and word to the loader if they fail."""
        reader, current.in_reader = self.reader, True
        try:
            result = self._rescued()
        except Exception as error:
            # Pillow raises TypeError on some damaged files, so the arguments must decide.
            doubtful = isinstance(error, TypeError) and reader.keyword
            if not doubtful or reader.request(self.args, self.kwargs).answer:
                self.context.failed(self.path, error)
            raise
        finally:
            current.in_reader = False
        if result is None and reader.keyword:  # A method may well give nothing.
            self.context.failed(self.path, None)
        return result

    def _rescued(self) -> Any:
        if self._is_banned and (result := self._by_our_decoders("crash", "")) is not None:
            return result
        try:
            result = self._guarded()
        except Exception as failure:
            if not self.context.fallback or _is_beyond_rescue(failure):
                raise
            said = f", which raised {type(failure).__name__}: {failure}"
            try:
                if (result := self._by_our_decoders("exception", said)) is None:
                    raise
            except DecodeError as error:
                raise error from failure
        if result is None and self.context.fallback:
            return self._by_our_decoders("none", ", which returned None")
        return result

    def _guarded(self) -> Any:
        self.context.reading(self.path, self.reader.name)
        try:
            if self._may_cache or self.reader.call:
                return self.cached()
            return self.function(*self.args, **self.kwargs)
        finally:
            self.context.reading(self.path, None)

    def cached(self) -> Any:
        source, _, key = self.request
        call = partial(self.reader.call, self) if self.reader.call else self.plainly
        if not (self._may_cache and key):
            return call()
        return self.context.cache.from_source(source, self.path, key, self.reader.form, call)

    def plainly(self) -> Any:
        """The call that the program has made."""
        return self.function(*self.args, **self.kwargs)

    def _by_our_decoders(self, cause: Cause, said: str) -> Any:
        """`None` for a call that cannot be imitated. Raises `DecodeError` for a bad file."""
        if self.request.answer is None:
            return None
        try:
            stored = locate(self.request.source, self.path)
        except OSError as error:
            # A reader that raises has its own words for a file that it cannot open.
            if cause == "none" or isinstance(error, DecodeError):
                raise
            return None
        result = self.request.answer(stored)
        message = f"a fallback decoder read the image in place of {self.reader.name}{said}"
        trace.rescued(message, self.path, cause)
        return result


def _is_beyond_rescue(error: Exception) -> bool:
    """Whether an error is not about the image, or is the decoder chain's own verdict."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno != errno.EINVAL  # A damaged header can cause a seek to before the start.
    return isinstance(error, DecodeError | MemoryError | Warning)


def one_by_one(reader: Reader) -> Handler:
    """For a function that also takes a list of images, and on the CPU only loops over them."""

    def handle(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        sources = args[0] if args and type(args[0]) is list and current.context else ()
        calls = [(source, *args[1:]) for source in sources]
        if calls and all(reader.request(call, kwargs).answer for call in calls):
            return [reader(function, *call, **kwargs) for call in calls]
        return reader(function, *args, **kwargs)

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


def is_tensor_of_bytes(source: Any) -> bool:
    plain = isinstance(source, torch.Tensor) and source.dtype is torch.uint8
    return plain and source.ndim == 1 and source.is_cpu


def is_binary_file(source: Any) -> bool:
    """Whether this is an open binary file that can be read a second time."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        return False
    seekable = getattr(source, "seekable", lambda: hasattr(source, "seek"))
    return hasattr(source, "read") and seekable()
