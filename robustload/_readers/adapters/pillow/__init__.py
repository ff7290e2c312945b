"""Pillow, whose read has three parts: `Image.open` reads the header, `load` decodes on first use,
and `convert` makes the image 8-bit.

| module | job |
| --- | --- |
| `shaping` | A rescued image, as Pillow would have given it. |
| `caching` | Pillow's decoding, answered from the cache. |
| `deep`, `tolerated` | Reads that succeed with wrong or made-up pixels. |
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from robustload._faults.trace import current
from robustload._readers.adapters.pillow import caching, deep, shaping, tolerated
from robustload._readers.patching import Patch, is_original
from robustload._readers.read import Read, Reader, Request, is_binary_file, is_path


def _open(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(name := args[0], bytes) and current.context:  # a file's name, to Pillow
        return _OPEN(
            lambda _, *a, **k: function(name, *a, **k), os.fsdecode(name), *args[1:], **kwargs
        )
    return _OPEN(function, *args, **kwargs)


def _understand(fp: Any, mode: str = "r", formats: Any = None) -> Request:
    usable = is_binary_file(fp) or (is_path(fp) and "\0" not in os.fsdecode(fp))
    if not usable or mode != "r" or not isinstance(formats, list | tuple | None):
        return Request()
    return Request(fp, partial(shaping.shaped, formats=formats))


def _call_open(read: Read) -> Any:
    """To be rescued, a read must fail here. So a spare copy is loaded: `draft` and `verify` work
    only on an image that is not."""
    if read.context.fallback and read.request.answer:
        with read.plainly() as spare:
            spare.load()
    return read.plainly()


def _load(function: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Most calls are for an image that is loaded already."""
    if not (image.tile or image._im is None) or args or kwargs:
        return function(image, *args, **kwargs)
    return _LOAD(function, image)


def _call_load(read: Read) -> Any:
    if (reads := read.context.cache) and is_original(read.function):
        return caching.load(reads, read.function, *read.args)
    return tolerated.load(read.function, *read.args)


def _convert(function: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (context := current.context) is None or current.in_reader or current.decoder:
        return function(image, *args, **kwargs)
    if deep.is_deep(image):
        image = deep.prepared(context, image, args[0] if args else kwargs.get("mode"))
    elif len(args) == 1 and not kwargs and is_original(function):
        return caching.convert(function, image, args[0])
    return function(image, *args, **kwargs)


_OPEN = Reader("PIL.Image.open", "fp", _understand, call=_call_open)
_LOAD = Reader("PIL.Image.open", "", lambda image: Request(), call=_call_load)
_CACHE = "robustload._cache.reads"
PATCHES = (
    Patch("PIL.Image:open", _open),
    Patch("PIL.ImageFile:ImageFile.load", _load),
    Patch("PIL.TiffImagePlugin:TiffImageFile.load", _load),
    Patch("PIL.WebPImagePlugin:WebPImageFile.load", _load),
    Patch("PIL.AvifImagePlugin:AvifImageFile.load", _load),
    Patch("PIL.Image:Image.convert", _convert),
    Patch("PIL.Image:_getdecoder", tolerated.new_decoder),
    Patch("PIL._webp:WebPAnimDecoder", caching.webp, after=_CACHE),
    Patch("PIL._avif:AvifDecoder", caching.avif, after=_CACHE),
)
