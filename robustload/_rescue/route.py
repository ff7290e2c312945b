"""What a wrapped reader does. A read that succeeds is never altered."""

import errno
import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from robustload._faults import trace
from robustload._faults.types import DecodeError


@dataclass
class Request:
    """One call of a reader, in terms that the decoder chain can answer."""

    source: Any
    """A path, bytes, a seekable binary file or a uint8 tensor."""

    answer: Callable[[Any], Any]
    """Turns the `Stored` image into what the reader gives for this call."""

    path: str | None = None

    finish: Callable[[Callable[[], Any]], Any] | None = None
    """For a lazy reader: makes the call, and sees to it that the pixels can be decoded."""

    def __post_init__(self) -> None:
        self.path = self.path or path_of(self.source)


@dataclass(frozen=True)
class Reader:
    """Handles the calls of one function.

    `understand` takes the function's arguments. It gives `None`, or raises `TypeError`, for a call
    that is a mistake or that asks for more than the chain can do.
    """

    name: str
    understand: Callable[..., Request | None]

    def __call__(self, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        current = trace.current
        if (listener := current.context) is None:
            return read(*args, **kwargs)
        if nested(sys._getframe(1)):
            return read(*args, **kwargs)
        try:
            request = self.understand(*args, **kwargs)
        except TypeError:
            request = None
        if request is None:
            return read(*args, **kwargs)

        path = request.path
        if listener.rescue and self.name in trace.banned(path):
            return self._rescue(request)

        failure = None
        trace.reading(path, self.name)
        try:
            if listener.fallback and request.finish is not None:
                result = request.finish(lambda: read(*args, **kwargs))
            else:
                result = read(*args, **kwargs)
        except Exception as error:
            if not listener.fallback or _not_about_the_image(error):
                raise
            failure = error
        finally:
            trace.reading(path, None)

        if failure is None:
            if result is None and listener.fallback:
                return self._rescue(request, ", which returned None")
            return result
        try:
            return self._rescue(request, f", which raised {type(failure).__name__}: {failure}")
        except DecodeError as error:
            raise error from failure
        except OSError:
            raise failure from None

    def _rescue(self, request: Request, cause: str = "") -> Any:
        from robustload._rescue.stored import locate

        result = request.answer(locate(request.source, request.path))
        message = f"a fallback decoder read the image in place of {self.name}{cause}"
        trace.rescued(message, request.path, "exception" if cause else "crash")
        return result


def nested(frame: FrameType | None) -> bool:
    """Whether this frame runs on behalf of a wrapped reader or of the decoder chain."""
    while frame is not None:
        if frame.f_code is Reader.__call__.__code__:
            return True
        if str(frame.f_globals.get("__name__")).startswith("robustload._images."):
            return True
        frame = frame.f_back
    return False


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_binary_file(source: Any) -> bool:
    """Whether this is an open binary file that can be read a second time."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        return False
    seekable = getattr(source, "seekable", lambda: hasattr(source, "seek"))
    return hasattr(source, "read") and seekable()


def path_of(source: Any) -> str | None:
    if type(source) is str:
        return source
    if is_path(source):
        return os.fsdecode(source)
    file = getattr(source, "raw", source)
    # The member of an archive has a name too, but is not the file of that name.
    if isinstance(file, io.FileIO) and not isinstance(file.name, int):
        return os.fsdecode(file.name)
    return None


def _not_about_the_image(error: Exception) -> bool:
    if isinstance(error, OSError):  # A damaged header can cause a seek to before the start.
        return error.errno not in (None, errno.EINVAL)
    return isinstance(error, MemoryError | Warning)
