"""tifffile: every layout and sample type. Its log is muted for our own reads alone."""

import io
import logging
from contextvars import ContextVar
from typing import Any

import numpy as np
import tifffile

from robustload._images.types import Array, Header, Truncated, Unsupported

_log = logging.getLogger("tifffile")
_errors = ContextVar[list[str] | None]("errors", default=None)
"""During one of our reads, what tifffile has logged as errors."""


def _log_error(message: object, *arguments: object, stacklevel: int = 1, **options: Any) -> None:
    if (errors := _errors.get()) is not None:
        errors.append(str(message))
    else:
        type(_log).error(_log, message, *arguments, stacklevel=stacklevel + 1, **options)


_log.addFilter(lambda record: _errors.get() is None)
# Newer versions pad a strip that is cut short, and say so only in the log. A filter would miss
# that wherever the program has switched this log off.
_log.error = _log_error  # type: ignore[method-assign,assignment]


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    errors: list[str] = []
    token = _errors.set(errors)
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            page = file.pages[header.page].aspage()
            if page.compression not in tifffile.TIFF.DECOMPRESSORS:
                raise Unsupported(f"it has no codec for compression {page.compression!r}")
            if page.databytecounts == (0,) and page.dataoffsets[0]:  # never filled in
                page.databytecounts = (len(data) - page.dataoffsets[0],)
            if partial:  # a strip or tile of no bytes is left blank
                pieces = zip(page.dataoffsets, page.databytecounts, strict=False)
                page.databytecounts = tuple(n if at + n <= len(data) else 0 for at, n in pieces)
                page.is_contiguous = False
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    finally:
        _errors.reset(token)
    if not partial and any(error.endswith(" padded") for error in errors):
        raise Truncated()
    pixels = np.moveaxis(planes, 0, 2).reshape(header.height, header.width, -1)
    return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == bool else None)
