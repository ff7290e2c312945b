"""Pillow's `Image.open`, called through its module or under any other name.

An alias is caught by a plugin that comes first in Pillow's registry and, while reads are guarded,
accepts every file. The plugin stays registered: taking it out of the list would make another
thread's `Image.open` pass over a format.
"""

import os
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from robustload._rescue.patching import StandIn
from robustload._rescue.reader import (
    PILLOW,
    Reader,
    Request,
    guarded,
    is_binary_file,
    is_path,
    path_of,
)

if TYPE_CHECKING:
    from robustload._rescue.stored import Stored

_PLUGIN = "ROBUSTLOAD"
_OTHER_FORMAT = (SyntaxError, IndexError, TypeError, struct.error)
"""How a plugin tells `Image.open` that a file is not in its format."""


class _Thread(threading.local):
    checked: object = None
    """The size of the image that the plugin has just given to `Image.open`."""


_thread = _Thread()


def _understand(fp: Any, mode: str = "r", formats: Any = None) -> Request | None:
    if mode != "r" or not isinstance(formats, list | tuple | None):
        return None
    if not (is_binary_file(fp) or (is_path(fp) and "\0" not in os.fsdecode(fp))):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_pillow import opened, pillow_format

        if formats is not None and pillow_format(stored) not in map(str.upper, formats):
            raise stored.beyond(f"formats={formats!r}")
        return opened(stored)

    return Request(fp, answer, finish=_proven)


def _proven(open_it: Callable[[], Any]) -> Any:
    """Load a spare copy, since `draft` and `verify` work only on an image that is not loaded."""
    with open_it() as spare:
        spare.load()
    return open_it()


_reader = Reader(PILLOW, "fp", _understand)


def _open(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(name := args[0], bytes):  # To Pillow, bytes are a file's name.
        return _reader(
            lambda _, *a, **k: original(name, *a, **k), os.fsdecode(name), *args[1:], **kwargs
        )
    return _reader(original, *args, **kwargs)


def wrap_open(original: Callable[..., Any], target: str) -> StandIn:
    """The stand-in for `Image.open`. The plugin is registered with the first one."""
    pillow = sys.modules["PIL.Image"]
    if _PLUGIN not in pillow.OPEN:
        pillow.OPEN[_PLUGIN] = _open_as_plugin, lambda prefix: guarded() is not None
        pillow.ID.insert(0, _PLUGIN)
    return StandIn(_open, original, target)


def _open_as_plugin(fp: Any, filename: str | bytes) -> Any:
    image = _reader(lambda fp: _open_with_other_plugins(fp, filename), fp)
    if filename and not hasattr(image, "fp"):  # A rescued image does not own the file.
        fp.close()
    _thread.checked = image.size
    return image


def _open_with_other_plugins(fp: Any, filename: str | bytes) -> Any:
    """What `Image.open` would do without our plugin. The program may have replaced that name."""
    pillow = sys.modules["PIL.Image"]
    fp.seek(0)
    prefix, tried, remarks = fp.read(16), {_PLUGIN}, []
    for register_more in (lambda: None, pillow.preinit, pillow.init):
        register_more()
        for name in [name for name in pillow.ID if name not in tried]:
            tried.add(name)
            factory, accept = pillow.OPEN[name]
            try:
                if isinstance(verdict := accept is None or accept(prefix), str):
                    remarks.append(verdict)
                elif verdict:
                    fp.seek(0)
                    image = factory(fp, filename)
                    pillow._decompression_bomb_check(image.size)
                    return image
            except _OTHER_FORMAT:
                continue
    for remark in remarks:
        warnings.warn(remark, stacklevel=1)
    raise pillow.UnidentifiedImageError(f"cannot identify image file {filename or fp!r}")


def check_size(check: Callable[..., None], size: Any, /, **options: Any) -> None:
    """Pillow checks a plugin's image for size. Ours has passed, or was rescued from that check."""
    checked, _thread.checked = _thread.checked, None
    if size is not checked:
        check(size, **options)


def load(original: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Report a failure to decode, which in Pillow comes after `Image.open` has returned."""
    try:
        return original(image, *args, **kwargs)
    except Exception:
        name = getattr(image, "filename", None)
        path = os.fsdecode(name) if name else path_of(getattr(image, "fp", None))
        # An image with no file may be the decoder chain's own, and the next decoder may read it.
        if path is not None and (context := guarded()) is not None:
            context.failed(path)
        raise
