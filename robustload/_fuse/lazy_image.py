"""A Pillow image that notes crops, flips and a resize, and does them in one pass when it must.

torchvision's own transforms run on it. So the sizes, the random draws, the warnings and the
exceptions are theirs. Whatever else they ask of it is answered by the real image.
"""

from functools import cache
from typing import Any

from PIL import Image

from robustload._fuse.finding import is_own
from robustload._fuse.pixels import Axis
from robustload._fuse.route import route

_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: (-1, 1), Image.Transpose.FLIP_TOP_BOTTOM: (1, -1)}
_INTS = {int}


def is_plain(value: object) -> bool:
    """Whether this is an image of Pillow's own, in a mode that can be fused."""
    if not isinstance(value, Image.Image) or value.mode not in ("RGB", "L", "P"):
        return False
    kind = type(value)
    return _are_pillows(kind.__module__, kind.crop, kind.resize, kind.transpose, kind.tobytes)


@cache
def _are_pillows(module: str, *methods: object) -> bool:
    return module.startswith("PIL.") and all(is_own(method, "PIL") for method in methods)


class LazyImage(Image.Image):
    def __init__(self, source: Image.Image) -> None:
        self.source, self._mode, self._size = source, source.mode, source.size
        self.calls: tuple[tuple[Any, ...], ...] = ()
        """What Pillow would have been asked to do to `source`: methods' names and arguments."""
        self.resizing: tuple[range, range, tuple[int, int], Any] | None = None
        """The columns and rows of `source` that are resized, the new size and the filter."""
        self.x, self.y = range(self._size[0]), range(self._size[1])
        """The columns and rows that are left of `source`, or of the result of `resizing`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real(), name)

    def crop(self, box: Any = None) -> Image.Image:
        if type(box) is tuple and len(box) == 4 and _INTS.issuperset(map(type, box)):
            (left, top, right, bottom), (width, height) = box, self._size
            inside = 0 <= left < right <= width and 0 <= top < bottom <= height
            limit = Image.MAX_IMAGE_PIXELS  # beyond which Pillow warns
            if inside and (limit is None or width * height <= limit) and self.is_sound():
                return self._then(("crop", box), self.x[left:right], self.y[top:bottom])
        return self.real().crop(box)

    def transpose(self, method: Any) -> Image.Image:
        if (steps := _FLIPS.get(method)) is None or not self.is_sound():
            return self.real().transpose(method)
        return self._then(("transpose", method), self.x[:: steps[0]], self.y[:: steps[1]])

    def resize(self, size: Any, resample: Any = None, *more: Any, **named: Any) -> Image.Image:
        usual = type(size) is tuple and len(size) == 2 and _INTS.issuperset(map(type, size))
        usual = usual and min(size) > 0 and resample in range(6) and not (more or named)
        if self.resizing:
            self.real()
        if not (usual and self.is_sound()):
            return self.real().resize(size, resample, *more, **named)
        resized = self._then(("resize", size, resample), range(size[0]), range(size[1]))
        resized.resizing = self.x, self.y, size, resample
        return resized

    def is_sound(self) -> bool:
        """Decode the source, as Pillow would now, and tell whether it is what its header said."""
        if self.calls:
            return True
        (source := self.source).load()
        said = self._mode, self._size
        return (source.mode, source.size) == said == (source.im.mode, source.im.size)

    def _then(self, call: tuple[Any, ...], x: range, y: range) -> "LazyImage":
        after = object.__new__(LazyImage)
        after.source, after._mode, after._size = self.source, self._mode, (len(x), len(y))
        after.calls, after.resizing, after.x, after.y = (*self.calls, call), self.resizing, x, y
        return after

    def real(self) -> Image.Image:
        """The image that this stands for. It becomes the source."""
        if self.calls:
            LazyImage.__init__(self, self._by_kernel() or self._by_pillow())
        return self.source

    def _by_kernel(self) -> Image.Image | None:
        if route.kernel is None or route.is_off or self.resizing is None or self._mode == "P":
            return None
        x, y, size, resample = self.resizing
        axes = Axis(x, size[0], self.x), Axis(y, size[1], self.y)
        if (core := route.kernel.resized(self.source.im, *axes, resample)) is None:
            return None
        return route.checked((self._mode, resample), self.source._new(core), self._by_pillow)

    def _by_pillow(self) -> Image.Image:
        image = self.source
        for name, *arguments in self.calls:
            image = getattr(image, name)(*arguments)
        return image


def real(value: Any) -> Any:
    return value.real() if type(value) is LazyImage else value
