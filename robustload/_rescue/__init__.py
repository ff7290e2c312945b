"""Watch, guard, rescue and cache the image reads that a user's own dataset makes.

The contexts are reusable, re-entrant and safe across threads, and nest in any order. They act only
in a thread whose `trace.current.context` is set, or for `caching`, whose `_cache.current.reads` is.
`patches.py` lists what each changes.
"""

from contextlib import AbstractContextManager

from robustload._rescue import aliases, patches
from robustload._rescue.patching import CACHING, GUARDING, LOCK, ROUTING, WATCHING, connect
from robustload._rescue.reader import READERS

__all__ = ["READERS", "caching", "guarding", "routing", "watching"]

connect(patches.TABLE)


def watching() -> AbstractContextManager[None]:
    """Notice reads that succeed with wrong pixels: clipped 16-bit images, JPEGs filled with grey.

    It is quick enough to enter for every batch.
    """
    return WATCHING


def guarding() -> AbstractContextManager[None]:
    """Announce each read to the context, and answer for a reader that is banned from its file."""
    return GUARDING


def caching() -> AbstractContextManager[None]:
    """Answer reads from the cache, and from the files that were read ahead."""
    return CACHING


def routing() -> AbstractContextManager[None]:
    """`guarding`, with a fallback for reads that fail, and with OpenCV's aliases replaced.

    It may search the heap, so it is only for a sample that has failed.
    """
    return _Routing()


class _Routing:
    def __enter__(self) -> None:
        with LOCK:
            GUARDING.__enter__()
            ROUTING.__enter__()
            try:
                if ROUTING.depth == 1:
                    aliases.replace(patches.OPENCV)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        with LOCK:
            if ROUTING.depth == 1:
                aliases.restore()
            ROUTING.__exit__(None, None, None)
            GUARDING.__exit__(None, None, None)
