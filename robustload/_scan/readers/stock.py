"""The readers that users call themselves, and how their pixels differ from the right ones.

They can end the process, so they are only ever called in a worker or a child.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from robustload._faults import classify, trace
from robustload._images import color
from robustload._images.types import Array, Decoded
from robustload._scan.listening import heard_by

_TOLERANCE = 4 / 255
"""The mean difference, as a share of white, that two sound JPEG decoders stay within."""
_SIDE = 256
"""Images are compared on about this many rows and columns."""


def _pillow(path: str) -> Any:
    from PIL import Image

    with Image.open(path) as image:
        return image.convert("RGB")


def _torchvision(path: str) -> Any:
    import torch
    from torchvision.io import decode_image

    image = decode_image(torch.from_numpy(np.fromfile(path, np.uint8)))
    return (image[0] if image.ndim > 3 else image).permute(1, 2, 0).numpy()


def _opencv(path: str) -> Any:
    import cv2

    if (image := cv2.imread(path)) is None:
        raise ValueError("it returned None")
    return image[..., ::-1]


def _imageio(path: str) -> Any:
    import imageio.v3

    return imageio.v3.imread(path, index=0)


@dataclass(frozen=True)
class Reader:
    name: str
    """As the loader and the quarantine know it."""
    title: str
    module: str
    call: Callable[[str], Any]
    formats: tuple[str, ...] | None = None
    """Those that it claims to read, where they are few."""

    def suits(self, format: str | None) -> bool:
        return format is not None and (self.formats is None or format in self.formats)

    def read(self, path: str) -> Array | str:
        """H×W×C pixels, or the reason for a refusal.

        A worker's death in here is blamed on `title`. The loader is kept from listening, for it
        would mend the very read that is being judged.
        """
        trace.reading(path, self.title)
        try:
            with heard_by(None), warnings.catch_warnings(action="ignore"):
                return np.atleast_3d(self.call(path))
        except Exception as error:
            return classify.describe(error).split("\n")[0]
        finally:
            trace.reading(path, None)


PILLOW = Reader("PIL.Image.open", "Pillow", "PIL.Image", _pillow)
TORCHVISION = Reader(
    "torchvision.io", "torchvision", "torchvision.io", _torchvision, ("JPEG", "PNG", "GIF", "WEBP")
)
COMPARED = (PILLOW, TORCHVISION)
READERS = (
    *COMPARED,
    Reader("cv2.imread", "OpenCV", "cv2", _opencv),
    Reader("imageio.imread", "imageio", "imageio.v3", _imageio),
)


def misreading(reader: Reader, theirs: Array, ours: Decoded) -> str | None:
    """What is wrong with a reader's pixels, in words that fit every file that is stored alike."""
    header, right = ours.header, ours.pixels
    if reader is TORCHVISION and theirs.shape[2] != right.shape[2]:
        if header.palette is not None and theirs.shape[2] == 1:
            return "gives the palette's indices in place of its colours"
        if header.color == "cmyk":
            return "gives four channels of ink in place of RGB"
        if theirs.shape[2] < right.shape[2]:
            return "drops the transparency"
    white = ours.peak if header.kind == "u" else 1 if 0 <= right.min() <= right.max() <= 1 else 255
    if header.depth > 8 and header.kind == "u" and theirs.itemsize == 1 and right.max() <= 255:
        whites = [white, 255]  # small ids in a deep file, which are right as they are
    else:
        whites = [white]
    found = _colors(theirs) / np.iinfo(theirs.dtype).max
    views = [_colors(right), _colors(color.upright(right, header.orientation))]
    views = [view for view in views if view.shape[:2] == found.shape[:2]]
    if any(np.abs(view / white - found).mean() <= _TOLERANCE for view in views for white in whites):
        return None
    if not views:
        return "gives an image of another size"
    if header.depth > 8 and np.abs(views[0].clip(0, 255) / 255 - found).mean() <= _TOLERANCE:
        if header.kind == "f":
            return "cuts floats to whole numbers from 0 to 255"
        return f"clips {header.depth}-bit values to the range 0 to 255"
    return "gives other values than the file holds"


def _colors(pixels: Array) -> Array:
    step = max(pixels.shape[:2]) // _SIDE + 1
    return pixels[::step, ::step, : 3 if pixels.shape[2] > 2 else 1].astype(np.float64)
