"""How the datasets read their images: with our readers or the user's, and at one size."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from robustload._datasets.pixels import orientation
from robustload._datasets.pixels.choices import reader_options
from robustload._datasets.pixels.shapes import Shape
from robustload._images import options
from robustload._images.depth import DatasetRange
from robustload._images.read import open_image, read_image
from robustload._images.sniff import read_geometry

Reader = Callable[..., Any]
Size = int | Shape | None


class Pictures:
    """Reads the float32 images on which masks or boxes lie, with `read_image` or `reader`."""

    def __init__(
        self,
        reader: Reader | None,
        size: int | Sequence[int] | None,
        count: int,
        path_of: Callable[[int], str],
        value_range: Sequence[float] | None,
    ) -> None:
        self.reader = reader
        self.size = None if size is None else options.size(size)
        self._options = chosen_options(reader, count, path_of, value_range)

    def read(
        self,
        path: str,
        stated: orientation.Stated,
        witnesses: Callable[[], orientation.Witnesses],
    ) -> tuple[torch.Tensor, Shape]:
        """The image, turned as it was labelled, and its height and width before it was resized."""
        if self.reader is not None:
            image = _as_tensor(self.reader(path, **self._options))
            shape = image.shape[-2], image.shape[-1]
            if not image.is_floating_point():
                image = image.float() / (1 if image.dtype is torch.bool else _white(image, path))
            return _resized(image.float(), self.size), shape
        height, width, turn = geometry = read_geometry(path)
        upright = orientation.is_upright(path, geometry, stated, witnesses)
        image = read_image(
            path, "RGB", upright, dtype=torch.float32, size=self.size, **self._options
        )
        return image, (width, height) if upright and turn > 4 else (height, width)


def is_ours(reader: Reader | None) -> bool:
    """Whether `reader` is `read_image` or `open_image`, by default or with bound arguments."""
    return (reader.func if type(reader) is partial else reader) in (None, read_image, open_image)


def chosen_options(
    reader: Reader | None,
    count: int,
    path_of: Callable[[int], str],
    value_range: Sequence[float] | None,
) -> dict[str, Any]:
    """The further arguments with which `reader` suits all of a dataset's `count` images.

    What the user has bound to the reader stands. `None` is `read_image` in RGB.
    """
    bound = _bound(reader)
    dtype = bound.get("dtype", torch.uint8)
    free = is_ours(reader) and bound.get("value_range") is None and dtype is not None
    if value_range is not None and not free:
        raise ValueError(
            f"value_range={value_range!r} is passed on to read_image or open_image, but the "
            f"reader {reader!r} chooses its own range. Give one of the two."
        )
    if not is_ours(reader):
        return {}
    usual = "UNCHANGED" if getattr(reader, "func", reader) is read_image else "RGB"
    opaque = options.channels(bound.get("mode", usual)) in (1, 3)
    drops_alpha = opaque and bound.get("background") is None
    scales = free and dtype is torch.uint8 and value_range is None
    given = None if value_range is None else DatasetRange(options.value_range(value_range), "given")
    chosen = reader_options(count, path_of, scales, drops_alpha) if scales or drops_alpha else {}
    return chosen if given is None else chosen | {"value_range": given}


def suited_reader(
    reader: Reader | None,
    mode: str,
    size: Size,
    count: int,
    path_of: Callable[[int], str],
    value_range: Sequence[float] | None,
) -> Reader:
    """The call that gives a path's image at `size`. Our own readers resize while they decode."""
    ours, bound = is_ours(reader), _bound(reader)
    # A reader of ours takes the `mode` if it has none. RGB cannot be told from no choice.
    if reader is None or (ours and mode != "RGB" and "mode" not in bound):
        reader = partial(reader or read_image, mode=mode)
    reader = partial(reader, **chosen_options(reader, count, path_of, value_range))
    if ours and bound.get("size") is None:
        return partial(reader, size=size)
    return partial(_read_with, reader, size=size)


def _bound(reader: Reader | None) -> dict[str, Any]:
    return reader.keywords if type(reader) is partial else {}


def _read_with(reader: Callable[[str], Any], path: str, size: Size) -> Any:
    """What the user's reader gives, at `size`."""
    image = reader(path)
    if size is None or isinstance(image, Image.Image):
        return _resized(image, size)
    return _resized(_as_tensor(image), size)


def _as_tensor(image: Any) -> torch.Tensor:
    """A C×H×W tensor from a tensor, or from a Pillow image or array with channels last."""
    if isinstance(image, torch.Tensor):
        return image[None] if image.ndim == 2 else image
    pixels = np.atleast_3d(np.asarray(image))
    return torch.from_numpy(pixels.astype(pixels.dtype.newbyteorder("="))).permute(2, 0, 1)


def _white(image: torch.Tensor, path: str) -> int:
    if image.dtype not in (torch.uint8, torch.uint16):
        raise TypeError(
            f"reader= gave {image.dtype} for {path!r}, whose range is not known. Have it give "
            "floats, as read_image does with dtype=torch.float32 and value_range=(low, high)."
        )
    return torch.iinfo(image.dtype).max


def _resized(image: Any, size: Size) -> Any:
    if size is None:
        return image
    from torchvision.transforms.v2.functional import resize  # slow to import, and seldom needed

    return resize(image, [size] if isinstance(size, int) else list(size))
