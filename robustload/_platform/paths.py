"""How the system spells a file's name, and shares a file between processes."""

import os
import shlex
import stat
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

STATS_SHOW_EDITS = sys.platform != "win32"
"""Any change to a file moves its `st_ctime`, which no program can set back. On Windows that is the
time of creation, and a program can set `st_mtime` back."""

_Result = TypeVar("_Result")
_PAUSES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4) if sys.platform == "win32" else ()


def path_key(path: str) -> str:
    """One spelling for all that name the same place without the help of links."""
    if sys.platform == "win32":  # where letter case, slashes and the prefix for long paths vary
        key = os.path.normcase(os.path.abspath(path))
        if key.startswith("\\\\?\\unc\\"):
            return "\\" + key.removeprefix("\\\\?\\unc")
        return key.removeprefix("\\\\?\\")
    plain = path.startswith("/") and not ("/." in path or "//" in path or path.endswith("/"))
    return path if plain else os.path.abspath(path)


def mode_for_copy(sources: Iterable[str], folder: str | os.PathLike[str]) -> int:
    """The permissions for a new file in `folder` that tells of these files, before the umask: who
    cannot read them, or reach them, cannot read it. A missing file hides nothing."""
    mode = 0o666
    if sys.platform == "win32":  # where a new file takes its permissions from its folder
        return mode
    status = os.stat(folder)
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    for source in map(Path, map(os.path.realpath, sources)):
        with suppress(OSError, ValueError):
            for path, needed in ((source, 4), *((parent, 1) for parent in source.parents)):
                status = path.stat()
                if not status.st_mode & needed:
                    mode &= (
                        0o660 if status.st_gid == group and status.st_mode & needed << 3 else 0o600
                    )
    return mode


def version_of(file: os.DirEntry[str]) -> Hashable:
    """What changes when a file is replaced."""
    if sys.platform == "win32":  # where a listing has no inodes
        status = file.stat(follow_symlinks=False)
        return status.st_mtime_ns, status.st_size
    return file.inode()


def when_free(operation: Callable[[], _Result]) -> _Result:
    """Read, replace or delete a file that others use. Windows refuses while another process, such
    as a rank or a virus scanner, has the file open, so there this tries for most of a second."""
    for pause in _PAUSES:
        try:
            return operation()
        except PermissionError:
            time.sleep(pause)
    return operation()


def quote(word: str) -> str:
    """A word of a command that the user is to type."""
    if sys.platform == "win32":  # both cmd and PowerShell take these quotes
        plain = word and all(letter.isalnum() or letter in "\\/:._-~" for letter in word)
        doubled = "\\" * (len(word) - len(word.rstrip("\\")))  # or the last would escape the quote
        return word if plain else f'"{word}{doubled}"'
    if word.isprintable():
        plain = word and all(letter.isalnum() or letter in "/@%+=:,._-" for letter in word)
        return word if plain else shlex.quote(word)
    # What cannot be typed or shown, such as a byte that is not UTF-8, is spelled in `$'...'`.
    letters = (
        letter
        if letter.isprintable() and letter not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))
        for letter in word
    )
    return f"$'{''.join(letters)}'"
