"""A Pillow image that notes crops, flips and a resize, and does them in one pass when it must.

torchvision's own transforms run on it. So the sizes, the random draws, the warnings and the
exceptions are theirs. Whatever else they ask of it is answered by the real image.
"""

from functools import cache
from typing import Any

from PIL import Image

from robustload._cache import in_use
from robustload._cache.deferred import Deferred
from robustload._fuse.finding import is_own
from robustload._fuse.pixels import Axis
from robustload._fuse.route import route
from robustload._readers.adapters.pillow.caching import load_deferred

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
        self.source: Any = source
        self._mode, self._size = source.mode, source.size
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
        source = self.source
        if source._im is None and in_use():
            load_deferred(source)
        if type(source._im) is not Deferred:
            source.load()
        pixels, said = source._im, (self._mode, self._size)
        return (source.mode, source.size) == said == (pixels.mode, pixels.size)

    def core(self) -> Any:
        """The pixels of the source, only to be read."""
        return pixels.whole() if type(pixels := self.source._im) is Deferred else self.source.im

    def _then(self, call: tuple[Any, ...], x: range, y: range) -> "LazyImage":
        after = object.__new__(LazyImage)
        after.source, after._mode, after._size = self.source, self._mode, (len(x), len(y))
        after.calls, after.resizing, after.x, after.y = (*self.calls, call), self.resizing, x, y
        return after

    def real(self) -> Image.Image:
        """The image that this stands for. It becomes the source."""
        if self.calls:
            LazyImage.__init__(self, self._made_from(self.core()))
        return self.source  # type: ignore[no-any-return]

    def keep(self) -> None:
        """The calls so far are the same in every epoch. A cache may keep their result."""
        part, source = getattr(self.source._im, "part", None), self.source
        if part and self.calls and self.width * self.height < source.width * source.height:
            core = part(self.calls, lambda whole: self._made_from(whole).im)
            LazyImage.__init__(self, source._new(core))

    def _made_from(self, core: Any) -> Image.Image:
        def by_pillow() -> Image.Image:
            image: Image.Image = self.source if core is self.source._im else self.source._new(core)
            for name, *arguments in self.calls:
                image = getattr(image, name)(*arguments)
            return image

        if route.kernel is None or route.is_off or self.resizing is None or self._mode == "P":
            return by_pillow()
        x, y, size, resample = self.resizing
        axes = Axis(x, size[0], self.x), Axis(y, size[1], self.y)
        if (made := route.kernel.resized(core, *axes, resample)) is None:
            return by_pillow()
        image: Image.Image = self.source._new(made)
        return route.checked((self._mode, resample), image, by_pillow)


def real(value: Any) -> Any:
    return value.real() if type(value) is LazyImage else value
