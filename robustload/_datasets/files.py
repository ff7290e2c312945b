"""Lists of files, held so that forked workers share them.

Reading a Python object writes to its reference count, which makes a forked process copy the page
that it lies on. A `PathArray` has no object per name, so nothing is copied.
"""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from robustload._datasets.notices import notice, some
from robustload._images.sniff import EXTENSIONS

_MACOS = {"__macosx", ".ds_store", ".appledouble", "icon\r"}
_MACOS_VOLUME = {".fseventsd", ".spotlight-v100", ".temporaryitems"}
_WINDOWS = {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_LINUX = {"lost+found", ".cache", ".thumbnails", "@eadir"}
_TOOLS = {"__pycache__", ".ipynb_checkpoints", ".git", ".svn", ".dvc"}
_LITTER = _MACOS | _MACOS_VOLUME | _WINDOWS | _LINUX | _TOOLS


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name was left by a system or a tool, and is not data."""
    name = name.lower()
    return name in _LITTER or name.startswith(("._", ".trash", ".~lock.", "~$"))


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def absolute(path: str | os.PathLike[str]) -> str:
    """A path that still holds after the program has changed its directory."""
    return os.path.abspath(os.path.expanduser(path))


def subfolders(folder: str) -> list[str]:
    """The sorted names of the folders right in `folder`, without litter."""
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if _is_folder(e) and not is_litter(e.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` raises on a link that points at itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def walk_entries(
    root: str, on_skip: Callable[[str, OSError | None], None] | None = None
) -> Iterator[tuple[str, os.DirEntry[str], bool]]:
    """Each file and folder below `root`, without litter and in no particular order.

    Yields the name relative to `root` (with `/` between folders), the directory entry, and whether
    the entry is a folder. Links are followed, except back into a folder that the link lies in.
    `on_skip` is called with such a link and `None`, and with a folder that cannot be listed and
    the error. Without `on_skip`, that error is raised.
    """
    pending = [(root, "", frozenset[str]())]
    while pending:
        folder, prefix, above = pending.pop()
        if (real := os.path.realpath(folder)) in above:
            if on_skip:
                on_skip(folder, None)
            continue
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not is_litter(entry.name)]
        except OSError as error:
            if on_skip is None:
                raise
            on_skip(folder, error)
            continue
        for entry in entries:
            if is_folder := _is_folder(entry):
                pending.append((entry.path, f"{prefix}{entry.name}/", above | {real}))
            yield prefix + entry.name, entry, is_folder


def walk(root: str) -> list[str]:
    """The sorted names of the files among `walk_entries(root)`, broken links included.

    Pipes and devices, on which a reader would wait for ever, are named and left out.
    """
    names, special = list[str](), list[str]()
    for name, entry, is_folder in walk_entries(root):
        if not is_folder:
            regular = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
            (special if not regular and os.path.exists(entry) else names).append(name)
    if special:
        notice(f"{len(special)} pipe(s) or device(s) in {root} are left out: {some(special)}")
    return sorted(names)


@dataclass(eq=False)
class EachFile:
    """A dataset of each file's position and what `read` gives for it, to be read in workers."""

    paths: Sequence[str]
    read: Callable[[str], Any]

    def __len__(self) -> int:
        return len(self.paths)

    def sample_path(self, index: int) -> str:
        return self.paths[index]

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self.read(self.paths[index])


class PathArray(Sequence[str]):
    """Strings packed into one buffer. Names that are not UTF-8 come back as they went in."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        paths = paths if isinstance(paths, list) else list(paths)
        joined = "".join(paths)
        self._data = _encode(joined)
        lengths = map(len, paths) if joined.isascii() else map(len, map(_encode, paths))
        self._ends = array("q", [0])
        self._ends.frombytes(np.fromiter(lengths, np.int64, len(paths)).cumsum().tobytes())

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        ends = self._ends
        if type(index) is not int or index < 0:
            if isinstance(index, slice):
                return [self[position] for position in range(len(self))[index]]
            index = range(len(ends) - 1)[index]
        return self._data[ends[index] : ends[index + 1]].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
