"""How Windows spells a file's name, and shares a file between processes."""

import os
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
_PAUSES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)


def path_key(path: str) -> str:
    """One spelling for all that differ in letter case, slashes or the prefix for long paths."""
    key = os.path.normcase(os.path.abspath(path))
    if key.startswith("\\\\?\\unc\\"):
        return "\\" + key.removeprefix("\\\\?\\unc")
    return key.removeprefix("\\\\?\\")


def mode_for_copy(sources: Iterable[str], folder: str | os.PathLike[str]) -> int:
    """A new file takes its permissions from its folder here."""
    return 0o666


def version_of(file: os.DirEntry[str]) -> Hashable:
    """What changes when a file is replaced. A listing has no inodes here, but it has these."""
    status = file.stat(follow_symlinks=False)
    return status.st_mtime_ns, status.st_size


def when_free(operation: Callable[[], _Result]) -> _Result:
    """Read, replace or delete a file that others use. Windows refuses while another process, such
    as a rank or a virus scanner, has the file open, so this tries for most of a second."""
    for pause in _PAUSES:
        try:
            return operation()
        except PermissionError:
            time.sleep(pause)
    return operation()


def quote(word: str) -> str:
    """A word of a command that the user is to type. Both cmd and PowerShell take these quotes."""
    plain = word and all(letter.isalnum() or letter in "\\/:._-~" for letter in word)
    doubled = "\\" * (len(word) - len(word.rstrip("\\")))  # or the last would escape the quote
    return word if plain else f'"{word}{doubled}"'
