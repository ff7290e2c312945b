"""What the sources with a mask or an annotation for each image share."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from robustload._datasets.pixels import orientation
from robustload._datasets.pixels.shapes import Shape
from robustload._scan.catalog import OpenPart, Sample
from robustload._scan.files.info import FileInfo
from robustload._scan.findings import Finding
from robustload._scan.layouts.model import Part
from robustload._scan.project import Project
from robustload._scan.sources.base import Source

_Opened = TypeVar("_Opened")
_SOUND_OVERLAYS = 12
_FLAGGED_OVERLAYS = 24
"""Of each cause."""


class PairedSource(Source):
    def __init__(self, project: Project, parts: list[Part]) -> None:
        self.geometry: dict[str, tuple[int, int, int]] = {}
        """The stored height and width, and the EXIF orientation, of each file that can be read."""
        self._drawn = Counter[object]()
        super().__init__(project, parts)

    def see(self, info: FileInfo) -> None:
        self.geometry[info.path] = info.height, info.width, info.orientation

    def shape(self, path: str, upright: bool = True) -> Shape:
        height, width, turn = self.geometry[path]
        return (width, height) if upright and turn > 4 else (height, width)

    def attempted(self, part: Part, make: Callable[[], _Opened]) -> _Opened | None:
        """`None`, and a finding, where the labels cannot be used. The images are still scanned."""
        try:
            return self.noting(make)
        except (OSError, ValueError) as error:
            self.findings.add("stopped", part.partner, str(error))
            return None

    def only_images(self, part: Part) -> OpenPart:
        images = filter(part.has, self.tree.images(part.source))
        return OpenPart(part, list(map(Sample, images)), usable=False)

    def report_unpaired(self, folder: str, images: Sequence[str], message: str) -> None:
        """Warn of images in `folder`. Where lists give the splits, only listed images matter."""
        for image in images:
            if any(part.source == folder and part.has(image) for part in self.parts):
                self.findings.add("unpaired", image, message)

    def is_upright(
        self, image: str, stated: orientation.Stated, witnesses: Callable[[], orientation.Witnesses]
    ) -> bool:
        """Whether training turns an image upright, or the `LabelError` that costs its sample."""
        if self.findings.reading.needs_function:  # which turns every image
            return True
        return orientation.is_upright(image, self.geometry[image], stated, witnesses)

    def wants_drawing(self, opened: OpenPart, position: int, problems: Sequence[Finding]) -> bool:
        """The page draws the first flagged labels of each cause, and sound ones from all over."""
        key = problems[0].cause if problems else opened
        if problems:
            wanted = self._drawn[key] < _FLAGGED_OVERLAYS
        else:
            share = math.ceil(_SOUND_OVERLAYS / len(self.parts))
            wanted = self._drawn[key] * len(opened.samples) <= position * share
        self._drawn[key] += wanted
        return wanted
