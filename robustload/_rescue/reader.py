"""What every wrapped reader does: announce the read, make it, and rescue it if it fails.

Each read of each library passes through `Reader.__call__` once. A read that succeeds is never
altered.
"""

import errno
import io
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from robustload._faults import trace
from robustload._faults.types import Cause, DecodeError
from robustload._rescue.patching import GUARDING, ROUTING

PILLOW, TORCHVISION = "PIL.Image.open", "torchvision.io"
OPENCV, IMAGEIO = "cv2.imread", "imageio.imread"
READERS = frozenset({PILLOW, TORCHVISION, OPENCV, IMAGEIO})
"""The names under which records store the user's readers."""

_origins: dict[int, str] = {}
"""The file of each live tensor or array that holds a whole file's bytes, by the buffer's id."""


class _Thread(threading.local):
    reading = False
    """A wrapped reader is running. The readers that it calls in turn are left alone."""


thread = _Thread()


def guarded() -> trace.Context | None:
    """The context to announce a read to, or `None` if a read made now is not ours to handle."""
    return trace.current.context if GUARDING.depth and not thread.reading else None


def falls_back(context: trace.Context) -> bool:
    """Whether a read that fails now is to be tried through the decoder chain."""
    return ROUTING.depth > 0 and context.fallback


@dataclass
class Request:
    """One call of a reader, in terms that the decoder chain can answer."""

    source: Any
    """A path, bytes, a seekable binary file, or a uint8 tensor or array."""

    answer: Callable[[Any], Any]
    """Turns the `Stored` image into what the reader gives for this call."""

    finish: Callable[[Callable[[], Any]], Any] | None = None
    """For a lazy reader: makes the call, and sees to it that the pixels can be decoded."""


@dataclass(frozen=True)
class Reader:
    """Handles the calls of one function.

    `understand` takes the function's arguments. It gives `None`, or raises `TypeError`, for a call
    that is a mistake or that asks for more than the chain can do. `keyword` names the function's
    first parameter, which is the image's source.
    """

    name: str
    keyword: str
    understand: Callable[..., Request | None]

    def __call__(self, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (context := guarded()) is None:
            return read(*args, **kwargs)
        path = path_of(args[0] if args else kwargs.get(self.keyword))
        thread.reading = True
        try:
            if context.rescue and self.name in context.banned(path):
                result = self._without_reader(context, path, read, args, kwargs)
            elif falls_back(context):
                result = self._with_fallback(context, path, read, args, kwargs)
            else:
                result = self._announced(context, path, read, args, kwargs)
        except Exception as error:
            # Pillow raises TypeError on some damaged files, so the arguments must decide.
            if not isinstance(error, TypeError) or self._request(args, kwargs) is not None:
                context.failed(path)
            raise
        finally:
            thread.reading = False
        if result is None:
            context.failed(path)
        return result

    def _announced(
        self, context: trace.Context, path: str | None, read: Any, args: Any, kwargs: Any
    ) -> Any:
        context.reading(path, self.name)
        try:
            return read(*args, **kwargs)
        finally:
            context.reading(path, None)

    def _without_reader(
        self, context: trace.Context, path: str | None, read: Any, args: Any, kwargs: Any
    ) -> Any:
        if (request := self._request(args, kwargs)) is None:
            return self._announced(context, path, read, args, kwargs)
        return self._rescue(request, path, "crash", "")

    def _with_fallback(
        self, context: trace.Context, path: str | None, read: Any, args: Any, kwargs: Any
    ) -> Any:
        if (request := self._request(args, kwargs)) is None:
            return self._announced(context, path, read, args, kwargs)
        if request.finish is not None:
            read, args, kwargs = request.finish, (partial(read, *args, **kwargs),), {}
        try:
            result = self._announced(context, path, read, args, kwargs)
        except Exception as error:
            if _not_about_the_image(error):
                raise
            failure = error
        else:
            if result is None:
                return self._rescue(request, path, "none", ", which returned None")
            return result
        said = f", which raised {type(failure).__name__}: {failure}"
        try:
            return self._rescue(request, path, "exception", said)
        except DecodeError as error:
            raise error from failure
        except OSError:
            raise failure from None

    def _request(self, args: Any, kwargs: Any) -> Request | None:
        try:
            return self.understand(*args, **kwargs)
        except TypeError:
            return None

    def _rescue(self, request: Request, path: str | None, cause: Cause, said: str) -> Any:
        from robustload._rescue.stored import locate

        result = request.answer(locate(request.source, path))
        message = f"a fallback decoder read the image in place of {self.name}{said}"
        trace.rescued(message, path, cause)
        return result


def remember_origin(buffer: object, path: str) -> None:
    """Let `path_of` name the file whose bytes this tensor or array holds."""
    _origins[id(buffer)] = path
    weakref.finalize(buffer, _origins.pop, id(buffer), None)


def path_of(source: Any) -> str | None:
    """The file that a reader's first argument stands for, if one is known."""
    if type(source) is str:
        return source
    if (origin := _origins.get(id(source))) is not None:
        return origin
    if is_path(source):
        return os.fsdecode(source)
    file = getattr(source, "raw", source)
    # The member of an archive has a name too, but is not the file of that name.
    if isinstance(file, io.FileIO) and not isinstance(file.name, int):
        return os.fsdecode(file.name)
    return None


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_binary_file(source: Any) -> bool:
    """Whether this is an open binary file that can be read a second time."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        return False
    seekable = getattr(source, "seekable", lambda: hasattr(source, "seek"))
    return hasattr(source, "read") and seekable()


def _not_about_the_image(error: Exception) -> bool:
    if isinstance(error, OSError):  # A damaged header can cause a seek to before the start.
        return error.errno not in (None, errno.EINVAL)
    return isinstance(error, MemoryError | Warning)
