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
from functools import lru_cache, partial
from itertools import chain, product

import numpy as np

from robustload._datasets.files import PathArray, is_image
from robustload._datasets.notices import some
from robustload._images.sniff import EXTENSIONS
from robustload._tables import fold, label_error, printable
from robustload._tables.text import find_encoding

_TICK_NS = 20_000_000
_SAME_EXTENSION = {"jpeg": "jpg", "tiff": "tif"}
_OTHER_EXTENSION = re.compile(r"\.(?!(txt|xml|json|csv|tsv|ya?ml)$)\d?[a-z]\w{0,7}(\.gz)?$", re.I)
"""That of a file which a user's reader may know. Files of labels and notes are never meant."""
_ZEROS = re.compile(r"^0+(?=\d)")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NO_SUCH_NAME = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)
_DEEPEST = 64
"""The most trailing parts of a name that are matched loosely."""
_Choice = Callable[[list[str]], Iterable[str]]


class Finder:
    """Finds images below `root`, by the last `parts` parts of their names (0: all of them).

    With `unpadded`, the names have lost their leading zeros, as numbers do in a spreadsheet.
    With `any_type`, a name that fits no image may lack any other extension, such as `.dcm`.
    """

    def __init__(
        self, root: str, parts: int = 0, unpadded: bool = False, any_type: bool = False
    ) -> None:
        self.root, self.parts, self.unpadded, self.any_type = root, parts, unpadded, any_type
        self._prefix = os.path.join(root, "")
        self.exact = frozenset[str]()
        """Names that must be spelt as their files are, though they may lack the extension."""

    def matches(self, name: str) -> list[str]:
        """The files that fit the name best."""
        if os.path.isfile(written := self.written(name)):
            return [written]
        folder, base = os.path.split(written)
        exact = name in self.exact
        best = partial(self._best, base, exact)
        found = _search(folder if exact else _folder(folder), base, _is_no_folder, best)
        return list(filter(os.path.isfile, found))  # a broken link is missing, and has no stand-in

    def _best(self, name: str, exact: bool, files: list[str]) -> list[str]:
        """Those of a folder's `files` that fit `name` most closely."""
        wanted = _spelling(name)
        tests: list[Callable[[str], bool]] = [lambda form: form == name]
        if not exact:
            tests.append(lambda form: _spelling(form) == wanted)
            tests.append(lambda form: self.unpadded and _ZEROS.sub("", _spelling(form)) == wanted)
        for any_type, fits in product((False, self.any_type), tests):
            stems = {file: _stem(file) if any_type or is_image(file) else file for file in files}
            if found := [file for file in files if fits(file) or fits(stems[file])]:
                return found
        return []

    def path(self, name: str) -> str:
        """The file or, if there is not exactly one, where the name points."""
        found = self.matches(name)
        return found[0] if len(found) == 1 else self.written(name)

    def require(self, name: str, where: str) -> str:
        """The file, or an error that begins with `where`."""
        if not name:
            raise label_error(f"{where}: the image's name is missing.")
        found = self.matches(name)
        if not found:
            written = self.written(name)
            message = f"{where} names the image {name[:300]!r}, which {_why_missing(written)}"
            raise FileNotFoundError(errno.ENOENT, printable(message), written)
        if len(found) > 1:
            raise label_error(f"{where}: {name!r} could be {some(found)}. Write the name in full.")
        return found[0]

    def written(self, name: str) -> str:
        """Where the name points, whether or not a file is there."""
        if "/" not in name and "\\" not in name:  # the usual case, for every sample
            return self._prefix + name
        return os.path.join(self.root, os.sep.join(parts_of(name)[-self.parts :]))


def _why_missing(path: str) -> str:
    try:
        os.stat(path)
    except ValueError:  # The name cannot be encoded.
        return "does not exist"
    except OSError as error:
        if error.errno not in _NO_SUCH_NAME:
            raise  # Storage that is failing must not pass for a typo.
        too_long = error.errno == errno.ENAMETOOLONG
        return "is too long for a file name" if too_long else "does not exist"
    return "is a folder, a pipe or a device, not a file"


def probes(count: int) -> list[int]:
    """A few of `count` positions from the start, and a few from all over."""
    return sorted({*range(min(count, 30)), *range(0, count, count // 30 + 1)})


def locate(names: Sequence[str], root: str, any_type: bool = False) -> Finder | None:
    """The finder for these names, if `root` holds any of their images.

    Paths written on another machine, or from another folder, lose their leading parts. That is
    decided once for all names, so a missing file is never exchanged for its namesake.
    """
    tried = [names[index] for index in probes(len(names)) if names[index]]
    split = {tuple(parts_of(name)) for name in tried}
    padded = any(re.match(r"0\d", parts[-1]) for parts in split)
    unpadded = not padded and 2 * len(split) > len(tried)  # numbers that recur are labels
    lengths = range(min(max(map(len, split), default=0) - 1, _DEEPEST), 0, -1)
    distinct = [n for n in lengths if len({parts[-n:] for parts in split}) == len(split)]
    finders = (Finder(root, parts, unpadded, any_type) for parts in (0, *distinct))
    return next((finder for finder in finders if any(map(finder.matches, tried))), None)


def parts_of(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def _folded(name: str) -> str:
    """`fold` for a name on disk. A name that is not UTF-8 is decoded as a table would be."""
    if _UNDECODED.search(name):
        raw = os.fsencode(name)
        name = raw.decode(find_encoding(raw + b"\n"), "replace")
    return fold(name)


def _key(name: str) -> int:
    """A hash that is equal for all spellings of a name, with or without an image extension."""
    name = name.lower() if name.isascii() else _folded(name)
    stem = name.rpartition(".")[0] if name.endswith(EXTENSIONS) else name
    return zlib.crc32("".join(stem.split()).lstrip("0").encode(errors="replace"))


def _stem(name: str) -> str:
    """A file's name without its extension."""
    return name.rpartition(".")[0] if is_image(name) else _OTHER_EXTENSION.sub("", name)


def _is_no_folder(path: str) -> bool:
    return not os.path.isdir(path)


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
        others = [name for name in names if not name.endswith(EXTENSIONS) and not is_image(name)]
        keys = np.fromiter(map(_key, chain(names, map(_stem, others))), np.int64)
        names += others
        self._folder, self._names = folder, PathArray(names)
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def is_current(self) -> bool:
        return self._settled and os.stat(self._folder).st_mtime_ns == self._modified

    def near(self, name: str) -> list[str]:
        """The names that may be spellings of this one."""
        key = _key(name)
        start, stop = np.searchsorted(self._keys, (key, key + 1))
        return sorted({self._names[index] for index in self._order[start:stop]})


def _search(folder: str, name: str, is_kind: Callable[[str], bool], choose: _Choice) -> list[str]:
    """The paths of what `choose` takes from a folder's entries of one kind that are near `name`.

    The folder is listed again only if nothing is found, and it has changed.
    """
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
        return []

    def look(listing: _Listing) -> list[str]:
        near = [entry for entry in listing.near(name) if is_kind(os.path.join(folder, entry))]
        return [os.path.join(folder, entry) for entry in choose(near)]

    cached = _cached_listing(folder)
    if cached and ((found := look(cached[0])) or cached[0].is_current()):
        return found
    cached[:] = [_Listing(folder)]
    return look(cached[0])


@lru_cache(maxsize=1024)
def _cached_listing(folder: str) -> list[_Listing]:
    return []


def _folder(path: str, depth: int = _DEEPEST) -> str:
    """The folder that `path` means, whatever the letter case of its parts."""
    parent, name = os.path.split(path)
    if not (name and depth) or os.path.isdir(path):
        return path
    alike = partial(filter, lambda entry: _folded(entry) == _folded(name))
    found = _search(_folder(parent, depth - 1), name, os.path.isdir, alike)
    return found[0] if len(found) == 1 else path
