"""`SegmentationFolder`: images and masks that stay aligned, with one `Mask` for all of them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision import tv_tensors

from robustload._datasets.files import PathArray, absolute, is_image
from robustload._datasets.pairing import pair_masks
from robustload._datasets.pictures import Pictures, Shape, is_scaled, is_turned, mismatch
from robustload._faults import trace
from robustload._faults.types import LabelError
from robustload._images import color
from robustload._images.masks import are_lossy, read_mask
from robustload._images.sniff import read_geometry
from robustload._labels.inference import fitting_mask
from robustload._labels.mask import Mask
from robustload._loader.infer_labels import summarise


class SegmentationFolder(Dataset[tuple[Any, Any]]):
    """Two folders, paired by name. Yields a float32 image and an int64 `H×W` mask of class ids.

    Args:
        images: The folder of images.
        masks: The folder of masks: images, `.npy` arrays or CSV grids.
        labels: The `Mask` that turns stored values into ids. By default every mask is read once
            to find it. Give the other splits `train.labels`.
        size: The shorter side, or `(height, width)`. Masks are resized by nearest neighbour.
        transforms: Called with the image and the mask, as `transforms.v2` are.
        reader: Called with an image's path in place of `read_image`.
    """

    def __init__(
        self,
        images: str | os.PathLike[str],
        masks: str | os.PathLike[str],
        *,
        labels: Mask | None = None,
        size: int | Sequence[int] | None = None,
        transforms: Callable[[Any, Any], Any] | None = None,
        reader: Callable[[str], Any] | None = None,
    ) -> None:
        if not isinstance(labels, Mask | None):
            raise TypeError(f"labels must be a Mask, such as Mask([0, 255]), not {labels!r}")
        self._pictures = Pictures(reader, size)
        self.transforms = transforms
        images, masks = absolute(images), absolute(masks)
        pairing = pair_masks(images, masks)
        pairing.report("mask")
        self._images = PathArray(os.path.join(images, name) for name, _ in pairing.pairs)
        self._masks = PathArray(os.path.join(masks, name) for _, name in pairing.pairs)
        if labels is None:
            try:
                summary = summarise(_StoredMasks(self._masks))
                summary.lossy = are_lossy(self._masks)
                labels = fitting_mask(summary)
            except LabelError as error:
                raise _from(masks, error) from None
        self.labels = labels
        self.classes = labels._raw_classes()
        self._check = labels._for_output()

    def __len__(self) -> int:
        return len(self._images)

    def sample_path(self, index: int) -> tuple[str, str]:
        """The image's file and the mask's."""
        return self._images[index], self._masks[index]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.sample_path(index)
        mask = _upright(_ids(self.labels, _read_labels(mask_path), mask_path), mask_path)
        stated = mask.shape[0], mask.shape[1]
        image, shape = self._pictures.read(image_path, stated)
        if stated != shape:
            self._check_size(stated, shape, image_path, mask_path)
        sample = tv_tensors.Image(image), tv_tensors.Mask(_nearest(mask, *image.shape[-2:]))
        if self.transforms is None:
            return sample
        image, mask = self.transforms(*sample)
        return image, _ids(self._check, mask, f"{mask_path}, after the transforms")

    def _check_size(self, stated: Shape, shape: Shape, image_path: str, mask_path: str) -> None:
        """Count a repair if a mask of another size may be fitted to its image, or else raise."""
        problem = mismatch("the mask", stated, image_path, shape)
        if is_turned(stated, shape):
            raise LabelError(f"{mask_path}: {problem}. One of them is rotated; turn it back.")
        if self._pictures.size is None and not is_scaled(stated, shape):
            raise LabelError(
                f"{mask_path}: {problem}. If both show the same area, pass size= to resize them "
                "together."
            )
        trace.repaired(f"{problem}, so the mask was resized to fit", mask_path)


class _StoredMasks(Dataset[tuple[int, torch.Tensor]]):
    """The masks without their images, to infer their spec from."""

    def __init__(self, paths: PathArray) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def sample_path(self, index: int) -> str:
        return self._paths[index]

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return index, _read_labels(self._paths[index])


def _read_labels(path: str) -> torch.Tensor:
    """`read_mask`, with the colours last where a width of 1 would pass for their axis."""
    mask = read_mask(path)
    return mask.permute(1, 2, 0) if mask.ndim == 3 and mask.shape[2] == 1 else mask


def _ids(spec: Mask, mask: Any, source: str) -> torch.Tensor:
    try:
        ids: torch.Tensor = spec(mask)
    except LabelError as error:
        raise _from(source, error) from None
    return ids


def _from(source: str, error: LabelError) -> LabelError:
    """The same error, which the loader pools with others, under the name of its file."""
    error.args = (f"{source}: {error}",)
    return error


def _upright(mask: torch.Tensor, path: str) -> torch.Tensor:
    """Apply the mask file's EXIF orientation, which a mask painted over its photo keeps."""
    if not is_image(path) or (orientation := read_geometry(path)[2]) == 1:
        return mask
    return torch.from_numpy(color.upright(mask.numpy()[..., None], orientation)[..., 0].copy())


def _nearest(mask: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Resize a mask. Each pixel takes the id under its centre, as under `NEAREST_EXACT`."""
    if mask.shape == (height, width):
        return mask
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, (height, width), strict=True)
    )
    return torch.from_numpy(mask.numpy().take(rows, 0).take(columns, 1))
