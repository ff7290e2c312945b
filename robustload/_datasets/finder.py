"""From the name in a table to the file on disk.

Names are resolved when a sample is read, so opening a table costs a few probes however long it
is. A file that exists as written always wins, and a name that fits two files is never guessed.
"""

import errno
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np

from robustload._datasets.files import PathArray, is_image
from robustload._datasets.notices import some
from robustload._faults.types import LabelError
from robustload._images.sniff import EXTENSIONS
from robustload._tables import fold

_TICK_NS = 20_000_000
_SAME_EXTENSION = {"jpeg": "jpg", "tiff": "tif"}


class Finder:
    """Finds images below `root`, by the last `parts` parts of their names (0: all of them).

    With `unpadded`, the names have lost their leading zeros, as numbers do in a spreadsheet.
    """

    def __init__(self, root: str, parts: int = 0, unpadded: bool = False) -> None:
        self.root, self.parts, self.unpadded = root, parts, unpadded

    @cached_property
    def _prefix(self) -> str:
        return os.path.join(self.root, "")

    def matches(self, name: str) -> list[str]:
        """The files that fit the name best."""
        if os.path.isfile(written := self.written(name)):
            return [written]
        folder, base = os.path.split(written)
        return _search(_folder(folder), lambda names: names.images(base, self.unpadded))

    def path(self, name: str) -> str:
        """The file or, if there is not exactly one, where the name points."""
        found = self.matches(name)
        return found[0] if len(found) == 1 else self.written(name)

    def require(self, name: str, where: str) -> str:
        """The file, or an error that begins with `where`."""
        if not name:
            raise LabelError(f"{where}: the image's name is missing.")
        found = self.matches(name)
        if not found:
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                os.stat(self.written(name))  # Storage that is failing must not pass for a typo.
            message = f"{where} names the image {name!r}, which does not exist"
            raise FileNotFoundError(errno.ENOENT, message, self.written(name))
        if len(found) > 1:
            raise LabelError(f"{where}: {name!r} could be {some(found)}. Write the name in full.")
        return found[0]

    def written(self, name: str) -> str:
        """Where the name points, whether or not a file is there."""
        name = "/".join(_parts(name)[-self.parts :]) if self.parts else name.replace("\\", "/")
        return name if name.startswith("/") else self._prefix + name


def _probes(names: Sequence[str]) -> list[str]:
    """A few names from the start, and a few from all over."""
    spread = range(0, len(names), len(names) // 30 + 1)
    return [name for index in sorted({*spread, *range(len(names))[:30]}) if (name := names[index])]


def locate(names: Sequence[str], root: str) -> Finder | None:
    """The finder for these names, if `root` holds any of their images.

    Paths written on another machine, or from another folder, lose their leading parts. That is
    decided once for all names, so a missing file is never exchanged for its namesake.
    """
    tried = _probes(names)
    split = {tuple(_parts(name)) for name in tried}
    padded = any(re.match(r"0\d", parts[-1]) for parts in split)
    unpadded = not padded and 2 * len(split) > len(tried)  # numbers that recur are labels
    lengths = range(max(map(len, split), default=0) - 1, 0, -1)
    distinct = [n for n in lengths if len({parts[-n:] for parts in split}) == len(split)]
    finders = (Finder(root, parts, unpadded) for parts in (0, *distinct))
    return next((finder for finder in finders if any(map(finder.matches, tried))), None)


def _parts(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def _folded(name: str) -> str:
    """A name on disk that is not UTF-8 was most likely written by Windows, as its table was."""
    raw = name.encode("utf-8", "surrogateescape")
    try:
        return fold(raw.decode())
    except UnicodeDecodeError:
        return fold(raw.decode("cp1252", "replace"))


def _key(name: str) -> int:
    """Equal for all the spellings of a name, with or without its extension."""
    name = name.lower() if name.isascii() else _folded(name)
    stem = name.rpartition(".")[0] if name.endswith(EXTENSIONS) else name
    return zlib.crc32("".join(stem.split()).lstrip("0").encode())


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _spelling(name: str) -> str:
    stem, dot, extension = _folded(name).rpartition(".")
    return stem + dot + _SAME_EXTENSION.get(extension, extension)


class _Listing:
    """One folder's names, looked up by `_key`."""

    def __init__(self, folder: str) -> None:
        self._modified = os.stat(folder).st_mtime_ns
        # A second change within one tick of the file system's clock would leave no trace.
        self._settled = abs(time.time_ns() - self._modified) > _TICK_NS
        names = os.listdir(folder)
        keys = np.fromiter(map(_key, names), np.int64, len(names))
        self._folder, self._names = folder, PathArray(names)
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def is_current(self) -> bool:
        return self._settled and os.stat(self._folder).st_mtime_ns == self._modified

    def _near(self, name: str) -> list[str]:
        key = _key(name)
        start, stop = np.searchsorted(self._keys, (key, key + 1))
        return sorted(self._names[index] for index in self._order[start:stop])

    def folders(self, name: str) -> list[str]:
        return self._paths(near for near in self._near(name) if _folded(near) == _folded(name))

    def images(self, name: str, unpadded: bool) -> list[str]:
        near = self._near(name)
        forms = [(file, form) for file in near for form in (file, _stem(file))]
        wanted = _spelling(name)
        best = (
            {file for file, form in forms if form == name}
            or {file for file, form in forms if _spelling(form) == wanted}
            or {file for file, form in forms if unpadded and _unpad(_spelling(form)) == wanted}
        )
        return list(filter(os.path.isfile, self._paths(sorted(best))))

    def _paths(self, names: Iterable[str]) -> list[str]:
        return [os.path.join(self._folder, name) for name in names]


def _unpad(name: str) -> str:
    return re.sub(r"^0+(?=\d)", "", name)


def _search(folder: str, look: Callable[[_Listing], list[str]]) -> list[str]:
    """A folder is listed once, and again only if a name is missing and the folder has changed."""
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
        return []
    slot = _slot(folder)
    if slot and ((found := look(slot[0])) or slot[0].is_current()):
        return found
    slot[:] = [_Listing(folder)]
    return look(slot[0])


@lru_cache(maxsize=1024)
def _slot(folder: str) -> list[_Listing]:
    return []


def _folder(path: str) -> str:
    """The folder that `path` means, whatever the letter case of its parts."""
    parent, name = os.path.split(path)
    if not name or os.path.isdir(path):
        return path
    found = _search(_folder(parent), lambda names: names.folders(name))
    return found[0] if len(found) == 1 else path
