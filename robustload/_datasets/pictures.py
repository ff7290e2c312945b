"""Images for the datasets whose targets lie on the image, and must stay aligned with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from robustload._images import options
from robustload._images.read import open_image, read_image
from robustload._images.sniff import read_geometry

Shape = tuple[int, int]
Size = int | Shape | None


class Pictures:
    """Reads float32 images at one size, with `read_image` or the user's reader."""

    def __init__(
        self, reader: Callable[[str], Any] | None, size: int | Sequence[int] | None
    ) -> None:
        self.reader = reader
        self.size = None if size is None else options.size(size)

    def read(self, path: str, stated: Sequence[float] | None) -> tuple[torch.Tensor, Shape]:
        """The image, and its height and width before it was resized.

        It is turned upright, unless the size that its annotation has `stated` shows that the
        annotation was made on the pixels as they are stored.
        """
        if self.reader is not None:
            image = _as_tensor(self.reader(path))
            shape = image.shape[-2], image.shape[-1]
            if not image.is_floating_point():
                image = image.float() / (1 if image.dtype is torch.bool else _white(image, path))
            return _resized(image.float(), self.size), shape
        height, width, orientation = read_geometry(path)
        sideways = orientation > 4
        upright = stated is None or not sideways or not is_turned(stated, (width, height))
        image = read_image(path, "RGB", upright, dtype=torch.float32, size=self.size)
        return image, (width, height) if upright and sideways else (height, width)


def is_ours(reader: Callable[[str], Any] | None) -> bool:
    """Whether `reader` is `read_image` or `open_image`, by default or with bound arguments."""
    return (reader.func if type(reader) is partial else reader) in (None, read_image, open_image)


def sized_reader(
    reader: Callable[[str], Any] | None, mode: str, size: Size
) -> Callable[[str], Any]:
    """The call that gives a path's image at `size`. Our own readers resize while they decode."""
    if reader is None:
        return partial(read_image, mode=mode, size=size)
    if not is_ours(reader):
        return partial(_read_with, reader, size=size)
    given = reader.keywords if type(reader) is partial else {}
    # RGB is the default, which cannot be told from a choice.
    asked: dict[str, Any] = {} if mode == "RGB" or "mode" in given else {"mode": mode}
    if given.get("size") is not None:
        return partial(_read_with, partial(reader, **asked), size=size)
    asked["size"] = size
    return partial(reader, **asked)


def _read_with(reader: Callable[[str], Any], path: str, size: Size) -> Any:
    """What the user's reader gives, at `size`."""
    image = reader(path)
    if size is None or isinstance(image, Image.Image):
        return _resized(image, size)
    return _resized(_as_tensor(image), size)


def is_scaled(shape: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two shapes have the same proportions, to the nearest pixel."""
    (height, width), (other_height, other_width) = sorted([tuple(shape), tuple(other)])
    return abs(height * other_width - width * other_height) <= max(other_height, other_width)


def is_turned(shape: Sequence[float], other: Sequence[float]) -> bool:
    """Whether one shape is the other with height and width exchanged, at any scale."""
    swapped = tuple(shape) == tuple(other)[::-1] != tuple(other)
    return swapped or (is_scaled(shape, other[::-1]) and not is_scaled(shape, other))


def mismatch(what: str, shape: Sequence[float], path: str, actual: Shape) -> str:
    return f"{what} is {shape[1]:g}×{shape[0]:g}, but the image {path} is {actual[1]}×{actual[0]}"


def _as_tensor(image: Any) -> torch.Tensor:
    """A C×H×W tensor from a tensor, or from a Pillow image or array with channels last."""
    if isinstance(image, torch.Tensor):
        return image[None] if image.ndim == 2 else image
    pixels = np.atleast_3d(np.asarray(image))
    return torch.from_numpy(pixels.astype(pixels.dtype.newbyteorder("="))).permute(2, 0, 1)


def _white(image: torch.Tensor, path: str) -> int:
    if image.dtype not in (torch.uint8, torch.uint16):
        raise TypeError(
            f"reader= gave {image.dtype} for {path}, whose range is not known. Have it give "
            "floats, as read_image does with dtype=torch.float32 and value_range=(low, high)."
        )
    return torch.iinfo(image.dtype).max


def _resized(image: Any, size: Size) -> Any:
    if size is None:
        return image
    from torchvision.transforms.v2.functional import resize  # slow to import, and seldom needed

    return resize(image, [size] if isinstance(size, int) else list(size))
