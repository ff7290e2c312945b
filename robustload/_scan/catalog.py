"""Every sample of a scan, with its files, its label and its place in its split."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robustload._scan.findings import Finding
from robustload._scan.layouts import names
from robustload._scan.layouts.model import Part


class Sample(NamedTuple):
    image: str
    label: str | None
    target: Hashable
    """Equal for two samples with the same label or labels; `None` where that cannot be told."""
    split: str
    row: int
    """The position in the dataset of the split."""
    stated_split: str = ""
    """The split that the sample's table or CVAT file gives."""
    partner: str = ""
    """The sample's own mask or annotation file."""

    @property
    def role(self) -> str:
        """Samples of two roles, such as `train` and `val`, must not show the same picture."""
        split = self.stated_split or self.split
        return names.role_of(split) or split

    def claim(self, finding: Finding) -> Finding:
        """The finding, as one about this sample."""
        other = self.partner if finding.path == self.image else self.partner and self.image
        return finding._replace(
            label=self.label, row=self.row, split=self.split or None, partner=other or None
        )


class DroppedBox(NamedTuple):
    """A box that training drops, and that an export takes out of its annotation."""

    position: int
    """That of its sample."""
    entry: int
    """Its line or, in COCO and VOC, its position among the file's annotations or objects."""
    message: str


@dataclass
class Samples:
    """The samples of one `Part`, in the order of the dataset that the suggested code makes."""

    part: Part
    images: Sequence[str]
    """Each sample's image; `""` where there is none to read."""
    labels: Sequence[str | None] = ()
    """Each sample's class, where a sample has one class."""
    targets: Sequence[Hashable] = ()
    """Each sample's values, where a sample has several labels or a number."""
    partners: Sequence[str] = ()
    """Each sample's own mask or annotation file; `""` where it has none."""
    opened: bool = True
    """The dataset can be made. If not, the images are still checked, but have no rows."""
    classes: Counter[str] = field(default_factory=Counter)
    """How often each class occurs among the samples that load."""
    first_row: int = 0
    """Several parts can make up one split."""
    stated_splits: Sequence[str] = ()
    """Each sample's split, where one table or CVAT file holds several splits."""
    has_rows: bool = False
    """The part was open when the catalog was made, so each of its findings has its row."""

    # What an export needs:
    format: str = ""
    """That of the annotations."""
    document: str = ""
    """The COCO or CVAT file that the samples share."""
    entries: Sequence[int] = ()
    """Each sample's first line in its table, or its position among the images of `document`."""
    settings: str = ""
    """The file that names YOLO's classes."""
    dropped_boxes: list[DroppedBox] = field(default_factory=list)
    image_root: str = ""
    """The folder that a table's names start from."""
    frame: Any = None
    """A DataFrame, as it was at the scan."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, position: int) -> Sample:
        label = self.labels[position] if self.labels else None
        target = self.targets[position] if self.targets else label
        stated = self.stated_splits[position] if self.stated_splits else ""
        partner = self.partners[position] if self.partners else ""
        row = self.first_row + position
        return Sample(self.images[position], label, target, self.part.split, row, stated, partner)


class Catalog:
    """All the parts' samples in one sequence, the training split first."""

    def __init__(self, parts: list[Samples]) -> None:
        self.parts = parts
        self.sizes = Counter[str]()
        """The number of samples in each split."""
        self.first_with: dict[str, int] = {}
        """For each image, the number of the first sample that has it."""
        self.others_with: dict[str, list[int]] = {}
        """For an image that several samples have, the numbers of all but the first."""
        self._starts: list[int] = []
        start = 0
        for samples in parts:
            samples.first_row, samples.has_rows = self.sizes[samples.part.split], samples.opened
            self.sizes[samples.part.split] += len(samples) * samples.opened
            self._starts.append(start)
            for number, image in enumerate(samples.images, start):
                if image and self.first_with.setdefault(image, number) != number:
                    self.others_with.setdefault(image, []).append(number)
            start += len(samples)

    def __getitem__(self, number: int) -> Sample:
        at = bisect_right(self._starts, number) - 1
        return self.parts[at][number - self._starts[at]]

    def spans(self) -> Iterator[tuple[Samples, range]]:
        """Each part's samples, with their numbers."""
        for samples, start in zip(self.parts, self._starts, strict=True):
            yield samples, range(start, start + len(samples))

    def numbers_with(self, image: str) -> list[int]:
        first = self.first_with.get(image)
        return [] if first is None else [first, *self.others_with.get(image, ())]

    def owners(self, paths: Iterable[str | None]) -> dict[str | None, list[Sample]]:
        """For each path, the samples whose image, mask or own annotation it is."""
        owners: dict[str | None, list[Sample]] = {path: [] for path in paths if path}
        for samples in (samples for samples in self.parts if samples.has_rows):
            for files in (samples.images, samples.partners):
                for position in (at for at, file in enumerate(files) if file in owners):
                    owners[files[position]].append(samples[position])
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
