"""Pixels that a Pillow image gets only when code first asks for them.

A fused `Compose` only reads an image, and after a `Resize` it needs only the result. So an image
may hold a `Deferred` where Pillow keeps its pixels. That spares the copy which `convert("RGB")`
makes of an RGB image, and lets the cache keep a resized image in place of the whole. Any other code
reaches the pixels through `Image.im`, which then gives the image a copy of its own.

A *core* is Pillow's object for the pixels alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MODES = ("RGB", "L")
is_on = False


def switch_on() -> None:
    """For the rest of this process."""
    global is_on
    from PIL.Image import Image

    def im(image: Any) -> Any:
        if type(image._im) is Deferred:
            image._im = image._im.whole().copy()
        return original.fget(image)

    if not is_on:
        original = vars(Image)["im"]
        is_on, Image.im = True, original.getter(im)  # type: ignore[method-assign]


@dataclass(slots=True)
class Deferred:
    """Pillow reads `mode`, `size` and `readonly` of a core without going through `Image.im`."""

    mode: str
    size: tuple[int, int]
    whole: Callable[[], Any]
    """Gives the core, which other images may share, and so is only to be read."""
    part: Callable[[object, Callable[[Any], Any]], Any] | None = None
    """Where the cache does not have the whole. It takes a value whose `repr` tells what some steps
    do, and those steps as a function of a core. It gives their result, and keeps that instead."""
    exif: bytes = b""
    readonly: int = 0

    def converted(self, mode: str) -> "Deferred":
        if mode == self.mode:
            return self
        whole, part = self.whole, self.part

        def in_mode(steps: object, make: Callable[[Any], Any]) -> Any:
            return part and part((mode, steps), lambda core: make(core.convert(mode)))

        return Deferred(mode, self.size, lambda: whole().convert(mode), part and in_mode)
