"""The bytes of whatever the user passed as an image. Files are only ever opened for reading."""

import io
import os
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from robustload import _cache
from robustload._faults import trace
from robustload._faults.types import Cause, DecodeError
from robustload._images.types import Array, Data

if TYPE_CHECKING:
    from torch import Tensor

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Tensor | Array"
)

_BLOCK = 1 << 14
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ON_DISK = (io.BufferedReader, io.BufferedRandom, io.FileIO)


class FileWindow:
    """Slices of a file, read as they are asked for. It holds no descriptor between reads."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._start, self._block = 0, b""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> bytes:
        start, stop, _ = span.indices(self._size)
        if not self._start <= start <= stop <= self._start + len(self._block):
            with open(self._path, "rb") as file:
                file.seek(start)
                self._start, self._block = start, file.read(max(stop - start, _BLOCK))
        return self._block[start - self._start : stop - self._start]


def load(source: Source, eager: int) -> tuple[Data, str | None]:
    """The source's bytes and its path. A file of more than `eager` bytes is read on demand."""
    if isinstance(source, (str, os.PathLike)):
        path = source if type(source) is str else os.fsdecode(source)
        trace.reading(path, None)
        if (reads := _cache.in_use()) and (content := reads.content_of(path)):
            return bytes(content.data), path
        return _read_file(path, eager), path
    # An archive member has a name too, but that is no path.
    name = getattr(source, "name", None) if type(source) in _ON_DISK else None
    known = name if isinstance(name, str) else None
    trace.reading(known, None)
    return _in_memory(source), known


def _read_file(path: str, eager: int) -> Data:
    descriptor = os.open(path, _READ_ONLY)
    try:
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END)  # several times quicker than fstat
        except OSError:  # a pipe
            size = 0
        if size > eager:
            return FileWindow(path, size)
        if size:
            os.lseek(descriptor, 0, os.SEEK_SET)
        data = os.read(descriptor, size + 1)
        if len(data) != size:  # some file systems read in pieces
            data += io.FileIO(descriptor, closefd=False).readall()
        return data
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def _in_memory(source: object) -> bytes:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if isinstance(source, io.TextIOBase):
        raise TypeError("the image file is open as text; open it with 'rb'")
    if hasattr(source, "read"):
        if hasattr(source, "seek") and getattr(source, "seekable", bool)():
            source.seek(0)
        return bytes(source.read())
    if hasattr(source, "dtype"):
        array = np.asarray(source)
        if array.dtype == np.uint8 and array.ndim == 1:
            return array.tobytes()
    raise TypeError(
        "an image is a path, bytes, a binary file or a 1-D uint8 tensor of a file's bytes, "
        f"not this {type(source).__name__}"
    )


def label(path: str | None) -> str:
    """How a message names the source."""
    return "the image data" if path is None else repr(path)


def refusal(path: str | None, problem: str, cause: Cause = "unsupported") -> DecodeError:
    """The error for a source that cannot be read. Any other `cause` blames the file's bytes."""
    error = DecodeError(f"cannot read {label(path)}: {problem}")
    error.path, error._problem = path, problem
    error._cause, error._damaged = cause, cause != "unsupported"
    return error
