"""Pillow's `convert` clips 16-bit grey to white. Here that is never silent.

In torchvision's default folder loader the image is scaled instead. In the user's own code the
result stays as it is, and there is a warning. Other images pass through untouched.
"""

import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._rescue.route import nested, path_of

_DEEP = frozenset({"I", "I;16", "I;16B", "I;16L", "I;16N"})
_HEADERS_SURVEYED = 2000
_IMAGES_SURVEYED = 32


class Convert:
    """Handles the calls of `PIL.Image.Image.convert`."""

    def __init__(self) -> None:
        self._verdicts: dict[object, bool] = {}

    def __call__(
        self, convert: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = convert(image, *args, **kwargs)
        if image.mode not in _DEEP or result.mode in _DEEP or result.mode in ("F", "1"):
            return result
        listener = trace.current.context
        caller = sys._getframe(2)
        if listener is None or nested(caller):
            return result

        clipped = _clips(image)
        path = path_of(getattr(image, "filename", None) or None)
        if _is_default_loader(caller) and (path := path_of(caller.f_locals["path"])):
            scale = listener.rescue and (clipped or self._neighbours_clip(caller, path))
            if scale and (mended := _mended(path, image.format)) is not None:
                return mended
            fix = "Pass loader=robustload.open_image to the dataset"
        else:
            fix = f"Use robustload.open_image(path, {_mode_to_ask_for(result.mode)!r}) instead"
        if clipped:
            trace.warn_once(
                "clipped",
                f"convert({result.mode!r}) clipped a 16-bit image{f' ({path!r})' if path else ''}: "
                f"every value above 255 became white. {fix}, which scales it "
                "(with value_range=(low, high) for signed or 32-bit data).",
            )
        return result

    def _neighbours_clip(self, frame: FrameType | None, path: str) -> bool:
        """Whether a dark image is one of a set that needs scaling, or all are 8-bit values.

        Every worker looks at the same files, so that all agree.
        """
        while frame is not None and frame.f_code.co_name != "__getitem__":
            frame = frame.f_back
        dataset = None if frame is None else frame.f_locals.get("self")
        folders = sys.modules["torchvision.datasets.folder"]
        listed = isinstance(dataset, folders.DatasetFolder)
        key = id(dataset) if listed else os.path.dirname(os.path.abspath(path))
        if key not in self._verdicts:
            if isinstance(key, str):
                paths = [os.path.join(key, name) for name in _spread(sorted(os.listdir(key)))]
            else:
                paths = [sample[0] for sample in _spread(vars(dataset)["samples"])]
            self._verdicts[key] = _any_clips(paths)
        return self._verdicts[key]


def _is_default_loader(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return (module, frame.f_code.co_name) == ("torchvision.datasets.folder", "pil_loader")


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
    listener, trace.current.context = trace.current.context, None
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
        trace.current.context = listener
