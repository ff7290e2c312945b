"""Make an export's files, so that neither this nor a program that trains there alters the source.

Every folder is a real one, so a cache that a program writes beside its labels stays in the export.
Only images and masks are links.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from robustload._scan.options import UsageError


class Link(NamedTuple):
    file: str


class Copy(NamedTuple):
    file: str


Content = Link | Copy | bytes


def check_empty(directory: str) -> None:
    if os.path.lexists(directory) and not (os.path.isdir(directory) and not os.listdir(directory)):
        raise UsageError(f"--export {directory} is not an empty folder. Name a new or empty one.")


def write(directory: str, files: Mapping[str, Content], folders: Iterable[str]) -> None:
    """Make all the files and `folders`, which lie in `directory`, or leave that empty."""
    check_empty(directory)
    try:
        for folder in {directory, *folders, *map(os.path.dirname, files)}:
            os.makedirs(folder, exist_ok=True)
        for path, content in files.items():
            _make(path, content)
    except BaseException as error:
        for entry in os.scandir(directory) if os.path.isdir(directory) else ():
            is_folder = entry.is_dir(follow_symlinks=False)
            shutil.rmtree(entry) if is_folder else os.unlink(entry)
        if isinstance(error, OSError):
            raise UsageError(f"cannot export to {directory}: {error}") from None
        raise


def _make(path: str, content: Content) -> None:
    if isinstance(content, Link) and not _would_be_rewritten(content.file):
        with suppress(OSError):  # Windows without Developer Mode has no links, nor has FAT
            return os.symlink(content.file, path)
    with open(path, "xb") as made:
        if isinstance(content, bytes):
            made.write(content)
        else:
            with open(content.file, "rb") as source:
                shutil.copyfileobj(source, made)
    return None


def _would_be_rewritten(file: str) -> bool:
    """YOLOv5 saves a JPEG again, in place, if anything follows its end mark."""
    with open(file, "rb", buffering=0) as image:
        if image.read(2) != b"\xff\xd8":
            return False
        image.seek(-2, os.SEEK_END)
        return image.read() != b"\xff\xd9"
