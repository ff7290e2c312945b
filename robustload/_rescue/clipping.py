"""Pillow's `convert` clips 16-bit grey to white. Here that is never silent.

In torchvision's default folder loader the image is scaled instead. In the user's own code the
result stays as it is, and there is a warning. Other images pass through untouched.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._rescue import reader
from robustload._rescue.patching import WATCHING

_DEEP = frozenset({"I", "I;16", "I;16B", "I;16L", "I;16N"})
_HEADERS_SURVEYED = 2000
_IMAGES_SURVEYED = 32

_verdicts: dict[object, bool] = {}
"""Whether any image clips: by a live dataset's id, or by a folder and the time of its change."""


class _Thread(threading.local):
    dataset: Callable[[], Any] | None = None
    """A weak reference to the folder dataset whose `loader` was last looked up."""


_thread = _Thread()


def _watched() -> bool:
    context = trace.current.context
    on = WATCHING.depth > 0 and not reader.thread.reading
    return on and context is not None and context.rescue


def convert(original: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Handles the calls of `PIL.Image.Image.convert`."""
    result = original(image, *args, **kwargs)
    if image.mode not in _DEEP or result.mode in _DEEP or result.mode in ("F", "1"):
        return result
    if _watched() and _clips(image):
        path = reader.path_of(getattr(image, "filename", None) or None)
        fix = f"Use robustload.open_image(path, {_mode_to_ask_for(result.mode)!r}) instead"
        _warn(result.mode, path, fix)
    return result


def _warn(mode: str, path: str | None, fix: str) -> None:
    trace.warn_once(
        "clipped",
        f"convert({mode!r}) clipped a 16-bit image{f' ({path!r})' if path else ''}: "
        f"every value above 255 became white. {fix}, which scales it "
        "(with value_range=(low, high) for signed or 32-bit data).",
    )


class ScalingPillow:
    """Takes the place of `PIL.Image` in torchvision's folder module.

    There only `pil_loader` calls `open`, and it converts the result to RGB.
    """

    def __init__(self, pillow: Any, target: str) -> None:
        self._pillow = pillow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pillow, name)

    def open(self, fp: Any, *args: Any, **kwargs: Any) -> Any:
        dataset, _thread.dataset = _thread.dataset, None
        image = self._pillow.open(fp, *args, **kwargs)
        if image.mode not in _DEEP or not _watched() or (path := reader.path_of(fp)) is None:
            return image
        clipped = _clips(image)
        scale = clipped or _neighbours_clip(dataset and dataset(), path)
        if scale and (mended := _mended(path, image.format)) is not None:
            return mended
        if clipped:
            _warn("RGB", path, "Pass loader=robustload.open_image to the dataset")
        return image


def loader_property(original: Any, target: str) -> property:
    """`DatasetFolder.loader` as a property that notes which dataset is about to read a file.

    A subclass with its own `__getitem__` looks up `self.loader` too.
    """

    def get(dataset: Any) -> Any:
        _thread.dataset = weakref.ref(dataset)
        try:
            return vars(dataset)["loader"]
        except KeyError:
            raise AttributeError("loader") from None

    def put(dataset: Any, loader: Any) -> None:
        vars(dataset)["loader"] = loader

    return property(get, put)


def _neighbours_clip(dataset: Any, path: str) -> bool:
    """Whether a dark image is one of a set that needs scaling, or all are 8-bit values.

    The set is the folder dataset that is reading the file, or else the file's folder. Every worker
    looks at the same files, so that all agree.
    """
    if (samples := getattr(dataset, "samples", None)) is not None:
        if id(dataset) not in _verdicts:
            _verdicts[id(dataset)] = _any_clips([sample[0] for sample in _spread(samples)])
            weakref.finalize(dataset, _verdicts.pop, id(dataset), None)
        return _verdicts[id(dataset)]
    folder = os.path.dirname(os.path.abspath(path))
    if (key := (folder, os.stat(folder).st_mtime_ns)) not in _verdicts:
        names = _spread(sorted(os.listdir(folder)))
        _verdicts[key] = _any_clips([os.path.join(folder, name) for name in names])
    return _verdicts[key]


def _mode_to_ask_for(mode: str) -> str:
    return mode if mode in ("L", "LA", "RGBA") else "RGB"


def _clips(image: Any) -> bool:
    import numpy as np

    return bool(np.asarray(image).max(initial=0) > 255)


def _mended(path: str, format: str | None) -> Any:
    from robustload._images.read import open_image

    try:  # Pillow turns a TIFF upright as it loads it, and no other format.
        image = open_image(path, apply_exif_orientation=format == "TIFF")
    except DecodeError:  # Signed and 32-bit data have no range to scale by.
        return None
    message = "torchvision's default loader clips 16-bit images; this one was scaled to 8 bits"
    trace.repaired(message, path, kind="error", cause="clipped")
    return image


def _spread(items: Sequence[Any]) -> list[Any]:
    """Items from all over the sequence, in an order whose every beginning is spread out too."""
    count = min(len(items), _HEADERS_SURVEYED)
    order = sorted(range(count), key=lambda number: f"{number:016b}"[::-1])
    return [items[number * len(items) // count] for number in order]


def _any_clips(paths: list[str]) -> bool:
    from PIL import Image

    # These files belong to other samples, so nothing about them is reported for this one.
    context, trace.current.context = trace.current.context, None
    try:
        deep = 0
        for path in filter(os.path.isfile, paths):
            try:
                with Image.open(path) as image:
                    if image.mode in _DEEP:
                        if _clips(image):
                            return True
                        deep += 1
            except Exception:
                continue
            if deep == _IMAGES_SURVEYED:
                break
        return False
    finally:
        trace.current.context = context
