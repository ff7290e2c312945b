"""What a scan or a report found: one model behind the terminal, the JSON, the page and Python."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from robustload._scan.causes import CAUSES, SEVERITIES, Cause, Severity
from robustload._scan.results import Export, ScanFinding


class Pair(NamedTuple):
    """What the page says of two samples that show the same picture."""

    place: str
    twin_place: str
    """Each sample's split and class."""
    exact: bool
    """The files have the same bytes. Otherwise they only look alike."""
    shared: bool
    """Another sample needs the sample's file too, so deleting it is no cure."""


class Finding(NamedTuple):
    """One thing that is wrong with, or worth knowing about, one file or sample."""

    cause: Cause
    path: str | None
    message: str
    label: str | None = None
    row: int | None = None
    """The sample's position in the dataset of its split."""
    split: str | None = None
    twin: str | None = None
    """The other file of a duplicate or a leak."""
    twin_row: int | None = None
    twin_split: str | None = None
    partner: str | None = None
    """The sample's other file: the mask or annotation of an image, or the image of those."""
    pair: Pair | None = None

    @property
    def is_error(self) -> bool:
        return self.cause.severity == "error"

    def record(self) -> ScanFinding:
        """The finding in plain values, with the cause's name and severity in the cause's place."""
        return ScanFinding(self.cause.name, self.cause.severity, *self[1:-1])


def finding(cause: str, path: str | None, message: str) -> Finding:
    return Finding(CAUSES[cause], path, message)


class DrawnBox(NamedTuple):
    name: str
    number: int
    """The class's id, which chooses the colour."""
    corners: tuple[float, ...]
    """Left, top, right and bottom, as shares of the image's sides."""
    flagged: bool = False


class Overlay(NamedTuple):
    """A sample's image, with the mask or the boxes that the page draws on it."""

    path: str
    upright: bool
    """Training turns the image as its EXIF orientation says."""
    mask: str | None = None
    stretch: bool = True
    """Training resizes the mask to the image."""
    boxes: tuple[DrawnBox, ...] = ()
    quotes: tuple[str, ...] = ()
    """The annotation's own words for each box that cannot be read."""
    findings: tuple[Finding, ...] = ()
    """What is wrong with the label."""


@dataclass(frozen=True)
class Reading:
    """The way of reading that serves all of a scan's images."""

    value_range: tuple[float, float] | None = None
    mixed: bool = False
    """`value_range` is for the float and signed images only, and there are others."""
    suffixes: tuple[str, ...] = ()
    """With `mixed`: the extensions of the float and signed images, if no other image has one."""
    bands: int = 0
    """The number of channels, where most images have bands in place of colours."""
    rotated: bool = False
    sizes_differ: bool = False

    @property
    def needs_function(self) -> bool:
        """Whether one set of arguments to the reader cannot serve all the images."""
        return self.mixed or self.bands > 0


class Loss(NamedTuple):
    """How many samples of one class, or of one split, are lost."""

    label: str
    lost: int
    total: int | None

    @property
    def share(self) -> float:
        return min(self.lost / self.total, 1) if self.total else 0

    def __str__(self) -> str:
        if not self.total:
            return f"{self.lost:,}"
        share = "<0.1%" if 0 < self.share < 0.001 else f"{self.share:.1%}"
        return f"{self.lost:,} of {self.total:,} ({share})"


@dataclass
class Findings:
    command: str
    source: str
    root: str = ""
    """Paths below this folder are shown without it."""
    summary: str = ""
    layout: str | None = None
    """What a scan took its source to be."""
    complete: bool = True
    interrupted: bool = False
    """Ctrl-C is why the findings are not complete."""
    counts: dict[str, int] = field(default_factory=dict)
    items: list[Finding] = field(default_factory=list)
    tallies: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    losses: list[Loss] = field(default_factory=list)
    splits: list[Loss] = field(default_factory=list)
    """In the order of the suggested code. A source without splits has one, called `""`."""
    crashes: list[dict[str, Any]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    """In a report: the lost samples for which no file can be blamed."""
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """In a report: the totals of each loader on each rank of the latest job."""
    job: list[str] = field(default_factory=list)
    """Their sums, in words."""
    labels: str | None = None
    reading: Reading = Reading()
    code: str | None = None
    export: Export | None = None
    overlays: list[Overlay] = field(default_factory=list)
    mask_spec: Any = None
    """The `Mask` by which the page colours masks."""
    masks: set[str] = field(default_factory=set)
    """The files with a finding that are masks, and no pictures."""
    deadly: dict[str, set[str]] = field(default_factory=dict)
    """For each file, the readers that crashed or hung on it."""

    @property
    def lacks_classes(self) -> bool:
        """A report has lost samples, and knows the class of none."""
        return bool(self.counts.get("lost") or self.samples) and not self.losses

    def add(self, cause: str, path: str | None, message: str, **more: Any) -> None:
        self.items.append(Finding(CAUSES[cause], path, message, **more))

    def pass_over(self, record: Path, why: str) -> None:
        self.add("passed-over", str(record), why)

    def has(self, cause: str) -> bool:
        return any(finding.cause.name == cause for finding in self.items)

    def groups(self) -> dict[Cause, list[Finding]]:
        """The findings by cause: the gravest first and, among equals, the commonest."""
        groups = defaultdict(list)
        for finding in self.items:
            groups[finding.cause].append(finding)
        for group in groups.values():
            group.sort(key=lambda f: (f.path or "", f.row or 0, f.message))
        ranks = {c: (SEVERITIES.index(c.severity), -len(groups[c]), c.title) for c in groups}
        return {cause: groups[cause] for cause in sorted(groups, key=ranks.__getitem__)}

    def lost_rows(self) -> defaultdict[str, set[int]]:
        """For each split, the samples that have an error."""
        rows = defaultdict[str, set[int]](set)
        for finding in self.items:
            if finding.is_error and finding.row is not None:
                rows[finding.split or ""].add(finding.row)
        return rows

    def count_losses(self, lost: Counter[str], totals: dict[str, int]) -> None:
        losses = [Loss(label, count, totals.get(label)) for label, count in lost.items()]
        self.losses = sorted(losses, key=lambda loss: (-loss.share, -loss.lost, loss.label))

    def status(self, fail_on: Severity = "warning") -> int:
        grave = SEVERITIES[: SEVERITIES.index(fail_on) + 1]
        return int(any(finding.cause.severity in grave for finding in self.items))

    def short(self, text: str | None) -> str:
        """A path or a message, without the root."""
        if os.path.dirname(self.root) == self.root:
            return text or ""
        return re.sub(rf"(?<![^\s'\"(]){re.escape(self.root + os.sep)}", "", text or "")


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun[-1] in "sxh" else "s")
