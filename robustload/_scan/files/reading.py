"""How a scan's images must be read so that all of them load, and load alike."""

import math
from collections import defaultdict

from robustload._images.dataset_depth import DeepImage, decide
from robustload._scan.files.info import FileInfo
from robustload._scan.findings import Findings, Reading
from robustload._scan.paths import suffix

_LOW_BITS = 4095


class ReadingSurvey:
    """Tallies the formats, depths, channels and sizes, to choose one `Reading` for all images."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._deep: list[DeepImage] = []
        """The unsigned images of more than 8 bits."""
        self._low, self._high = math.inf, -math.inf
        self._suffixes: dict[bool, set[str]] = {False: set(), True: set()}
        """The extensions of the unsigned images, and of the float and signed ones."""
        self._by_channels = defaultdict[tuple[int, bool], list[str]](list)

    def add(self, info: FileInfo) -> None:
        path, tallies = info.path, self._findings.tallies
        tallies["formats"][info.format] += 1
        tallies["depths"][info.depth] += 1
        tallies["channels"][info.channels] += 1
        tallies["sizes"][f"{info.width}×{info.height}"] += 1
        unranged = info.depth.endswith(("float", "signed"))
        self._suffixes[unranged].add(suffix(path))
        self._by_channels[info.planes, info.bands].append(path)
        if info.low is None or info.high is None:
            return
        if info.deep and not unranged:
            self._deep.append(DeepImage(path, *info.deep))
        elif unranged:
            self._low, self._high = min(self._low, info.low), max(self._high, info.high)
            if not 0 <= info.low <= info.high <= 1:
                message = f"it is {info.depth}, with values from {info.low:g} to {info.high:g}"
                self._findings.add("no-range", path, message)

    def conclude(self, own_reader: bool) -> Reading:
        """Add the findings that only all the images together show, and choose the reading."""
        findings, depths = self._findings, self._findings.tallies.get("depths")
        if not depths:
            return Reading()
        decision = decide(self._deep)
        window = decision.value_range
        for image in (image for image in self._deep if image.peak >= 65535):
            message = f"its largest value is {image.high} of {image.peak}"
            if decision.action == "stop":
                findings.add("low-bits", image.path, f"{message}; value_range={window}")
            elif window is None and image.high <= _LOW_BITS:
                findings.add("dark", image.path, message)
        unsigned, unranged = self._suffixes.values()
        needs_range = findings.has("no-range")
        if needs_range:
            window = self._low, self._high if self._high > self._low else self._low + 1
        bands = 0 if own_reader else self._choose_bands(depths.total())
        if bands and not needs_range and len(self._deep) < depths.total():
            window = None  # A reader for bands would apply it to the 8-bit images too.
        rotated = findings.has("rotated")
        return Reading(
            window,
            mixed=needs_range and bool(unsigned),
            suffixes=tuple(sorted(unranged)) if unranged.isdisjoint(unsigned) else (),
            bands=bands,
            rotated=rotated,
            sizes_differ=rotated or len(findings.tallies["sizes"]) > 1,
        )

    def _choose_bands(self, total: int) -> int:
        """Keep all bands if most images have them, and else read RGB. What does not fit is lost."""
        by_channels = self._by_channels
        banded = {planes: len(paths) for (planes, bands), paths in by_channels.items() if bands}
        wanted = max(banded, key=banded.__getitem__) if 2 * sum(banded.values()) > total else 0
        for (planes, bands), paths in by_channels.items():
            if planes != wanted if wanted else bands:
                most = f"have {wanted}" if wanted else "are grey or in colour"
                for path in paths:
                    self._findings.add("channels", path, f"it has {planes} channel(s); most {most}")
        return wanted
