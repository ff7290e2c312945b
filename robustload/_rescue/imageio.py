"""imageio's `imread`, v2 and v3, under any name.

Both look up `imopen` in their module and call `read` on its result. The two steps are joined here
into one read, since either can fail or crash.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from robustload import _cache
from robustload._rescue.patching import above, cached
from robustload._rescue.reader import IMAGEIO, Reader, Request, guarded, is_binary_file, is_path

if TYPE_CHECKING:
    from robustload._rescue.stored import Stored


def _understand(
    uri: Any,
    opening: dict[str, Any],
    /,
    *,
    index: int | None = None,
    mode: str | None = None,
    rotate: bool = False,
    pilmode: str | None = None,
    exifrotate: bool | None = None,
) -> Request | None:
    """`opening` has the keywords of `imopen`. The other keywords are those of `read`."""
    from PIL.Image import MODES

    plugin, extension = opening.get("plugin"), opening.get("extension")
    plugin = "tifffile" if plugin == "TIFF" and opening["legacy_mode"] else plugin
    mode, rotate = pilmode or mode, rotate if exifrotate is None else exifrotate
    if is_path(uri):  # Not a URL, a camera or the member of an archive.
        usable = os.path.isfile(uri)
    else:
        usable = isinstance(uri, bytes) or (is_binary_file(uri) and uri.tell() == 0)
    if not usable or index not in (None, 0) or plugin not in (None, "pillow", "tifffile"):
        return None
    if mode not in (None, *MODES) or not (extension or ".").startswith("."):
        return None
    if opening.get("format_hint") is not None:
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_imageio import imread, plugin_for

        suffix = extension or (os.path.splitext(uri)[1].lower() if is_path(uri) else "")
        return imread(stored, mode, rotate, index, plugin or plugin_for(suffix))

    return Request(uri, answer)


_reader = above(Reader(IMAGEIO, "uri", _understand), cached("cached_readers:imageio_read"))


class _Unopened:
    """Stands for the result of `imopen`. `read` opens, reads and closes the file in one step.

    `get_reader`, `improps` and others call `imopen` as `imread` does. Whatever they ask for, which
    they do at once, opens the file and goes to the real plugin.
    """

    def __init__(self, imopen: Callable[..., Any], uri: Any, mode: str, opening: Any) -> None:
        self._open = partial(imopen, uri, mode, **opening)
        self._uri, self._opening = uri, opening
        self._plugin: Any = None

    def read(self, **options: Any) -> Any:
        if self._plugin is not None:
            return self._plugin.read(**options)
        return _reader(self._open_and_read, self._uri, self._opening, **options)

    def _open_and_read(self, /, *_: Any, **options: Any) -> Any:
        with self._open() as plugin:
            return plugin.read(**options)

    def _opened(self) -> Any:
        if self._plugin is None:
            self._plugin = self._open()
        return self._plugin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`get_reader` chooses its result with `isinstance`."""
        return type(self._opened())

    def __enter__(self) -> "_Unopened":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._plugin is not None:
            self._plugin.__exit__(*exception)


def _imopen(
    mode: str, legacy: bool, imopen: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Only a call that has the form of `imread`'s own is put off. A user's is made at once."""
    wanted = guarded() is not None or _cache.current.reads is not None
    if wanted and args[1:] == (mode,) and kwargs.get("legacy_mode") is legacy:
        return _Unopened(imopen, args[0], mode, kwargs)
    return imopen(*args, **kwargs)


imopen_v2 = partial(_imopen, "ri", True)
imopen_v3 = partial(_imopen, "r", False)
