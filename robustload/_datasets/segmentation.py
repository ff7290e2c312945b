"""`SegmentationFolder`: images and masks that stay aligned, with one `Mask` for all of them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors

from robustload._datasets.files import PathArray, absolute, is_image
from robustload._datasets.matching.pairing import pair_masks
from robustload._datasets.notices import MAX_BAD, charge
from robustload._datasets.pixels import orientation
from robustload._datasets.pixels.readers import Pictures
from robustload._datasets.pixels.shapes import Shape, is_scaled, is_turned, mismatch
from robustload._datasets.stored_masks import agreed_spec, read_values, summary_of_all
from robustload._faults import trace
from robustload._faults.types import LabelError
from robustload._images import color
from robustload._images.masks import read_mask
from robustload._images.sniff import read_geometry
from robustload._labels.mask import Mask
from robustload._tables import label_error, printable


class SegmentationFolder(Dataset[tuple[Any, Any]]):
    """Two folders, paired by name. Yields a float32 image and an int64 `H×W` mask of class ids.

    Args:
        images: The folder of images.
        masks: The folder of masks: images, `.npy` arrays or CSV grids.
        labels: The `Mask` that turns stored values into ids. By default every mask is read once
            to find it, and so are those of a `train` beside `val` or `test`.
        size: The shorter side, or `(height, width)`. Masks are resized by nearest neighbour.
            Without it, a mask must have the proportions of its image.
        transforms: Called with the image and the mask, as `transforms.v2` are.
        reader: Called with an image's path in place of `read_image`.
        value_range: The stored values that are black and white in images deeper than 8 bits.
        max_bad: How many images or masks may lack their partner, as for `DataLoader`.
    """

    __module__ = "robustload"

    def __init__(
        self,
        images: str | os.PathLike[str],
        masks: str | os.PathLike[str],
        *,
        labels: Mask | None = None,
        size: int | Sequence[int] | None = None,
        transforms: Callable[[Any, Any], Any] | None = None,
        reader: Callable[[str], Any] | None = None,
        value_range: Sequence[float] | None = None,
        max_bad: float | None = MAX_BAD,
    ) -> None:
        if not isinstance(labels, Mask | None):
            raise TypeError(f"labels must be a Mask, such as Mask([0, 255]), not {labels!r}")
        self.transforms = transforms
        images, masks = absolute(images), absolute(masks)
        pairing = pair_masks(images, masks)
        charge(pairing.casualties("mask"), max_bad)
        self._images = PathArray(os.path.join(images, name) for name, _ in pairing.pairs)
        self._masks = PathArray(os.path.join(masks, name) for _, name in pairing.pairs)
        paths = self._images
        self._pictures = Pictures(reader, size, len(paths), paths.__getitem__, value_range)
        if labels is None:
            with _named(masks):
                labels = agreed_spec(summary_of_all(self._masks), images, masks)
        self.labels = labels
        self.classes = labels._raw_classes()
        self._by_colour = labels._table.colours
        self._check = labels._for_output()

    def __len__(self) -> int:
        return len(self._images)

    def sample_path(self, index: int) -> tuple[str, str]:
        """The image's file and the mask's."""
        return self._images[index], self._masks[index]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.sample_path(index)
        mask: Any = read_values(mask_path, self._by_colour)
        with _named(mask_path):
            mask = self.labels(mask)
        if (turn := _orientation(mask_path)) != 1:  # Painted over its photo, it turns with that.
            mask = torch.from_numpy(color.upright(mask.numpy()[..., None], turn)[..., 0].copy())
        stated = mask.shape[0], mask.shape[1]
        image, shape = self._pictures.read(
            image_path, stated, lambda: self._witnesses if turn == 1 else {}
        )
        if stated != shape:
            self._check_size(stated, shape, image_path, mask_path)
        sample = tv_tensors.Image(image), tv_tensors.Mask(_nearest(mask, *image.shape[-2:]))
        if self.transforms is None:
            return sample
        image, mask = self.transforms(*sample)
        with _named(f"{mask_path}, after the transforms"):
            return image, self._check(mask)

    @cached_property
    def _witnesses(self) -> orientation.Witnesses:
        return witnesses_among(self._images, self._masks)

    def _check_size(self, stated: Shape, shape: Shape, image_path: str, mask_path: str) -> None:
        """Count a repair if a mask of another size may be fitted to its image, or else raise."""
        problem = mismatch("the mask", stated, image_path, shape)
        if is_turned(stated, shape):
            raise label_error(f"{mask_path}: {problem}. One of them is rotated; turn it back.")
        if self._pictures.size is None and not is_scaled(stated, shape):
            raise label_error(
                f"{mask_path}: {problem}. If both show the same area, pass size= to resize them "
                "together."
            )
        trace.repaired(f"{problem}, so the mask was resized to fit", mask_path)


def witnesses_among(images: Sequence[str], masks: Sequence[str]) -> orientation.Witnesses:
    """The sideways photos whose masks show how the dataset was labelled."""

    def size_of(index: int) -> orientation.Stated:
        return read_mask(masks[index]).shape[-2:] if _orientation(masks[index]) == 1 else None

    return orientation.find_witnesses(range(len(images)), images.__getitem__, size_of)


def _orientation(mask: str) -> int:
    return read_geometry(mask)[2] if is_image(mask) else 1


@contextmanager
def _named(source: str) -> Iterator[None]:
    """Begin a `LabelError` with its file. It stays the same error, which the loader pools."""
    try:
        yield
    except LabelError as error:
        error.args = (f"{printable(source)}: {error}",)
        raise


def _nearest(mask: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Resize a mask. Each pixel takes the id under its centre, as under `NEAREST_EXACT`."""
    if mask.shape == (height, width):
        return mask
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, (height, width), strict=True)
    )
    return torch.from_numpy(mask.numpy().take(rows, 0).take(columns, 1))
