"""Send a file that is open for reading to a new process, by opening it again there.

So a dataset that opens its archive in `__init__` works under spawn as it does under fork.
"""

import gc
import io
import itertools
import operator
import os
import threading
import zipfile
from functools import partial
from importlib import import_module
from typing import Any

from numpy.lib.npyio import NpzFile

_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.BufferedWriter, io.TextIOWrapper)
_NEWLINES = ("", "\n", "\r", "\r\n")
_COMPRESSED = ("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
_HDF5 = ("h5py._hl.files.File", "h5py._hl.group.Group", "h5py._hl.dataset.Dataset")


def reduce(value: Any) -> Any:
    """How to rebuild an open file or archive. `NotImplemented` for anything else."""
    kind: Any = type(value)
    if kind in _FILES:
        return _reduce_file(value)
    if kind is zipfile.ZipFile and value.mode == "r":
        state = {name: part for name, part in vars(value).items() if name != "_lock"}
        return _empty_zip, (), state
    if kind is NpzFile and value.zip is not None:
        return kind, (value.zip.fp, True, value.allow_pickle, value.pickle_kwargs)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if name in _COMPRESSED and not value.closed and value.readable():
        source = vars(value).get("fileobj") or vars(value).get("_fp")
        if type(source) is io.BufferedReader:
            return _decompress, (kind.__module__, source, value.tell())
    if name in _HDF5 and value.id.valid and value.file.mode == "r" and value.name:
        if name != _HDF5[0]:
            return operator.getitem, (value.file, value.name)
        if os.path.isfile(value.filename):
            return partial(kind, swmr=value.swmr_mode), (os.path.abspath(value.filename), "r")
    return NotImplemented


def _reduce_file(file: Any) -> Any:
    text = isinstance(file, io.TextIOWrapper)
    if file.closed:
        return _closed_file, (text,)
    if file.writable():
        raise TypeError("it is open for writing")
    if text:
        return _open_text, (file.buffer, file.encoding, file.errors, _newline(file), file.tell())
    name = file.name
    if isinstance(name, int) or not os.path.isfile(name):
        raise TypeError("it has no name under which it could be opened again")
    if not os.path.samestat(os.stat(name), os.fstat(file.fileno())):
        raise TypeError("another file has taken its name")
    return _open_binary, (name, 0 if isinstance(file, io.FileIO) else -1, file.tell())


def _newline(file: io.TextIOWrapper) -> str | None:
    """The file's `newline` argument, which no attribute tells. It is among what the file refers
    to, as is the text that was last decoded; a tuple follows that text."""
    pairs = itertools.pairwise(gc.get_referents(file))
    texts = (one for one, after in pairs if type(one) is str and type(after) is not tuple)
    return next((text for text in texts if text in _NEWLINES), None)


def _open_binary(name: Any, buffering: int, position: int) -> Any:
    file = open(name, "rb", buffering)  # noqa: SIM115
    file.seek(position)
    return file


def _open_text(buffer: Any, encoding: str, errors: str, newline: str | None, position: int) -> Any:
    file = io.TextIOWrapper(buffer, encoding, errors, newline)
    file.seek(position)
    return file


def _closed_file(text: bool) -> Any:
    with open(os.devnull, "r" if text else "rb") as file:
        return file


def _empty_zip() -> zipfile.ZipFile:
    archive = object.__new__(zipfile.ZipFile)
    vars(archive)["_lock"] = threading.RLock()
    return archive


def _decompress(module: str, source: Any, position: int) -> Any:
    source.seek(0)
    file = import_module(module).open(source)
    file.seek(position)
    return file
