"""What the sources with a mask or an annotation for each image share."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from robustload._datasets.pixels import orientation
from robustload._images.sniff import read_geometry
from robustload._scan.catalog import Samples
from robustload._scan.engine import Scanner
from robustload._scan.findings import Overlay
from robustload._scan.layouts.model import Part
from robustload._scan.sources.base import Source

_Opened = TypeVar("_Opened")
_SOUND_OVERLAYS = 12
_FLAGGED_OVERLAYS = 24
"""Of each cause."""


class PairedSource(Source):
    def __init__(self, scanner: Scanner, parts: list[Part]) -> None:
        super().__init__(scanner, parts)
        self._kept = Counter[object]()

    def attempted(self, part: Part, make: Callable[[], _Opened]) -> _Opened | None:
        """`None`, and a finding, where the labels cannot be used. The images are still scanned."""
        try:
            return self.opened(make)
        except (OSError, ValueError) as error:
            self.findings.add("stopped", part.partner, str(error))
            return None

    def only_images(self, part: Part) -> Samples:
        images = self.tree.images(part.source)
        listed = [image for image in images if part.listed is None or image in part.listed]
        return Samples(part, listed, opened=False)

    def report_unpaired(self, folder: str, images: Sequence[str], message: str) -> None:
        """Warn of images in `folder`. Where lists give the splits, only listed images matter."""
        lists = [part.listed for part in self.parts if part.source == folder]
        for image in images:
            if any(listed is None or image in listed for listed in lists):
                self.findings.add("unpaired", image, message)

    def is_upright(
        self, image: str, stated: orientation.Stated, witnesses: Callable[[], orientation.Witnesses]
    ) -> bool:
        """Whether training turns an image upright, or the `LabelError` that costs its sample."""
        reading = self.findings.reading
        if image not in self._rotated or reading.mixed or reading.bands:  # a reader of its own does
            return True
        return orientation.is_upright(image, read_geometry(image), stated, witnesses)

    @cached_property
    def _rotated(self) -> set[str | None]:
        return {found.path for found in self.findings.items if found.cause.name == "rotated"}

    def wants_overlay(self, cause: object, position: int, samples: Samples) -> bool:
        """Keep the first flagged labels of each cause, and sound ones from all over each part."""
        if cause is not None:
            return self._kept[cause] < _FLAGGED_OVERLAYS
        share = -(-_SOUND_OVERLAYS // len(self.parts))
        return self._kept[id(samples)] * len(samples) <= position * share

    def keep_overlay(self, overlay: Overlay, samples: Samples) -> None:
        self._kept[overlay.findings[0].cause if overlay.findings else id(samples)] += 1
        self.findings.overlays.append(overlay)
