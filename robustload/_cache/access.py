"""A cache directory is no more readable than the images in it.

New files are their owner's alone, unless the directory is one that a group may write to. Where
others can read the files, only images that those others could read anyway go into them.
On Windows, files take the access rules of their directory.
"""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_READ, _ENTER = 0o4, 0o1


class Audience(NamedTuple):
    """Those besides its owner who can read a cache."""

    directory: Path
    group: int | None
    """`None` for everyone."""

    def can_read(self, path: str | None) -> bool:
        """Of bytes from no known file, that cannot be said."""
        if path is None:
            return False
        file = Path(path).resolve()
        # They have passed through the cache's own parents already.
        folders = (one for one in file.parents if not self.directory.is_relative_to(one))
        try:
            return self._may(_READ, file) and all(self._may(_ENTER, one) for one in folders)
        except OSError:
            return False

    def _may(self, right: int, path: Path) -> bool:
        status = path.stat()
        group, others = status.st_mode >> 3 & right, status.st_mode & right
        return bool(group and (others or status.st_gid == self.group))


def audience_of(directory: str, paths: Iterable[str]) -> Audience | None:
    """`None` if the files are their owner's alone."""
    if sys.platform == "win32":
        return None
    folder, files = os.stat(directory), [os.stat(path) for path in paths]
    readable = [file for file in files if file.st_mode & 0o044]
    if not (readable and folder.st_mode & 0o011):
        return None
    if any(file.st_mode & 0o004 for file in readable):
        return Audience(
            Path(directory).resolve(), None if folder.st_mode & 0o001 else folder.st_gid
        )
    return Audience(Path(directory).resolve(), readable[0].st_gid)


def create(directory: str, paths: Iterable[str], *, personal: bool) -> None:
    """Make the directory and whichever of the files are missing. `personal` ones are this user's
    alone in any directory, and `PermissionError` says that someone else has made them."""
    parent = os.path.dirname(directory)
    os.makedirs(directory, 0o777 if _is_shared(parent) else 0o700, exist_ok=True)
    if sys.platform == "win32":
        return
    for path in paths:
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            if not personal and _is_shared(directory):
                with suppress(PermissionError):  # The user is not in the group.
                    os.chown(path, -1, os.stat(directory).st_gid)
                    os.chmod(path, 0o660)
        if personal and ((found := os.lstat(path)).st_uid != os.geteuid() or found.st_mode & 0o077):
            raise PermissionError(path)


def _is_shared(directory: str) -> bool:
    """/tmp and its like are open to all, and shared with nobody in particular."""
    mode = os.stat(directory).st_mode if os.path.isdir(directory) else 0
    return bool(mode & stat.S_IWGRP) and not (mode & stat.S_ISVTX and mode & stat.S_IWOTH)
