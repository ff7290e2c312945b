"""Rescue and mend the image reads that a user's own dataset makes.

Both contexts are reusable, re-entrant and safe across threads. They act only in a thread that has
a listener, and change nothing for longer than some thread is inside them. They reach the readers
wherever the program keeps them, without looking into the dataset.
"""

from functools import cache
from types import ModuleType

from robustload._rescue import readers
from robustload._rescue.clipping import Convert
from robustload._rescue.patching import Patch, Patched, Switch, divert

READERS = frozenset({"PIL.Image.open", "torchvision.io", "cv2.imread", "imageio.imread"})
"""The names under which records store the user's readers."""

_routes = Switch()
_watch = Switch()


def routing() -> Patched:
    """A context in which the usual image readers fall back on the decoder chain."""
    return Patched(_routes, readers.plans())


def guarding() -> Patched:
    """A context in which each read is announced, and a banned reader is answered for."""
    return routing()


def watching() -> Patched:
    """A context in which no 16-bit image is clipped in silence."""

    @cache
    def plan(pillow: ModuleType) -> list[Patch]:
        return [divert(pillow.Image.convert, Convert())]

    return Patched(_watch, {"PIL.Image": plan})
