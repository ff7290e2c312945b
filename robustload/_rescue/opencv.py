"""`cv2.imread` and `cv2.imdecode`. Both are recorded under the name of the first."""

import os
import sys
from collections.abc import Callable
from functools import partial
from numbers import Integral
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

from robustload._faults import trace
from robustload._rescue import grey_fill
from robustload._rescue.patching import CACHING, GUARDING, WATCHING, Handler, cached
from robustload._rescue.reader import (
    OPENCV,
    Reader,
    Request,
    guarded,
    is_path,
    path_of,
    remember_origin,
)

if TYPE_CHECKING:
    from robustload._rescue.stored import Stored

_GDAL, _BGR_AND_RGB = 8, 1 | 256


def _request(source: Any, flags: Any) -> Request | None:
    if not isinstance(flags, Integral):
        return None
    if int(flags) != -1 and (int(flags) & _GDAL or int(flags) & _BGR_AND_RGB == _BGR_AND_RGB):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_opencv import imread

        return imread(stored, int(flags))

    return Request(source, answer)


def _imread(filename: Any, flags: Any = 1) -> Request | None:
    return _request(filename, flags) if is_path(filename) else None


def _imdecode(buf: Any, flags: Any) -> Request | None:
    if not isinstance(buf, sys.modules["numpy"].ndarray) or buf.dtype != "uint8":
        return None
    return _request(buf.reshape(-1), flags) if buf.squeeze().ndim <= 1 else None


def _watched(read: Any) -> bool:
    """A function that the program put in OpenCV's place is not watched, but the one it calls is."""
    context = trace.current.context
    own = isinstance(read.__self__, BuiltinFunctionType)
    return own and WATCHING.depth > 0 and context is not None and context.rescue


def _handler(reader: Reader, from_cache: Handler) -> Handler:
    def handle(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = partial(from_cache, read) if CACHING.depth else read
        image = reader(call, *args, **kwargs) if GUARDING.depth else call(*args, **kwargs)
        if grey_fill.has_grey_corner(image) and _watched(read):
            source = args[0] if args else kwargs[reader.keyword]
            grey_fill.report(image, source, path_of(source))
        return image

    return handle


imread = _handler(Reader(OPENCV, "filename", _imread), cached("cached_readers:opencv_imread"))
imdecode = _handler(Reader(OPENCV, "buf", _imdecode), cached("cached_readers:opencv_imdecode"))


def fromfile(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let `imdecode(np.fromfile(path, np.uint8), flags)` name its file."""
    data = read(*args, **kwargs)
    whole = 1 <= len(args) <= 2 and kwargs.keys() <= {"dtype"}
    if whole and is_path(args[0]) and guarded() is not None:
        remember_origin(data, os.fsdecode(args[0]))
    return data
