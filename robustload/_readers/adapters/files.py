"""Python's `open` and numpy's `fromfile`, through which readers get a file's bytes.

The cache times them to tell slow storage, and answers them with files that it has read ahead.
"""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from robustload._cache.files import Content, MemoryFile
from robustload._faults.trace import current
from robustload._readers.patching import Patch
from robustload._readers.read import is_path, remember_origin


def _open(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = current.context
    if context is None or context.cache is None or not (args and _reads_bytes(*args, **kwargs)):
        return function(*args, **kwargs)
    path = os.fspath(args[0])
    reads, open_it = context.cache, partial(function, *args, **kwargs)
    if reads.decoding:
        content = reads.content_of(path) or open_it()
    else:
        content = reads.files.open(path, open_it)
    if not isinstance(content, Content):
        return content
    if not (current.in_reader or current.decoder):
        context.reading(path, None)  # No file is opened, so only this keeps a quarantined one out.
    buffering = args[2] if len(args) > 2 else kwargs.get("buffering", -1)
    return io.BufferedReader(MemoryFile(content, path)) if buffering else MemoryFile(content, path)


def _reads_bytes(
    file: Any, /, mode: Any = "r", buffering: Any = -1, *for_text: Any, **others: Any
) -> bool:
    """Whether this is a plain `open(path, "rb")`. `pathlib` passes the defaults by position."""
    plain = mode == "rb" and buffering in (-1, 0) and for_text in ((), (None,) * 3) and not others
    return plain and is_path(file) and isinstance(os.fspath(file), str)


def fromfile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`np.fromfile(path, np.uint8)`, which is how `cv2.imdecode` mostly gets its bytes."""
    context, dtype = current.context, args[1] if len(args) == 2 else kwargs.get("dtype")
    whole = context is not None and bool(args) and len(args) + len(kwargs) == 2 and is_path(args[0])
    if context is None or not whole or not (dtype is np.uint8 or dtype in ("uint8", "u1")):
        return function(*args, **kwargs)
    path = os.fsdecode(args[0])
    if context.cache is None or (content := context.cache.content_of(path, read=True)) is None:
        data = function(*args, **kwargs)
    else:
        if not current.in_reader:
            context.reading(path, None)
        data = np.frombuffer(content.data, np.uint8).copy()
    remember_origin(data, path)
    return data


PATCHES = (
    Patch("builtins:open", _open),
    Patch("io:open", _open),
    Patch("numpy:fromfile", fromfile),
)
