"""Our own readers' way to the cache of a loader that has one."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from robustload._faults import trace
from robustload._images.source import Source, load
from robustload._images.types import Data

if TYPE_CHECKING:
    from robustload._cache.reads import CachedReads

_T = TypeVar("_T")


def read(
    reads: "CachedReads",
    source: Source,
    eager: int,
    request: object,
    form: str,
    decode: Callable[[Data, str | None], _T],
) -> _T:
    """`decode(*load(source, eager))`, or what that gave before. The `repr` of `request` tells all
    else that the result depends on, and `form` names the result's kind in `_cache.forms`."""
    from robustload._cache import files, forms

    if isinstance(source, (str, os.PathLike)):
        trace.reading(path := os.fsdecode(source), None)
        asked = repr((reads.versions, request, sorted(trace.banned(path)))).encode()
        return reads.from_file(
            path, asked, getattr(forms, form), lambda: decode(*load(path, eager))
        )
    data, name = load(source, eager)
    asked = repr((reads.versions, request, sorted(trace.banned(name)))).encode()
    content = files.Content(data[:], name)
    return reads.from_bytes(content, asked, getattr(forms, form), lambda: decode(data, name))
