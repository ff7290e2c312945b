"""Our own readers' way to the cache of a loader that has one."""

import os
from collections.abc import Callable
from typing import TypeVar

from robustload import _cache
from robustload._faults import trace
from robustload._images.source import Source, load
from robustload._images.types import Data

_T = TypeVar("_T")


def read(
    source: Source, eager: int, request: object, form: str, decode: Callable[[Data, str | None], _T]
) -> _T:
    """`decode(*load(source, eager))`, or what that gave before. The `repr` of `request` tells all
    else that the result depends on, and `form` names the result's kind in `_cache.forms`."""
    if (reads := _cache.in_use()) is None:
        return decode(*load(source, eager))
    from robustload._cache import deferred, files, forms

    is_path, kind = isinstance(source, (str, os.PathLike)), getattr(forms, form)
    if isinstance(source, (str, os.PathLike)):
        name: str | None = os.fsdecode(source)
        trace.reading(name, None)
    else:
        data, name = load(source, eager)
    if form == "IMAGE" and deferred.is_on:
        kind = kind._replace(again=lambda data: decode(data, name))
    asked = repr((reads.versions, form, request, sorted(trace.banned(name)))).encode()
    if is_path and name is not None:
        found = reads.from_file(name, asked, kind, lambda: decode(*load(name, eager)))
    else:
        content = files.Content(data[:], name)
        found = reads.from_bytes(content, asked, kind, lambda: decode(data, name))
    if isinstance(found, deferred.Deferred):
        return forms.image_of(found, found.exif)  # type: ignore[no-any-return]
    return found
