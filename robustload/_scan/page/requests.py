"""What the page asks a worker to draw, and what comes back."""

from typing import Any, Literal, NamedTuple

from robustload._scan.findings import Overlay, Reading


class Request(NamedTuple):
    what: Literal["readers", "plain", "large", "mask", "labels"]
    """The file as each reader gives it; the file, small or large; a mask alone; an overlay."""
    path: str
    reading: Reading
    deadly: frozenset[str] = frozenset()
    """The readers that are known to crash on the file."""
    overlay: Overlay | None = None
    spec: Any = None
    """The `Mask` that gives a mask's values their class ids."""


class Key(NamedTuple):
    """One line of a legend."""

    name: str
    color: str
    dashed: bool = False


class Panel(NamedTuple):
    caption: str
    picture: str | None
    """A `data:` address."""
    text: str = ""
    """What stands in a missing picture's place."""
    legend: tuple[Key, ...] = ()
