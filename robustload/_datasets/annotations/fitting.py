"""Fit boxes to their image: every box that is kept lies within it and has an area."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.annotations.geometry import REPEATED, TURNED
from robustload._datasets.annotations.model import Annotations
from robustload._datasets.notices import Casualties
from robustload._images.dataset_depth import spread
from robustload._images.sniff import read_header
from robustload._tables import label_error

# YOLO files have six decimals, so a box that ends at the edge may seem to pass it by this much.
_ROUNDING = 2e-6
_HEADERS = 64
_ADVICE = {
    "coco": "A bbox is [x, y, width, height], in pixels.",
    "yolo": "A box is its centre, width and height, as shares of the image's sides.",
}


class Fitted(NamedTuple):
    boxes: NDArray[np.float32]
    """All the image's boxes, clipped, in pixels of the output."""
    keep: NDArray[np.bool_]
    repairs: dict[int, str]
    """What was done to which box, beginning with its place in its file."""


def fit(found: Annotations, index: int, shape: Sequence[float], output: Sequence[int]) -> Fitted:
    """Scale an image's boxes from `shape`, on which they were drawn, to the size `output`."""
    given = found.boxes[found.span(index)]
    shares = given.astype(np.float64)
    if found.format != "yolo":
        shares /= [shape[1], shape[0]] * 2
    if len(inverted := np.flatnonzero((given[:, 2:] < given[:, :2]).any(axis=1))):
        raise label_error(
            f"{found.where(index, inverted[0])}: the box has a negative width or height; its "
            f"corners are {_show(given[inverted[0]])}."
        )
    inside = shares.clip(0, 1)
    boxes = (inside * ([output[1], output[0]] * 2)).astype(np.float32)
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    clipped = (np.abs(inside - shares) > _ROUNDING).any(axis=1)
    marks = found.marks[found.span(index)]
    repairs = {}
    for box in np.flatnonzero(clipped | ~keep | (marks > 0)).tolist():
        if marks[box] == REPEATED:
            keep[box], done = False, "repeats an earlier line and was dropped"
        elif not keep[box]:
            done = "has no area in the image and was dropped"
        else:
            turned = ["is the upright one around a rotated shape"] * int(marks[box] == TURNED)
            done = " and ".join(turned + ["was clipped to the image"] * int(clipped[box]))
        repairs[box] = f"{found.where(index, box)}: the box {_show(given[box])} {done}"
    return Fitted(boxes, keep, repairs)


def misplaced(found: Annotations) -> Iterator[Casualties]:
    """The boxes that lose over a tenth of their area to clipping, if they are too many for chance.

    Objects do leave the frame, so up to a quarter of the boxes may. Where the annotations state no
    size, a sample of the images is measured.
    """
    sizes = np.ones_like(found.sizes) if found.format == "yolo" else found.sizes.copy()
    counts = np.diff(found.starts)
    for index in spread(np.flatnonzero(~(sizes > 0).all(1) & (counts > 0)).tolist(), _HEADERS):
        with suppress(OSError):
            if os.path.isfile(path := found.image_path(index)):
                sizes[index] = read_header(path).upright_size
    limits = np.repeat(sizes[:, ::-1], counts, axis=0)
    first, last = found.boxes[:, :2], found.boxes[:, 2:]
    checked = (limits > 0).all(1) & (last >= first).all(1)
    inside = (last.clip(0, limits) - first.clip(0, limits)).prod(1, dtype=np.float64)
    lost = checked & (inside <= 0.9 * (last - first).prod(1, dtype=np.float64))
    if (number := int(lost.sum())) > max(checked.sum() / 4, 4):
        index = int(np.searchsorted(found.starts, box := lost.argmax(), "right")) - 1
        yield Casualties(
            number,
            1,  # which allows none
            f"{number} of {checked.sum()} boxes that were checked reach far outside their images "
            f"or have no area, as {_show(found.boxes[box])} does "
            f"({found.where(index, box - found.starts[index])})",
            _ADVICE.get(found.format, "A box is its two corners, in pixels of its own image."),
        )


def _show(corners: NDArray[np.float32]) -> str:
    return "[" + ", ".join(f"{value:g}" for value in corners) + "]"
