"""tifffile: every layout and sample type. Its log is muted for our own reads alone."""

import io
import logging
from contextvars import ContextVar

import numpy as np
import tifffile

from robustload._images.types import Array, Header, Unsupported

_ours = ContextVar("ours", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _ours.get())


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    token = _ours.set(True)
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
        _ours.reset(token)
    pixels = np.moveaxis(planes, 0, 2).reshape(header.height, header.width, -1)
    return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == bool else None)
