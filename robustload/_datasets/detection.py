"""`DetectionDataset`: every target that comes out is one that torchvision's detectors accept."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import Dataset
from torchvision import tv_tensors

from robustload._datasets.annotations.classes import LEFT_OUT, agreed_numbering, number_classes
from robustload._datasets.annotations.fitting import fit, misplaced
from robustload._datasets.annotations.read import read_annotations
from robustload._datasets.files import absolute
from robustload._datasets.notices import MAX_BAD, charge
from robustload._datasets.pixels import orientation
from robustload._datasets.pixels.readers import Pictures
from robustload._datasets.pixels.shapes import Shape, is_scaled, is_turned, mismatch
from robustload._faults import trace
from robustload._images import options
from robustload._labels.boxes import Boxes
from robustload._labels.table import ClassesArgument
from robustload._tables import label_error

Target = dict[str, Any]


class DetectionDataset(Dataset[tuple[Any, Target]]):
    """Images with boxes in one of six formats. Batch it with `collate_detection`.

    Yields a float32 image and `{"boxes": N×4 float32 xyxy, "labels": N int64}`. `classes[0]` is
    the background, so `len(classes)` is the model's `num_classes`. `category_ids[label]` and
    `image_ids[index]` lead back to the ids in a COCO file.

    Each format has rules of its own:

    - KITTI: `DontCare` is no class.
    - YOLO: names come from `classes.txt`, `*.names` or YAML, and keypoints are ignored. An image
      without a label file is background, unless some label file lacks its image.
    - VOC: corners are taken as written, and `difficult` objects stay.
    - COCO: `bbox` is read as corners or as a centre where `area` or the outlines show that. Crowds
      are left out. Parent categories, and those that share a name, keep their ids.
    - labelme: points, lines and `__ignore__` are left out. Grouped outlines give one box, as they
      do in CVAT.
    - CVAT for images: for a project, give one subset's folder or the one above.

    Args:
        images: The folder of images.
        annotations: The folder of annotation files, or a COCO or CVAT file.
        classes: The names in id order, or `{name: id}`. Boxes of other classes are left out.
            By default, `val` or `test` has the classes of a `train` beside it.
        format: `"kitti"`, `"yolo"`, `"voc"`, `"coco"`, `"labelme"` or `"cvat"`. By default it is
            told from the files. `"yolo-pose"` and `"yolo-seg"` say that long lines hold
            keypoints, or outlines.
        size: The shorter side, or `(height, width)`.
        size_multiple: Pad right and bottom with zeros, last of all, to sides that it divides.
        transforms: Called with the image and the target, as `transforms.v2` are.
        reader: Called with an image's path in place of `read_image`.
        encoding: The annotations' encoding, if that is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        value_range: The stored values that are black and white in images deeper than 8 bits.
        max_bad: How many images or annotations may lack their partner, as for `DataLoader`.
    """

    __module__ = "robustload"

    def __init__(
        self,
        images: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        *,
        classes: ClassesArgument = None,
        format: str | None = None,
        size: int | Sequence[int] | None = None,
        size_multiple: int | None = None,
        transforms: Callable[[Any, Target], Any] | None = None,
        reader: Callable[[str], Any] | None = None,
        encoding: str | None = None,
        value_range: Sequence[float] | None = None,
        max_bad: float | None = MAX_BAD,
    ) -> None:
        if size_multiple is not None and not options.is_count(size_multiple):
            raise ValueError(f"size_multiple must be a whole number above 0, not {size_multiple!r}")
        self._multiple = int(size_multiple or 1)
        self.transforms = transforms
        images, annotations = absolute(images), absolute(annotations)
        self._found = found = read_annotations(images, annotations, format, encoding)
        self._casualties = [*found.casualties, *misplaced(found)]
        charge(self._casualties, max_bad)
        if classes is None:
            numbering = agreed_numbering(found, images, annotations, encoding)
        else:
            numbering = number_classes(found, classes, annotations)
        self._pictures = Pictures(reader, size, len(found), found.image_path, value_range)
        self.classes, self._ids, self.category_ids = numbering
        self.image_ids = found.image_ids
        self.labels = Boxes(self.classes)
        self._check = self.labels._for_output()

    def __len__(self) -> int:
        return len(self._found)

    def sample_path(self, index: int) -> str | tuple[str, str]:
        """The image's file and, if it has one of its own, its annotation's."""
        image = self._found.image_path(index)
        own = self._found.own_source(index)
        return (image, own) if own else image

    def _paths_read(self, index: int) -> tuple[str, ...]:
        """For reading ahead. Unlike `sample_path`, this does not wait for the storage."""
        return (self._found.finder.written(self._found.images[index]),)

    def __getitem__(self, index: int) -> tuple[Any, Target]:
        found = self._found
        index = range(len(found))[index]
        if problem := found.problems[index]:
            raise label_error(problem)
        path = found.finder.require(found.images[index], found.entry(index))
        stated = found.stated_size(index)
        image, shape = self._pictures.read(path, stated, lambda: self._witnesses)
        if stated and tuple(stated) != shape:
            self._check_size(index, stated, shape, path)
        target = self._target(index, stated or shape, (image.shape[-2], image.shape[-1]), path)
        image = tv_tensors.Image(image)
        if self.transforms is not None:
            image, target = self.transforms(image, target)
            target = self._check(target)
        return _padded(image, target, self._multiple)

    @cached_property
    def _witnesses(self) -> orientation.Witnesses:
        found = self._found
        sized = np.flatnonzero((found.sizes > 0).all(axis=1)).tolist()
        return orientation.find_witnesses(sized, found.image_path, found.stated_size)

    def _check_size(self, index: int, stated: Sequence[float], shape: Shape, path: str) -> None:
        """Count a repair if the boxes were drawn on a resized copy of the image, or else raise."""
        problem = mismatch(f"{self._found.entry(index)}: the stated size", stated, path, shape)
        if is_turned(stated, shape) or not is_scaled(stated, shape):
            raise label_error(
                f"{problem}, so the boxes may not lie on their objects. Correct the size or, if "
                "the image was rotated or cropped, use the one that was annotated."
            )
        source = self._found.own_source(index) or path
        trace.repaired(f"{problem}, so the boxes were scaled", source)

    def _target(self, index: int, shape: Sequence[float], output: Shape, path: str) -> Target:
        found = self._found
        boxes, keep, repairs = fit(found, index, shape, output)
        codes = found.codes[found.span(index)]
        labels = self._ids[codes]
        for box in np.flatnonzero(labels == LEFT_OUT).tolist():
            keep[box] = False
            name = found.names[codes[box]]
            repairs[box] = f"{found.where(index, box)}: {name!r} is not in classes= and was dropped"
        for message in repairs.values():
            trace.repaired(message, found.own_source(index) or path)
        return {"boxes": _boxes(boxes[keep], output), "labels": torch.from_numpy(labels[keep])}


def collate_detection(samples: Iterable[tuple[Any, Target]]) -> tuple[list[Any], list[Target]]:
    """A list of images and a list of targets, as torchvision's detection models take them."""
    samples = list(samples)
    return [image for image, _ in samples], [target for _, target in samples]


def _boxes(corners: Any, canvas: Sequence[int]) -> Any:
    return tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=tuple(canvas))


def _padded(image: Any, target: Target, multiple: int) -> tuple[Any, Target]:
    if multiple == 1:
        return image, target
    height, width = image.shape[-2:]
    image = tv_tensors.Image(pad(image, (0, -width % multiple, 0, -height % multiple)))
    return image, {**target, "boxes": _boxes(target["boxes"], image.shape[-2:])}
