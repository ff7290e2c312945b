"""How a POSIX system spells a file's name, and shares a file between processes."""

import os
import shlex
from collections.abc import Callable, Hashable
from typing import TypeVar

_Result = TypeVar("_Result")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")


def path_key(path: str) -> str:
    """One spelling for all that name the same place without the help of links."""
    plain = path.startswith("/") and not ("/." in path or "//" in path or path.endswith("/"))
    return path if plain else os.path.abspath(path)


def is_system_file(path: str) -> bool:
    """A file of the system's own, or a device."""
    return path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")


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
