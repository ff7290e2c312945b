"""Rescue and mend the image reads that a user's own dataset makes."""

from robustload._rescue.patching import Patched, Switch

_routes = Switch()
_watch = Switch()


def routing(dataset: object) -> Patched:
    """A context in which the usual image readers fall back on the decoder chain."""
    return Patched(_routes, {})


def watching(dataset: object) -> Patched:
    """A context in which no 16-bit image is clipped in silence."""
    return Patched(_watch, {})
