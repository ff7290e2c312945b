"""Whether a dataset's masks or boxes were drawn on upright images, or on the pixels as stored.

The label of a sideways photo shows that by its size. An upside-down, mirrored or square photo
shows nothing, so it follows the dataset's sideways photos.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from robustload._datasets.pixels.shapes import is_turned
from robustload._faults import trace
from robustload._faults.types import LabelError
from robustload._images.dataset_depth import spread
from robustload._images.sniff import read_header
from robustload._tables import label_error

Stated = Sequence[float] | None
"""The height and width of a label, if it has any."""
Witnesses = dict[bool, str]
"""A photo that was labelled upright (`True`), and one that was labelled as stored, if any was."""

_HEADERS = 2000
_ENOUGH = 16


def find_witnesses(
    indices: Sequence[int], image_of: Callable[[int], str], size_of: Callable[[int], Stated]
) -> Witnesses:
    """Look for sideways photos among the samples. Every worker looks at the same ones."""
    found: list[tuple[bool, str]] = []
    # These files belong to other samples, so nothing about them is reported for this one.
    context, trace.current.context = trace.current.context, None
    try:
        for index in spread(indices, _HEADERS):
            with suppress(OSError, LabelError):
                if os.path.isfile(path := image_of(index)):
                    header = read_header(path)
                    stated = size_of(index) if header.orientation > 4 else None
                    if (upright := _shown(header.height, header.width, stated)) is not None:
                        found.append((upright, path))
            if len(found) == _ENOUGH:
                break
    finally:
        trace.current.context = context
    return dict(found)


def is_upright(
    path: str, geometry: tuple[int, int, int], stated: Stated, witnesses: Callable[[], Witnesses]
) -> bool:
    """Whether to turn an image, of this stored height, width and EXIF orientation, upright."""
    height, width, orientation = geometry
    if orientation == 1:
        return True
    if orientation > 4 and (shown := _shown(height, width, stated)) is not None:
        return shown
    if len(found := witnesses()) > 1:
        raise label_error(
            f"{path!r} has the EXIF orientation {orientation}, and nothing shows whether it was "
            f"labelled upright, as {found[True]!r} was, or as stored, as {found[False]!r} was. "
            "Save the image as it was labelled, without an orientation."
        )
    return False not in found


def _shown(height: int, width: int, stated: Stated) -> bool | None:
    """Whether the label of a sideways photo has its upright size. `None` if that is not clear."""
    if stated is not None and is_turned(stated, (width, height)):
        return False
    return True if stated is not None and is_turned(stated, (height, width)) else None
