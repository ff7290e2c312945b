"""Every sample of a scan, with its files, its label and its place in its split."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct

from robustload._scan.findings import Finding
from robustload._scan.layouts import names
from robustload._scan.layouts.model import Part

_role_of = cache(names.role_of)


class Sample(Struct, gc=False, eq=False):
    image: str
    """`""` where there is none to read."""
    label: str | None = None
    """The sample's class, where a sample has one class."""
    values: bytes | None = None
    """Its target, where a sample has several labels or a number."""
    partner: str = ""
    """Its own mask or annotation file."""
    entry: int = 0
    """Its position in its table, or among the annotated images."""
    stated_split: str = ""
    """The split that its table or CVAT file gives."""
    split: str = ""
    row: int = 0
    """Its position in the dataset of the split. The `Catalog` sets this and `split`."""

    @property
    def target(self) -> bytes | str | None:
        """Equal for two samples with the same label or labels; `None` where that cannot be told."""
        return self.values or self.label

    @property
    def role(self) -> str:
        """Samples of two roles, such as `train` and `val`, must not show the same picture."""
        split = self.stated_split or self.split
        return _role_of(split) or split

    def claim(self, finding: Finding) -> Finding:
        """The finding, as one about this sample."""
        other = self.partner if finding.path == self.image else self.partner and self.image
        return finding._replace(
            label=self.label, row=self.row, split=self.split or None, partner=other or None
        )


class DroppedBox(NamedTuple):
    """A box that training drops, and that an export takes out of its annotation."""

    sample: Sample
    place: int
    """Its line or, in COCO and VOC, its position among the file's annotations or objects."""
    message: str


@dataclass(eq=False)
class OpenPart:
    """A `Part` with its samples, in the order of the dataset that the suggested code makes."""

    part: Part
    samples: list[Sample]
    usable: bool = True
    """The dataset can be made. If not, its images are still checked."""
    has_rows: bool = False
    """The part was usable when the catalog was made, so each of its findings has its row."""
    classes: Counter[str] = field(default_factory=Counter)
    """How often each class occurs among the samples that load."""

    # What an export needs:
    format: str = ""
    """That of the annotations."""
    document: str = ""
    """The COCO or CVAT file that the samples share."""
    settings: str = ""
    """The file that names YOLO's classes."""
    dropped_boxes: list[DroppedBox] = field(default_factory=list)
    lines: Sequence[int] = ()
    """The first line of each of a table's rows."""
    image_root: str = ""
    """The folder that a table's names start from."""
    frame: Any = None
    """A DataFrame, as it was at the scan."""

    def state_splits(self, splits: Sequence[str]) -> None:
        """Give each sample its split, if these are at least two of train, validation and test."""
        if len(set(map(_role_of, splits)) - {None}) > 1:
            for sample, split in zip(self.samples, splits, strict=True):
                sample.stated_split = split


class Catalog:
    """All the parts of a scan, the training split first. Several parts can make up one split."""

    def __init__(self, parts: list[OpenPart]) -> None:
        self.parts = parts
        self.sizes = Counter[str]()
        """The number of samples in each split."""
        self.first_with: dict[str, Sample] = {}
        """For each image, the first sample that has it."""
        self.shared: set[str] = set()
        """The images that several samples have."""
        for opened in parts:
            split, opened.has_rows = opened.part.split, opened.usable
            for row, sample in enumerate(opened.samples, self.sizes[split]):
                sample.split, sample.row = split, row
                if sample.image and self.first_with.setdefault(sample.image, sample) is not sample:
                    self.shared.add(sample.image)
            self.sizes[split] += len(opened.samples) if opened.usable else 0

    def samples(self, kind: str | None = None) -> Iterator[Sample]:
        """Those of all the parts, or of the parts of one kind."""
        for opened in self.parts:
            yield from opened.samples if kind in (None, opened.part.kind) else ()

    def owners(self, paths: Iterable[str | None]) -> dict[str | None, list[Sample]]:
        """For each path, the samples whose image, mask or own annotation it is."""
        owners: dict[str | None, list[Sample]] = {path: [] for path in paths if path}
        for sample in (s for opened in self.parts if opened.has_rows for s in opened.samples):
            for file in (sample.image, sample.partner):
                if file in owners:
                    owners[file].append(sample)
        return owners

    def placed(self, findings: list[Finding]) -> list[Finding]:
        """The findings, with the row, split and class of the sample that each one's file is for.

        An error in a file that several samples share is given once for each sample.
        """
        owners, placed = self.owners(finding.path for finding in findings), []
        for finding in findings:
            found = owners.get(finding.path, []) if finding.row is None else []
            found = found if finding.is_error else found[:1]
            placed += [sample.claim(finding) for sample in found] or [finding]
        return placed
