"""From the options `cache` and `cache_bytes` to a cache that workers can be given."""

import errno
import functools
import logging
import os
import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from xxhash import xxh3_64

from robustload._cache.access import Audience, audience_of
from robustload._cache.store import Store, paths_in

_LIBRARIES = (
    *("imagecodecs", "imageio", "numpy", "pillow", "pillow-heif", "simplejpeg", "tifffile"),
    *("torch", "av", "opencv-python", "opencv-python-headless"),
)


class Cache(NamedTuple):
    store: Store
    """Only this user can read it."""
    versions: str
    """Stands for all the code that the pixels of our own readers, and of imageio, depend on."""
    shared: Store | None = None
    audience: Audience | None = None
    """In a directory that others can read: the store for the images that they may see."""

    def store_for(self, path: str | None) -> Store:
        """Where an image from this file is kept."""
        shares = (
            self.shared and self.shared.limit and self.audience and self.audience.can_read(path)
        )
        return self.shared if self.shared and shares else self.store


def open_cache(
    where: bool | str | os.PathLike[str], limit: float | None, earlier: Cache | None
) -> Cache:
    """`earlier` is the loader's cache so far. One in memory goes on, and a directory is opened
    afresh, since it may have been emptied."""
    size = None if limit is None else int(limit)
    if isinstance(where, bool):
        if earlier is None or earlier.store.directory is not None:
            return Cache(Store(None, size), "")
        earlier.store.limit = earlier.store.limit if size is None else size
        return earlier
    directory = os.path.abspath(os.path.expanduser(where))
    try:
        return _in_directory(directory, size)
    except OSError as error:
        problem = f"robustload: cannot keep a cache in {directory!r}: {error.strerror}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            fix = "Give cache= a directory that you may write to, or True for memory"
            raise OSError(error.errno, f"{problem} {fix}", error.filename) from None
        if earlier is None:
            logging.getLogger("robustload").warning("%s No image is kept.", problem)
        return Cache(Store(None, 0), "")


def _in_directory(directory: str, limit: int | None) -> Cache:
    if sys.platform == "win32":
        return Cache(Store(directory, limit), _versions())
    try:
        common = Store(directory, limit)
    except PermissionError:  # Its files may be another user's alone.
        return Cache(Store(directory, limit, os.geteuid()), _versions())
    if (audience := audience_of(directory, paths_in(directory))) is None:
        return Cache(common, _versions())
    try:
        own = Store(directory, limit, os.geteuid())
    except OSError:  # The directory is read-only.
        own = Store(None, 0)
    own.share_limit(common)
    common.share_limit(own)
    return Cache(own, _versions(), common, audience)


@functools.cache
def _versions() -> str:
    """torch resizes by the processor's instructions, and a checkout keeps its version number."""
    found = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    digest = xxh3_64(repr(found).encode())
    for package in ("_images", "_tables"):
        for source in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
