"""How a POSIX system spells a file's name, and shares a file between processes."""

import os
import shlex
import stat
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")


def path_key(path: str) -> str:
    """One spelling for all that name the same place without the help of links."""
    plain = path.startswith("/") and not ("/." in path or "//" in path or path.endswith("/"))
    return path if plain else os.path.abspath(path)


def mode_for_copy(sources: Iterable[str], folder: str | os.PathLike[str]) -> int:
    """The permissions for a new file in `folder` that tells of these files, before the umask: who
    cannot read them, or reach them, cannot read it. A missing file hides nothing."""
    mode = 0o666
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
    return file.inode()


def when_free(operation: Callable[[], _Result]) -> _Result:
    """Read, replace or delete a file that others use, which is always allowed here."""
    return operation()


def quote(word: str) -> str:
    """A word of a command that the user is to type.

    What cannot be typed or shown, such as a byte that is not UTF-8, is spelled in `$'...'`.
    """
    if word.isprintable():
        plain = word and all(letter.isalnum() or letter in "/@%+=:,._-" for letter in word)
        return word if plain else shlex.quote(word)
    letters = (
        letter
        if letter.isprintable() and letter not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))
        for letter in word
    )
    return f"$'{''.join(letters)}'"
