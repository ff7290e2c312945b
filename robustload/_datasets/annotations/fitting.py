"""Fit one image's boxes to that image: every box that is kept lies within it and has an area."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustload._datasets.annotations.model import REPEATED, TURNED, Annotations
from robustload._faults.types import LabelError

# YOLO files have six decimals, so a box that ends at the edge may seem to pass it by this much.
_ROUNDING = 2e-6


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
        raise LabelError(
            f"{found.where(index, inverted[0])}: the box has a negative width or height; its "
            f"corners are {_show(given[inverted[0]])}."
        )
    inside = shares.clip(0, 1)
    boxes = (inside * ([output[1], output[0]] * 2)).astype(np.float32)
    keep = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    clipped = (np.abs(inside - shares) > _ROUNDING).any(axis=1)
    marks = np.zeros(len(given)) if found.marks is None else found.marks[found.span(index)]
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


def _show(corners: NDArray[np.float32]) -> str:
    return "[" + ", ".join(f"{value:g}" for value in corners) + "]"
